"""The backward pass of a narrow ``edge_mlp``, which recomputes the edges.

It adds to the gradients atomically, so their last bits vary between runs.
"""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import PROJECT
from pyg_dense.ops.edge_mlp.triton_kernels.narrow_blocks import (
    PROGRAMS,
    RUNTIME_SIZES,
    TL_GRAM,
    TL_MAX,
    TL_MEAN,
    TL_MOMENTS,
    evaluate_rank,
    load_mlp,
    load_targets,
    plan_launch,
)
from pyg_dense.ops.kernel_utils.triton_blocks import (
    accumulate_product,
    apply_leaky_relu,
    atomic_add_block,
    atomic_add_row,
    cast_operand,
    load_block,
    load_row,
    multiply_blocks,
)


def narrow_backward(
    inputs: tuple[Tensor, ...],
    index: Tensor,
    reduce: int,
    slope: float,
    bf16: bool,
    grad: Tensor,
    argmax: Tensor,
    grads: list[Tensor],
) -> None:
    *mlp_grads, grad_projection, grad_scale = grads
    args, options, (blocks, chunks, _) = plan_launch(inputs, index, reduce, slope, bf16, backward=True)
    programs = min(blocks, PROGRAMS) if options["DEPTH"] else blocks
    _backward[(programs, chunks)](*args, grad, argmax, *mlp_grads, grad_scale, reduce, **options)
    if reduce == PROJECT:
        args, options, (blocks, chunks, parts) = plan_launch(inputs, index, reduce, slope, bf16)
        programs = min(blocks, max(2 * PROGRAMS // (chunks * parts * index.size(1)), 1))
        grid = (programs, chunks, parts * index.size(1))
        _projection_backward[grid](*args, grad, grad_projection, **options)


@triton.jit
def _backpropagate_layer(
    delta: tl.tensor,
    layer_input: tl.tensor,
    layer_output: tl.tensor,
    sums: tl.tuple,
    weight: tl.tensor,
    slope: tl.tensor,
    BF16: tl.constexpr,
) -> tl.tuple:
    """The gradient at a layer's input, and the running sums for its weight and bias."""
    delta = cast_operand(apply_leaky_relu(delta, layer_output, slope), BF16)
    grad_weight = accumulate_product(sums[0], tl.trans(delta), layer_input, BF16)
    # A product with ones sums the rows into fewer registers than a whole block would take.
    grad_bias = accumulate_product(
        sums[1], tl.trans(delta), tl.full((delta.shape[0], 16), 1.0, tl.float32), BF16
    )
    return multiply_blocks(delta, weight, BF16), (grad_weight, grad_bias)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _backward(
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
    grad: tl.tensor,
    argmax: tl.tensor,
    grad_target: tl.tensor,
    grad_source: tl.tensor,
    grad_weights: tl.tensor,
    grad_biases: tl.tensor,
    grad_scale: tl.tensor,
    REDUCE: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
    DEPTH: tl.constexpr,
    TARGETS: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    graph, mlp = (
        (source, index, num_targets, num_sources, k),
        load_mlp(weights, biases, col, slope, DEPTH, C, BF16),
    )
    layer1 = (tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((BLOCK, 16), tl.float32))
    layer2 = layer1
    if REDUCE == TL_MOMENTS:
        grad_out, grad_quadratic = load_row(grad, 0, col, C)[None, :], 2 * load_row(grad, 1, col, C)[None, :]
    elif REDUCE == TL_GRAM:
        grad_out = load_row(grad, 0, col, C)[None, :]
        grad_gram = load_block(grad + C, col, col < C, col, C)
        grad_quadratic = cast_operand(grad_gram + tl.trans(grad_gram), BF16)
    # Hoisted out of these loops, the addresses would overflow the registers.
    for first in tl.range(
        tl.program_id(0) * TARGETS, num_targets, tl.num_programs(0) * TARGETS, disable_licm=True
    ):
        row = (first + tl.arange(0, TARGETS)).to(tl.int64)
        if REDUCE == TL_MEAN:
            degree = tl.zeros((TARGETS,), tl.float32)
            for rank in range(k):
                entry = tl.load(index + row * k + rank, mask=row < num_targets, other=-1)
                degree += ((entry >= 0) & (entry < num_sources)).to(tl.float32)
            inverse_degree = 1 / tl.maximum(degree, 1.0)
        total, grad_scale_sum = tl.zeros((TARGETS, BLOCK), tl.float32), tl.zeros((TARGETS,), tl.float32)
        # Each rank reloads the targets and their gradient from the cache, to free two blocks of registers.
        for rank in tl.range(k, disable_licm=True):
            targets = load_targets(target, dilation_scale, num_scales, first, num_targets, col, C, TARGETS)
            j, mask, h0, h1, h2 = evaluate_rank(graph, mlp, targets, rank, C, DEPTH, BF16)
            if REDUCE == TL_MAX:
                is_argmax = load_block(argmax, row, mask, col, C) == rank
                delta = tl.where(is_argmax, load_block(grad, row, mask, col, C), 0.0)
            elif REDUCE == TL_MEAN:
                delta = load_block(grad, row, mask, col, C) * inverse_degree[:, None]
            elif REDUCE == TL_MOMENTS:
                delta = grad_out + h2 * grad_quadratic
            elif REDUCE == TL_GRAM:
                delta = grad_out + multiply_blocks(h2, grad_quadratic, BF16)
            else:
                delta = tl.zeros((TARGETS, BLOCK), tl.float32)
                for col_start in range(0, P, PART):
                    part = col_start + tl.arange(0, PART)
                    weight = load_block(projection + rank * P * C, part, part < P, col, C)
                    delta = accumulate_product(
                        delta, load_block(grad, row, row < num_targets, part, P), weight, BF16
                    )
            delta = tl.where(mask[:, None], delta, 0.0)
            if DEPTH > 1:
                delta, layer2 = _backpropagate_layer(delta, h1, h2, layer2, mlp[1][0], slope, BF16)
            if DEPTH > 0:
                delta, layer1 = _backpropagate_layer(delta, h0, h1, layer1, mlp[0][0], slope, BF16)
            delta = apply_leaky_relu(delta, h0, slope)
            total += delta
            atomic_add_block(grad_source, j, mask[:, None], col, targets[2][:, None] * delta, C)
            if dilation_scale is not None:
                grad_scale_sum += tl.sum(delta * load_block(source, j, mask, col, C), 1)
        atomic_add_block(grad_target, row, (row < num_targets)[:, None], col, total, C)
        if dilation_scale is not None:
            tl.atomic_add(grad_scale + row, grad_scale_sum, mask=row < num_scales, sem="relaxed")
    for layer in tl.static_range(DEPTH):
        grad_weight, grad_bias = layer1 if layer == 0 else layer2
        atomic_add_block(grad_weights + layer * C * C, col, (col < C)[:, None], col, grad_weight, C)
        atomic_add_row(grad_biases, layer, col, tl.sum(grad_bias, 1) / 16, C)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _projection_backward(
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
    grad: tl.tensor,
    grad_projection: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
    DEPTH: tl.constexpr,
    TARGETS: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    """Each rank has its own weights, so here a program keeps one rank and runs over the targets."""
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rank, part = tl.program_id(2) % k, tl.program_id(2) // k * PART + tl.arange(0, PART)
    graph, mlp = (
        (source, index, num_targets, num_sources, k),
        load_mlp(weights, biases, col, slope, DEPTH, C, BF16),
    )
    total = tl.zeros((PART, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * TARGETS, num_targets, tl.num_programs(0) * TARGETS):
        targets = load_targets(target, dilation_scale, num_scales, first, num_targets, col, C, TARGETS)
        row = targets[0]
        _, _, _, _, h = evaluate_rank(graph, mlp, targets, rank, C, DEPTH, BF16)
        total = accumulate_product(
            total, tl.trans(load_block(grad, row, row < num_targets, part, P)), h, BF16
        )
    atomic_add_block(grad_projection + rank.to(tl.int64) * P * C, part, (part < P)[:, None], col, total, C)
