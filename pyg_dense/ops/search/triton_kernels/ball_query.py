"""The ball query, with one program for each query."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.triton_planes import (
    EXACT_OPTIONS,
    compute_squared_distances,
    to_planes,
)


def ball(x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, radius: float, k: int) -> Tensor:
    index = sources.ptr.new_full((len(y), k), -1)
    args = (to_planes(x), y, sources.ptr, queries.batch, index, len(x), radius * radius, k, x.size(1))
    _ball[(len(y),)](*args, num_warps=1, **EXACT_OPTIONS)
    return index


@triton.jit(do_not_specialize=["stride", "k"])
def _ball(
    planes: tl.tensor,
    y: tl.tensor,
    ptr_x: tl.tensor,
    batch_y: tl.tensor,
    index: tl.tensor,
    stride: tl.int64,
    limit: tl.float32,
    k: tl.int32,
    C: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    cloud = tl.load(batch_y + query)
    first, end, found = tl.load(ptr_x + cloud), tl.load(ptr_x + cloud + 1), tl.zeros((), tl.int32)
    while (first < end) & (found < k):
        col = first + tl.arange(0, 128)
        inside = (col < end) & (
            compute_squared_distances(planes, stride, col, col < end, y + query * C, C) <= limit
        )
        slot = found + tl.cumsum(inside.to(tl.int32), 0) - 1
        tl.store(index + query * k + slot, col, mask=inside & (slot < k))
        first, found = first + 128, found + tl.sum(inside.to(tl.int32))
