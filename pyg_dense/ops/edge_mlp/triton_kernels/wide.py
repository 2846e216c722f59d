"""The forward and backward pass of a wide ``edge_mlp``, for the mean, the max and the Gram sums.

The loops over tiles forbid hoisting: all stages' addresses together would not fit the registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import GRAM
from pyg_dense.ops.edge_mlp.triton_kernels.narrow_blocks import RUNTIME_SIZES, TL_GRAM, TL_MAX
from pyg_dense.ops.edge_mlp.triton_kernels.wide_tiles import (
    EDGES,
    accumulate_sums,
    evaluate_tile,
    group_by_target,
    load_edges,
    load_slot,
    multiply_tile,
    store_slot,
)
from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    apply_leaky_relu,
    atomic_add_block,
    has_warp_group_products,
    load_block,
    load_row,
    store_block,
)

PROGRAMS = 256
_FILL_SIZE = tl.constexpr(2048)
_BUFFER = 1 << 25  # Numbers in the slots and sums of all programs, however many edges there are.


def wide_forward(
    inputs: tuple[Tensor, ...],
    index: Tensor,
    reduce: int,
    slope: float,
    bf16: bool,
    out: Tensor,
    argmax: Tensor,
) -> None:
    programs, args, options = _plan_launch(inputs, index, slope, bf16, backward=False)
    partial = out.new_empty(programs, *out.shape) if reduce == GRAM else out
    _wide_forward[(programs,)](*args, partial, argmax, reduce, **options)
    if reduce == GRAM:
        torch.sum(partial, 0, out=out)


def wide_backward(
    inputs: tuple[Tensor, ...],
    index: Tensor,
    reduce: int,
    slope: float,
    bf16: bool,
    grad: Tensor,
    argmax: Tensor,
    grads: list[Tensor],
) -> None:
    *mlp_grads, _, grad_scale = grads
    programs, args, options = _plan_launch(inputs, index, slope, bf16, backward=True)
    grad_gram = None
    if reduce == GRAM:
        grad_gram = torch.empty_like(grad[1:], dtype=torch.bfloat16 if bf16 else None)
        torch.add(grad[1:], grad[1:].t(), out=grad_gram)
    _wide_backward[(programs,)](*args, grad, grad_gram, argmax, *mlp_grads, grad_scale, reduce, **options)


def _plan_launch(
    inputs: tuple[Tensor, ...], index: Tensor, slope: float, bf16: bool, backward: bool
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    target, source, weights, biases, _, dilation_scale = inputs
    (num_targets, k), (depth, width, _) = index.shape, weights.shape
    ranks, slots = max(triton.next_power_of_2(k), 8), depth + 1 + backward
    max_programs = max(_BUFFER // (slots * (EDGES.value + width) * width), 1)
    programs = min(triton.cdiv(num_targets * ranks, EDGES.value), PROGRAMS, max_programs)
    weights = weights.bfloat16() if bf16 else weights
    scratch = weights.new_empty(programs, slots, EDGES.value, width)
    sizes = (num_targets, len(source), k, len(dilation_scale), depth, width)
    tile, warps = min(width, 32), 8
    if bf16 and has_warp_group_products():  # A program runs (width / tile)² dependent products for a layer.
        tile, warps = (64, 8) if width % 64 == 0 else (tile, 4)
    options = {"RANKS": ranks, "TILE": tile, "BF16": bf16, "num_warps": warps} | LAUNCH_OPTIONS
    return programs, (target, source, weights, biases, dilation_scale, index, scratch, *sizes, slope), options


@triton.jit
def _count_edges(mask: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return tl.sum(group_by_target(mask[:, None].to(tl.float32), RANKS), 1)


@triton.jit(do_not_specialize=[*RUNTIME_SIZES, "depth"])
def _wide_forward(
    target: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    dilation_scale: tl.tensor,
    index: tl.tensor,
    scratch: tl.tensor,
    num_targets: tl.int32,
    num_sources: tl.int32,
    k: tl.int32,
    num_scales: tl.int32,
    depth: tl.int32,
    C: tl.int32,
    slope: tl.float32,
    out: tl.tensor,
    argmax: tl.tensor,
    REDUCE: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    graph, mlp = (
        (index, dilation_scale, num_targets, num_sources, k, num_scales),
        (target, source, weights, biases, depth, slope),
    )
    TARGETS: tl.constexpr = EDGES // RANKS
    scratch += tl.program_id(0) * (depth + 1) * EDGES * C
    if REDUCE == TL_GRAM:  # Each program has its own sums, so the additions come in a fixed order.
        out += tl.program_id(0) * (1 + C) * C
        for start in range(0, (1 + C) * C, _FILL_SIZE):
            offset = start + tl.arange(0, _FILL_SIZE)
            tl.store(out + offset, 0.0, mask=offset < (1 + C) * C)
    for first in tl.range(
        tl.program_id(0) * TARGETS, num_targets, tl.num_programs(0) * TARGETS, disable_licm=True
    ):
        edges = load_edges(graph, first, RANKS)
        evaluate_tile(scratch, mlp, edges, C, TILE, BF16)
        if REDUCE == TL_GRAM:
            accumulate_sums((out, out + C), scratch, depth, depth, C, TILE, BF16)
        else:
            row, degree = (first + tl.arange(0, TARGETS)).to(tl.int64), _count_edges(edges[2], RANKS)
            for col_start in range(0, C, TILE):
                col = col_start + tl.arange(0, TILE)
                h = load_slot(scratch, depth, col, C)
                if REDUCE == TL_MAX:
                    maximum, rank = tl.max(
                        group_by_target(tl.where(edges[2][:, None], h, -float("inf")), RANKS), 1, True
                    )
                    maximum += tl.sum(
                        group_by_target(tl.where(h != h, h, 0.0), RANKS), 1
                    )  # `tl.max` skips NaN.
                    store_block(out, row, row < num_targets, col, tl.where(degree > 0, maximum, 0.0), C)
                    store_block(argmax, row, row < num_targets, col, rank, C)
                else:
                    store_block(
                        out,
                        row,
                        row < num_targets,
                        col,
                        tl.sum(group_by_target(h, RANKS), 1) / tl.maximum(degree, 1.0),
                        C,
                    )


@triton.jit(do_not_specialize=[*RUNTIME_SIZES, "depth"])
def _wide_backward(
    target: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    dilation_scale: tl.tensor,
    index: tl.tensor,
    scratch: tl.tensor,
    num_targets: tl.int32,
    num_sources: tl.int32,
    k: tl.int32,
    num_scales: tl.int32,
    depth: tl.int32,
    C: tl.int32,
    slope: tl.float32,
    grad: tl.tensor,
    grad_gram: tl.tensor,
    argmax: tl.tensor,
    grad_target: tl.tensor,
    grad_source: tl.tensor,
    grad_weights: tl.tensor,
    grad_biases: tl.tensor,
    grad_scale: tl.tensor,
    REDUCE: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    """The gradient before a layer's activation goes to the slot above its output, which is free by then."""
    graph, mlp = (
        (index, dilation_scale, num_targets, num_sources, k, num_scales),
        (target, source, weights, biases, depth, slope),
    )
    TARGETS: tl.constexpr = EDGES // RANKS
    scratch += tl.program_id(0) * (depth + 2) * EDGES * C
    for first in tl.range(
        tl.program_id(0) * TARGETS, num_targets, tl.num_programs(0) * TARGETS, disable_licm=True
    ):
        edges = load_edges(graph, first, RANKS)
        row, j, mask, scale = edges
        evaluate_tile(scratch, mlp, edges, C, TILE, BF16)
        for col_start in range(0, C, TILE):
            col = col_start + tl.arange(0, TILE)
            if REDUCE == TL_GRAM:
                delta = load_row(grad, 0, col, C)[None, :] + multiply_tile(
                    scratch, depth, grad_gram, col, C, False, BF16
                )
                delta = tl.where(mask[:, None], delta, 0.0)
            elif REDUCE == TL_MAX:
                is_argmax = load_block(argmax, row, mask, col, C) == (tl.arange(0, EDGES) % RANKS)[:, None]
                delta = tl.where(is_argmax, load_block(grad, row, mask, col, C), 0.0)
            else:
                delta = group_by_target(load_block(grad, row, mask, col, C), RANKS)
                delta = tl.reshape(
                    delta / tl.maximum(_count_edges(mask, RANKS), 1.0)[:, None, :], (EDGES, TILE)
                )
            store_slot(
                scratch, depth + 1, col, apply_leaky_relu(delta, load_slot(scratch, depth, col, C), slope), C
            )
        tl.debug_barrier()
        for step in range(depth):
            layer = depth - 1 - step
            sums = (grad_biases + layer * C, grad_weights + layer * C * C)
            accumulate_sums(sums, scratch, layer + 2, layer, C, TILE, BF16)
            for col_start in range(0, C, TILE):
                col = col_start + tl.arange(0, TILE)
                delta = multiply_tile(scratch, layer + 2, weights + layer * C * C, col, C, False, BF16)
                store_slot(
                    scratch,
                    layer + 1,
                    col,
                    apply_leaky_relu(delta, load_slot(scratch, layer, col, C), slope),
                    C,
                )
            tl.debug_barrier()
        targets = (first + tl.arange(0, TARGETS)).to(tl.int64)
        for col_start in range(0, C, TILE):
            col = col_start + tl.arange(0, TILE)
            delta = load_slot(scratch, 1, col, C)
            total = tl.sum(group_by_target(delta, RANKS), 1)
            atomic_add_block(grad_target, targets, (targets < num_targets)[:, None], col, total, C)
            atomic_add_block(grad_source, j, mask[:, None], col, scale[:, None] * delta, C)
            if num_scales > 0:
                grad_scale_sum = tl.sum(delta * load_block(source, j, mask, col, C), 1)
                tl.atomic_add(grad_scale + row, grad_scale_sum, mask=mask, sem="relaxed")
