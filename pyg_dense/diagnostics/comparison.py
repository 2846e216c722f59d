"""What every check reports, and how two results are compared."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Difference(NamedTuple):
    error: float
    tolerance: float

    @property
    def is_acceptable(self) -> bool:
        return self.error <= self.tolerance  # False for NaN.


class Comparison(NamedTuple):
    """``backward`` is ``None`` for an op without a gradient."""

    forward: Difference
    backward: Difference | None = None

    @property
    def is_acceptable(self) -> bool:
        return self.forward.is_acceptable and (self.backward is None or self.backward.is_acceptable)


class Result(NamedTuple):
    outputs: list[Tensor]
    grads: list[Tensor]


def run_forward_backward(
    function: Callable[[], Tensor | Sequence[Tensor]],
    leaves: Sequence[Tensor],
    bf16: bool,
    device: torch.device,
) -> Result:
    """The outputs, and the gradients at ``leaves`` of a randomly weighted sum of them."""
    torch.manual_seed(0)
    with torch.autocast(device.type, torch.bfloat16, bf16), torch.set_grad_enabled(len(leaves) > 0):
        result = function()
    outputs = [result] if isinstance(result, Tensor) else list(result)
    grads: Sequence[Tensor] = []
    if leaves:
        generator = torch.Generator().manual_seed(0)
        terms = [out * torch.randn(out.shape, generator=generator).to(device) for out in outputs]
        loss = torch.stack([term.sum() for term in terms]).sum()
        grads = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return Result([out.detach().cpu() for out in outputs], [grad.cpu() for grad in grads])


def compute_errors(actual: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 1e-30) -> Tensor:
    """For each pair, the relative distance, whose denominator is at least ``floor``.

    For indices, it is the fraction of entries that differ.
    """
    errors = []
    for a, b in zip(actual, expected, strict=True):
        if b.is_floating_point():
            difference = torch.where(a == b, 0, a.double() - b.double())  # Equal infinities agree.
            errors.append(difference.norm() / b.double().nan_to_num(posinf=0).norm().clamp(min=floor))
        else:
            errors.append((a != b).double().mean())
    return torch.stack(errors)
