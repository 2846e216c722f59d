"""Loads the data set that a run's options, or a resumed run's record, specify."""

from pyg_dense.config.literals import Published, TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import Options, parse_features
from pyg_dense.datasets import (
    DatasetDescription,
    Splits,
    load_described_splits,
    load_format1_splits,
    load_splits,
)
from pyg_dense.train.run_directory import RunRecord


def load_new_splits(
    options: Options, task: TaskName | None, published: Published | None, initial_card: ModelCard | None
) -> Splits:
    return load_splits(
        options.data,
        task,
        options.num_points,
        published,
        options.variant,
        options.label_column,
        up=options.up,
        initial_card=initial_card,
        validation_fraction=options.validation,
        exclude=[] if options.out is None else [options.out],
        scans=options.scans,
        features=parse_features(options.features),
        ignore_labels=options.ignore_label or (),
        merge_labels=options.merge_labels or (),
        voxel_size=options.voxel_size,
        crop_size=options.crop_size,
        feature_dropout=options.feature_dropout,
    )


def load_resumed_splits(
    options: Options,
    record: RunRecord,
    stored_card: ModelCard | None,
    task: TaskName | None,
    initial_card: ModelCard | None,
) -> Splits:
    """The files and splits that the run started with. ``stored_card`` is that of its model file, if any."""
    if record.format_version == 1:
        return load_format1_splits(
            options.data,
            stored_card,
            task,
            options.num_points,
            options.variant,
            options.label_column,
            options.up,
            options.validation,
        )
    if record.dataset is None:  # The script assembled its own splits from the loaded ones.
        return load_new_splits(options, task, None, initial_card)
    description = DatasetDescription.from_dict(record.dataset)
    if task not in (None, description.task):
        raise ValueError(f"the run was started for {description.task}, not {task}")
    description.require_unchanged(options.data)
    return load_described_splits(description, options.data)
