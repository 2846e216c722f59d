"""Attentive pooling of a cloud's curves: over the steps of each curve, and over the curves at each step."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.curve_pooling import reference

TRITON_MAX_WIDTH = 512  # A program holds whole rows.


def pool_curves(features: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """``[B, n, C]`` and ``[B, L, C]`` from ``[B, n, L, C]``, by a softmax of ``features · weight``.

    ``weight`` is ``[1, C]``. The curves outside ``mask`` ``[B, n]`` do not count for the steps.
    """
    is_supported = features.numel() > 0 and features.size(3) <= TRITON_MAX_WIDTH
    is_supported = is_supported and features.dtype == weight.dtype == torch.float32
    if not is_supported or select_backend(features) != "triton" or requires_reference(features, weight):
        return reference.pool_curves(features, weight, mask)
    mask = None if mask is None else mask.contiguous()
    return _forward(features.contiguous(), weight.contiguous(), mask)[:2]


def _allocate_outputs(features: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates both results, and each softmax's largest score and denominator."""
    num_clouds, num_curves, length, width = features.shape
    return (
        features.new_empty(num_clouds, num_curves, width),
        features.new_empty(num_clouds, length, width),
        features.new_empty(num_clouds, num_curves + length, 2),
    )


@torch.library.custom_op("pyg_dense::curve_pooling", mutates_args=())
def _forward(features: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _allocate_outputs(features)
    launch(_load_kernels().pool_curves, features, features, weight, mask, *outputs)
    return outputs


def _allocate_grads(features: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(features), torch.zeros_like(weight)


@torch.library.custom_op("pyg_dense::curve_pooling_backward", mutates_args=())
def _backward(
    features: Tensor, weight: Tensor, mask: Tensor | None, outputs: list[Tensor], output_grads: list[Tensor]
) -> tuple[Tensor, Tensor]:
    grads = _allocate_grads(features, weight)
    tensors = (features, weight, mask, *outputs, *[grad.contiguous() for grad in output_grads], *grads)
    launch(_load_kernels().pool_curves_backward, features, *tensors)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _compute_grads(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    features, weight, mask, *outputs = ctx.saved_tensors
    grads = [torch.zeros_like(outputs[i]) if g is None else g for i, g in enumerate(output_grads[:2])]
    if not torch.is_grad_enabled():
        return *_backward(features, weight, mask, outputs, grads), None

    def call_reference(features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return reference.pool_curves(features, weight, mask)

    return *differentiate_reference(call_reference, (features, weight), tuple(grads)), None


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(_compute_grads, setup_context=_setup_context)
_backward.register_fake(_allocate_grads)


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.curve_pooling import triton_kernels

    return triton_kernels
