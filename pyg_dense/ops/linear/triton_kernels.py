"""The kernels of ``ops.linear``."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    accumulate_product,
    apply_leaky_relu,
    compute_block_size,
    load_block,
    load_row,
    store_block,
)
from pyg_dense.ops.norm_activation.triton_kernels import store_partial_sums

_MIN_ROWS_PER_SUM, _MAX_SUMS = 256, 256  # For a weight's gradient, which is added up over parts of the rows.


def linear_norm(x: Tensor, weight: Tensor | None, out: Tensor, *epilogue: Tensor | float | None) -> None:
    """Without ``weight``, ``x`` is the product already."""
    (num_rows, in_width), out_width = x.shape, out.size(1)
    rows, cols, depth = _select_tile(num_rows, in_width, out_width)
    grid = (triton.cdiv(num_rows, rows) * triton.cdiv(out_width, cols),)
    sizes = (num_rows, in_width, out_width, rows, cols, depth)
    _linear_norm[grid](x, weight, out, *epilogue, *sizes, num_warps=_count_warps(x, out), **LAUNCH_OPTIONS)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, sums: Tensor) -> None:
    num_rows, (out_width, in_width) = len(x), weight.shape
    rows, cols, depth = _select_tile(num_rows, in_width, out_width)
    warps = _count_warps(x, y)
    if num_rows > 64 and warps == 4:  # The programs are few, so each has to keep more loads in flight.
        rows, warps = 2 * rows, 8
    sizes = (num_rows, in_width, out_width, rows, cols, depth)
    grid = (triton.cdiv(out_width, cols), len(sums))
    _linear[grid](x, weight, bias, y, sums, *sizes, num_warps=warps, **LAUNCH_OPTIONS)


def linear_backward(
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor | None = None,
) -> None:
    num_rows, (out_width, in_width) = len(x), weight.shape
    rows, in_block, out_block = 64, _fit_block(in_width, 64), _fit_block(out_width, 64)
    rows_per_sum = rows * triton.cdiv(max(triton.cdiv(num_rows, _MAX_SUMS), _MIN_ROWS_PER_SUM), rows)
    weight_programs = triton.cdiv(num_rows, rows_per_sum) * triton.cdiv(out_width, out_block)
    grid = ((weight_programs + triton.cdiv(num_rows, rows)) * triton.cdiv(in_width, in_block),)
    sizes = (num_rows, rows_per_sum, weight_programs, in_width, out_width, rows, in_block, out_block)
    if num_rows > rows_per_sum:
        torch._foreach_zero_([grad_weight] if grad_bias is None else [grad_weight, grad_bias])
    tensors = (x, weight, grad, grad_x, grad_weight, grad_bias)
    _linear_backward[grid](*tensors, *sizes, num_warps=_count_warps(x, grad), **LAUNCH_OPTIONS)


def _fit_block(width: int, limit: int) -> int:
    return min(compute_block_size(width), limit)


def _select_tile(num_rows: int, in_width: int, out_width: int) -> tuple[int, int, int]:
    """The rows and columns of a program's results, and the inputs that it takes at a time."""
    if num_rows <= 64:  # Only more blocks of columns can occupy the GPU.
        return 32, 16, _fit_block(in_width, 256)
    return 64, _fit_block(out_width, 64), _fit_block(in_width, 64)


def _count_warps(x: Tensor, y: Tensor) -> int:
    """Unaligned rows need an address for each element."""
    return 8 if x.size(1) % 16 or y.size(1) % 16 else 4


