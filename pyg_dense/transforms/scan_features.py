"""The input features of a thinned scan. None changes under a rotation about z, except the normals."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyg_dense.config.features import get_feature_columns
from pyg_dense.transforms.features import encode_attribute
from pyg_dense.transforms.ground import WINDOWS, compute_ground_heights
from pyg_dense.transforms.outliers import search_nearest
from pyg_dense.transforms.voxels import group_by_cell, select_voxel_points

_CELL_SIZE = 2  # In voxels, as all lengths here.
_SHAPE_SCALES = (1, 4)
_NUM_SHAPE_NEIGHBORS = 12
_SHAPE_CHANNELS = 7
_CHUNK_SIZE = 1 << 14  # The neighbors of a chunk stay in the cache.


def count_scan_channels(features: Sequence[str]) -> int:
    columns = get_feature_columns(features, is_scan=True).values()
    return max((column.stop for column in columns), default=0) + _SHAPE_CHANNELS * len(_SHAPE_SCALES)


def list_height_channels(features: Sequence[str]) -> list[int]:
    """The columns of ``x`` with the logarithmic height above the ground."""
    columns = get_feature_columns(features, is_scan=True).get("height")
    return [] if columns is None else list(range(columns.start, columns.start + len(WINDOWS)))


def compute_scan_features(pos: Tensor, attributes: Mapping[str, Tensor], features: Sequence[str]) -> Tensor:
    """``x`` in float16: the columns of ``features``, then the local shape at each scale.

    Args:
        pos: One point for each voxel, with z up, in voxels.
        attributes: The values in the files, or NaN for a point that lacks them.
    """
    columns = []
    for name in features:
        if name == "height":
            columns.append(_compute_height_features(pos).half())
        else:
            is_present = attributes[name].isfinite().all(1, keepdim=True)
            values = encode_attribute(name, attributes[name]).masked_fill(~is_present, 0)
            columns += [values.half(), is_present.half()]
    columns += [_compute_shape_features(pos, scale).half() for scale in _SHAPE_SCALES]
    return torch.cat(columns, 1)


def _compute_height_features(pos: Tensor) -> Tensor:
    """The heights above the ground on a logarithmic and a saturating scale, and within the point's cell."""
    heights = compute_ground_heights(pos / _CELL_SIZE) * _CELL_SIZE
    cell, num_cells = group_by_cell((pos[:, :2] / _CELL_SIZE).floor())
    level = pos[:, 2]
    gaps = [
        (level.new_empty(num_cells).scatter_reduce_(0, cell, level, reduce, include_self=False)[cell] - level)
        for reduce in ("amin", "amax")
    ]
    logarithmic = torch.column_stack([heights, *gaps]).clamp(-256, 256).asinh() / 2
    return torch.cat([logarithmic, (2 * heights).tanh()], 1)


def _compute_shape_features(pos: Tensor, scale: int) -> Tensor:
    """Invariants of the covariance of the nearest points at ``scale``, which need no eigendecomposition."""
    inverse, sample = None, pos
    if scale > 1:
        rows, inverse = select_voxel_points(pos, scale)
        sample = pos[rows]
    index = search_nearest(sample, sample, min(_NUM_SHAPE_NEIGHBORS, len(sample)))[0]
    coordinates, results = sample.t().contiguous() / scale, []
    for chunk in index.split(_CHUNK_SIZE):
        neighbors = coordinates[:, chunk.t()]  # [3, k, N]. The first neighbor is the point itself.
        offsets = (neighbors - neighbors[:, :1]).clamp(-256, 256)
        mean = offsets.mean(1)
        x, y, z = offsets - mean[:, None]
        moments = torch.stack([(a * b).mean(0) for a, b in ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z))])
        variance = moments[:3].sum(0) + 1e-6
        xx, yy, zz, xy, xz, yz = moments / variance
        minor_z = xx * yy - xy * xy
        minor_sum = (minor_z + xx * zz - xz * xz + yy * zz - yz * yz).clamp(min=1e-6)
        determinant = zz * minor_z - xx * yz * yz - yy * xz * xz + 2 * xy * xz * yz
        features = [
            variance.sqrt().asinh() - 1,  # Sparsity
            (3 * minor_sum).sqrt() * 2 - 1,  # Low on a line
            (9 * determinant / minor_sum).clamp(0, 1) ** 0.25 * 2 - 1,  # Low on a plane
            (minor_z / minor_sum).clamp(0, 1) * 2 - 1,  # The square of the normal's z
            zz.sqrt() * 2,
            (2 * mean[2]).asinh(),
            mean[:2].square().sum(0).div(variance).sqrt(),  # High on a boundary
        ]
        results.append(torch.stack(features, 1))
    return torch.cat(results) if inverse is None else torch.cat(results)[inverse]
