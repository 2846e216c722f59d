"""The backward pass of a max with no hidden layer, where each channel needs only its argmax edge."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.edge_mlp.triton_kernels.narrow_blocks import load_targets
from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    apply_leaky_relu,
    atomic_add_block,
    load_block,
)

_TARGETS, _BLOCK = tl.constexpr(16), tl.constexpr(32)


def max_backward(
    inputs: tuple[Tensor, ...], index: Tensor, slope: float, grad: Tensor, argmax: Tensor, grads: list[Tensor]
) -> None:
    target, source, *_, dilation_scale = inputs
    sizes = (*index.shape, len(dilation_scale), target.size(1))
    tensors = (target, source, dilation_scale, index, grad, argmax, *grads[:2], grads[-1])
    _max_backward[(triton.cdiv(len(index), _TARGETS.value),)](*tensors, *sizes, slope, **LAUNCH_OPTIONS)


@triton.jit(do_not_specialize=["num_targets", "k", "num_scales"])
def _max_backward(
    target: tl.tensor,
    source: tl.tensor,
    dilation_scale: tl.tensor,
    index: tl.tensor,
    grad: tl.tensor,
    argmax: tl.tensor,
    grad_target: tl.tensor,
    grad_source: tl.tensor,
    grad_scale: tl.tensor,
    num_targets: tl.int32,
    k: tl.int32,
    num_scales: tl.int32,
    C: tl.int32,
    slope: tl.float32,
) -> None:
    first, grad_scale_sum = tl.program_id(0) * _TARGETS, tl.zeros((_TARGETS, _BLOCK), tl.float32)
    for col_start in range(0, C, _BLOCK):
        col = col_start + tl.arange(0, _BLOCK)
        row, target_block, scale = load_targets(
            target, dilation_scale, num_scales, first, num_targets, col, C, _TARGETS
        )
        rank = load_block(argmax, row, row < num_targets, col, C)  # -1 for a target with no edge.
        is_argmax = (rank >= 0) & (row < num_targets)[:, None] & (col < C)[None, :]
        offset = tl.load(index + row[:, None] * k + rank, mask=is_argmax, other=0) * C + col[None, :]
        source_block = tl.load(source + offset, mask=is_argmax, other=0.0)
        delta = apply_leaky_relu(
            tl.where(is_argmax, load_block(grad, row, row < num_targets, col, C), 0.0),
            target_block + scale[:, None] * source_block,
            slope,
        )
        atomic_add_block(grad_target, row, (row < num_targets)[:, None], col, delta, C)
        tl.atomic_add(grad_source + offset, scale[:, None] * delta, mask=is_argmax, sem="relaxed")
        grad_scale_sum += delta * source_block
    targets = first + tl.arange(0, _TARGETS)
    tl.atomic_add(grad_scale + targets, tl.sum(grad_scale_sum, 1), mask=targets < num_scales, sem="relaxed")
