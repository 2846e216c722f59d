"""PLY, parsed by NumPy: trimesh accepts truncated text, wraps values, and rejects mixed polygon sizes."""

import re
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn
from pyg_dense.io.formats.columns import convert_named_columns
from pyg_dense.io.formats.errors import (
    ContentError,
    check_body_size,
    check_exact_count,
    check_not_truncated,
    check_point_count,
)
from pyg_dense.io.formats.faces import RaggedArray, triangulate_polygons, triangulate_strips
from pyg_dense.io.formats.ply_element import (
    Element,
    Property,
    PropertyValues,
    parse_binary_element,
    parse_text_element,
)
from pyg_dense.io.formats.text import decode_content_lines, split_header

ENCODINGS = ("ascii", "binary_little_endian", "binary_big_endian")
# The other type names, such as int8 and double, are NumPy's too.
C_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
}


def read_ply(path: Path, label_column: LabelColumn) -> Cloud:
    raw = path.read_bytes()
    if not re.match(rb"(?i)(\xef\xbb\xbf)?\s*ply\s", raw):
        raise ContentError("not a PLY file: it does not start with ply")
    header, body = split_header(raw, "end_header")
    encoding, elements = _parse_header(header)
    check_point_count(sum(element.count for element in elements if element.name == "vertex"))
    values = _parse_text_body(elements, body) if encoding == "ascii" else _parse_binary_body(elements, body)

    columns = {name: column for name, column in values["vertex"].items() if isinstance(column, np.ndarray)}
    cloud = convert_named_columns(list(columns), list(columns.values()), label_column)
    faces = []
    if (polygons := _get_vertex_indices(values.get("face", {}))) is not None:
        faces.append(triangulate_polygons(polygons, cloud.pos))
    if (strips := _get_vertex_indices(values.get("tristrips", {}))) is not None:
        faces.append(triangulate_strips(strips, len(cloud.pos)))
    cloud.face = np.hstack(faces) if faces else None
    return cloud


def _parse_header(lines: list[list[str]]) -> tuple[str, list[Element]]:
    """The encoding, and the non-empty elements."""
    encoding = ""
    elements: list[Element] = []

    def parse_type(name: str) -> np.dtype:
        return np.dtype(C_TYPES.get(name, name)).newbyteorder(">" if "big" in encoding else "<")

    for words in lines:
        match words:
            case ["format", name, *_] if name in ENCODINGS:
                encoding = name
            case ["element" | "property", *_] if not encoding:
                raise ContentError("the header has no format line before its elements")
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", "list", length_type, value_type, name] if elements:
                elements[-1].properties.append(
                    Property(name, parse_type(value_type), parse_type(length_type))
                )
            case ["property", value_type, name] if elements:
                elements[-1].properties.append(Property(name, parse_type(value_type)))
            case ["format" | "element" | "property", *_]:
                raise ContentError(f"the header line {' '.join(words)!r} is not valid PLY")
    for names in ([e.name for e in elements], *([p.name for p in e.properties] for e in elements)):
        if len(set(names)) < len(names):
            raise ContentError(f"ambiguous: the header declares {max(names, key=names.count)!r} twice")
    return encoding, [element for element in elements if element.count]


def _parse_text_body(elements: list[Element], body: bytes) -> dict[str, PropertyValues]:
    rows = decode_content_lines(body)
    check_exact_count(sum(element.count for element in elements), len(rows), "rows")
    values, offset = {}, 0
    for element in elements:
        values[element.name] = parse_text_element(element, rows[offset : offset + element.count])
        offset += element.count
    return values


def _parse_binary_body(elements: list[Element], body: bytes) -> dict[str, PropertyValues]:
    check_not_truncated(sum(element.min_bytes for element in elements), len(body), "bytes of data")
    values, offset = {}, 0
    for element in elements:
        values[element.name], byte_count = parse_binary_element(element, memoryview(body)[offset:])
        offset += byte_count
    check_body_size(offset, body)
    return values


def _get_vertex_indices(values: PropertyValues) -> RaggedArray | None:
    indices = values.get("vertex_indices", values.get("vertex_index"))
    return indices if isinstance(indices, RaggedArray) else None
