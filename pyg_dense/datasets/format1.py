"""The splits of format 1 runs, which stored no description: the rules by which they found their data."""

from dataclasses import replace
from pathlib import Path

from pyg_dense.config.literals import Axis, TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import parse_label_column
from pyg_dense.datasets import builtin, modelnet, scanobjectnn, shapenet
from pyg_dense.datasets.completion import complete_and_load
from pyg_dense.datasets.description import (
    CloudSource,
    DataOptions,
    DatasetDescription,
    group_by_split,
    join_names,
)
from pyg_dense.datasets.directories import get_split
from pyg_dense.datasets.hdf5.arrays import read_arrays
from pyg_dense.datasets.hdf5.layout import describe_arrays
from pyg_dense.datasets.listing import Listing, list_directory
from pyg_dense.datasets.splits import Splits
from pyg_dense.tasks import TASKS

_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")
_SUFFIXES = {".off", ".obj", ".stl", ".ply", ".pcd", ".las", ".laz", ".npy", ".xyz", ".txt", ".csv", ".pts"}


def load_format1_splits(
    path: str | Path | None,
    card: ModelCard | None,
    task: TaskName | None = None,
    num_points: int | None = None,
    variant: str | None = None,
    label_column: int | str | None = None,
    up: Axis | None = None,
    validation_fraction: float = 0.0,
) -> Splits:
    """The splits that a format 1 run with these settings had. ``card`` is that of its model file, if any."""
    if card is not None:
        task, num_points, up = card.task, card.preprocessing.num_points, card.preprocessing.up
    column = parse_label_column(label_column) if isinstance(label_column, str) else label_column
    options = DataOptions(task, num_points, None, variant, column, up, card, validation_fraction)
    if path is None:
        draft = builtin.describe_shapes(task or "classification")
    elif Path(path).is_dir():
        draft = _detect_layout(list_directory(Path(path).resolve()), options)
    else:
        raise FileNotFoundError(f"the run's data set {path} is missing; give its new path as --data")
    splits = complete_and_load(draft, options, is_format1=True)
    if card is not None and splits.card.labels != card.labels:
        changed = sorted(set(splits.card.labels) ^ set(card.labels)) or ["their order"]
        raise ValueError(
            f"the labels in {path} are not those that the run found: {join_names(changed)} changed"
        )
    return splits


def _detect_layout(listing: Listing, options: DataOptions) -> DatasetDescription:
    root = listing.root
    for raw_dir in (root, root / "raw"):
        if (raw_dir / shapenet.SPLIT_LISTS).is_dir():
            return shapenet.describe_release(root, shapenet.read_split_lists(raw_dir))
    return (
        scanobjectnn.describe_scanobjectnn(listing, options)
        or (modelnet.describe_meshes(listing, options) if modelnet.detect_version(root / "raw") else None)
        or _describe_hdf5(root, options)
        or modelnet.describe_resampled(listing, replace(options, variant=None))
        or _describe_files(listing, options)
    )


def _describe_hdf5(root: Path, options: DataOptions) -> DatasetDescription | None:
    """Every file was a release, whose split was a substring of its name. One could match twice."""
    files = {
        name: [file.name for file in sorted(root.glob(f"*{name}*.h5"))] for name in ("train", "val", "test")
    }
    if not files["test"]:
        return None
    arrays = {name: read_arrays(root / name) for names in files.values() for name in names}
    is_shapenet = options.task != "classification" and "point_label" in arrays[files["test"][0]]
    task: TaskName = "segmentation" if is_shapenet else "classification"
    description = describe_arrays(
        root, dict.fromkeys(arrays, "train"), arrays, task, is_shapenet, True, options.num_points
    )
    sources = description.get_sources()
    description.splits = group_by_split(
        ("test" if split == "test" else "train", source)
        for split, names in files.items()
        for name in names
        for source in sources
        if source.path == name
    )
    return description


def _describe_files(listing: Listing, options: DataOptions) -> DatasetDescription:
    """Directory names alone gave the task, and with a test split the validation split was trained on."""
    root = listing.root
    classes = {
        path: next((name for name in path.parts[:-1] if name.lower() not in _SPLIT_NAMES), None)
        for path in (file.relative_to(root) for file in sorted(root.rglob("*")))
        if path.suffix.lower() in _SUFFIXES
        and not any(name.startswith((".", "__")) for name in path.parts)
        and not path.stem.lower().startswith(("readme", "license"))
        and not _is_output(path, listing)
    }
    has_classes = len(set(classes.values()) - {None}) > 1 and options.label_column is None
    task = options.task or ("classification" if has_classes else "segmentation")
    is_per_point = TASKS[task].is_per_point
    splits = {
        path: get_split(path, _SPLIT_NAMES) for path in classes if is_per_point or classes[path] is not None
    }
    held_out = "test" if "test" in splits.values() else "validation"
    pairs = (
        (
            held_out if split == held_out else "train",
            CloudSource(path.as_posix(), None if is_per_point else classes[path]),
        )
        for path, split in splits.items()
    )
    return DatasetDescription(
        root.name, str(root), "files", task, group_by_split(pairs), label_column=options.label_column
    )


def _is_output(path: Path, listing: Listing) -> bool:
    """Format 1 did not mark its predictions, so their default directory is recognized by its name."""
    return path.parts[0] == "predictions" or any(path.is_relative_to(file.path) for file in listing.skipped)