@triton.jit
def _multiply_rows(
    rows: tl.tuple,
    weight: tl.tensor,
    col: tl.tensor,
    C: tl.tensor,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The columns ``col`` of some rows of ``x`` times ``weight``, or times its transpose."""
    x, row, valid, width = rows
    total = tl.zeros((row.shape[0], col.shape[0]), tl.float32)
    for start in range(0, width, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        if TRANSPOSED:
            block = tl.trans(load_block(weight, col, col < C, inner, width))
        else:
            block = load_block(weight, inner, inner < width, col, C)
        total = accumulate_product(total, load_block(x, row, valid, inner, width), block, True)
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _linear_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    bias_index: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    eps: tl.float32,
    slope: tl.float32,
    num_rows: tl.int32,
    in_width: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Consecutive programs share their rows of `x`, which are then read from memory once.
    num_col_blocks = tl.cdiv(C, COLS)
    row = (tl.program_id(0) // num_col_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    col, valid = tl.program_id(0) % num_col_blocks * COLS + tl.arange(0, COLS), row < num_rows
    if weight is None:
        y = load_block(x, row, valid, col, C).to(tl.float32)
    else:
        y = _multiply_rows((x, row, valid, in_width), weight, col, C, DEPTH, True)
    mean = load_row(means, 0, col, C)
    if bias_index is not None:
        y += load_block(bias, tl.load(bias_index + row, mask=valid, other=0), valid, col, C).to(tl.float32)
    elif bias is not None:
        mean -= load_row(bias, 0, col, C)
    scale = load_row(gamma, 0, col, C) * tl.rsqrt(load_row(variances, 0, col, C) + eps)
    y = y * scale[None, :] + (load_row(beta, 0, col, C) - mean * scale)[None, :]
    if residual is not None:
        y += load_block(residual, row, valid, col, C).to(tl.float32)
    store_block(out, row, valid, col, apply_leaky_relu(y, y, slope), C)


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    num_rows: tl.int32,
    in_width: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The sums need no pivot: beside a large mean, they keep more of the variance than bfloat16 does."""
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    sums, squares = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for first in range(tl.program_id(1) * ROWS, num_rows, tl.num_programs(1) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        y = _multiply_rows((x, row, row < num_rows, in_width), weight, col, C, DEPTH, True)
        if bias is not None:
            y += load_row(bias, 0, col, C)[None, :]
        y = tl.where((row < num_rows)[:, None], y, 0.0).to(tl.bfloat16)
        store_block(out, row, row < num_rows, col, y, C)
        sums, squares = sums + y.to(tl.float32), squares + y.to(tl.float32) * y.to(tl.float32)
    store_partial_sums(partial_sums, sums, squares, col, C)


@triton.jit
def _write_sum(pointers: tl.tensor, total: tl.tensor, mask: tl.tensor, is_partial: tl.tensor) -> None:
    if is_partial:
        tl.atomic_add(pointers, total, mask=mask, sem="relaxed")
    else:
        tl.store(pointers, total, mask=mask)


@triton.jit(do_not_specialize=["num_rows", "rows_per_sum", "weight_programs"])
def _linear_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    num_rows: tl.int32,
    rows_per_sum: tl.int32,
    weight_programs: tl.int32,
    in_width: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
) -> None:
    """For each block of inputs, the first programs add to the weight's gradient, and the others give x's."""
    num_in_blocks = tl.cdiv(in_width, IN_BLOCK)
    program, in_block = tl.program_id(0) // num_in_blocks, tl.program_id(0) % num_in_blocks
    in_col = in_block * IN_BLOCK + tl.arange(0, IN_BLOCK)
    if program < weight_programs:
        num_out_blocks = tl.cdiv(C, OUT_BLOCK)
        col = program % num_out_blocks * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
        begin = program // num_out_blocks * rows_per_sum
        total, bias_total = tl.zeros((OUT_BLOCK, IN_BLOCK), tl.float32), tl.zeros((OUT_BLOCK, 16), tl.float32)
        for first in range(begin, tl.minimum(begin + rows_per_sum, num_rows), ROWS):
            row = (first + tl.arange(0, ROWS)).to(tl.int64)
            delta = tl.trans(load_block(grad, row, row < num_rows, col, C))
            total = accumulate_product(
                total, delta, load_block(x, row, row < num_rows, in_col, in_width), True
            )
            if grad_bias is not None:
                bias_total = accumulate_product(bias_total, delta, tl.full((ROWS, 16), 1.0, tl.float32), True)
        pointers = grad_weight + col[:, None] * in_width + in_col[None, :]
        _write_sum(
            pointers, total, (col < C)[:, None] & (in_col < in_width)[None, :], num_rows > rows_per_sum
        )
        if grad_bias is not None:
            mask = col < tl.where(in_block == 0, C, 0)
            _write_sum(grad_bias + col, tl.sum(bias_total, 1) / 16, mask, num_rows > rows_per_sum)
    else:
        x_row = (program - weight_programs).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        block = _multiply_rows((grad, x_row, x_row < num_rows, C), weight, in_col, in_width, OUT_BLOCK, False)
        store_block(grad_x, x_row, x_row < num_rows, in_col, block, in_width)
