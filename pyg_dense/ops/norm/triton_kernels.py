"""The kernels of ``ops.norm``. Folding takes one program for each output channel."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import LAUNCH_OPTIONS, load_row, store_row


def fold_running(weight: Tensor, *rest: Tensor | float | None) -> None:
    _launch_per_channel(_fold_running, weight, *rest)


def fold_batch(weight: Tensor, *rest: Tensor | float | None) -> None:
    _launch_per_channel(_fold_batch, weight, *rest)


def fold_batch_backward(weight: Tensor, *rest: Tensor | float | None) -> None:
    _launch_per_channel(_fold_batch_backward, weight, *rest)


def _launch_per_channel(kernel: Any, weight: Tensor, *rest: Tensor | float | None) -> None:
    warps = 1 if weight.size(1) <= 128 else 4  # One warp sums without a barrier.
    kernel[(len(weight),)](weight, *rest, weight.size(1), 128 * warps, num_warps=warps, **LAUNCH_OPTIONS)


def track(
    mean: Tensor, variance: Tensor, batches: Tensor, power_sums: Tensor, momentum: float | None
) -> None:
    sizes = (len(power_sums), power_sums.stride(0), len(mean))
    _track[(1,)](
        mean, variance, batches, power_sums, -1.0 if momentum is None else momentum, *sizes, **LAUNCH_OPTIONS
    )


@triton.jit
def load_statistics(power_sums: tl.tensor) -> tl.tuple:
    """The count, the mean and the biased variance, in float32."""
    count = tl.load(power_sums)
    inverse_count = 1 / tl.maximum(count, 1.0)
    mean = tl.load(power_sums + 1) * inverse_count
    variance = tl.maximum(tl.load(power_sums + 2) * inverse_count - mean * mean, 0.0)
    return count.to(tl.float32), mean.to(tl.float32), variance.to(tl.float32)


@triton.jit
def store_power_sums(
    power_sums: tl.tensor, count: tl.tensor, mean: tl.tensor, variance: tl.tensor, mask: tl.tensor
) -> None:
    count, mean = count.to(tl.float64), mean.to(tl.float64)
    tl.store(power_sums, count, mask=mask)
    tl.store(power_sums + 1, count * mean, mask=mask)
    tl.store(power_sums + 2, count * (variance.to(tl.float64) + mean * mean), mask=mask)


@triton.jit
def _scale_row(
    weight: tl.tensor, out: tl.tensor, scale: tl.tensor, C: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for col_start in range(0, C, BLOCK):
        col = col_start + tl.arange(0, BLOCK)
        store_row(out, tl.program_id(0), col, scale * load_row(weight, tl.program_id(0), col, C), C)


@triton.jit
def _dot_row(weight: tl.tensor, vector: tl.tensor, C: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for col_start in range(0, C, BLOCK):
        col = col_start + tl.arange(0, BLOCK)
        total += load_row(weight, tl.program_id(0), col, C) * load_row(vector, 0, col, C)
    return tl.sum(total)


@triton.jit
def _compute_output_statistics(
    weight: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    pivot: tl.tensor,
    weighted_covariance: tl.tensor,
    C: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This channel's mean less the pivot's part, its mean, and its variance."""
    centered_mean = _dot_row(weight, sums, C, BLOCK) / rows
    mean = centered_mean if pivot is None else centered_mean + _dot_row(weight, pivot, C, BLOCK)
    variance = _dot_row(weight, weighted_covariance + tl.program_id(0) * C, C, BLOCK)
    return centered_mean, mean, tl.where(variance < 0, 0.0, variance)


