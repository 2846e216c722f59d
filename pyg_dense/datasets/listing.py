"""Finds the clouds below a directory, and reads each with the files that belong to it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.datasets.description import SkippedFile
from pyg_dense.io.formats import CLOUD_SUFFIXES, read_cloud, read_labels
from pyg_dense.io.formats.cloud import normalize_color
from pyg_dense.io.formats.errors import wrap_read_errors

PREDICTION_MARKER = ".pyg_dense_predictions"  # Lists the outputs in its directory, one name a line.
WHOLE_DIRECTORY = "*"
CACHE_PREFIX = "pyg_dense-"

_RUN_FILES = {"run.json", "checkpoint.pt", "model.safetensors"}
_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}
_LABEL_SUFFIXES = (".seg", ".labels", ".label")
# In a directory that holds one cloud, the stems of each attribute's NPY file, in order of preference.
_ARRAY_STEMS = {
    "pos": ("coord", "coords", "coordinates", "points", "xyz", "pos", "positions"),
    "color": ("color", "colors", "rgb"),
    "normal": ("normal", "normals"),
    "y": ("segment", "segment20", "segments", "seg", "label", "labels", "semantic"),
}


@dataclass
class Listing:
    """Sorted paths relative to ``root``.

    Attributes:
        clouds: Files with a cloud suffix, and directories that hold one cloud as ``coord.npy`` and so on.
        other_files: The files that are neither clouds nor attributes of one.
        skipped: What is not data: our own outputs, hidden clouds, and directories that are listed twice.
    """

    root: Path
    clouds: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    empty_directories: list[Path] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)

    def skip(self, path: Path, reason: str) -> None:
        self.skipped.append(SkippedFile(path.relative_to(self.root).as_posix(), reason))


def list_directory(root: Path, exclude: Sequence[str | Path] = ()) -> Listing:
    """Walks ``root``, following symbolic links."""
    listing = Listing(root)
    if root.is_dir():
        _walk(root, listing, {Path(path).resolve() for path in exclude} - {root.resolve()}, {})
    attribute_files = {file for cloud in listing.clouds for file in list_cloud_files(root / cloud)}
    listing.other_files = sorted(file for file in listing.other_files if root / file not in attribute_files)
    listing.clouds.sort()
    return listing


def list_cloud_files(path: Path) -> list[Path]:
    """The files that ``read_annotated_cloud(path)`` reads."""
    if path.is_dir():
        return list(_find_array_files(path).values())
    label_file = find_label_file(path)
    return [path] if label_file is None else [path, label_file]


def find_label_file(path: Path) -> Path | None:
    candidates = [path.with_suffix(suffix) for suffix in _LABEL_SUFFIXES]
    candidates += [path.parent.parent / "points_label" / f"{path.stem}.seg"]  # ShapeNet
    candidates += [path.parent.parent / "labels" / f"{path.stem}.label"]  # KITTI
    return next((file for file in candidates if os.path.isfile(file)), None)


def read_annotated_cloud(path: Path, label_column: int | str | None = None, with_labels: bool = True) -> Data:
    """A file with the labels of its label file, or a directory of one array for each attribute."""
    if path.is_dir():
        attributes = _find_array_files(path)
        cloud = read_cloud(attributes.pop("pos", path / "coord.npy"))
    else:
        cloud, label_file = read_cloud(path, label_column=label_column), find_label_file(path)
        attributes = {} if label_file is None else {"y": label_file}
    for key, file in attributes.items():
        if key == "y" and not with_labels:
            continue
        values = _read_attribute(file, key)
        if len(values) != len(cloud.pos):
            attribute_name = "label" if key == "y" else key
            raise ValueError(
                f"it has {len(cloud.pos)} points, but its {attribute_name} file has {len(values)} rows"
            )
        if key == "y" and "withheld" in cloud:
            values = values.masked_fill(cloud.withheld, -1)
        cloud[key] = values
    return cloud


def mark_predictions(directory: Path, names: Iterable[str]) -> None:
    """Records that the files ``names``, or with ``WHOLE_DIRECTORY`` all files, are not ground truth."""
    with (directory / PREDICTION_MARKER).open("ab") as file:
        file.write(b"".join(os.fsencode(name) + b"\n" for name in names))


def list_predictions(directory: Path) -> set[str]:
    """The names that ``mark_predictions`` has recorded in ``directory``."""
    marker = directory / PREDICTION_MARKER
    return set(map(os.fsdecode, marker.read_bytes().splitlines())) if marker.is_file() else set()


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]


def _find_array_files(directory: Path) -> dict[str, Path]:
    """The file of each attribute, or none unless ``directory`` holds one cloud as several arrays."""
    files = {}
    for key, stems in _ARRAY_STEMS.items():
        if file := next(filter(os.path.isfile, (directory / f"{stem}.npy" for stem in stems)), None):
            files[key] = file
    return files if "pos" in files and (len(files) > 1 or files["pos"].stem == "coord") else {}


def _read_attribute(path: Path, key: str) -> Tensor:
    if key == "y":
        return read_labels(path)
    values = read_cloud(path).pos
    with wrap_read_errors(path):
        return (torch.from_numpy(normalize_color(values.numpy())) if key == "color" else values).float()


def _walk(directory: Path, listing: Listing, excluded: set[Path], visited: dict[Path, Path]) -> None:
    real_path, relative_path = directory.resolve(), directory.relative_to(listing.root)
    if directory.name.startswith(CACHE_PREFIX) and directory.parent.name == "processed":
        return
    if real_path in visited:
        return listing.skip(directory, f"it is the same directory as {visited[real_path]}")
    visited[real_path] = directory
    # Links come last, so that a directory is listed under its own name.
    entries = sorted(os.scandir(directory), key=lambda entry: (entry.is_symlink(), entry.name))
    names = {entry.name for entry in entries}
    if real_path in excluded:
        if not names & _RUN_FILES and any(directory.glob("[!.]*")):
            listing.skip(directory, "it is the output directory, or was excluded")
        return
    predictions = list_predictions(directory)
    if WHOLE_DIRECTORY in predictions:
        return listing.skip(directory, "`pyg-dense predict` made this directory, so it holds no ground truth")
    if names & _RUN_FILES and directory != listing.root:
        return listing.skip(directory, "it is a run directory")
    if _find_array_files(directory):
        listing.clouds.append(relative_path)
        listing.other_files += [relative_path / entry.name for entry in entries if entry.name[0] != "."]
        return
    if all(name.startswith(".") or name in _SYSTEM_NAMES for name in names):
        listing.empty_directories.append(relative_path)
    for entry in entries:
        path = directory / entry.name
        is_cloud = path.suffix.lower() in CLOUD_SUFFIXES and not entry.is_dir()
        if entry.name in _SYSTEM_NAMES or entry.name.startswith("._"):
            continue
        if entry.name.startswith("."):
            if is_cloud:
                listing.skip(path, "it is hidden")
        elif entry.is_dir():
            _walk(path, listing, excluded, visited)
        elif entry.name in predictions:
            listing.skip(path, "`pyg-dense predict` wrote it, so it holds no ground truth")
        else:
            (listing.clouds if is_cloud else listing.other_files).append(relative_path / entry.name)
