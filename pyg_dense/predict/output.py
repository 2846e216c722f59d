"""Names and writes the files of per-point predictions. No file is ever replaced."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.listing import WHOLE_DIRECTORY, list_predictions, mark_predictions
from pyg_dense.io.atomic import write_atomically
from pyg_dense.io.formats import CLOUD_SUFFIXES, write_ply
from pyg_dense.io.formats.las import LAS_SUFFIXES
from pyg_dense.io.formats.read import TABLE_SUFFIXES
from pyg_dense.plot import label_colors
from pyg_dense.tasks import create_task

_MAX_STEM_BYTES = 244  # File systems allow 255, and a counter and a suffix follow.
_COLUMN_NAMES = {"pos": "x y z", "normal": "nx ny nz", "label": "label"}


class InputFile(NamedTuple):
    """``relative_path`` is the file's name, or its path below the directory that was given."""

    path: Path
    relative_path: Path


class OutputLocation:
    """``out`` as a directory or, if it has a cloud suffix, as the one output file.

    Every output is recorded in its directory, so that no data set takes it for ground truth.

    Args:
        suffixes: Each input's output suffix in a directory.
        reuse_paths: Whether an input gets its first path even if an earlier output has it.
    """

    def __init__(self, out: Path, suffixes: Mapping[InputFile, str], reuse_paths: bool = False) -> None:
        self.out, self._reuse_paths = out, reuse_paths
        self.is_file = out.suffix.lower() in CLOUD_SUFFIXES and not out.is_dir()
        if self.is_file and len(suffixes) > 1:
            raise ValueError(
                f"--out {out} names one file, but there are {len(suffixes)} inputs; give a directory"
            )
        formats = [*_WRITERS, *LAS_SUFFIXES * any(suffix in LAS_SUFFIXES for suffix in suffixes.values())]
        if self.is_file and out.suffix.lower() not in formats:
            raise ValueError(f"--out {out}: predictions can be written as {' '.join(formats)}")
        self._inputs = {file.path.resolve() for file in suffixes}
        if out.exists() and not out.is_dir() and not (self.is_file and self._is_available(out)):
            raise FileExistsError(f"--out {out} exists, and predict replaces no file")
        self.paths = dict.fromkeys(suffixes, out) if self.is_file else self._assign_paths(suffixes)

    def prepare_path(self, file: InputFile) -> Path:
        """Creates the directories of the output of ``file``, and returns its path."""
        path = self.paths[file]
        if self.is_file:
            path.parent.mkdir(parents=True, exist_ok=True)
        else:
            for directory in (self.out / parent for parent in reversed(file.relative_path.parents)):
                if not directory.is_dir():
                    directory.mkdir(parents=True, exist_ok=True)
                    mark_predictions(directory, [WHOLE_DIRECTORY])
        if os.path.lexists(path):
            raise FileExistsError(f"{path} has appeared since the start, and predict replaces no file")
        mark_predictions(path.parent, [path.name])
        return path

    def _assign_paths(self, suffixes: Mapping[InputFile, str]) -> dict[InputFile, Path]:
        files_by_output, paths = defaultdict(list), {}
        for file, suffix in suffixes.items():
            stem = os.fsencode(file.relative_path.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
            stem = stem.removesuffix(".copc") or stem  # The copy has no COPC index.
            files_by_output[self.out / file.relative_path.parent / f"{stem}{suffix}"].append(file)
        for first, files in files_by_output.items():
            for position, file in enumerate(files, 1):
                # Each input has its own numbers, so that processes never choose the same path.
                candidates = (
                    first if number == 1 else first.with_stem(f"{first.stem}-{number}")
                    for number in count(position, len(files))
                )
                paths[file] = next(
                    path
                    for path in candidates
                    if (path == first or path not in files_by_output) and self._is_available(path)
                )
        return paths

    def _is_available(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        is_output = self._reuse_paths and path.name in list_predictions(path.parent)
        return is_output and path.resolve() not in self._inputs


def write_prediction(path: Path, cloud: Data, values: Tensor, card: ModelCard) -> None:
    """Writes ``cloud`` with the predicted labels or normals, in the format that the suffix names."""
    attributes = {key: cloud[key] for key in ("pos", "normal", "color", "face") if key in cloud}
    if create_task(card).has_labels:
        attributes["label"] = get_label_codes(card)[values]
        if "color" not in attributes:
            attributes["color"] = torch.from_numpy(label_colors(values))
    else:
        attributes["normal"] = values
    _WRITERS[path.suffix.lower()](path, attributes)


def get_label_codes(card: ModelCard) -> Tensor:
    """The integer that files hold for each output: its name if that is one, else its index. Then -1."""
    is_numbered = all(label.isdecimal() for label in card.labels)
    return torch.tensor([*(map(int, card.labels) if is_numbered else range(len(card.labels))), -1])


def _write_table(path: Path, attributes: dict[str, Tensor]) -> None:
    names, columns = [], []
    for key in (key for key in _COLUMN_NAMES if key in attributes):
        names += _COLUMN_NAMES[key].split()
        columns += list(attributes[key].reshape(len(attributes[key]), -1).numpy().T)
    buffer = io.BytesIO()
    table = np.rec.fromarrays(
        columns, dtype=[(name, column.dtype) for name, column in zip(names, columns, strict=True)]
    )
    if path.suffix.lower() == ".npy":
        np.save(buffer, table)
    elif path.suffix.lower() == ".npz":
        np.savez(buffer, table)
    elif path.suffix.lower() == ".pcd":
        from pypcd4 import PointCloud

        PointCloud.from_points(columns, names, [column.dtype for column in columns]).save(buffer)
    else:
        delimiter = "," if path.suffix.lower() == ".csv" else " "
        np.savetxt(buffer, table, "%s", delimiter, header=delimiter.join(names), comments="")
    write_atomically(path, buffer.getvalue())


_WRITERS: dict[str, Callable[[Path, dict[str, Tensor]], None]] = {
    ".ply": lambda path, attributes: write_ply(path, **attributes),
    **dict.fromkeys((*TABLE_SUFFIXES, ".npy", ".npz", ".pcd"), _write_table),
}
