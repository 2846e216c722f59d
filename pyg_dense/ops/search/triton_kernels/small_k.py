"""kNN for a small k, as interpolation needs: a few lanes keep each query's nearest in registers."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.triton_planes import (
    EXACT_OPTIONS,
    MAX_INDEX,
    MAX_KEY,
    MAX_WIDTH,
    compute_squared_distances,
    pack_key,
    store_neighbor,
    to_planes,
)

_MAX_K = 4
_MIN_QUERIES_PER_SOURCE = 4  # With fewer, the length of a lane's loop decides the time.
_QUERIES, _LANES = tl.constexpr(32), tl.constexpr(4)


def is_small_k_faster(y: Tensor, sources: Clouds, k: int) -> bool:
    return k <= _MAX_K and y.size(1) <= MAX_WIDTH and len(y) >= _MIN_QUERIES_PER_SOURCE * max(sources.sizes)


def search_small_k(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, self_first: bool, index: Tensor, distance: Tensor
) -> None:
    tensors = (to_planes(x), y, sources.ptr, queries.batch, index, distance)
    sizes = (len(x), len(y), int(self_first), x.size(1), index.size(1))
    _small_k[(triton.cdiv(len(y), _QUERIES.value),)](*tensors, *sizes, **EXACT_OPTIONS)


@triton.jit
def _insert_sorted(values: tl.tuple, value: tl.tensor, is_after: tl.tuple) -> tl.tuple:
    """``values`` with ``value`` before the first that ``is_after`` it, and without the last."""
    out: tl.tuple = (tl.where(is_after[0], value, values[0]),)
    for rank in tl.static_range(1, len(values)):
        out += (
            tl.where(is_after[rank - 1], values[rank - 1], tl.where(is_after[rank], value, values[rank])),
        )
    return out


@triton.jit(do_not_specialize=["stride", "num_queries", "self_first"])
def _small_k(
    planes: tl.tensor,
    y: tl.tensor,
    ptr_x: tl.tensor,
    batch_y: tl.tensor,
    index: tl.tensor,
    distance: tl.tensor,
    stride: tl.int64,
    num_queries: tl.int64,
    self_first: tl.int32,
    C: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Distances are compared as bit patterns, so that an infinite one still precedes an absent entry."""
    row = tl.program_id(0).to(tl.int64) * _QUERIES + tl.arange(0, _QUERIES)[:, None]
    query = tl.minimum(row, num_queries - 1)
    cloud = tl.load(batch_y + query)
    offset = tl.load(ptr_x + cloud)
    count = (tl.load(ptr_x + cloud + 1) - offset).to(tl.int32)
    self_index = tl.where(self_first > 0, query - offset, -1).to(tl.int32)
    bits: tl.tuple = ()
    cols: tl.tuple = ()
    for _ in tl.static_range(K):
        bits += (tl.full((_QUERIES, _LANES), MAX_INDEX, tl.int32),)
        cols += (tl.zeros((_QUERIES, _LANES), tl.int32),)
    for first in tl.range(0, tl.max(count), _LANES, loop_unroll_factor=4):
        col = first + tl.arange(0, _LANES)[None, :]
        squared = compute_squared_distances(planes, stride, offset + col, col < count, y + query * C, C)
        new_bits = tl.where(col == self_index, -1.0, squared).to(tl.int32, bitcast=True)
        new_bits = tl.where(col < count, new_bits, MAX_INDEX)
        is_after: tl.tuple = ()
        for rank in tl.static_range(K):
            is_after += (bits[rank] > new_bits,)
        bits, cols = _insert_sorted(bits, new_bits, is_after), _insert_sorted(cols, col, is_after)
    previous_key = tl.full((_QUERIES, 1), -MAX_KEY, tl.int64)
    for rank in tl.static_range(K):
        smallest = tl.full((_QUERIES, _LANES), MAX_KEY, tl.int64)
        for position in tl.static_range(rank + 1):
            key = pack_key(bits[position], cols[position])
            smallest = tl.minimum(smallest, tl.where(key > previous_key, key, MAX_KEY))
        previous_key = tl.min(smallest, 1, keep_dims=True)
        store_neighbor(index, distance, row * K + rank, previous_key, offset, rank < count, row < num_queries)
