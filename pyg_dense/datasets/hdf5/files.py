"""Finds a data set's HDF5 files, and assigns each cloud to one split."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from pyg_dense.datasets.description import (
    CloudSource,
    DatasetDescription,
    SkippedFile,
)
from pyg_dense.datasets.directories import SPLIT_NAMES
from pyg_dense.datasets.hdf5.arrays import POSITION_KEYS, Arrays
from pyg_dense.datasets.listing import Listing, read_lines

SUFFIXES = (".h5", ".hdf5")

# In order of precedence: `trainval` is for training, and `test_eval` for testing.
_SPLIT_PATTERNS = {
    "test": r"(?<![a-z])test|test(?![a-z])(?!.*train)",
    "train": r"train",
    "validation": r"(?<![a-z])e?val(id|idation|uation)?(?![a-z])",
}
_LIST_PREFIXES = {"train": "train", "validation": "val", "test": "test"}


def find_files(listing: Listing) -> list[Path]:
    """The HDF5 files, unless they are a by-product beside a data set of cloud files."""
    files = [path for path in listing.other_files if path.suffix.lower() in SUFFIXES]
    directories = {directory for path in files for directory in path.parents}
    if any(path.parent not in directories or path.suffix != ".txt" for path in listing.clouds):
        files = [path for path in files if len(path.parts) == 1 and _may_hold_clouds(listing.root / path)]
    if any(len(path.parts) == 1 for path in files):
        return [path for path in files if len(path.parts) == 1]
    parents = {
        Path(*(name for name in path.parent.parts if name.lower() not in SPLIT_NAMES)) for path in files
    }
    if len(parents) > 1:
        names = ", ".join(sorted(map(str, parents)))
        raise ValueError(f"{listing.root} has HDF5 files in several directories; give one of them: {names}")
    return files


def assign_splits(root: Path, files: list[Path]) -> tuple[dict[str, str], list[SkippedFile], bool]:
    """Each file's split, the files that have none, and whether the release's list files decided it."""
    directory, paths = files[0].parent, [file.as_posix() for file in files]
    listed = {
        (directory / line.replace("\\", "/").rpartition("/")[2]).as_posix(): split
        for split, prefix in _LIST_PREFIXES.items()
        for name in (f"{prefix}_files.txt", f"{prefix}_hdf5_file_list.txt")
        if (root / directory / name).is_file()
        for line in read_lines(root / directory / name)
    }
    splits = {path: listed[path] for path in paths if path in listed}
    is_listed, reason = bool(splits), "it is in no list file, and its name gives no split that lacks one"
    for path in paths:
        split = next(_match_splits(path), None)
        if path not in splits and split is not None and not (is_listed and split in listed.values()):
            splits[path] = split
    splits = splits or dict.fromkeys(paths, "train")
    skipped = [SkippedFile(path, reason) for path in paths if path not in splits]
    skipped += [
        SkippedFile(path, "it is in a list file, but missing") for path in listed if path not in paths
    ]
    return splits, skipped, is_listed and splits.keys() <= listed.keys()


def remove_duplicates(description: DatasetDescription, arrays: dict[str, Arrays]) -> None:
    """Keeps a cloud that is in several files only in the first: test, validation, then training files."""
    first_paths: dict[bytes, str] = {}
    unique: dict[str, list[CloudSource]] = {split: [] for split in description.splits}
    duplicates: dict[str, list[str]] = {}
    for split in ("test", "validation", "train"):
        for source in description.splits[split]:
            digest = hashlib.sha256(arrays[source.path]["pos"][source.row].numpy().tobytes()).digest()
            if first_paths.setdefault(digest, source.path) == source.path:
                unique[split].append(source)
            else:
                duplicates.setdefault(source.path, []).append(first_paths[digest])
    if description.splits["train"] and not unique["train"]:  # Deliberate, to check that a model can overfit.
        description.notices.append("Every training cloud is also held out, so the score is a training score")
        return
    description.splits = unique
    description.skipped += [
        SkippedFile(
            path,
            f"{len(others)} of its clouds are also in {', '.join(sorted(set(others)))}",
        )
        for path, others in duplicates.items()
    ]


def _may_hold_clouds(path: Path) -> bool:
    try:
        with h5py.File(path) as file:
            return any(key in file for key in POSITION_KEYS)
    except OSError:  # The damage is reported when the file is read.
        return True


def _match_splits(path: str) -> Iterator[str]:
    *directories, name = path.lower().split("/")
    yield from (SPLIT_NAMES[directory] for directory in directories if directory in SPLIT_NAMES)
    yield from (split for split, pattern in _SPLIT_PATTERNS.items() if re.search(pattern, name))
