"""``z_i = σ(w · x_i) x_i``, the features that curves carry, in one pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.curve_gate import reference
from pyg_dense.ops.numerics import disable_autocast

TRITON_MAX_WIDTH = 1024  # A program holds whole rows.


def apply_gate(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """``z`` ``[N, C]`` and the detached logits ``[N]``, in at least float32. ``weight`` is ``[1, C]``."""
    is_supported = x.numel() > 0 and x.size(1) <= TRITON_MAX_WIDTH
    if is_supported and select_backend(x) == "triton" and not requires_reference(x, weight):
        return _forward(x.contiguous(), weight.float().contiguous())
    with disable_autocast(x):
        return reference.apply_gate(x, weight)


def _allocate_outputs(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return weight.new_empty(x.shape), weight.new_empty(x.size(0))


@torch.library.custom_op("pyg_dense::curve_gate", mutates_args=())
def _forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(x, weight)
    launch(_load_kernels().apply_gate, x, x, weight, *outputs)
    return outputs


def _allocate_grads(x: Tensor, weight: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.zeros_like(weight)


@torch.library.custom_op("pyg_dense::curve_gate_backward", mutates_args=())
def _backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grads = _allocate_grads(x, weight, grad)
    launch(_load_kernels().apply_gate_backward, x, x, weight, grad.contiguous(), *grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_grads(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None
    if torch.is_grad_enabled():
        return differentiate_reference(lambda x, w: reference.apply_gate(x, w)[0], ctx.saved_tensors, grad)
    return _backward(*ctx.saved_tensors, grad)


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(_compute_grads, setup_context=_setup_context)
_backward.register_fake(_allocate_grads)


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.curve_gate import triton_kernels

    return triton_kernels
