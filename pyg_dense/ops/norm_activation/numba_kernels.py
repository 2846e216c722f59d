"""The training kernels of ``ops.norm_activation``: float32 or bfloat16, and a multiple of 16 channels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_products import apply_slope, flush_partial_sums
from pyg_dense.ops.kernel_utils.numba_simd import LANES, fma, full, load, load_float32, store, store_float32
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows, to_arrays

_ROWS_PER_PARTIAL_SUM = 32  # Partial sums are then added in float64, since float32 would lose digits.
_OPERATIONS_PER_ELEMENT = 8


class _Norm(NamedTuple):
    mean: Array
    scale: Array
    beta: Array
    slope: float


def normalize(
    y: Tensor,
    _sums: None,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    out: Tensor,
    power_sums: Tensor,
    statistics: Tensor,
    eps: float,
    slope: float,
) -> None:
    sums = np.sum(_run_on_rows(_sum_powers, [y]), 0)
    mean, mean_square = sums / len(y)
    power_sums.numpy()[0, :, 0], power_sums.numpy()[0, :, 1:] = len(y), sums.T
    statistics.numpy()[:] = mean, 1 / np.sqrt(np.maximum(mean_square - mean * mean, 0) + eps)
    _run_on_rows(_apply_norm, [y, residual, out], _create_norm(gamma, beta, statistics, slope))


def normalize_backward(
    y: Tensor,
    gamma: Tensor,
    beta: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    slope: float,
    grad_y: Tensor,
    grad_gamma: Tensor,
    grad_beta: Tensor,
    grad_residual: Tensor | None = None,
) -> None:
    norm, (_, rstd) = _create_norm(gamma, beta, statistics, slope), statistics.numpy()
    total, weighted_total = np.sum(_run_on_rows(_sum_grads, [y, out, grad], norm), 0)
    grad_beta.numpy()[:], grad_gamma.numpy()[:] = total, weighted_total * rstd
    corrections = (np.float32(term / len(y)) for term in (total, weighted_total * rstd * rstd))
    _run_on_rows(_compute_input_grads, [y, out, grad, grad_y, grad_residual], norm, *corrections)


def _create_norm(gamma: Tensor, beta: Tensor, statistics: Tensor, slope: float) -> _Norm:
    (mean, rstd), weight, bias = to_arrays(statistics, gamma, beta.contiguous())
    return _Norm(mean, weight * rstd, bias, float(slope))


def _run_on_rows(kernel: Any, tensors: list[Any], *args: Any) -> list[Any]:
    """Calls ``kernel`` with slices of the optional ``tensors``. bfloat16 is passed as its bits."""
    tensors = [t.view(torch.uint16) if t is not None and t.dtype == torch.bfloat16 else t for t in tensors]
    arrays = [None if tensor is None else tensor.detach().numpy() for tensor in tensors]
    ranges = split_rows(len(tensors[0]), tensors[0].numel() * _OPERATIONS_PER_ELEMENT)
    return run_tasks(
        kernel, [(*[None if a is None else a[slice(*rows)] for a in arrays], *args) for rows in ranges]
    )


@jit_kernel
def _sum_powers(y: Array) -> Array:
    """``[2, C]``, the sums of the values and of their squares."""
    width = y.shape[1]
    sums, partial_sums, pivot = (
        np.zeros((2, width)),
        np.zeros((2, width), np.float32),
        np.empty(width, np.float32),
    )
    for first in range(0, len(y), _ROWS_PER_PARTIAL_SUM):
        # Offsets from a typical value keep the variance accurate in float32 when the mean is large.
        for column in range(0, width, LANES):
            store(pivot, column, load_float32(y, first * width + column))
        count = min(_ROWS_PER_PARTIAL_SUM, len(y) - first)
        for row in range(first + 1, first + count):
            for column in range(0, width, LANES):
                offset = load_float32(y, row * width + column) - load(pivot, column)
                _accumulate(partial_sums, column, offset, offset)
        for column in range(width):
            center = np.float64(pivot[column])
            sums[0, column] += count * center
            sums[1, column] += center * (count * center + 2 * partial_sums[0, column])
        flush_partial_sums(partial_sums, sums)
    return sums


@jit_inline
def _accumulate(sums: Array, column: int, value: Any, weight: Any) -> None:
    """Adds ``value`` to ``sums[0]``, and ``value * weight`` to ``sums[1]``."""
    store(sums, column, load(sums, column) + value)
    store(sums, sums.shape[1] + column, fma(value, weight, load(sums, sums.shape[1] + column)))


@jit_inline
def _normalize_centered(centered: Any, norm: _Norm, column: int) -> Any:
    return fma(centered, load(norm.scale, column), load(norm.beta, column))


@jit_kernel
def _apply_norm(y: Array, residual: Array | None, out: Array, norm: _Norm) -> None:
    slope = full(norm.mean, norm.slope)
    for first in range(0, y.size, y.shape[1]):
        for column in range(0, y.shape[1], LANES):
            value = _normalize_centered(
                load_float32(y, first + column) - load(norm.mean, column), norm, column
            )
            if residual is not None:
                value = value + load_float32(residual, first + column)
            store_float32(out, first + column, apply_slope(value, value, slope))


@jit_inline
def _load_delta(
    y: Array, out: Array | None, grad: Array, norm: _Norm, first: int, column: int
) -> tuple[Any, Any]:
    """The gradient before the activation, and the centered input."""
    centered = load_float32(y, first + column) - load(norm.mean, column)
    gate = _normalize_centered(centered, norm, column) if out is None else load_float32(out, first + column)
    return apply_slope(gate, load_float32(grad, first + column), full(norm.mean, norm.slope)), centered


@jit_kernel
def _sum_grads(y: Array, out: Array | None, grad: Array, norm: _Norm) -> Array:
    """``[2, C]``, the sums of the gradients before the activation, plain and times the centered input."""
    width = y.shape[1]
    sums, partial_sums = np.zeros((2, width)), np.zeros((2, width), np.float32)
    for first in range(0, len(y), _ROWS_PER_PARTIAL_SUM):
        for row in range(first, min(first + _ROWS_PER_PARTIAL_SUM, len(y))):
            for column in range(0, width, LANES):
                delta, centered = _load_delta(y, out, grad, norm, row * width, column)
                _accumulate(partial_sums, column, delta, centered)
        flush_partial_sums(partial_sums, sums)
    return sums


@jit_kernel
def _compute_input_grads(
    y: Array,
    out: Array | None,
    grad: Array,
    grad_y: Array,
    grad_residual: Array | None,
    norm: _Norm,
    mean_correction: Array,
    variance_correction: Array,
) -> None:
    for first in range(0, y.size, y.shape[1]):
        for column in range(0, y.shape[1], LANES):
            delta, centered = _load_delta(y, out, grad, norm, first, column)
            correction = fma(centered, load(variance_correction, column), load(mean_correction, column))
            store_float32(grad_y, first + column, (delta - correction) * load(norm.scale, column))
            if grad_residual is not None:
                store_float32(grad_residual, first + column, delta)
