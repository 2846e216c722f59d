"""Reads the arrays of HDF5 files as clouds."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, Dataset

from pyg_dense.datasets.description import (
    CloudSource,
    DatasetDescription,
)
from pyg_dense.io.formats.cloud import is_integer_valued
from pyg_dense.ops.clouds import Clouds
from pyg_dense.transforms import NormalizeUnitBall

Arrays = dict[str, Tensor]  # `pos`, and any of `normal`, `point_label` [M, N] and `cloud_label` [M, 1].

POSITION_KEYS = ("data", "xyz", "points", "pos")
# Of two with the same shape, the later takes precedence.
_LABEL_KEYS = ("labels", "label", "label_seg", "seg", "pid")


class HDF5Clouds(Dataset):
    """The first ``num_points`` points of each cloud in HDF5 files with ``data`` and ``label``.

    With ``pid``, ``y`` holds those parts and ``category`` the label. ``normal`` is kept. The releases are
    normalized already, and the papers leave them as they are.
    """

    def __init__(
        self, files: Sequence[str | Path], num_points: int = 1024, transform: Callable | None = None
    ) -> None:
        super().__init__(transform=transform)
        parts = [_rename_to_data_keys(read_arrays(Path(file), num_points)) for file in files]
        if len({tuple((key, value.shape[1:]) for key, value in part.items()) for part in parts}) != 1:
            raise ValueError(
                f"expected HDF5 files with the same arrays and point count, but got {list(files)}"
            )
        self.arrays = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    def len(self) -> int:
        return len(self.arrays["pos"])

    def get(self, idx: int) -> Data:
        return Data(**{key: array[idx] for key, array in self.arrays.items()})


def read_arrays(path: Path, num_points: int | None = None) -> Arrays:
    """The first ``num_points`` points of each cloud. Float64 positions stay float64."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        with h5py.File(path) as file:
            arrays = _read_known_arrays(file, num_points)
    except OSError as error:
        raise ValueError(f"{path} is truncated or is not an HDF5 file") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def normalize_clouds(pos: Tensor) -> Tensor:
    """``[M, N, 3]``, each cloud in the unit ball."""
    packed = Data(pos=pos.flatten(0, 1), clouds=Clouds.from_sizes([pos.size(1)] * pos.size(0)))
    return NormalizeUnitBall(torch.float32)(packed).pos.view(pos.shape)


def load_release(description: DatasetDescription, sources: Sequence[CloudSource]) -> list[Data]:
    """The papers' protocol: the first points of each cloud."""
    clouds: dict[CloudSource, Data] = {}
    for path, file_sources in groupby(sorted(sources, key=lambda s: s.path), lambda s: s.path):
        arrays = read_arrays(description.get_path(path), description.preprocessing.num_points)
        if description.needs_normalization:
            arrays["pos"] = normalize_clouds(arrays["pos"])
        arrays = _rename_to_data_keys(arrays)
        clouds |= {source: _get_row(arrays, source) for source in file_sources}
    return [clouds[source] for source in sources]


def create_row_reader(description: DatasetDescription) -> Callable[[CloudSource], Data]:
    """Reads a user's raw clouds, keeping the last file in memory."""
    cache: dict[str, Arrays] = {}

    def read_row(source: CloudSource) -> Data:
        if source.path not in cache:
            arrays = read_arrays(description.get_path(source.path))
            arrays.pop("cloud_label", None)
            cache.clear()
            cache[source.path] = {
                "y" if key == "point_label" else key: array for key, array in arrays.items()
            }
        return _get_row(cache[source.path], source)

    return read_row


def _get_row(arrays: Arrays, source: CloudSource) -> Data:
    if source.row is None or source.row >= len(arrays["pos"]):
        raise ValueError(f"{source.path} has no cloud {source.row}")
    return Data(**{key: array[source.row] for key, array in arrays.items()})


def _rename_to_data_keys(arrays: Arrays) -> Arrays:
    names = {"point_label": "y", "cloud_label": "category" if "point_label" in arrays else "y"}
    return {names.get(key, key): array.float() if key == "pos" else array for key, array in arrays.items()}


def _read_known_arrays(file: h5py.File, num_points: int | None) -> dict[str, np.ndarray]:
    pos = next((file[key] for key in POSITION_KEYS if key in file), None)
    if pos is None or pos.ndim != 3 or pos.shape[2] < 3 or 0 in pos.shape:
        raise ValueError("it must hold 'data' or 'xyz' of shape [clouds, points, 3]")
    num_clouds, size = pos.shape[:2]
    if size == 3 < pos.shape[2]:
        raise ValueError(f"its points are {list(pos.shape)}; transpose them to [clouds, points, 3]")
    arrays = {"pos": pos[:, :num_points, :3].astype(np.promote_types(pos.dtype, np.float32))}
    for key in _LABEL_KEYS:
        if key in file:
            if not is_integer_valued(labels := file[key][:]):
                raise ValueError(f"'{key}' must hold integers")
            labels = np.nan_to_num(labels, nan=-1).astype(np.int64)
            if labels.shape[:1] != (num_clouds,) or labels.size not in (num_clouds, num_clouds * size):
                raise ValueError(
                    f"'{key}' is {list(labels.shape)}, not [{num_clouds}] or [{num_clouds}, {size}]"
                )
            name = "cloud_label" if labels.size == num_clouds else "point_label"
            arrays[name] = labels.reshape(num_clouds, -1)[:, :num_points]
    if (normal := file.get("normal", file.get("normals"))) is not None:
        if normal.shape != (num_clouds, size, 3):
            raise ValueError(f"'normal' must have the shape [{num_clouds}, {size}, 3]")
        arrays["normal"] = normal[:, :num_points].astype(np.float32)
    return arrays
