"""The forward pass of a narrow ``edge_mlp``. Sums over all edges are made for each program, then added."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import GRAM, MOMENTS, PROJECT
from pyg_dense.ops.edge_mlp.triton_kernels.narrow_blocks import (
    PROGRAMS,
    RUNTIME_SIZES,
    TL_GRAM,
    TL_MAX,
    TL_MEAN,
    TL_MOMENTS,
    TL_PROJECT,
    evaluate_rank,
    load_mlp,
    load_targets,
    plan_launch,
)
from pyg_dense.ops.kernel_utils.triton_blocks import (
    accumulate_product,
    load_block,
    store_block,
    store_row,
)


def narrow_forward(
    inputs: tuple[Tensor, ...],
    index: Tensor,
    reduce: int,
    slope: float,
    bf16: bool,
    out: Tensor,
    argmax: Tensor,
) -> None:
    args, options, (blocks, chunks, parts) = plan_launch(inputs, index, reduce, slope, bf16)
    is_sum = reduce in (MOMENTS, GRAM)
    programs = min(blocks, PROGRAMS) if is_sum else blocks
    partial_sums = programs if is_sum else chunks if reduce == PROJECT else 1
    partial = out if partial_sums == 1 else out.new_empty(partial_sums, *out.shape)
    _forward[(programs, chunks, parts)](*args, partial, argmax, reduce, **options)
    if partial is not out:
        torch.sum(partial, 0, out=out)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _forward(
    target: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    projection: tl.tensor,
    dilation_scale: tl.tensor,
    index: tl.tensor,
    num_targets: tl.int32,
    num_sources: tl.int32,
    k: tl.int32,
    num_scales: tl.int32,
    slope: tl.float32,
    out: tl.tensor,
    argmax: tl.tensor,
    REDUCE: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    DEPTH: tl.constexpr,
    TARGETS: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    col, part = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(2) * PART + tl.arange(0, PART)
    graph, mlp = (
        (source, index, num_targets, num_sources, k),
        load_mlp(weights, biases, col, slope, DEPTH, C, BF16),
    )
    sums, squares = tl.zeros((TARGETS, BLOCK), tl.float32), tl.zeros((TARGETS, BLOCK), tl.float32)
    gram = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * TARGETS, num_targets, tl.num_programs(0) * TARGETS):
        targets = load_targets(target, dilation_scale, num_scales, first, num_targets, col, C, TARGETS)
        row = targets[0]
        total = tl.zeros((TARGETS, PART if REDUCE == TL_PROJECT else BLOCK), tl.float32)
        max_rank, degree = tl.full((TARGETS, BLOCK), -1, tl.int32), tl.zeros((TARGETS,), tl.float32)
        for rank in range(k):
            _, mask, _, _, h = evaluate_rank(graph, mlp, targets, rank, C, DEPTH, BF16)
            if REDUCE == TL_MAX:
                is_larger = mask[:, None] & ((max_rank < 0) | (h > total) | (h != h))
                total, max_rank = tl.where(is_larger, h, total), tl.where(is_larger, rank, max_rank)
            elif REDUCE == TL_MEAN:
                total, degree = total + h, degree + mask.to(tl.float32)
            elif REDUCE == TL_PROJECT:
                weight = load_block(projection + rank * P * C, part, part < P, col, C)
                total = accumulate_product(total, h, tl.trans(weight), BF16)
            elif REDUCE == TL_MOMENTS:
                sums, squares = sums + h, squares + h * h
            else:
                sums, gram = sums + h, accumulate_product(gram, tl.trans(h), h, BF16)
        if REDUCE == TL_MAX:
            store_block(out, row, row < num_targets, col, total, C)
            store_block(argmax, row, row < num_targets, col, max_rank, C)
        elif REDUCE == TL_MEAN:
            store_block(out, row, row < num_targets, col, total / tl.maximum(degree, 1.0)[:, None], C)
        elif REDUCE == TL_PROJECT:
            store_block(
                out + tl.program_id(1).to(tl.int64) * num_targets * P, row, row < num_targets, part, total, P
            )
    partial_sum = out + tl.program_id(0) * (1 + C if REDUCE == TL_GRAM else 2) * C
    if REDUCE == TL_MOMENTS:
        store_row(partial_sum, 0, col, tl.sum(sums, 0), C)
        store_row(partial_sum, 1, col, tl.sum(squares, 0), C)
    elif REDUCE == TL_GRAM:
        store_row(partial_sum, 0, col, tl.sum(sums, 0), C)
        store_block(partial_sum + C, col, col < C, col, gram, C)
