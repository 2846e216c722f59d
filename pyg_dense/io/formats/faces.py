"""Conversion of polygons and triangle strips to triangles [3, F]."""

from typing import NamedTuple

import numpy as np

from pyg_dense.io.formats.cloud import get_integer_mask
from pyg_dense.io.formats.errors import ContentError

STRIP_RESTART_INDEX = -1
# Faces that reference a smaller fraction of the points do not describe the cloud's surface.
MIN_REFERENCED_FRACTION = 0.25


class RaggedArray(NamedTuple):
    """Rows of different lengths: the concatenated `values`, and the `lengths` of the rows."""

    values: np.ndarray
    lengths: np.ndarray

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


def gather_ranges(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> RaggedArray:
    """Row `i` of the result is `values[starts[i] : starts[i] + lengths[i]]`."""
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return RaggedArray(values[np.arange(len(shifts)) + shifts], lengths)


def validate_vertex_indices(indices: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return `indices` as int64."""
    is_valid = get_integer_mask(indices) & (indices >= 0) & (indices < vertex_count)
    if not is_valid.all():
        invalid = indices[~is_valid][0]
        raise ContentError(f"a face has the vertex index {invalid:g}, outside 0..{vertex_count - 1}")
    return indices.astype(np.int64, copy=False)


def is_surface(face: np.ndarray, vertex_count: int) -> bool:
    """Whether `face` is a mesh of the points, as opposed to a few leftover faces in a scan."""
    return int(np.count_nonzero(np.bincount(face.ravel()))) >= MIN_REFERENCED_FRACTION * vertex_count


def triangulate_polygons(polygons: RaggedArray, pos: np.ndarray) -> np.ndarray:
    """Triangulate in file order. A polygon of fewer than three vertices has no area, and is skipped."""
    indices = validate_vertex_indices(polygons.values, len(pos))
    if np.all(polygons.lengths == 3):
        return indices.reshape(-1, 3).T
    offsets, triangle_counts = polygons.offsets, np.maximum(polygons.lengths - 2, 0)
    polygon_index = np.repeat(np.arange(len(offsets)), triangle_counts)
    second, third = (gather_ranges(indices, offsets + i, triangle_counts).values for i in (1, 2))
    fans = np.column_stack([indices[offsets[polygon_index]], second, third])

    # A fan covers its polygon exactly unless one of its triangles has the opposite orientation.
    fan_normals = _compute_normals(pos, fans)
    normals = np.zeros((len(offsets), 3))
    np.add.at(normals, polygon_index, fan_normals)
    is_flipped = (
        np.einsum("ij,ij->i", fan_normals + 1e-9 * normals[polygon_index], normals[polygon_index]) < 0
    )
    concave = np.unique(polygon_index[is_flipped])
    is_exact = ~np.isin(polygon_index, concave)
    triangles, sort_keys = [fans[is_exact]], [polygon_index[is_exact]]
    for index in concave:
        ring = indices[offsets[index] : offsets[index] + polygons.lengths[index]]
        triangles.append(_triangulate_concave(ring, pos, normals[index]))
        sort_keys.append(np.full(len(triangles[-1]), index))
    return np.concatenate(triangles)[np.argsort(np.concatenate(sort_keys), kind="stable")].T


def triangulate_strips(strips: RaggedArray, vertex_count: int) -> np.ndarray:
    """Triangulate with consistent orientation, omitting the degenerate triangles that join strips."""
    indices = np.insert(strips.values.astype(np.float64), strips.offsets, STRIP_RESTART_INDEX)
    position = np.arange(len(indices))
    rank = position - np.maximum.accumulate(np.where(indices == STRIP_RESTART_INDEX, position, 0))
    last = position[rank >= 3]
    is_even = rank[last] % 2 == 0
    face = indices[np.stack([last - 2 + is_even, last - 1 - is_even, last])]
    return validate_vertex_indices(face[:, (face != np.roll(face, 1, axis=0)).all(0)], vertex_count)


def _compute_normals(pos: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    first, second, third = pos[triangles.T].astype(np.float64)
    return np.cross(second - first, third - first)


def _triangulate_concave(ring: np.ndarray, pos: np.ndarray, normal: np.ndarray) -> np.ndarray:
    from mapbox_earcut import triangulate_float64

    projected = np.delete(pos[ring].astype(np.float64) - pos[ring[0]], np.abs(normal).argmax(), axis=1)
    local = triangulate_float64(np.ascontiguousarray(projected), np.array([len(ring)], np.uint32))
    triangles = ring[local].reshape(-1, 3)
    return triangles if _compute_normals(pos, triangles).sum(0) @ normal >= 0 else triangles[:, ::-1]
