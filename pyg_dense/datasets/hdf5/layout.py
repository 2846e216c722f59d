"""Infers the task and the labels of HDF5 files, and whether they are a published release."""

from pathlib import Path

import torch
from torch import Tensor

from pyg_dense.config.literals import TaskName
from pyg_dense.config.model_card import Sampler
from pyg_dense.datasets import modelnet, shapenet
from pyg_dense.datasets.description import (
    CloudSource,
    DataOptions,
    DatasetDescription,
    SkippedFile,
    group_by_split,
)
from pyg_dense.datasets.hdf5.arrays import Arrays, read_arrays
from pyg_dense.datasets.hdf5.files import SUFFIXES, assign_splits, find_files, remove_duplicates
from pyg_dense.datasets.listing import Listing, read_lines
from pyg_dense.io.formats import CLOUD_SUFFIXES
from pyg_dense.ops.backend import set_backend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.search import search_self_knn
from pyg_dense.tasks import TASKS

_MAX_CLASSES = 100_000


def describe_hdf5(listing: Listing, options: DataOptions) -> DatasetDescription | None:
    """A release if the clouds are as the papers' loaders expect them; else a user's own data."""
    root, files = listing.root, find_files(listing)
    if not files:
        return None
    splits, skipped, is_listed = assign_splits(root, files)
    arrays = {path: read_arrays(root / path) for path in splits}
    keys = set.intersection(*(set(file_arrays) for file_arrays in arrays.values()))
    tasks: dict[TaskName, str] = {
        "segmentation": "point_label",
        "classification": "cloud_label",
        "normals": "normal",
    }
    task = options.task or next((task for task, key in tasks.items() if key in keys), "classification")
    for path, file_arrays in arrays.items():
        if tasks[task] not in file_arrays:
            raise ValueError(f"{root / path} has no targets for {task}")
    is_shapenet = _has_shapenet_parts(list(arrays.values()), options) and tasks[task] != "cloud_label"
    is_normalized = all(_is_normalized(file_arrays["pos"]) for file_arrays in arrays.values())
    if is_shapenet:  # The papers' protocol trains on the validation split too.
        splits = {path: "test" if split == "test" else "train" for path, split in splits.items()}
    is_release = is_shapenet or (is_normalized and tasks[task] != "point_label")
    description = describe_arrays(root, splits, arrays, task, is_shapenet, is_release, options.num_points)
    description.needs_normalization = is_release and not is_normalized
    description.skipped += listing.skipped + skipped
    description.skipped += [
        SkippedFile(path.as_posix(), f"the data set is the HDF5 files in {root / files[0].parent}")
        for path in listing.clouds + listing.other_files
        if path not in files and path.suffix.lower() in {*CLOUD_SUFFIXES, *SUFFIXES} - {".txt"}
    ]
    if not is_listed:
        remove_duplicates(description, arrays)
    return description


def describe_arrays(
    root: Path,
    splits: dict[str, str],
    arrays: dict[str, Arrays],
    task: TaskName,
    is_shapenet: bool,
    is_release: bool,
    num_points: int | None,
    class_names: list[str] | None = None,
) -> DatasetDescription:
    """The description of the files in ``splits``, with a source for each row."""
    directory = (root / next(iter(splits))).parent
    description = DatasetDescription(root.name, str(root), "hdf5-release" if is_release else "hdf5", task, {})
    has_classes = all("cloud_label" in file_arrays for file_arrays in arrays.values())
    groups: list[str] = []
    if is_shapenet:
        groups, description.labels = list(shapenet.CATEGORIES), shapenet.PART_NAMES
        description.categories = shapenet.CATEGORIES
    elif has_classes and (is_release or not TASKS[task].is_per_point):
        count = max(int(file_arrays["cloud_label"].max()) for file_arrays in arrays.values()) + 1
        groups = description.labels = class_names or _read_class_names(root, directory, count)
    pairs = []
    for path, split in splits.items():
        labels = arrays[path]["cloud_label"][:, 0].tolist() if groups else [0] * len(arrays[path]["pos"])
        for row, label in enumerate(labels):
            if label < 0:
                description.skipped.append(SkippedFile(f"{path}[{row}]", "its label is negative"))
            else:
                pairs.append((split, CloudSource(path, groups[label] if groups else None, row)))
    description.splits = group_by_split(pairs)
    # The papers' release of ModelNet, which has these index files, was rotated to y up.
    if is_shapenet or any(directory.glob("*id2file.json")):
        description.layout_up = "y"
    elif modelnet.is_release(groups):
        description.layout_up = "z"
    pos = next(iter(arrays.values()))["pos"][:32, : num_points or (2048 if is_shapenet else 1024)]
    if is_release:
        description.preprocessing.num_points, description.preprocessing.sampler = (
            pos.size(1),
            _detect_sampler(pos),
        )
    return description


def _has_shapenet_parts(files: list[Arrays], options: DataOptions) -> bool:
    """Whether every ``pid`` is a part of the category that ``label`` names."""
    if not all({"point_label", "cloud_label"} <= arrays.keys() for arrays in files):
        return False
    owners = torch.tensor([index for index, parts in enumerate(shapenet.CATEGORIES.values()) for _ in parts])
    for arrays in files:
        parts = arrays["point_label"]
        if (
            not 0 <= parts.min() <= parts.max() < len(owners)
            or (owners[parts] != arrays["cloud_label"]).any()
        ):
            return False
    # A user's own few parts under label 0 look like airplanes.
    is_shapenet_model = options.card is not None and options.card.categories == shapenet.CATEGORIES
    return (is_shapenet_model and options.is_evaluation) or any(
        arrays["cloud_label"].any() for arrays in files
    )


def _is_normalized(pos: Tensor) -> bool:
    """Whether the clouds fill the unit ball, and their first points are a sample of the whole."""
    radius, center, half = pos.norm(dim=2).amax(1), pos.mean(1), pos[:, : (pos.size(1) + 1) // 2]
    tolerance = 0.03 + 2 * pos.size(1) ** -0.5
    is_shuffled = (half.mean(1) - center).norm(dim=1).median() < tolerance
    return bool(
        radius.max() < 1.02
        and radius.median() > 0.95
        and center.norm(dim=1).median() < tolerance
        and is_shuffled
    )


def _detect_sampler(pos: Tensor) -> Sampler:
    with set_backend("auto"):
        table = search_self_knn(pos.flatten(0, 1), Clouds.from_sizes([pos.size(1)] * len(pos)), 1, loop=False)
    assert table.distance is not None
    spacing = table.distance.sqrt().view(len(pos), -1)
    # The spacing of random points varies by half its mean, that of farthest points by a sixth.
    return "farthest" if (spacing.std(1) / spacing.mean(1)).median() < 0.35 else "random"


def _read_class_names(root: Path, directory: Path, count: int) -> list[str]:
    file = next(
        (path for path in (directory / "shape_names.txt", root / "shape_names.txt") if path.is_file()), None
    )
    if file is None and count > _MAX_CLASSES:
        raise ValueError(f"'label' in {directory} reaches {count - 1}; number the classes from 0")
    names = [str(index) for index in range(count)] if file is None else read_lines(file)
    if len(names) < count:
        raise ValueError(f"{file} names {len(names)} classes, but 'label' reaches {count - 1}")
    return names