@triton.jit(do_not_specialize=["C"])
def _fold_running(
    weight: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    eps: tl.float32,
    folded: tl.tensor,
    folded_bias: tl.tensor,
    C: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    scale, mean = (
        tl.load(gamma + channel) * tl.rsqrt(tl.load(variances + channel) + eps),
        tl.load(means + channel),
    )
    if bias is not None:
        mean -= tl.load(bias + channel)
    tl.store(folded_bias + channel, tl.load(beta + channel) - mean * scale)
    _scale_row(weight, folded, scale, C, BLOCK)


@triton.jit(do_not_specialize=["host_count", "C"])
def _fold_batch(
    weight: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    sums: tl.tensor,
    pivot: tl.tensor,
    count: tl.tensor,
    host_count: tl.int64,
    eps: tl.float32,
    folded: tl.tensor,
    folded_bias: tl.tensor,
    power_sums: tl.tensor,
    weighted_covariance: tl.tensor,
    C: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """``weighted_covariance`` comes in as the weight times the sum of outer products."""
    num_rows = host_count if count is None else tl.load(count)
    channel, rows = tl.program_id(0), num_rows.to(tl.float32)
    mean_product = _dot_row(weight, sums, C, BLOCK) / rows
    for col_start in range(0, C, BLOCK):
        col = col_start + tl.arange(0, BLOCK)
        centered = load_row(weighted_covariance, channel, col, C) - mean_product * load_row(sums, 0, col, C)
        tl.debug_barrier()  # Several threads may hold a value, and all read it before one overwrites it.
        store_row(weighted_covariance, channel, col, centered / rows, C)
    tl.debug_barrier()
    _, mean, variance = _compute_output_statistics(weight, sums, rows, pivot, weighted_covariance, C, BLOCK)
    scale = tl.load(gamma + channel) * tl.rsqrt(variance + eps)
    tl.store(folded_bias + channel, tl.load(beta + channel) - mean * scale)
    _scale_row(weight, folded, scale, C, BLOCK)
    store_power_sums(power_sums + 3 * channel, num_rows, mean, variance, None)


@triton.jit(do_not_specialize=["host_count", "C"])
def _fold_batch_backward(
    weight: tl.tensor,
    gamma: tl.tensor,
    sums: tl.tensor,
    pivot: tl.tensor,
    count: tl.tensor,
    host_count: tl.int64,
    weighted_covariance: tl.tensor,
    grad_folded: tl.tensor,
    grad_bias: tl.tensor,
    eps: tl.float32,
    grad_weight: tl.tensor,
    grad_gamma: tl.tensor,
    grad_terms: tl.tensor,
    C: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    num_rows = host_count if count is None else tl.load(count)
    channel, rows = tl.program_id(0), num_rows.to(tl.float32)
    centered_mean, mean, variance = _compute_output_statistics(
        weight, sums, rows, pivot, weighted_covariance, C, BLOCK
    )
    rstd, grad_shift = tl.rsqrt(variance + eps), tl.load(grad_bias + channel)
    scale = tl.load(gamma + channel) * rstd
    grad_scale = _dot_row(weight, grad_folded + channel * C, C, BLOCK) - grad_shift * mean
    grad_mean, grad_variance = -grad_shift * scale, -0.5 * grad_scale * scale * rstd * rstd
    tl.store(grad_gamma + channel, grad_scale * rstd)
    tl.store(grad_terms + channel * (1 + C), (grad_mean - 2 * grad_variance * centered_mean) / rows)
    for col_start in range(0, C, BLOCK):
        col = col_start + tl.arange(0, BLOCK)
        input_mean = load_row(sums, 0, col, C) / rows
        if pivot is not None:
            input_mean += load_row(pivot, 0, col, C)
        grad_from_statistics = grad_mean * input_mean + 2 * grad_variance * load_row(
            weighted_covariance, channel, col, C
        )
        store_row(
            grad_weight,
            channel,
            col,
            scale * load_row(grad_folded, channel, col, C) + grad_from_statistics,
            C,
        )
        store_row(
            grad_terms + channel + 1,
            channel,
            col,
            grad_variance / rows * load_row(weight, channel, col, C),
            C,
        )


@triton.jit(do_not_specialize=["steps", "stride", "C"])
def _track(
    means: tl.tensor,
    variances: tl.tensor,
    batches: tl.tensor,
    power_sums: tl.tensor,
    momentum: tl.float32,
    steps: tl.int32,
    stride: tl.int32,
    C: tl.int32,
) -> None:
    """A negative ``momentum`` stands for the cumulative average."""
    num_batches = tl.load(batches)
    for col_start in range(0, C, 128):
        col = col_start + tl.arange(0, 128)
        mean, variance = load_row(means, 0, col, C), load_row(variances, 0, col, C)
        for step in range(steps):
            rows, new_mean, new_variance = load_statistics(
                power_sums + step * stride + 3 * tl.minimum(col, C - 1)
            )
            update_weight = tl.where(momentum < 0, 1 / (num_batches + step + 1).to(tl.float32), momentum)
            update_weight *= (rows > 1).to(tl.float32)
            mean += update_weight * (new_mean - mean)
            variance += update_weight * (new_variance * rows / tl.maximum(rows - 1, 1.0) - variance)
        store_row(means, 0, col, mean, C)
        store_row(variances, 0, col, variance, C)
    tl.debug_barrier()
    tl.store(batches, num_batches + steps)
