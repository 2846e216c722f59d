"""The kernel of ``ops.weighted_gather``, in either direction."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import LAUNCH_OPTIONS, atomic_add_block, load_block

_ROWS, _COLS = tl.constexpr(16), tl.constexpr(128)


def gather(x: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
    _launch(x, index, weight, out, False)


def scatter(sums: Tensor, index: Tensor, weight: Tensor, grad: Tensor) -> None:
    _launch(sums, index, weight, grad, True)


def _launch(x: Tensor, index: Tensor, weight: Tensor, y: Tensor, is_transposed: bool) -> None:
    grid = (triton.cdiv(len(y), _ROWS.value), triton.cdiv(y.size(1), _COLS.value))
    _weighted_gather[grid](
        x, index, weight, y, *index.shape, y.size(1), y.stride(0), is_transposed, **LAUNCH_OPTIONS
    )


@triton.jit(do_not_specialize=["num_rows", "k"])
def _weighted_gather(
    x: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    num_rows: tl.int32,
    k: tl.int32,
    C: tl.int32,
    y_stride: tl.int32,
    TRANSPOSED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    col, mask = tl.program_id(1) * _COLS + tl.arange(0, _COLS), row < num_rows
    pointers, block_mask = y + row[:, None] * y_stride + col[None, :], mask[:, None] & (col < C)[None, :]
    block = tl.zeros((_ROWS, _COLS), tl.float32)
    if TRANSPOSED:
        block = tl.load(pointers, mask=block_mask, other=0.0).to(tl.float32)
    for rank in range(k):
        j = tl.load(index + row * k + rank, mask=mask, other=0)
        scale = tl.load(weight + row * k + rank, mask=mask, other=0.0)[:, None]
        if TRANSPOSED:
            atomic_add_block(x, j, mask[:, None], col, scale * block, C)
        else:
            block += scale * load_block(x, j, mask, col, C).to(tl.float32)
    if not TRANSPOSED:
        tl.store(pointers, block, mask=block_mask)
