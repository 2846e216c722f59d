"""NumPy's NPY and NPZ files."""

import math
import zipfile
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn, normalize_color
from pyg_dense.io.formats.columns import (
    AXES,
    LABEL,
    convert_named_columns,
    find_columns,
    match_names,
    select_labels,
)
from pyg_dense.io.formats.errors import ContentError, check_body_size, check_decompressed_size
from pyg_dense.io.formats.faces import RaggedArray, triangulate_polygons
from pyg_dense.io.formats.unnamed_columns import convert_unnamed_columns

POSITION_KEYS = "pos|positions?|points?|xyz|coords?|coordinates|vertices|verts|pointcloud|pc|data"


class PickledArrayError(ContentError):
    """An array has the dtype `object`."""


def load_array(raw: bytes) -> np.ndarray:
    """Unlike `np.load`, validate the declared size before allocating."""
    stream = BytesIO(raw)
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise PickledArrayError("contains pickled Python objects, which are never loaded")
    check_body_size(math.prod(shape) * dtype.itemsize, stream.read())
    return np.load(BytesIO(raw), allow_pickle=False)


def read_npy(path: Path, label_column: LabelColumn) -> Cloud:
    return _convert_array(load_array(path.read_bytes()), label_column)


def read_npz(path: Path, label_column: LabelColumn) -> Cloud:
    arrays = _load_archive(path)
    if len(arrays) == 1:
        return _convert_array(arrays.popitem()[1], label_column)
    position_key = _find_key(arrays, POSITION_KEYS)
    columns = {
        key: array.ravel() for key, array in arrays.items() if max(array.shape, default=0) == array.size > 1
    }
    if position_key is None:
        if len(find_columns(list(columns), AXES)) < 3:
            raise ContentError(f"no array of points among {', '.join(arrays)}; name it 'points'")
        row_count = max(map(len, columns.values()), default=0)
        columns = {key: column for key, column in columns.items() if len(column) == row_count}
        return convert_named_columns(list(columns), list(columns.values()), label_column)

    is_index = isinstance(label_column, int)
    cloud = _convert_array(arrays[position_key], label_column if is_index else None)
    point_count = len(cloud.pos)

    def get_attribute(pattern: str, *shapes: tuple[int, ...]) -> np.ndarray | None:
        if (key := _find_key(arrays, pattern)) is None:
            return None
        array = arrays[key].squeeze()
        return array if array.shape in shapes else None

    if (normal := get_attribute("normals?", (point_count, 3))) is not None:
        cloud.normal = normal
    if (color := get_attribute("colou?rs?|rgba?", (point_count, 3), (point_count, 4))) is not None:
        cloud.color = normalize_color(color[:, :3])
    if (intensity := get_attribute("intensity", (point_count,))) is not None:
        cloud.intensity = intensity
    if (key := _find_key(arrays, "faces?|triangles")) is not None and arrays[key].size:
        polygons = (
            arrays[key].T if key == "face" and len(arrays[key]) == 3 else arrays[key]
        )  # PyG's is [3, F].
        lengths = np.full(len(polygons), polygons.shape[1])
        cloud.face = triangulate_polygons(RaggedArray(polygons.ravel(), lengths), cloud.pos)
    if not is_index:
        if label_column is None and "y" in columns and not match_names(list(columns), "|".join(LABEL)):
            columns["label"] = columns.pop("y")  # PyG's name.
        if (labels := select_labels(list(columns), list(columns.values()), label_column)) is not None:
            if len(labels) != point_count:
                raise ContentError(f"has {point_count:,} points, but {len(labels):,} labels")
            cloud.y = labels
    return cloud


def _load_archive(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        check_decompressed_size(sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            key = name.removesuffix(".npy")
            try:
                arrays[key] = load_array(archive.read(name))
            except PickledArrayError:  # Metadata is often a pickled dict, which the cloud does not need.
                if match_names([key], "|".join([POSITION_KEYS, r"arr\d+", *LABEL])):
                    raise
    return arrays


def _find_key(keys: Iterable[str], pattern: str) -> str | None:
    matches = [key for key in keys if match_names([key], pattern)]
    if len(matches) > 1:
        raise ContentError(f"ambiguous: the arrays {matches[0]!r} and {matches[1]!r} name the same attribute")
    return matches[0] if matches else None


def _convert_array(array: np.ndarray, label_column: LabelColumn) -> Cloud:
    if names := array.dtype.names:
        return convert_named_columns(names, [array.ravel()[name] for name in names], label_column)
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise ContentError(f"requires numbers of shape [N, 3 or more], not {array.dtype} {list(array.shape)}")
    return convert_unnamed_columns(array.T, label_column)
