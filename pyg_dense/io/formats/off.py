"""OFF, parsed by NumPy in two calls, because ModelNet has 12,000 such meshes."""

import re
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, get_integer_mask, normalize_color
from pyg_dense.io.formats.errors import ContentError, check_exact_count, check_point_count, quote_excerpt
from pyg_dense.io.formats.faces import RaggedArray, gather_ranges, triangulate_polygons
from pyg_dense.io.formats.text import decode_content_lines, parse_matrix, parse_ragged_rows

# No space is required after the keyword: ModelNet has headers such as "OFF1046 900 0".
HEADER = re.compile(r"\s*(?:ST)?(?P<flags>[CN]*)OFF\s*(?P<counts>\d.*)?", re.IGNORECASE)


def read_off(path: Path) -> Cloud:
    lines = decode_content_lines(path.read_bytes())
    header = HEADER.fullmatch(lines[0]) if lines else None
    if header is None:
        raise ContentError("not a text OFF file: it does not start with OFF")
    counts, *rows = [header["counts"], *lines[1:]] if header["counts"] else lines[1:] or [""]
    if not re.match(r"\s*\d+\s+\d+", counts):
        raise ContentError("the vertex and face counts are missing after OFF")
    vertex_count, face_count = map(int, counts.split()[:2])
    check_exact_count(vertex_count + face_count, len(rows), "vertices and faces")
    check_point_count(vertex_count)

    flags = header["flags"].upper()
    vertices = parse_matrix(rows[:vertex_count])
    color_start = 6 if "N" in flags else 3
    if vertices.shape[1] < color_start:
        raise ContentError(f"a vertex requires {color_start} values, but has {vertices.shape[1]}")
    pos, color = vertices[:, :3], vertices[:, color_start : color_start + 3]
    return Cloud(
        pos,
        normal=vertices[:, 3:6] if "N" in flags else None,
        color=normalize_color(color) if "C" in flags and color.shape[1] == 3 else None,
        face=triangulate_polygons(_parse_polygons(rows[vertex_count:]), pos) if face_count else None,
    )


def _parse_polygons(rows: list[str]) -> RaggedArray:
    """A row has a vertex count, the vertex indices, and an optional colour."""
    numbers = parse_ragged_rows(rows)
    lengths = numbers.values[numbers.offsets]
    is_valid = get_integer_mask(lengths) & (lengths >= 0) & (lengths < numbers.lengths)
    if not is_valid.all():
        raise ContentError(f"truncated or damaged: the face {quote_excerpt(rows[is_valid.argmin()])}")
    return gather_ranges(numbers.values, numbers.offsets + 1, lengths.astype(np.int64))
