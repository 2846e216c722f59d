"""The kernels of ``ops.edge_terms``."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    accumulate_product,
    load_block,
    load_row,
    store_block,
)

PROGRAMS = 512  # Of the backward pass, each of which leaves a partial sum.
_ROWS, _COLS, _INPUTS = tl.constexpr(64), tl.constexpr(16), tl.constexpr(16)


def edge_terms(target: Tensor, source: Tensor, weight: Tensor, *rest: Tensor | None) -> None:
    grid = (triton.cdiv(len(target), _ROWS.value), triton.cdiv(len(weight), _COLS.value))
    _edge_terms[grid](
        target, source, weight, *rest, len(target), *weight.shape, num_warps=2, **LAUNCH_OPTIONS
    )


def edge_terms_backward(
    target: Tensor,
    source: Tensor,
    grad_target: Tensor,
    grad_source: Tensor,
    grad_parameters: Tensor,
    grad_x: Tensor | None,
) -> None:
    num_rows, width = grad_target.shape
    col_programs = triton.cdiv(width, _COLS.value)
    grid = (min(triton.cdiv(num_rows, _ROWS.value), triton.cdiv(PROGRAMS, col_programs)), col_programs)
    partial_sums = grad_parameters.new_empty(grid[0], len(grad_parameters))
    tensors = (target, source, grad_target, grad_source, partial_sums, grad_x)
    _edge_terms_backward[grid](*tensors, num_rows, width, target.size(1), num_warps=2, **LAUNCH_OPTIONS)
    torch.sum(partial_sums, 0, out=grad_parameters)


@triton.jit(do_not_specialize=["num_rows"])
def _edge_terms(
    target: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    out_target: tl.tensor,
    out_source: tl.tensor,
    num_rows: tl.int32,
    C: tl.int32,
    G: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    col, mask = tl.program_id(1) * _COLS + tl.arange(0, _COLS), row < num_rows
    source_term = tl.zeros((_ROWS, _COLS), tl.float32)
    if x is not None:
        source_term = load_block(x, row, mask, col, C).to(tl.float32)
    target_term = load_row(bias, 0, col, C)[None, :] - source_term
    for axis in tl.static_range(G):
        column = tl.load(weight + col * G + axis, mask=col < C, other=0.0)[None, :]
        target_term += tl.load(target + row * G + axis, mask=mask, other=0.0)[:, None] * column
        source_term += tl.load(source + row * G + axis, mask=mask, other=0.0)[:, None] * column
    store_block(out_target, row, mask, col, target_term, C)
    store_block(out_source, row, mask, col, source_term, C)


@triton.jit(do_not_specialize=["num_rows"])
def _edge_terms_backward(
    target: tl.tensor,
    source: tl.tensor,
    grad_target: tl.tensor,
    grad_source: tl.tensor,
    partial_sums: tl.tensor,
    grad_x: tl.tensor,
    num_rows: tl.int32,
    C: tl.int32,
    G: tl.constexpr,
) -> None:
    col, axis = tl.program_id(1) * _COLS + tl.arange(0, _COLS), tl.arange(0, _INPUTS)
    total = tl.zeros((_COLS, _INPUTS), tl.float32)
    for first in range(tl.program_id(0) * _ROWS, num_rows, tl.num_programs(0) * _ROWS):
        row = (first + tl.arange(0, _ROWS)).to(tl.int64)
        mask = row < num_rows
        target_delta, source_delta = (
            load_block(grad_target, row, mask, col, C),
            load_block(grad_source, row, mask, col, C),
        )
        if grad_x is not None:
            store_block(grad_x, row, mask, col, source_delta - target_delta, C)
        # Column G is the bias's input, which is 1.
        target_inputs = tl.where(axis[None, :] == G, 1.0, load_block(target, row, mask, axis, G))
        total = accumulate_product(total, tl.trans(target_delta), target_inputs, False)
        total = accumulate_product(
            total, tl.trans(source_delta), load_block(source, row, mask, axis, G), False
        )
    offset = tl.where(axis[None, :] < G, col[:, None] * G + axis[None, :], C * G + col[:, None])
    is_stored = (col < C)[:, None] & (axis <= G)[None, :]
    tl.store(partial_sums + tl.program_id(0) * C * (G + 1) + offset, total, mask=is_stored)
