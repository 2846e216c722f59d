"""Completes a draft description from the clouds themselves: labels, held-out splits and fingerprints."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch_geometric.data import Data

from pyg_dense.config.literals import TaskName
from pyg_dense.config.model_card import PreprocessingConfig
from pyg_dense.datasets import builtin
from pyg_dense.datasets.description import (
    DataOptions,
    DatasetDescription,
    compute_fingerprint,
    join_names,
)
from pyg_dense.datasets.listing import list_cloud_files
from pyg_dense.datasets.loading import PROTOCOL_LOADERS, Loader, create_loader, load_with_loader
from pyg_dense.datasets.scans.loader import (
    MIN_FILES_TO_HOLD_OUT,
    ScanLoader,
)
from pyg_dense.datasets.splits import Splits, select_held_out
from pyg_dense.tasks import TASKS

HELD_OUT_FRACTION = 0.2
_MIN_ORIENTATION = 0.7  # The resampled ModelNet's normals measure above 0.9, and its meshes' about 0.4.


def complete_and_load(draft: DatasetDescription, options: DataOptions, is_format1: bool = False) -> Splits:
    """Completes ``draft`` in place, reading each cloud once, and returns its splits."""
    _resolve_preprocessing(draft, options)
    _resolve_task(draft, options.task or draft.task)
    splits = draft.splits
    if splits["validation"] and not splits["test"]:
        splits["test"], splits["validation"], draft.held_out = splits["validation"], [], "validation"
    if options.is_evaluation:
        draft.splits = splits = {"train": [], "validation": [], "test": splits["test"] or splits["train"]}
    _check_options(draft, options)
    draft.label_mapping = options.label_mapping
    if options.is_evaluation and options.card:
        draft.scan, draft.label_names = options.card.scan, options.card.label_names
    loader = create_loader(draft)
    if loader is not None:
        _scan_user_clouds(draft, loader, options, is_format1)
    if not options.is_evaluation:
        _hold_out(draft, options, None if is_format1 else loader)
        if isinstance(loader, ScanLoader):
            loader.complete_description(options)
    _add_fingerprints(draft, with_hash=loader is not None or draft.layout == "hdf5-release")
    if copies := draft.find_trained_copies(draft):
        draft.notices.append(f"Held-out files that are copies of training files: {join_names(copies, 5)}")
    data = load_with_loader(draft, loader)
    if not TASKS[draft.task].has_labels and not (draft.signed_normals or is_format1):
        draft.signed_normals = data.card.signed_normals = _has_reliable_signs(data.train or data.test)
    if not options.is_evaluation and (untrained := _find_untrained_labels(data, loader)):
        unit = "point" if TASKS[draft.task].is_per_point else "cloud"
        draft.notices.append(f"No training {unit} has the label {join_names(untrained)}")
    return data


def _add_fingerprints(draft: DatasetDescription, with_hash: bool) -> None:
    """Published shapes take gigabytes, so they are fingerprinted without a hash."""
    root = draft.get_path()
    for path in dict.fromkeys(source.path for source in draft.get_sources() if draft.root):
        for file in list_cloud_files(root / path):
            if file.is_relative_to(root):
                draft.fingerprints[file.relative_to(root).as_posix()] = compute_fingerprint(file, with_hash)


def _find_untrained_labels(data: Splits, loader: Loader | None) -> list[str]:
    """The labels that occur in the data, but in no training cloud."""
    labels = data.card.labels

    def collect_labels(clouds: Sequence[Data]) -> set[str]:
        indices = torch.cat([cloud.y.unique() for cloud in clouds]).tolist() if labels else []
        return {labels[index] for index in indices if index >= 0}

    trained = loader.list_training_labels() if isinstance(loader, ScanLoader) else collect_labels(data.train)
    # A release numbers all its labels, also in a subset that lacks some.
    present = collect_labels(data.test) if loader is None or not loader.has_point_labels else set(labels)
    return [name for name in labels if name in present - trained]


def _check_options(draft: DatasetDescription, options: DataOptions) -> None:
    task, features = TASKS[draft.task], draft.preprocessing.features
    is_published = draft.layout in PROTOCOL_LOADERS
    if options.label_mapping and (is_published or not (task.is_per_point and task.has_labels)):
        raise ValueError(
            f"--ignore-label and --merge-labels apply to point labels in your own files, not to {draft.name}"
        )
    if task.target_key in features:
        raise ValueError(f"the feature '{task.target_key}' is the target of the task {task.name}")
    if "extent" in features and is_published:
        raise ValueError(f"the shapes of {draft.name} are normalized, so they lack the feature 'extent'")


def _resolve_preprocessing(draft: DatasetDescription, options: DataOptions) -> None:
    model = options.card.preprocessing if options.card else None
    files_up = options.up or draft.layout_up or (model.default_input_up if model else "z")
    config = replace(model) if model and options.is_evaluation else PreprocessingConfig()
    if draft.layout in ("modelnet", "shapenet", "built-in", "hdf5-release"):
        # The protocol fixes the sampler.
        config.sampler = draft.preprocessing.sampler
    if draft.layout == "hdf5-release":
        config.num_points = draft.preprocessing.num_points
    else:
        default = builtin.NUM_POINTS if draft.root is None else TASKS[draft.task].default_num_points
        config.num_points = options.num_points or default
    config.up = model.up if model else files_up
    config.input_up = None if files_up == config.up else files_up
    features = model.features if model and options.features is None else options.features
    config.features = list(features or [])
    if draft.layout == "scans":
        config.up, config.input_up = "z", None if files_up == "z" else files_up
    draft.preprocessing = config


def _resolve_task(draft: DatasetDescription, task: TaskName) -> None:
    """A published data set has one set of labels, and may have normals too."""
    if not TASKS[task].has_labels:
        draft.task, draft.labels, draft.categories = task, [], {}
    elif task != draft.task:
        raise ValueError(f"{draft.name} has no targets for {task}; it is data for {draft.task}")


def _scan_user_clouds(
    draft: DatasetDescription, loader: Loader, options: DataOptions, is_format1: bool
) -> None:
    """Drops the unusable sources, and collects the labels of the others."""
    groups = {source.group for source in draft.get_sources()}
    for split, sources in draft.splits.items():
        draft.splits[split] = loader.scan(sources, is_held_out=split != "train")
    sources = draft.get_sources()
    if not sources:
        reason = draft.list_skipped()[0] if draft.skipped else "it is empty"
        hint = (
            ""
            if options.task or not loader.has_point_labels
            else ". Classification needs a directory for each of two or more classes"
        )
        raise ValueError(f"{draft.root} holds no file that is usable for {draft.task}: {reason}{hint}")
    if loader.has_point_labels:
        _collect_point_labels(draft, loader)
        if is_format1 and options.card:  # Its labels were those that survived the sampling.
            draft.ignored_labels = [name for name in draft.labels if name not in options.card.labels]
            draft.labels = [name for name in draft.labels if name in options.card.labels]
    elif loader.task.has_labels:
        usable = {source.group for source in sources}
        if (unusable := sorted(map(str, groups - usable))) and not is_format1:
            reason = next((line for line in draft.list_skipped() if f"{unusable[0]}/" in line), "")
            raise ValueError(f"the class '{unusable[0]}' in {draft.root} has no usable file. {reason}")
        draft.labels = draft.labels or sorted(map(str, usable))
        untrained = sorted(map(str, usable - {source.group for source in draft.splits["train"]}))
        if untrained and draft.splits["train"] and not is_format1:
            raise ValueError(
                f"{draft.root} has held-out clouds but no training clouds of {join_names(untrained)}"
            )
    if len(draft.labels) == 1 and not options.is_evaluation:
        raise ValueError(
            f"{draft.task} needs at least two labels, but {draft.root} has only '{draft.labels[0]}'"
        )


def _collect_point_labels(draft: DatasetDescription, loader: Loader) -> None:
    entries = {
        (source.group or "", code, name)
        for source in draft.get_sources()
        for code, name in loader.point_labels[source].items()
    }
    for index, (category, _, name) in enumerate(sorted(entries)):
        draft.labels.append(name)
        if category:
            draft.categories.setdefault(category, []).append(index)
    draft.restrict_parts = bool(draft.categories)  # As `predict` does.


def _hold_out(draft: DatasetDescription, options: DataOptions, loader: Loader | None) -> None:
    """Moves a seeded part of the training split to each split that is needed and empty."""
    splits = draft.splits
    if not splits["train"]:
        raise ValueError(f"{draft.root} has no training clouds, only held-out ones")
    if not splits["test"]:
        draft.held_out = "validation"
    for split, fraction in (("test", HELD_OUT_FRACTION), ("validation", options.validation_fraction)):
        if fraction and not splits[split]:
            sources, labels = splits["train"], None
            if isinstance(loader, ScanLoader) and len(sources) < MIN_FILES_TO_HOLD_OUT:
                loader.hold_out_strips(split, fraction)
                continue
            if loader is not None and loader.has_point_labels:
                labels = [loader.point_labels[source].values() for source in sources]
            held_out = select_held_out([source.group for source in sources], fraction, labels)
            splits[split] = [sources[index] for index in sorted(held_out)]
            splits["train"] = [source for index, source in enumerate(sources) if index not in held_out]


def _has_reliable_signs(clouds: Sequence[Data]) -> bool:
    """Whether the normals point outwards at each cloud's extreme points, where outwards is unambiguous."""
    directions = torch.randn(256, 3, generator=torch.Generator().manual_seed(0))
    directions = directions / directions.norm(dim=1, keepdim=True)
    orientations = []
    for cloud in clouds[:: max(len(clouds) // 256, 1)]:
        cosine = (cloud.normal[(cloud.pos @ directions.t()).argmax(0)] * directions).sum(1)
        weighted = cosine**3  # On a thin part's rim the cosine is near zero, and its sign is arbitrary.
        orientations.append(weighted.sum() / weighted.abs().sum().clamp(min=1e-12))
    return bool(torch.stack(orientations).mean().abs() >= _MIN_ORIENTATION)
