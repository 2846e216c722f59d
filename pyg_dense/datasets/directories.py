"""The layout of a user's own files, whose directories name splits and classes. docs/data.md shows it."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch_geometric.data import Data

from pyg_dense.config.literals import TaskName
from pyg_dense.datasets.description import (
    CloudSource,
    DataOptions,
    DatasetDescription,
    SkippedFile,
    group_by_split,
)
from pyg_dense.datasets.listing import Listing, find_label_file, read_annotated_cloud
from pyg_dense.io.formats.las import LAS_SUFFIXES
from pyg_dense.io.formats.read import TABLE_SUFFIXES, read_cloud, stream_las
from pyg_dense.tasks import TASKS

_SPLIT_STEMS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
}
_SPLIT_SUFFIXES = ("", *(gap + word for gap in ("", "_", "-", " ") for word in ("set", "data", "split")))
SPLIT_NAMES = {
    stem + suffix: split
    for split, stems in _SPLIT_STEMS.items()
    for stem in stems
    for suffix in _SPLIT_SUFFIXES
}

_NUM_PROBED_FILES = 15
_MAX_PROBED_LABELS = 50
_RESERVED_NAMES = {*SPLIT_NAMES, "runs", "predictions", "processed"}  # Without clouds, these are not classes.


class _Assignment(NamedTuple):
    split: str | None
    class_name: str | None


class _LabelProbe(NamedTuple):
    has_labels: bool
    may_have_labels: bool


def describe_files(listing: Listing, options: DataOptions) -> DatasetDescription:
    """The sources and the task. The labels and the held-out part follow once the files are read."""
    root = listing.root
    if not listing.clouds:
        skipped = "".join(f"; skipped {file.path}: {file.reason}" for file in listing.skipped[:1])
        raise ValueError(
            f"{root} is no data set that we know, and holds no point cloud or mesh files{skipped}"
        )
    tree = _DirectoryTree(listing)
    task = options.task or _infer_task(listing, tree, options)
    description = DatasetDescription(
        root.name, str(root), "files", task, {}, label_column=options.label_column
    )
    if TASKS[task].is_per_point:
        pairs = [(get_split(path), CloudSource(path.as_posix())) for path in listing.clouds]
    else:
        pairs = _assign_classes(listing, tree, description.skipped)
    description.splits = group_by_split(pairs)
    description.skipped += listing.skipped + list_unread_files(listing)
    return description


def get_split(path: Path, split_names: dict[str, str] = SPLIT_NAMES) -> str:
    """The split that the first directory with a split's name gives a relative path."""
    return next(
        (split_names[name.lower()] for name in path.parts[:-1] if name.lower() in split_names), "train"
    )


def list_unread_files(listing: Listing) -> list[SkippedFile]:
    return [
        SkippedFile(
            path.as_posix(),
            "it is not a cloud or an attribute of one"
            if (listing.root / path).exists()
            else "it is a broken link",
        )
        for path in listing.other_files
    ]


class _DirectoryTree:
    """Tells a split directory from a class that has a split's name, by its siblings and its children."""

    def __init__(self, listing: Listing) -> None:
        self.children: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._spellings: dict[str, str] = {}
        for parts in {tuple(name.casefold() for name in path.parts[:-1]) for path in listing.clouds}:
            for depth, name in enumerate(parts):
                self.children[parts[:depth]].add(name)

    def assign(self, directory: Path) -> _Assignment:
        split, class_name, parent = None, None, tuple[str, ...]()
        for name in directory.parts:
            key = name.casefold()
            if split is None and key in SPLIT_NAMES and (class_name or self._is_split(parent, key)):
                split = SPLIT_NAMES[key]
            elif class_name is None and split is None and self._count_splits(parent) > 1:
                break  # A directory beside `train` and `test` is not a class.
            elif class_name is None:
                class_name = self._spellings.setdefault(key, name)  # `Ball` and `ball` are one class.
            parent += (key,)
        return _Assignment(split, class_name)

    def _is_split(self, parent: tuple[str, ...], name: str) -> bool:
        classes = self.children[parent] - SPLIT_NAMES.keys()
        return not classes or self._count_splits(parent) > 1 or bool(self.children[(*parent, name)] & classes)

    def _count_splits(self, parent: tuple[str, ...]) -> int:
        """The number of splits whose directories below ``parent`` hold class directories."""
        names = self.children[parent] & SPLIT_NAMES.keys()
        return len({SPLIT_NAMES[name] for name in names if self.children[(*parent, name)]})


