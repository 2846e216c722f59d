"""OBJ, parsed by NumPy: mesh libraries split and reorder its vertices by material and texture."""

import re
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, normalize_color
from pyg_dense.io.formats.errors import ContentError
from pyg_dense.io.formats.faces import RaggedArray, triangulate_polygons
from pyg_dense.io.formats.text import decode_content_lines, parse_ragged_rows


def read_obj(path: Path) -> Cloud:
    text = "\n".join(decode_content_lines(path.read_bytes())).replace("\\\n", " ")
    statements = np.array(re.findall(r"(?m)^[ \t]*(v|vn|f)(?:[ \t]+|$)(.*)", text), object).reshape(-1, 2)
    is_vertex, is_normal, is_face = (statements[:, 0] == keyword for keyword in ("v", "vn", "f"))
    if not is_vertex.any():
        raise ContentError("not an OBJ file, or an empty one: it has no v lines")
    vertices = _parse_vectors(statements[is_vertex, 1].tolist())
    cloud = Cloud(
        vertices[:, :3], color=normalize_color(vertices[:, 3:6]) if vertices.shape[1] >= 6 else None
    )

    polygons = statements[is_face, 1].tolist()
    lengths = np.array([len(polygon.split()) for polygon in polygons], dtype=np.int64)
    references = " ".join(polygons)

    def resolve_indices(numbers: list[str], is_target: np.ndarray) -> np.ndarray:
        """Convert one-based and negative (relative) indices to zero-based ones."""
        index = np.array(numbers, dtype=np.int64)
        preceding_count = np.repeat(np.cumsum(is_target)[is_face], lengths)
        return np.where(index < 0, index + preceding_count, index - 1)

    vertex_indices = resolve_indices(re.sub(r"/\S*", "", references).split(), is_vertex)
    cloud.face = triangulate_polygons(RaggedArray(vertex_indices, lengths), cloud.pos)
    if is_normal.any():
        normals = _parse_vectors(statements[is_normal, 1].tolist())[:, :3]
        if len(normals) == len(vertices):
            cloud.normal = normals
        normal_numbers = re.findall(r"/[^/\s]*/(-?\d+)", references)
        if len(normal_numbers) == len(vertex_indices) > 0:
            # Each corner of a face has a normal, and a vertex gets their mean direction.
            normal_indices = resolve_indices(normal_numbers, is_normal)
            if normal_indices.min() < 0 or normal_indices.max() >= len(normals):
                raise ContentError(f"a face has a normal index outside 0..{len(normals) - 1}")
            total = np.zeros((len(vertices), 3)) if cloud.normal is None else normals.copy()
            total[vertex_indices] = 0
            np.add.at(total, vertex_indices, normals[normal_indices])
            cloud.normal = total / np.linalg.norm(total, axis=1, keepdims=True).clip(min=1e-12)
    return cloud


def _parse_vectors(rows: list[str]) -> np.ndarray:
    """The columns that all `rows` have: a weight or a colour may be on some lines only."""
    numbers = parse_ragged_rows(rows) if all(rows) else None
    if numbers is None or numbers.lengths.min() < 3:
        raise ContentError("truncated or damaged: a v or vn line has fewer than three numbers")
    return numbers.values[numbers.offsets[:, None] + np.arange(numbers.lengths.min())]
