"""The backward pass of ``ops.walk``, one phase at a time."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    fma,
    full,
    load,
    load_scalar,
    prevent_unrolling,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows, to_arrays
from pyg_dense.ops.walk.numba_kernels.state import (
    LOGIT,
    SCORE,
    SUPPRESSION,
    Norm,
    State,
    compute_mix_weight,
    compute_momentum_logit,
    compute_offset_products,
    create_state,
    get_candidate,
    load_norms,
    standardize,
)

# Each curve has eight rows of `_Grads.per_curve`: its terms of the gradients of `State.weights`, and these.
_POINT_ROW, _DESCRIPTOR_ROW, _ROWS_PER_CURVE = 6, 7, 8
_OPERATIONS_PER_CANDIDATE = 200


class _Grads(NamedTuple):
    features: Array
    sums: Array  # [length, 3, 2], over all curves: gradient · standardized value, and gradient
    terms: Array  # [3, 2, curves], each curve's terms of the next sums
    z: Array
    per_curve: Array
    scores: Array  # [curves, k], after the norm


def walk_backward(
    tensors: tuple[Tensor, ...],
    policy_eps: float,
    momentum_eps: float,
    phase: int,
    grad_tensors: tuple[Tensor, ...],
) -> None:
    state, grads = create_state(tensors, policy_eps, momentum_eps), _Grads(*to_arrays(*grad_tensors))
    grads = grads._replace(per_curve=grads.per_curve.reshape(-1, state.z.shape[1]))
    if phase % 2:
        ranges = split_rows(len(state.path), grads.scores.size * _OPERATIONS_PER_CANDIDATE)
        run_tasks(_compute_selection_grad, [(state, phase // 2, grads, *curves) for curves in ranges])
    else:  # On one thread, since any curve can add to the gradient of any point.
        _compute_score_grad(state, phase // 2, grads)


@jit_inline
def _add_scaled_row(out: Array, row: int, factor: float, values: Array, other_row: int) -> None:
    """``out[row] += factor · values[other_row]``."""
    width, column, scale = out.shape[1], 0, out.dtype.type(factor)
    while column < width & -LANES:
        offset, vector = row * width + column, load(values, other_row * width + column)
        store(out, offset, fma(full(out, scale), vector, load(out, offset)))
        column = prevent_unrolling(column + LANES)
    while column < width:
        offset, value = row * width + column, load_scalar(values, other_row * width + column)
        store(out, offset, load_scalar(out, offset) + scale * value)
        column = prevent_unrolling(column + 1)


@jit_inline
def _compute_norm_grad(grad: float, value: float, norm: Norm, sums: Array) -> float:
    return (
        norm.rstd * norm.gamma * (grad - norm.inverse_count * (standardize(value, norm) * sums[0] + sums[1]))
    )


@jit_kernel
def _compute_selection_grad(state: State, step: int, grads: _Grads, begin: int, end: int) -> None:
    """Backpropagates from the point after ``step`` and the next momentum logits to the normalized scores."""
    z, per_curve, length = state.z, grads.per_curve, state.saved.shape[1]
    norm, next_norms = load_norms(state, step).policy, load_norms(state, min(step + 1, length - 1))
    grad_features, probabilities = grads.features.reshape(-1, z.shape[1]), np.empty_like(grads.scores[0])
    for curve in range(begin, end):
        node, next_node, step_row = (
            state.path[curve, step],
            state.path[curve, step + 1],
            curve * length + step,
        )
        first_row = curve * _ROWS_PER_CURVE
        point_row, descriptor_row = first_row + _POINT_ROW, first_row + _DESCRIPTOR_ROW
        _add_scaled_row(per_curve, point_row, 1.0, grad_features, step_row)
        for channel in range(1, 3 if state.curve_mask[curve] and step + 1 < length else 1):
            grad_logit = _compute_norm_grad(
                grads.terms[channel, 1, curve],
                compute_momentum_logit(state, channel, next_node, step_row),
                next_norms.point if channel == 1 else next_norms.descriptor,
                grads.sums[step + 1, channel],
            )
            _add_scaled_row(per_curve, point_row, grad_logit, state.weights, 2 * channel)
            _add_scaled_row(per_curve, descriptor_row, grad_logit, state.weights, 2 * channel + 1)
            _add_scaled_row(per_curve, first_row + 2 * channel, grad_logit, z, next_node)
            _add_scaled_row(per_curve, first_row + 2 * channel + 1, grad_logit, state.descriptors, step_row)
        # The hard choice has the gradient of a softmax over the candidates.
        saved, grad_scores = state.saved[curve, step], grads.scores[curve]
        _compute_softmax(saved[LOGIT], probabilities)
        expected = weighted_total = total = 0.0
        for rank in range(len(grad_scores)):
            row = get_candidate(state, curve, node, rank)
            grad_scores[rank] = compute_offset_products(
                z, row if row >= 0 else next_node, z, next_node, per_curve, point_row
            )[0]
            expected += probabilities[rank] * grad_scores[rank]
        for rank in range(len(grad_scores)):
            grad = grad_scores[rank] = (
                (grad_scores[rank] - expected) * probabilities[rank] * saved[SUPPRESSION, rank]
            )
            weighted_total, total = (
                weighted_total + grad * standardize(saved[SCORE, rank], norm),
                total + grad,
            )
        grads.terms[0, 0, curve], grads.terms[0, 1, curve] = weighted_total, total


@jit_inline
def _compute_softmax(logits: Array, out: Array) -> None:
    """Zeros if all ``logits`` are -inf."""
    max_logit, total = logits.dtype.type(-np.inf), logits.dtype.type(0)
    for rank in range(len(logits)):
        max_logit = logits[rank] if logits[rank] > max_logit else max_logit
    for rank in range(len(logits)):
        out[rank] = np.exp(logits[rank] - max_logit) if logits[rank] != -np.inf else 0
        total += out[rank]
    for rank in range(len(logits)):
        out[rank] /= max(total, logits.dtype.type(1))


@jit_kernel
def _compute_score_grad(state: State, step: int, grads: _Grads) -> None:
    """Backpropagates from the normalized scores to the candidates, the descriptor and the momentum."""
    z, per_curve, terms, norms = state.z, grads.per_curve, grads.terms, load_norms(state, step)
    sums = grads.sums[step, 0]
    for curve in range(len(state.path)):
        node, step_row, total = state.path[curve, step], curve * state.saved.shape[1] + step, 0.0
        first_row, scores = curve * _ROWS_PER_CURVE, state.saved[curve, step, SCORE]
        point_row, descriptor_row = first_row + _POINT_ROW, first_row + _DESCRIPTOR_ROW
        _add_scaled_row(grads.z, state.path[curve, step + 1], 1.0, per_curve, point_row)
        for rank in range(len(scores)):
            row = get_candidate(state, curve, node, rank)
            if row >= 0:
                grad = _compute_norm_grad(grads.scores[curve, rank], scores[rank], norms.policy, sums)
                _add_scaled_row(grads.z, row, grad, state.weights, np.int64(0))
                _add_scaled_row(per_curve, first_row, grad, z, row)
                total += grad
        _add_scaled_row(per_curve, first_row + 1, total, state.descriptors, step_row)
        _add_scaled_row(per_curve, descriptor_row, total, state.weights, np.int64(1))
        if step == 0:
            _add_scaled_row(grads.z, node, 1.0, per_curve, descriptor_row)
            continue
        mix_weight, point_logit, descriptor_logit = compute_mix_weight(state, norms, node, step_row - 1)
        grad_mix = compute_offset_products(
            z, node, state.descriptors, step_row - 1, per_curve, descriptor_row
        )[0]
        grad_gap = mix_weight * (1 - mix_weight) * grad_mix
        grad_point, grad_descriptor = per_curve[point_row], per_curve[descriptor_row]
        for channel in range(len(grad_point)):
            grad_point[channel] = mix_weight * grad_descriptor[channel]
            grad_descriptor[channel] *= 1 - mix_weight
        terms[1, 0, curve], terms[1, 1, curve] = grad_gap * point_logit, grad_gap
        terms[2, 0, curve], terms[2, 1, curve] = -grad_gap * descriptor_logit, -grad_gap
