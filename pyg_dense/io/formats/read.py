"""Reading a cloud file or a label file into tensors."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.io.formats.arrays import read_npy, read_npz
from pyg_dense.io.formats.cloud import Cloud, LabelColumn
from pyg_dense.io.formats.e57 import read_e57
from pyg_dense.io.formats.errors import ContentError, check_point_count, wrap_read_errors
from pyg_dense.io.formats.faces import is_surface
from pyg_dense.io.formats.glb import read_glb
from pyg_dense.io.formats.kitti import read_kitti
from pyg_dense.io.formats.labels import read_label_array
from pyg_dense.io.formats.las import read_las, read_las_chunks
from pyg_dense.io.formats.obj import read_obj
from pyg_dense.io.formats.off import read_off
from pyg_dense.io.formats.pcd import read_pcd
from pyg_dense.io.formats.ply import read_ply
from pyg_dense.io.formats.stl import read_stl
from pyg_dense.io.formats.table import read_table

TABLE_SUFFIXES = (".xyz", ".txt", ".csv", ".pts", ".asc")
MESH_READERS: dict[str, Callable[[Path], Cloud]] = {
    ".off": read_off,
    ".obj": read_obj,
    ".stl": read_stl,
    ".glb": read_glb,
}
COLUMN_READERS: dict[str, Callable[[Path, LabelColumn], Cloud]] = {
    ".ply": read_ply,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    ".e57": read_e57,
    ".bin": read_kitti,
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys(TABLE_SUFFIXES, read_table),
}
CLOUD_SUFFIXES = frozenset(MESH_READERS) | frozenset(COLUMN_READERS)
DTYPES = {
    "pos": np.float64,
    "normal": np.float32,
    "color": np.float32,
    "face": np.int64,
    "y": np.int64,
    "intensity": np.float32,
    "return_numbers": np.int64,
    "withheld": np.bool_,
}


def read_cloud(path: str | Path, *, label_column: int | str | None = None) -> Data:
    """Read every point of a file, in file order. The suffix, in any case, selects the format.

    Args:
        path: A file whose suffix is in `CLOUD_SUFFIXES`.
        label_column: The column or field with the labels, by name or by index (from 0, or negative
            from the end). By default, one with a name such as `label` or `class`, if any.

    Returns:
        `pos` [N, 3] in float64 and, where the file has them: `normal` [N, 3], `color` [N, 3] (0..1) and
        `intensity` [N] in float32; triangles `face` [3, F], `return_numbers` [N, 2] and labels `y` [N]
        in int64; and `withheld` [N] if any point has that flag. A missing or withheld label is -1.

    Raises:
        CloudFileError: The file is missing, damaged, too large or ambiguous.
    """
    path = Path(path)
    with wrap_read_errors(path):
        cloud = _parse_cloud(path, label_column)
        check_point_count(len(cloud.pos))
        if cloud.face is not None and not is_surface(cloud.face, len(cloud.pos)):
            cloud.face = None
        return _convert_to_data(cloud)


def stream_las(path: Path, label_column: LabelColumn = None) -> Iterator[Data]:
    """What `read_cloud` gives for a LAS or LAZ file, in chunks, and with a higher limit on its size."""
    with wrap_read_errors(path, is_streamed=True):
        yield from map(_convert_to_data, read_las_chunks(path, label_column))


def read_labels(path: str | Path) -> Tensor:
    """Read labels [N] in int64 from text with one integer a line, a `.npy` array or a binary `.label` file.

    A missing label, such as NaN, is -1.
    """
    path = Path(path)
    with wrap_read_errors(path):
        return _copy_to_tensor(read_label_array(path), np.int64)


def _parse_cloud(path: Path, label_column: LabelColumn) -> Cloud:
    suffix = path.suffix.lower()
    if suffix in COLUMN_READERS:
        return COLUMN_READERS[suffix](path, label_column)
    if suffix not in MESH_READERS:
        raise ContentError(f"unknown file type {suffix!r}; supported are {' '.join(sorted(CLOUD_SUFFIXES))}")
    if label_column is not None:
        raise ContentError(f"{suffix} files have no labels, so no label column {label_column!r}")
    return MESH_READERS[suffix](path)


def _convert_to_data(cloud: Cloud) -> Data:
    arrays = {key: array for key, array in vars(cloud).items() if array is not None}
    return Data(**{key: _copy_to_tensor(array, DTYPES[key]) for key, array in arrays.items()})


def _copy_to_tensor(array: np.ndarray, dtype: type) -> Tensor:
    # Always a copy: parsers return read-only or strided views of a whole file.
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))
