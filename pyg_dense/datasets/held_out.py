"""Selects the clouds to evaluate a trained model on, and converts their labels to the model's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pyg_dense.config.literals import Axis
from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import parse_label_column
from pyg_dense.datasets.completion import complete_and_load
from pyg_dense.datasets.description import DataOptions, DatasetDescription, join_names
from pyg_dense.datasets.detection import detect_layout
from pyg_dense.datasets.format1 import load_format1_splits
from pyg_dense.datasets.loading import load_described_splits
from pyg_dense.datasets.splits import OriginalCloud, Splits
from pyg_dense.tasks import create_task


def load_held_out(
    card: ModelCard,
    path: Path | None,
    stored_description: dict[str, Any] | None = None,
    format1_settings: dict[str, Any] | None = None,
    *,
    num_points: int | None = None,
    up: Axis | None = None,
    variant: str | None = None,
    label_column: str | None = None,
) -> Splits:
    """Splits whose ``test`` is to be scored by their ``card``, which has the labels of the model's ``card``.

    For the run's own data set, those are the clouds that the run reported on. For other data they are the
    held-out split, or everything if there is none. The description's ``notices`` are for the user to see.
    """
    task, settings = create_task(card).name, format1_settings or {}
    if path is None and stored_description is None and "data" not in settings:
        raise ValueError("say what to evaluate on with --data")
    training = None if stored_description is None else DatasetDescription.from_dict(stored_description)
    training_root = training.root if training else settings.get("data")
    is_own = path is None or (
        training_root is not None and _is_same_dataset(path, Path(training_root), training)
    )
    if is_own and training is None:
        stored: dict[str, Any] = {key: settings.get(key) for key in ("variant", "label_column")}
        training = load_format1_splits(path or training_root, card, **stored).description
    column = parse_label_column(label_column)
    if card.scan and num_points:
        raise ValueError("--num-points is for objects, but the model labels whole scans")
    if training is not None:
        training.label_mapping = card.label_mapping
    if is_own and training is not None and not (variant and training.variant not in (None, variant)):
        return _convert_labels(_load_reported(training.move_to(path), num_points, up, column), card)

    variant = variant or (training.variant if training else settings.get("variant"))
    if column is None:
        column = training.label_column if training else parse_label_column(settings.get("label_column"))
    num_points = None if card.scan else num_points or card.preprocessing.num_points
    options = DataOptions(
        task,
        num_points,
        None,
        variant,
        column,
        up,
        card,
        is_evaluation=True,
        label_mapping=card.label_mapping,
    )
    draft = detect_layout(path or training_root, options)
    if training is not None and (draft.layout, draft.layout_up) == (training.layout, training.layout_up):
        options = replace(options, up=up or training.preprocessing.default_input_up)
    splits = complete_and_load(draft, options)
    if training is not None and (trained := draft.find_trained_copies(training)):
        draft.notices.append(
            f"The model was trained on copies of {join_names(trained, 3)}, which are scored too"
        )
    return _convert_labels(splits, card)


def _is_same_dataset(path: Path, training_root: Path, training: DatasetDescription | None) -> bool:
    """Whether ``path`` is the run's data set, also after a move."""
    if training_root.exists():
        return path.exists() and path.samefile(training_root)
    if training is None:
        return path.resolve().name == training_root.name
    return 2 * len(training.find_changes(path)) < len(training.fingerprints)


def _load_reported(
    training: DatasetDescription, num_points: int | None, up: Axis | None, label_column: int | str | None
) -> Splits:
    if not training.get_path().is_dir():
        raise FileNotFoundError(f"the run's data set {training.root} is missing; give its new path as --data")
    config = training.preprocessing
    description = replace(
        training,
        splits={"train": [], "validation": [], "test": training.splits["test"]},
        preprocessing=replace(
            config, num_points=num_points or config.num_points, input_up=up or config.input_up
        ),
        label_column=training.label_column if label_column is None else label_column,
        notices=[],
    )
    other_paths = {source.path for source in training.get_sources()} - {
        s.path for s in training.splits["test"]
    }
    description.fingerprints = {k: v for k, v in training.fingerprints.items() if k not in other_paths}
    if changes := description.find_changes():
        description.notices.append(f"Since the run, {join_names(changes, 5)}")
    return load_described_splits(description)


def _convert_labels(splits: Splits, card: ModelCard) -> Splits:
    dataset_card, task = splits.card, create_task(card)
    splits.card = replace(card, signed_normals=card.signed_normals and dataset_card.signed_normals)
    if card.scan or not task.has_labels:  # The labels of a scan are converted as it is read.
        return splits
    names = card.labels
    is_unnamed = names == [str(index) for index in range(len(dataset_card.labels))]
    if is_unnamed and not set(names) & set(dataset_card.labels):  # An imported checkpoint has only indices.
        names = dataset_card.labels
    indices = {name.casefold(): index for index, name in enumerate(names)}
    indices |= {name: index for index, name in enumerate(names)}
    unknown_index = -2
    # The last entry maps the label -1 to itself.
    table = torch.tensor(
        [*(indices.get(n, indices.get(n.casefold(), unknown_index)) for n in dataset_card.labels), -1]
    )

    def convert(labels: torch.Tensor) -> torch.Tensor:
        if len(unknown := labels[table[labels] == unknown_index]):
            name = dataset_card.labels[unknown[0]]
            raise ValueError(f"{splits.name} has the label '{name}', which the model lacks")
        return table[labels]

    categories, dataset_categories = list(card.categories), list(dataset_card.categories)
    if categories and not (dataset_categories and set(dataset_categories) <= set(categories)):
        raise ValueError(f"{splits.name} does not have the categories that the model was trained on")
    for cloud in splits.test:
        cloud.y = convert(cloud.y)
        if "original" in cloud:
            cloud.original = OriginalCloud(cloud.original.pos, convert(cloud.original.target))
        if categories:
            cloud.category = torch.tensor([categories.index(dataset_categories[int(cloud.category)])])
    return splits