def _infer_task(listing: Listing, tree: _DirectoryTree, options: DataOptions) -> TaskName:
    """Labels that vary within the files take precedence over directory names."""
    class_names = {tree.assign(path.parent).class_name for path in listing.clouds} - {None}
    if len(class_names) < 2 or options.label_column is not None:
        return "segmentation"
    probes = []
    for path in listing.clouds[:: max(len(listing.clouds) // _NUM_PROBED_FILES, 1)]:
        with contextlib.suppress(ValueError):  # It is named when the files are read.
            probes.append(_probe_labels(listing.root / path))
    majority = max(len(probes), 1) / 2
    if sum(probe.has_labels for probe in probes) >= majority:
        return "segmentation"
    if sum(probe.may_have_labels for probe in probes) >= majority:
        raise ValueError(
            f"the last column of the files in {listing.root} may be point labels: pass --label-column -1 "
            "if it is, or --task classification if the directories are the classes"
        )
    return "classification"


def _probe_labels(path: Path) -> _LabelProbe:
    """Of a LAS file, which may be too large to read whole, only the first chunk is inspected."""
    is_streamed = path.suffix.lower() in LAS_SUFFIXES and not find_label_file(path)
    cloud = next(stream_las(path)) if is_streamed else read_annotated_cloud(path)
    if cloud.y is not None:
        return _LabelProbe(len(cloud.y[cloud.y >= 0].unique()) > 1, False)
    is_table = path.suffix.lower() in (*TABLE_SUFFIXES, ".npy")
    return _LabelProbe(False, is_table and _may_end_with_labels(path, cloud))


def _may_end_with_labels(path: Path, cloud: Data) -> bool:
    """Whether the last column has a few distinct integers, and is no attribute of ``cloud``."""
    try:
        column = read_cloud(path, label_column=-1).y
    except ValueError:
        return False
    attributes = [*cloud.to_dict().values(), *([(cloud.color * 255).round()] if "color" in cloud else [])]
    is_assigned = (torch.column_stack(attributes) == column[:, None]).all(0).any()
    return not is_assigned and 1 < len(column.unique()) <= min(_MAX_PROBED_LABELS, len(column) // 4)


def _assign_classes(
    listing: Listing, tree: _DirectoryTree, skipped: list[SkippedFile]
) -> list[tuple[str, CloudSource]]:
    pairs = []
    for path in listing.clouds:
        split, class_name = tree.assign(path.parent)
        if class_name is None:
            skipped.append(SkippedFile(path.as_posix(), "it is not in a directory that names its class"))
        elif split is None and SPLIT_NAMES.get(class_name.casefold()) == "test":
            raise ValueError(
                f"{listing.root / path.parent} could be a class or a split: "
                "rename it, or put its files in a directory for each class"
            )
        else:
            pairs.append((split or "train", CloudSource(path.as_posix(), class_name)))
    class_names = {source.group for _, source in pairs}
    for directory in listing.empty_directories + [path.parent for path in listing.other_files]:
        class_name = tree.assign(directory).class_name
        if class_name and class_name not in class_names and class_name.casefold() not in _RESERVED_NAMES:
            raise ValueError(
                f"the class directory {listing.root / directory} has no usable file. "
                "If it is not a class, move it away or start its name with a dot"
            )
    return pairs
