"""The kernels of ``ops.curve_pooling``. A *group* is the rows of one softmax: a curve's, or a step's."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    atomic_add_row,
    compute_block_size,
    load_block,
    load_row,
    store_block,
    store_row,
)

_WARP_TILE_SIZE = 512
_MIN_SCORE = tl.constexpr(-3e38)


def pool_curves(features: Tensor, *rest: Tensor | None) -> None:
    num_clouds, num_curves, length, width = features.shape
    block = compute_block_size(width)
    sizes = (num_curves, length, width, _WARP_TILE_SIZE // block, block)
    _pool_curves[(num_clouds * (num_curves + length),)](
        features, *rest, *sizes, num_warps=1, **LAUNCH_OPTIONS
    )


def pool_curves_backward(features: Tensor, *rest: Tensor | None) -> None:
    num_rows, block = features.shape[:3].numel(), compute_block_size(features.size(3))
    rows = 4 * _WARP_TILE_SIZE // block
    sizes = (num_rows, *features.shape[1:], rows, block)
    _pool_curves_backward[(triton.cdiv(num_rows, rows),)](features, *rest, *sizes, **LAUNCH_OPTIONS)


@triton.jit(do_not_specialize=["n", "length"])
def _pool_curves(
    features: tl.tensor,
    weight: tl.tensor,
    mask: tl.tensor,
    per_curve: tl.tensor,
    per_step: tl.tensor,
    softmax_terms: tl.tensor,
    n: tl.int32,
    length: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each group. A cloud's curves come before its steps."""
    cloud, group = (tl.program_id(0) // (n + length)).to(tl.int64), tl.program_id(0) % (n + length)
    is_step, col = group >= n, tl.arange(0, BLOCK)
    first_row = cloud * n * length + tl.where(is_step, group - n, group * length)
    size, stride = tl.where(is_step, n, length), tl.where(is_step, length, 1)
    max_score, total = tl.full((), _MIN_SCORE, tl.float32), tl.zeros((), tl.float32)
    weights, pooled = load_row(weight, 0, col, C)[None, :], tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, ROWS):
        member = first + tl.arange(0, ROWS)
        values = load_block(features, first_row + member * stride, member < size, col, C)
        score = tl.sum(values * weights, 1)
        if mask is not None:
            is_present = tl.load(mask + cloud * n + member, mask=member < tl.where(is_step, n, 0), other=1)
            score = tl.where(is_present != 0, score, _MIN_SCORE)
        score = tl.where(member < size, score, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(score))
        term, rescale = tl.exp(score - new_max), tl.exp(max_score - new_max)
        pooled = pooled * rescale + tl.sum(term[:, None] * values, 0)
        max_score, total = new_max, total * rescale + tl.sum(term)
    if is_step:
        store_row(per_step, cloud * length + group - n, col, pooled / total, C)
    else:
        store_row(per_curve, cloud * n + group, col, pooled / total, C)
    tl.store(softmax_terms + 2 * tl.program_id(0), max_score)
    tl.store(softmax_terms + 2 * tl.program_id(0) + 1, total)


@triton.jit
def _backpropagate_group(
    rows: tl.tuple, score: tl.tensor, terms: tl.tensor, pooled: tl.tensor, grad: tl.tensor, index: tl.tensor
) -> tl.tuple:
    """The gradients of the rows and of their scores, from row ``index`` of one result."""
    values, valid, col, C = rows
    probability = tl.exp(score - tl.load(terms, mask=valid, other=0.0))
    probability /= tl.load(terms + 1, mask=valid, other=1.0)
    grad_values = probability[:, None] * load_block(grad, index, valid, col, C)
    return grad_values, tl.sum(grad_values * (values - load_block(pooled, index, valid, col, C)), 1)


@triton.jit(do_not_specialize=["num_rows", "n", "length"])
def _pool_curves_backward(
    features: tl.tensor,
    weight: tl.tensor,
    mask: tl.tensor,
    per_curve: tl.tensor,
    per_step: tl.tensor,
    softmax_terms: tl.tensor,
    grad_per_curve: tl.tensor,
    grad_per_step: tl.tensor,
    grad_features: tl.tensor,
    grad_weight: tl.tensor,
    num_rows: tl.int32,
    n: tl.int32,
    length: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, col = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    valid, curve, cloud = row < num_rows, row // length, row // length // n
    step = cloud * length + row % length
    values, weights = load_block(features, row.to(tl.int64), valid, col, C), load_row(weight, 0, col, C)
    rows, score = (values, valid, col, C), tl.sum(values * weights[None, :], 1)
    is_present = valid if mask is None else tl.load(mask + curve, mask=valid, other=0) != 0
    curve_terms, step_terms = (
        softmax_terms + 2 * (curve + cloud * length),
        softmax_terms + 2 * (step + (cloud + 1) * n),
    )
    from_curve = _backpropagate_group(rows, score, curve_terms, per_curve, grad_per_curve, curve.to(tl.int64))
    score = tl.where(is_present, score, _MIN_SCORE)
    from_step = _backpropagate_group(rows, score, step_terms, per_step, grad_per_step, step.to(tl.int64))
    grad_score = (from_curve[1] + tl.where(is_present, from_step[1], 0.0))[:, None]
    grad_values = from_curve[0] + from_step[0] + grad_score * weights[None, :]
    store_block(grad_features, row.to(tl.int64), valid, col, grad_values, C)
    atomic_add_row(grad_weight, 0, col, tl.sum(grad_score * values, 0), C)
