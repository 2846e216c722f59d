"""What the ops' backward passes share. Derivatives that the kernels lack come from an op's reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_dense.ops.numerics import disable_autocast


def requires_reference(*tensors: Tensor) -> bool:
    """Whether ``torch.func`` or forward-mode AD is active. Custom ops support neither."""
    if torch._C._are_functorch_transforms_active():
        return True
    if torch.compiler.is_compiling():
        return False
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def create_zeros_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Accumulators for the gradients of ``tensors``, filled in one launch."""
    if torch.compiler.is_compiling():
        return [torch.zeros_like(tensor) for tensor in tensors]
    zeros = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_zero_(zeros)
    return zeros


def differentiate_reference(
    reference: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grad: Tensor | Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """The gradients of ``reference(*inputs)``, themselves differentiable.

    A backward function calls this if ``torch.is_grad_enabled()``, which means ``create_graph=True``.
    """
    with disable_autocast(inputs[0]):
        return torch.func.vjp(reference, *inputs)[1](grad)
