"""For narrow MLPs, whose weights stay on the chip: a block of targets goes through one rank at a time."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import GRAM, MAX, MEAN, MOMENTS, PROJECT
from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    accumulate_product,
    apply_leaky_relu,
    cast_operand,
    compute_block_size,
    has_warp_group_products,
    load_block,
    load_row,
)

TL_MOMENTS, TL_GRAM, TL_MEAN, TL_MAX, TL_PROJECT = map(tl.constexpr, (MOMENTS, GRAM, MEAN, MAX, PROJECT))
_CHUNK = 64  # Channels at a time, where they are independent.
PROGRAMS = 512  # For the kernels that keep sums: enough to fill a GPU, and few partial sums.
RUNTIME_SIZES = ["num_targets", "num_sources", "k", "num_scales"]


def _select_tile(
    width: int, block: int, depth: int, reduce: int, bf16: bool, backward: bool
) -> tuple[int, int, int]:
    """The targets and warps of a program, and its outputs of a projection.

    Chosen for few instructions for each edge, among the shapes that fit the registers.
    """
    if bf16 and width % block == 0 and has_warp_group_products():
        # A product of 64 rows reads its weights from shared memory. At 64 channels the backward pass then
        # spills a few registers, which costs far less than the barriers of a smaller tile.
        if reduce == PROJECT and depth == 0 and not backward:
            return 128, 8, 128
        if backward and depth == 2 and block == 64:  # With 64 rows, the spills would outgrow the L1 cache.
            return 32, 4, 64
        if block >= 32 and (depth > 0 or reduce in (GRAM, PROJECT)):
            return 64, 4, 64 if depth else 128
    if reduce == PROJECT and not backward:  # Each rank has new weights, which a large tile uses more often.
        if depth == 0:
            return (64, 8, 128) if bf16 else (32, 4, 64)
        return (64 if bf16 else 16), 8, 64
    if reduce == PROJECT and depth == 0 and block == _CHUNK and bf16:
        return 32, 8, 64
    if block == 16:  # One warp needs no barrier.
        return 16, 1 if bf16 or depth == 0 else 2, 32
    return 16, block // (8 if backward else 16), 32


def plan_launch(
    inputs: tuple[Tensor, ...], index: Tensor, reduce: int, slope: float, bf16: bool, backward: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any], tuple[int, int, int]]:
    """What all kernels take, and the counts of target blocks, channel chunks and projection parts."""
    target, source, weights, biases, projection, dilation_scale = inputs
    width, out_width, depth = target.size(1), projection.size(1), len(weights)
    block = triton.next_power_of_2(width)
    if depth == 0 and reduce != GRAM:
        block = min(block, _CHUNK)
    targets, warps, part = _select_tile(width, block, depth, reduce, bf16, backward)
    part = min(compute_block_size(out_width), part)
    options = {
        "C": width,
        "P": out_width,
        "DEPTH": depth,
        "TARGETS": targets,
        "BLOCK": block,
        "PART": part,
        "BF16": bf16,
        "num_warps": warps,
    } | LAUNCH_OPTIONS
    counts = (
        triton.cdiv(len(index), targets),
        triton.cdiv(width, block),
        max(triton.cdiv(out_width, part), 1),
    )
    inputs = (target, source, weights, biases, projection.bfloat16() if bf16 else projection)
    return (
        (
            *inputs,
            dilation_scale if len(dilation_scale) else None,
            index,
            len(index),
            len(source),
            index.size(1),
            len(dilation_scale),
            slope,
        ),
        options,
        counts,
    )


@triton.jit
def load_mlp(
    weights: tl.tensor,
    biases: tl.tensor,
    col: tl.tensor,
    slope: tl.tensor,
    DEPTH: tl.constexpr,
    C: tl.constexpr,
    BF16: tl.constexpr,
) -> tl.tuple:
    layer1, layer2 = (col, col), (col, col)  # Placeholders for the layers that the MLP lacks.
    if DEPTH > 0:
        layer1 = cast_operand(load_block(weights, col, col < C, col, C), BF16), load_row(biases, 0, col, C)
    if DEPTH > 1:
        layer2 = (
            cast_operand(load_block(weights + C * C, col, col < C, col, C), BF16),
            load_row(biases, 1, col, C),
        )
    return layer1, layer2, col, slope


@triton.jit
def _apply_layer(h: tl.tensor, layer: tl.tuple, slope: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    weight, bias = layer
    y = accumulate_product(tl.broadcast_to(bias[None, :], h.shape), h, tl.trans(weight), BF16)
    return apply_leaky_relu(y, y, slope)


@triton.jit
def evaluate_rank(
    graph: tl.tuple,
    mlp: tl.tuple,
    targets: tl.tuple,
    rank: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
    BF16: tl.constexpr,
) -> tl.tuple:
    """The sources of one rank, whether they are present, and three layers' outputs.

    An absent edge's last output is zero. A shallower MLP repeats its last output.
    """
    source, index, num_targets, num_sources, k = graph
    layer1, layer2, col, slope = mlp
    row, target_block, scale = targets
    j = tl.load(index + row * k + rank, mask=row < num_targets, other=-1)
    mask = (j >= 0) & (j < num_sources)
    y = target_block + scale[:, None] * load_block(source, j, mask, col, C)
    h0 = apply_leaky_relu(y, y, slope)
    h1 = _apply_layer(h0, layer1, slope, BF16) if DEPTH > 0 else h0
    h2 = _apply_layer(h1, layer2, slope, BF16) if DEPTH > 1 else h1
    # As operands, the inputs of the layers take half the registers until the backward pass needs them.
    h0, h1 = cast_operand(h0, BF16 and DEPTH > 0), cast_operand(h1, BF16 and DEPTH > 1)
    return j, mask, h0, h1, tl.where(mask[:, None], h2, 0.0)


@triton.jit
def load_targets(
    target: tl.tensor,
    dilation_scale: tl.tensor,
    num_scales: tl.tensor,
    first: tl.tensor,
    num_targets: tl.tensor,
    col: tl.tensor,
    C: tl.tensor,
    TARGETS: tl.constexpr,
) -> tl.tuple:
    row = (first + tl.arange(0, TARGETS)).to(tl.int64)
    if dilation_scale is None:
        scale = tl.full((TARGETS,), 1.0, tl.float32)
    else:
        scale = tl.load(dilation_scale + row, mask=row < num_scales, other=1.0)
    return row, load_block(target, row, row < num_targets, col, C), scale
