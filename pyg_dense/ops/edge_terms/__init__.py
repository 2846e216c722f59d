"""``W (target_i + source_j) + b + x_j − x_i`` as a term of ``i`` plus a term of ``j``, in one pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.edge_terms import reference
from pyg_dense.ops.numerics import disable_autocast, promote_to_float32

TRITON_MAX_INPUTS = 15  # With the bias, they fill one block of 16 columns.


def compute_edge_terms(
    target: Tensor,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    x_target: Tensor | None = None,
    x_source: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Both terms in at least float32: rounding them to bfloat16 would lose their small sum."""
    weight, bias = promote_to_float32(weight), None if bias is None else promote_to_float32(bias)
    x = target if x_target is None else x_target
    is_supported = (
        select_backend(x) == "triton" == select_backend(weight)
        and x_target is x_source
        and target.size(0) == source.size(0) > 0
        and weight.size(1) <= TRITON_MAX_INPUTS
        and not (target.requires_grad or source.requires_grad)
    )
    if bias is not None and is_supported and not requires_reference(target, source, weight, bias, x):
        skip = None if x_target is None else x_target.contiguous()
        return _forward(target.contiguous(), source.contiguous(), weight.contiguous(), bias, skip)
    with disable_autocast(weight):
        return reference.compute_edge_terms(target, source, weight, bias, x_target, x_source)


def _allocate_outputs(target: Tensor, _source: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (target.size(0), weight.size(0))
    return weight.new_empty(shape), weight.new_empty(shape)


@torch.library.custom_op("pyg_dense::edge_terms", mutates_args=())
def _forward(
    target: Tensor, source: Tensor, weight: Tensor, bias: Tensor, x: Tensor | None
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(target, source, weight)
    launch(_load_kernels().edge_terms, weight, target, source, weight, bias, x, *outputs)
    return outputs


def _allocate_grads(
    target: Tensor, _source: Tensor, grad: Tensor, _: Tensor, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Allocates the gradients of the weight and the bias in one vector, and that of ``x`` in ``dtype``."""
    grad_x = grad.new_empty(0) if dtype is None else grad.new_empty(grad.shape, dtype=dtype)
    return grad.new_empty(grad.size(1) * (target.size(1) + 1)), grad_x


@torch.library.custom_op("pyg_dense::edge_terms_backward", mutates_args=())
def _backward(
    target: Tensor, source: Tensor, grad_target: Tensor, grad_source: Tensor, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    grad_parameters, grad_x = _allocate_grads(target, source, grad_target, grad_source, dtype)
    inputs = (target, source, grad_target.contiguous(), grad_source.contiguous())
    launch(
        _load_kernels().edge_terms_backward,
        target,
        *inputs,
        grad_parameters,
        None if dtype is None else grad_x,
    )
    return grad_parameters, grad_x


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, x = inputs
    ctx.save_for_backward(*tensors)
    ctx.x_dtype = None if x is None else x.dtype


def _compute_grads(ctx: Any, grad_target: Tensor, grad_source: Tensor) -> tuple[Tensor | None, ...]:
    target, source, weight, bias = ctx.saved_tensors
    if torch.is_grad_enabled():
        grad_x = grad_source - grad_target
        grad_weight, grad_bias = differentiate_reference(
            lambda w, b: reference.compute_edge_terms(target, source, w, b, None, None),
            (weight, bias),
            (grad_target, grad_source),
        )
    else:
        grad_parameters, grad_x = _backward(target, source, grad_target, grad_source, ctx.x_dtype)
        grad_weight, grad_bias = grad_parameters.split([weight.numel(), bias.numel()])
    return None, None, grad_weight.view_as(weight), grad_bias, None if ctx.x_dtype is None else grad_x


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(_compute_grads, setup_context=_setup_context)
_backward.register_fake(_allocate_grads)


@register_flop_formula(torch.ops.pyg_dense.edge_terms)
def _count_flops(target: torch.Size, _source: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * target[0] * weight.numel()


@register_flop_formula(torch.ops.pyg_dense.edge_terms_backward)
def _count_backward_flops(
    target: torch.Size, _source: torch.Size, grad: torch.Size, *_: Any, **__: Any
) -> int:
    return 4 * target.numel() * grad[1]


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.edge_terms import triton_kernels

    return triton_kernels
