"""``ops.norm`` in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from pyg_dense.ops.numerics import disable_autocast


class Statistics(NamedTuple):
    """The mean and the biased variance of ``num_rows`` rows."""

    mean: Tensor
    variance: Tensor
    num_rows: Tensor | int


class Moments(NamedTuple):
    """Of ``num_rows`` vectors less a constant ``pivot``: their sum, then the sum of their outer products."""

    sums: Tensor  # [1 + C, C]
    num_rows: Tensor | int
    pivot: Tensor | None = None


def compute_output_statistics(weight: Tensor, bias: Tensor | None, inputs: Moments) -> Statistics:
    """The statistics of a linear map's output, from the moments of its input."""
    moments = inputs.sums / inputs.num_rows
    mean, weight = moments[0], weight.to(moments)
    with disable_autocast(mean):
        covariance = torch.addr(moments[1:], mean, mean, alpha=-1)
        variance = ((weight @ covariance) * weight).sum(1).clamp(min=0)
        mean = mean if inputs.pivot is None else mean + inputs.pivot
        return Statistics(
            linear(mean, weight, None if bias is None else bias.to(mean)), variance, inputs.num_rows
        )


def compute_scale_shift(
    gamma: Tensor, beta: Tensor, statistics: Statistics, eps: float
) -> tuple[Tensor, Tensor]:
    scale = gamma * torch.rsqrt(statistics.variance + eps)
    return scale, torch.addcmul(beta, statistics.mean, scale, value=-1)


def fold_scale_shift(
    weight: Tensor, bias: Tensor | None, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    bias = shift if bias is None else torch.addcmul(shift, bias, scale)
    return (weight * scale[:, None]).to(weight.dtype), bias.to(weight.dtype)


def get_running_stats(norm: nn.BatchNorm1d) -> Statistics:
    assert norm.running_mean is not None and norm.running_var is not None
    return Statistics(norm.running_mean, norm.running_var, 0)


@torch.no_grad()
def update_running_stats(norm: nn.BatchNorm1d, batch: Statistics) -> None:
    assert norm.num_batches_tracked is not None
    mean, variance, count = batch.mean.detach(), batch.variance.detach(), batch.num_rows
    norm.num_batches_tracked.add_(1)
    momentum = 1 / norm.num_batches_tracked.to(mean) if norm.momentum is None else norm.momentum
    # A single row has no variance, and leaves the running statistics unchanged.
    if isinstance(count, Tensor):
        rows = count.to(mean)
        momentum, correction = momentum * (rows > 1).to(mean), rows / (rows - 1).clamp(min=1)
    else:
        momentum, correction = momentum * (count > 1), count / max(count - 1, 1)  # type: ignore[assignment]
    stats = get_running_stats(norm)
    for running, value in ((stats.mean, mean), (stats.variance, variance * correction)):
        running.lerp_(value.to(running), momentum.to(running) if isinstance(momentum, Tensor) else momentum)
