"""BatchNorm by batch statistics, in two launches each way.

In the first, each program sums its rows. In the second, each adds up all partial sums of its columns and
applies them, so there is no third launch and no atomic addition.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    apply_leaky_relu,
    load_block,
    load_row,
    store_block,
    store_row,
)
from pyg_dense.ops.norm.triton_kernels import store_power_sums
from pyg_dense.ops.norm_activation.constants import MAX_PARTIAL_SUMS

TILE_SIZE = 8192
MAX_PROGRAMS = 1024
_MAX_ROW_PROGRAMS = tl.constexpr(MAX_PARTIAL_SUMS)


def normalize(y: Tensor, sums: Tensor | None, gamma: Tensor, *rest: Tensor | float | None) -> None:
    grid, partial_sums, options = _plan_launch(y, gamma)
    if sums is None:
        _sum_powers[grid](y, partial_sums, **options)
    else:
        partial_sums = sums
    _normalize[grid](y, partial_sums, gamma, *rest, len(partial_sums), sums is None, **options)


def normalize_backward(
    y: Tensor,
    gamma: Tensor,
    beta: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    slope: float,
    grad_y: Tensor,
    grad_gamma: Tensor,
    grad_beta: Tensor,
    grad_residual: Tensor | None = None,
) -> None:
    grid, partial_sums, options = _plan_launch(y, gamma)
    saved = (y, partial_sums, gamma, beta, out, statistics, grad, slope)
    _normalize_backward[grid](*saved, None, None, None, None, **options)
    _normalize_backward[grid](*saved, grad_y, grad_gamma, grad_beta, grad_residual, **options)


def _plan_launch(y: Tensor, gamma: Tensor) -> tuple[tuple[int, int], Tensor, dict[str, Any]]:
    num_rows, width = y.shape
    cols = min(triton.next_power_of_2(width), 64)
    tile_size = (
        TILE_SIZE // 2 if width % 16 else TILE_SIZE
    )  # Unaligned rows need an address for each element.
    rows, col_programs = min(tile_size // cols, 512), triton.cdiv(width, cols)
    row_programs = min(
        triton.cdiv(num_rows, rows), triton.cdiv(MAX_PROGRAMS, col_programs), _MAX_ROW_PROGRAMS.value
    )
    options = {"num_rows": num_rows, "C": width, "ROWS": rows, "COLS": cols, "num_warps": 8} | LAUNCH_OPTIONS
    return (col_programs, row_programs), gamma.new_empty(row_programs, 2, width), options


@triton.jit
def store_partial_sums(
    partial_sums: tl.tensor, first: tl.tensor, second: tl.tensor, col: tl.tensor, C: tl.tensor
) -> None:
    store_row(partial_sums, 2 * tl.program_id(1), col, tl.sum(first, 0), C)
    store_row(partial_sums, 2 * tl.program_id(1) + 1, col, tl.sum(second, 0), C)


@triton.jit
def _load_totals(partial_sums: tl.tensor, num_parts: tl.tensor, col: tl.tensor, C: tl.tensor) -> tl.tuple:
    part = tl.arange(0, _MAX_ROW_PROGRAMS)
    first = tl.sum(load_block(partial_sums, 2 * part, part < num_parts, col, C), 0)
    return first, tl.sum(load_block(partial_sums, 2 * part + 1, part < num_parts, col, C), 0)


@triton.jit
def _load_pivot(y: tl.tensor, num_rows: tl.tensor, col: tl.tensor, C: tl.tensor) -> tl.tensor:
    """A typical row. Measured from it, the sums of squares keep the variance beside a large mean."""
    row = tl.arange(0, 16).to(tl.int64) * num_rows // 16
    return tl.sum(load_block(y, row, row < num_rows, col, C).to(tl.float32), 0) / 16


@triton.jit(do_not_specialize=["num_rows"])
def _sum_powers(
    y: tl.tensor,
    partial_sums: tl.tensor,
    num_rows: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    pivot = _load_pivot(y, num_rows, col, C)
    sums, squares = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for first in range(tl.program_id(1) * ROWS, num_rows, tl.num_programs(1) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        value = load_block(y, row, row < num_rows, col, C).to(tl.float32) - pivot[None, :]
        value = tl.where((row < num_rows)[:, None], value, 0.0)
        sums, squares = sums + value, squares + value * value
    store_partial_sums(partial_sums, sums, squares, col, C)


@triton.jit(do_not_specialize=["num_parts", "num_rows"])
def _normalize(
    y: tl.tensor,
    partial_sums: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    power_sums: tl.tensor,
    statistics: tl.tensor,
    eps: tl.float32,
    slope: tl.float32,
    num_parts: tl.int32,
    HAS_PIVOT: tl.constexpr,
    num_rows: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    total, squares = _load_totals(partial_sums, num_parts, col, C)
    mean = total / num_rows
    variance = squares / num_rows - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    if HAS_PIVOT:
        mean += _load_pivot(y, num_rows, col, C)
    rstd = tl.rsqrt(variance + eps)
    if tl.program_id(1) == 0:
        store_row(statistics, 0, col, mean, C)
        store_row(statistics, 1, col, rstd, C)
        store_power_sums(power_sums + 3 * col, num_rows, mean, variance, col < C)
    scale, shift = load_row(gamma, 0, col, C), load_row(beta, 0, col, C)
    for first in range(tl.program_id(1) * ROWS, num_rows, tl.num_programs(1) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        value = load_block(y, row, row < num_rows, col, C).to(tl.float32)
        value = (value - mean[None, :]) * rstd[None, :] * scale[None, :] + shift[None, :]
        if residual is not None:
            value += load_block(residual, row, row < num_rows, col, C).to(tl.float32)
        store_block(out, row, row < num_rows, col, apply_leaky_relu(value, value, slope), C)


@triton.jit(do_not_specialize=["num_rows"])
def _normalize_backward(
    y: tl.tensor,
    partial_sums: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    slope: tl.float32,
    grad_y: tl.tensor,
    grad_gamma: tl.tensor,
    grad_beta: tl.tensor,
    grad_residual: tl.tensor,
    num_rows: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Without ``grad_y``, the first launch, which sums the gradients of gamma and beta."""
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    mean, rstd = load_row(statistics, 0, col, C)[None, :], load_row(statistics, 1, col, C)[None, :]
    scale, shift = load_row(gamma, 0, col, C)[None, :], load_row(beta, 0, col, C)[None, :]
    if grad_y is None:
        gamma_sum, beta_sum = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    else:
        gamma_sum, beta_sum = _load_totals(partial_sums, tl.num_programs(1), col, C)
        if tl.program_id(1) == 0:
            store_row(grad_gamma, 0, col, gamma_sum, C)
            store_row(grad_beta, 0, col, beta_sum, C)
        gamma_mean, beta_mean = gamma_sum[None, :] / num_rows, beta_sum[None, :] / num_rows
    for first in range(tl.program_id(1) * ROWS, num_rows, tl.num_programs(1) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        mask = row < num_rows
        standardized = (load_block(y, row, mask, col, C).to(tl.float32) - mean) * rstd
        sign = standardized * scale + shift if out is None else load_block(out, row, mask, col, C)
        delta = apply_leaky_relu(load_block(grad, row, mask, col, C).to(tl.float32), sign, slope)
        if grad_y is None:
            gamma_sum, beta_sum = gamma_sum + delta * standardized, beta_sum + delta
        else:
            if grad_residual is not None:
                store_block(grad_residual, row, mask, col, delta, C)
            store_block(
                grad_y, row, mask, col, (delta - beta_mean - standardized * gamma_mean) * rstd * scale, C
            )
    if grad_y is None:
        store_partial_sums(partial_sums, gamma_sum, beta_sum, col, C)
