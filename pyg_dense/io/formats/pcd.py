"""PCD through pypcd4."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn, get_integer_mask
from pyg_dense.io.formats.columns import convert_named_columns
from pyg_dense.io.formats.errors import (
    ContentError,
    check_body_size,
    check_decompressed_size,
    check_exact_count,
    check_point_count,
)
from pyg_dense.io.formats.text import decode_content_lines, parse_matrix, split_header


def read_pcd(path: Path, label_column: LabelColumn) -> Cloud:
    from pypcd4 import PointCloud

    lines, body = split_header(path.read_bytes(), r"DATA [ \t]*\w+")
    header = {keyword.upper(): values for keyword, *values in lines}
    # Writers use COUNT 0 for a field of one value and for an absent field; the data size shows which.
    metadata = _build_metadata(header, zero_count=1)
    check_point_count(metadata.points)

    if metadata.data == "ascii":
        # pypcd4 would round survey coordinates that are printed in full to their declared float32.
        rows = decode_content_lines(body)
        check_exact_count(metadata.points, len(rows), "points")
        columns = list(parse_matrix(rows).T)
        if len(columns) < sum(metadata.count):
            metadata = _build_metadata(header, zero_count=0)
        check_exact_count(sum(metadata.count), len(columns), "fields")
    else:
        is_compressed = metadata.data != "binary"
        data_bytes = int.from_bytes(body[4:8], "little") if is_compressed else len(body)
        if data_bytes < metadata.points * metadata.build_dtype().itemsize:
            metadata = _build_metadata(header, zero_count=0)
        declared_bytes = metadata.points * metadata.build_dtype().itemsize
        if is_compressed:
            check_decompressed_size(declared_bytes)
            check_body_size(8 + int.from_bytes(body[:4], "little"), body)
            check_exact_count(declared_bytes, data_bytes, "bytes of decompressed data")
        else:
            check_body_size(declared_bytes, body)
        stream = io.BytesIO(metadata.compose_header().encode() + body)
        records = PointCloud.from_fileobj(io.BufferedReader(stream)).pc_data
        columns = [records[name] for name in records.dtype.names or ()]

    dtype = metadata.build_dtype()
    cloud = convert_named_columns(dtype.names, columns, label_column)
    for name, column in zip(dtype.names, columns, strict=True):
        if name in ("rgb", "rgba") and dtype[name].itemsize == 4:
            cloud.color = _unpack_color(column)
    return cloud


def _build_metadata(header: dict[str, list[str]], zero_count: int) -> Any:
    """Complete the optional lines of `header`, replace COUNT 0 by `zero_count`, and parse it."""
    from pypcd4 import MetaData

    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if key not in header]:
        raise ContentError(f"the header has no {missing[0]} line")
    counts = [int(count) or zero_count for count in header.get("COUNT") or ["1"]]
    counts *= len(header["FIELDS"]) if len(counts) == 1 else 1
    fields = {key: header[key] for key in ("FIELDS", "SIZE", "TYPE")} | {"COUNT": list(map(str, counts))}
    if len({len(values) for values in fields.values()}) > 1:
        raise ContentError("the header lines FIELDS, SIZE, TYPE and COUNT have different lengths")
    grid_size = int(header.get("WIDTH", ["0"])[0]) * int(header.get("HEIGHT", ["1"])[0])
    point_count = header.get("POINTS", [str(grid_size)])[0]
    # No VERSION line: pypcd4 rejects any but 0.7, though earlier versions store points in the same way.
    lines = [f"WIDTH {point_count}", f"POINTS {point_count}", f"DATA {header['DATA'][0].lower()}"]
    for key, values in fields.items():
        lines.append(" ".join([key, *(value for value, count in zip(values, counts, strict=True) if count)]))
    return MetaData.parse_header(lines)


def _unpack_color(column: np.ndarray) -> np.ndarray:
    """The bytes are blue, green, red and alpha, of an integer or of the bit pattern of a float32."""
    with np.errstate(invalid="ignore"):  # Opaque colours can have the bit pattern of a signaling NaN.
        is_integer = get_integer_mask(column).all()
    packed = column.astype(np.int64).astype("<u4") if is_integer else column.astype("<f4")
    return packed.view(np.uint8).reshape(-1, 4)[:, [2, 1, 0]] / 255
