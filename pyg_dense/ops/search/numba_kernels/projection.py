"""Keys for a tree over wide features: their coordinates along the first 16 principal axes.

An orthogonal projection never increases a distance, so a box around keys bounds the distances of the features
from below. Learned features lie near a surface, which makes that bound tight.
"""

from typing import NamedTuple

import numpy as np
import torch

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_kernel
from pyg_dense.ops.kernel_utils.numba_simd import LANES, fma, full, load, select_less, store

_SAMPLE_SIZE = 512
_POWER_ITERATIONS = 3


class Projection(NamedTuple):
    origin: Array  # [C]
    basis: Array  # [C, 16], columns that are orthonormal or zero


class Keys(NamedTuple):
    """Keys, and the limits of their rounding errors.

    A source whose computed distance from query ``q`` is ``d`` has a key whose computed distance from that of
    ``q`` is at most ``d · (1 + relative_error) + margins[q]``. Positions are their own keys, with no margins.
    """

    values: Array
    margins: Array
    relative_error: float


def fit_projection(points: Array) -> Projection:
    """Estimates the principal axes from a sample. The search is exact with any orthonormal basis."""
    sample = torch.from_numpy(points[:: -(-len(points) // _SAMPLE_SIZE)]).double()
    origin = sample.median(0).values
    offsets = (sample - origin).nan_to_num()
    offsets = (offsets / offsets.abs().max()).nan_to_num()  # So that the products cannot overflow.
    basis = offsets[:: len(offsets) // LANES][: min(LANES, points.shape[1])].t()
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(offsets.t() @ (offsets @ basis)).Q
    basis = torch.nn.functional.pad(basis, (0, LANES - basis.size(1)))
    return Projection(*[np.ascontiguousarray(tensor.numpy(), points.dtype) for tensor in (origin, basis)])


@jit_kernel
def compute_keys(points: Array, projection: Projection) -> Keys:
    limits, width = np.finfo(points.dtype), points.shape[1]
    # Each of the 16 coordinates is a sum of `width` products, so it errs by about width · eps · |offset|.
    relative_error = 8.0 * (width + LANES) * limits.eps
    values, margins = np.empty((len(points), LANES), points.dtype), np.empty(len(points), points.dtype)
    zero, infinity = full(points, 0), full(points, np.inf)
    for row in range(len(points)):
        key, squared_norm = zero, points.dtype.type(0)
        for channel in range(width):
            offset = points[row, channel] - projection.origin[channel]
            key = fma(full(points, offset), load(projection.basis, channel * LANES), key)
            squared_norm += offset * offset
        # A key that overflows belongs to a query with an infinite margin, or to a source that is far away.
        store(values, row * LANES, select_less(key * zero, infinity, key, zero))
        margins[row] = relative_error * np.sqrt(squared_norm) + np.sqrt(width * limits.tiny)
    return Keys(values, margins, relative_error)
