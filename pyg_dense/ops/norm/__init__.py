"""A BatchNorm's arithmetic on weights, in one Triton kernel where torch would launch a dozen tiny ones.

*Power sums* are ``[..., 3]``: the number of some values, their sum, and the sum of their squares.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.norm import reference
from pyg_dense.ops.norm.reference import Moments, Statistics
from pyg_dense.ops.numerics import disable_autocast


def has_kernels(norm: nn.BatchNorm1d, *inputs: Tensor) -> bool:
    """Whether the backend has kernels for ``norm`` and the differentiable ``inputs``."""
    state = [norm.weight] if norm.running_mean is None else [norm.weight, norm.running_mean]
    if select_backend(norm.weight) != "triton" or any(tensor.dtype != torch.float32 for tensor in state):
        return False
    return not requires_reference(norm.weight, norm.bias, *inputs)


def uses_batch_statistics(norm: nn.BatchNorm1d) -> bool:
    return norm.training or norm.running_mean is None


def compute_scale_shift(norm: nn.BatchNorm1d, batch: Statistics | None = None) -> tuple[Tensor, Tensor]:
    """``norm`` as an affine map: by its running statistics, or by ``batch``, which then updates them."""
    if batch is not None and _is_tracking(norm):
        reference.update_running_stats(norm, batch)
    statistics = reference.get_running_stats(norm) if batch is None else batch
    return reference.compute_scale_shift(norm.weight, norm.bias, statistics, norm.eps)


def fold_norm(lin: nn.Linear, norm: nn.BatchNorm1d, inputs: Moments | None = None) -> tuple[Tensor, Tensor]:
    """Both as one weight and bias: by the running statistics, or over ``inputs``, which then update them."""
    is_fused = lin.weight.dtype == torch.float32 and has_kernels(norm, lin.weight)
    if inputs is None:
        if is_fused and not torch.is_grad_enabled():
            parameters = (lin.weight.contiguous(), lin.bias, norm.weight, norm.bias)
            return _fold_running(*parameters, norm.running_mean, norm.running_var, norm.eps)
        return reference.fold_scale_shift(lin.weight, lin.bias, *compute_scale_shift(norm))
    if is_fused and lin.bias is None and not requires_reference(inputs.sums):
        count = (inputs.num_rows, 0) if isinstance(inputs.num_rows, Tensor) else (None, inputs.num_rows)
        weight, bias, power_sums, _ = _fold_batch(
            lin.weight, norm.weight, norm.bias, inputs.sums.contiguous(), inputs.pivot, *count, norm.eps
        )
        update_running_stats(norm, power_sums)
        return weight, bias
    statistics = reference.compute_output_statistics(lin.weight, lin.bias, inputs)
    return reference.fold_scale_shift(lin.weight, lin.bias, *compute_scale_shift(norm, statistics))


def update_running_stats(norm: nn.BatchNorm1d, power_sums: Tensor) -> None:
    """Updates the running statistics by each batch of ``[batches, C, 3]`` in turn."""
    if not _is_tracking(norm):
        return
    if has_kernels(norm):
        _track(norm.running_mean, norm.running_var, norm.num_batches_tracked, power_sums, norm.momentum)
        return
    counts = power_sums[:, 0, 0]
    means, squares = (power_sums[..., 1:] / counts.clamp(min=1)[:, None, None]).unbind(2)
    for batch in zip(means, (squares - means * means).clamp(min=0), counts, strict=True):
        reference.update_running_stats(norm, Statistics(*batch))


def _is_tracking(norm: nn.BatchNorm1d) -> bool:
    return norm.training and norm.track_running_stats


def _allocate_folded(weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape), weight.new_empty(weight.size(0))


@torch.library.custom_op("pyg_dense::fold_running", mutates_args=())
def _fold_running(
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    out = _allocate_folded(weight)
    launch(_load_kernels().fold_running, weight, weight, bias, gamma, beta, mean, variance, eps, *out)
    return out


def _allocate_batch_outputs(weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocates the weight, the bias, the power sums, and the weight times the covariance."""
    power_sums = weight.new_empty(1, weight.size(0), 3, dtype=torch.float64)
    return *_allocate_folded(weight), power_sums, weight.new_empty(weight.shape)


@torch.library.custom_op("pyg_dense::fold_batch", mutates_args=())
def _fold_batch(
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    sums: Tensor,
    pivot: Tensor | None,
    count: Tensor | None,
    host_count: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The number of rows is ``count``, or without one ``host_count``."""
    out = *_, weighted_covariance = _allocate_batch_outputs(weight)
    torch.mm(weight, sums[1:], out=weighted_covariance)
    moments = (sums, pivot, count, host_count)
    launch(_load_kernels().fold_batch, weight, weight.contiguous(), gamma, beta, *moments, eps, *out)
    return out


def _allocate_grads(weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the gradients of the weight and gamma, and each output's term in that of the sums."""
    return *_allocate_folded(weight), weight.new_empty(weight.size(0), 1 + weight.size(1))


@torch.library.custom_op("pyg_dense::fold_batch_backward", mutates_args=())
def _fold_backward(
    weight: Tensor,
    gamma: Tensor,
    sums: Tensor,
    pivot: Tensor | None,
    count: Tensor | None,
    host_count: int,
    weighted_covariance: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    out, grads = _allocate_grads(weight), (grad_weight.contiguous(), grad_bias.contiguous())
    saved = (weight.contiguous(), gamma, sums, pivot, count, host_count, weighted_covariance)
    launch(_load_kernels().fold_batch_backward, weight, *saved, *grads, eps, *out)
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.host_count, ctx.eps = inputs
    ctx.save_for_backward(*tensors, output[3])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _compute_grads(
    ctx: Any, grad_folded: Tensor | None, grad_bias: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    weight, gamma, beta, sums, pivot, count, weighted_covariance = ctx.saved_tensors
    grad_folded = torch.zeros_like(weight) if grad_folded is None else grad_folded
    grad_bias = torch.zeros_like(gamma) if grad_bias is None else grad_bias

    def call_reference(weight: Tensor, gamma: Tensor, beta: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        moments = Moments(sums, ctx.host_count if count is None else count, pivot)
        statistics = reference.compute_output_statistics(weight, None, moments)
        scale, shift = reference.compute_scale_shift(gamma, beta, statistics, ctx.eps)
        return reference.fold_scale_shift(weight, None, scale, shift)

    if torch.is_grad_enabled():
        grads = differentiate_reference(call_reference, (weight, gamma, beta, sums), (grad_folded, grad_bias))
        return *grads, *[None] * 4
    saved = (weight, gamma, sums, pivot, count, ctx.host_count, weighted_covariance)
    grad_weight, grad_gamma, grad_terms = _fold_backward(*saved, grad_folded, grad_bias, ctx.eps)
    with disable_autocast(weight):
        grad_sums = grad_terms.t() @ weight if ctx.needs_input_grad[3] else None
    return grad_weight, grad_gamma, grad_bias, grad_sums, *[None] * 4


@torch.library.custom_op("pyg_dense::track", mutates_args=("mean", "variance", "batches"))
def _track(
    mean: Tensor, variance: Tensor, batches: Tensor, power_sums: Tensor, momentum: float | None
) -> None:
    launch(_load_kernels().track, mean, mean, variance, batches, power_sums, momentum)


_fold_running.register_fake(_allocate_folded)
_fold_batch.register_fake(_allocate_batch_outputs)
_fold_batch.register_autograd(_compute_grads, setup_context=_setup_context)
_fold_backward.register_fake(_allocate_grads)


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.norm import triton_kernels

    return triton_kernels
