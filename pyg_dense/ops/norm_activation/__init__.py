"""A BatchNorm, a residual and a LeakyReLU in one pass over the rows."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pyg_dense.ops import norm as norm_ops
from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.norm_activation import reference

NUMBA_MIN_ELEMENTS = 1 << 19  # On fewer, calling the kernels costs more than they save.


def has_norm_kernel(y: Tensor, norm: nn.BatchNorm1d, residual: Tensor | None) -> bool:
    """Whether ``apply_norm`` can run. It normalises by batch statistics."""
    inputs = [y] if residual is None else [y, residual]
    is_training = norm_ops.uses_batch_statistics(norm)
    if select_backend(y) == "numba":
        return is_training and _has_numba_kernel(norm, inputs)
    return is_training and all(map(_is_kernel_input, inputs)) and norm_ops.has_kernels(norm, *inputs)


def _has_numba_kernel(norm: nn.BatchNorm1d, inputs: list[Tensor]) -> bool:
    y, dtypes = inputs[0], {tensor.dtype for tensor in inputs}
    is_supported = y.shape == inputs[-1].shape == (y.size(0), norm.num_features) and y.size(1) % 16 == 0
    is_supported = (
        is_supported and norm.weight.dtype == torch.float32 and dtypes <= {torch.float32, torch.bfloat16}
    )
    is_large = y.numel() >= NUMBA_MIN_ELEMENTS
    return is_large and is_supported and not requires_reference(norm.weight, norm.bias, *inputs)


def _is_kernel_input(x: Tensor) -> bool:
    return select_backend(x) == "triton" and x.dim() == 2 and x.size(0) > 0


def apply_norm(
    y: Tensor, norm: nn.BatchNorm1d, residual: Tensor | None, slope: float, sums: Tensor | None = None
) -> Tensor:
    """``LeakyReLU(norm(y) + residual)``. The ``sums`` that ``ops.linear`` gave with ``y`` save a pass."""
    residual = None if residual is None else residual.contiguous()
    out, power_sums, _ = _normalize(
        y.contiguous(), norm.weight, norm.bias, residual, sums, norm.eps, slope, select_backend(y)
    )
    norm_ops.update_running_stats(norm, power_sums)
    return out


def _allocate_outputs(
    y: Tensor, gamma: Tensor, _beta: Tensor, residual: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates ``out``, the power sums (see ``ops.norm``), and each channel's mean and ``rstd``."""
    out = torch.empty_like(
        y, dtype=None if residual is None else torch.promote_types(y.dtype, residual.dtype)
    )
    return out, y.new_empty(1, y.size(1), 3, dtype=torch.float64), gamma.new_empty(2, y.size(1))


@torch.library.custom_op("pyg_dense::norm_activation", mutates_args=())
def _normalize(
    y: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    sums: Tensor | None,
    eps: float,
    slope: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _allocate_outputs(y, gamma, beta, residual)
    launch(_load_kernels(backend).normalize, y, y, sums, gamma, beta, residual, *outputs, eps, slope)
    return outputs


def _allocate_grads(y: Tensor, gamma: Tensor, beta: Tensor, out: Tensor | None, *_: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (y, gamma, beta, out) if tensor is not None]


@torch.library.custom_op("pyg_dense::norm_activation_backward", mutates_args=())
def _backward(
    y: Tensor,
    gamma: Tensor,
    beta: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    slope: float,
    backend: str,
) -> list[Tensor]:
    """The gradients of ``y``, ``gamma`` and ``beta``; and if there is ``out``, of the residual."""
    grads = _allocate_grads(y, gamma, beta, out)
    launch(
        _load_kernels(backend).normalize_backward,
        y,
        y,
        gamma,
        beta,
        out,
        statistics,
        grad.contiguous(),
        slope,
        *grads,
    )
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    y, gamma, beta, residual, _, ctx.eps, ctx.slope, ctx.backend = inputs
    out, power_sums, statistics = output
    # Without a residual, the activation's sign follows from `y`, which saves reading `out`.
    ctx.save_for_backward(y, gamma, beta, None if residual is None else out, statistics)
    ctx.mark_non_differentiable(power_sums, statistics)
    ctx.set_materialize_grads(False)


def _compute_grads(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    y, gamma, beta, out, statistics = ctx.saved_tensors
    if not torch.is_grad_enabled():
        grads = _backward(y, gamma, beta, out, statistics, grad, ctx.slope, ctx.backend)
        return *grads, *[None] * (8 - len(grads))
    slope, grad_residual = ctx.slope, None
    if out is not None:
        slope, grad_residual = 1.0, grad.where(out > 0, grad * ctx.slope)

    def call_reference(y: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return reference.normalize_batch(y, gamma, beta, None, ctx.eps, slope).to(grad.dtype)

    grad_normalized = grad if grad_residual is None else grad_residual
    return (
        *differentiate_reference(call_reference, (y, gamma, beta), grad_normalized),
        grad_residual,
        *[None] * 4,
    )


_normalize.register_fake(_allocate_outputs)
_normalize.register_autograd(_compute_grads, setup_context=_setup_context)
_backward.register_fake(_allocate_grads)


def _load_kernels(backend: str) -> ModuleType:
    if backend == "numba":
        from pyg_dense.ops.norm_activation import numba_kernels

        return numba_kernels
    from pyg_dense.ops.norm_activation import triton_kernels

    return triton_kernels
