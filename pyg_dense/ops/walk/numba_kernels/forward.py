"""The forward pass of ``ops.walk``."""

import numpy as np
from torch import Tensor

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_simd import prefetch
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows, to_arrays
from pyg_dense.ops.walk.numba_kernels.state import (
    LOGIT,
    SCORE,
    SUPPRESSION,
    Norm,
    State,
    StepNorms,
    compute_dot,
    compute_mix_weight,
    compute_momentum_logit,
    compute_offset_products,
    create_state,
    get_candidate,
    load_norms,
    standardize,
)
from pyg_dense.ops.walk.reference import COSINE_FLOOR

_OPERATIONS_PER_CANDIDATE = 100  # In addition to those for each channel.


def walk(
    tensors: tuple[Tensor, ...],
    policy_eps: float,
    momentum_eps: float,
    tolerance: float,
    first_phase: int,
    last_phase: int,
    *out: Tensor,
) -> None:
    state = create_state(tensors, policy_eps, momentum_eps)
    num_curves, args = len(state.path), (state, tolerance, first_phase, last_phase, *to_arrays(*out))
    num_candidates = (last_phase - first_phase) * num_curves * state.index.shape[1]
    ranges = split_rows(num_curves, num_candidates * (4 * state.z.shape[1] + _OPERATIONS_PER_CANDIDATE))
    run_tasks(_run_phases, [(*args, *curves) for curves in ranges])


@jit_kernel
def _run_phases(
    state: State,
    tolerance: float,
    first_phase: int,
    last_phase: int,
    terms: Array,
    features: Array,
    begin: int,
    end: int,
) -> None:
    direction, offset_norms = np.empty_like(state.z[:1]), np.empty(state.index.shape[1], state.z.dtype)
    for phase in range(first_phase, last_phase):
        step = phase // 2
        norms = load_norms(state, step)
        for curve in range(begin, end):
            if phase % 2 == 0:
                _score_candidates(state, norms, step, curve, terms)
            else:
                _compute_suppression(state, tolerance, step, curve, direction, offset_norms)
                node = _select_candidate(state, norms.policy, tolerance, step, curve)
                _advance_curve(state, step, curve, node, terms, features)


@jit_inline
def _score_candidates(state: State, norms: StepNorms, step: int, curve: int, terms: Array) -> None:
    """Updates the descriptor, and leaves the power sums of the scores in ``terms``."""
    z, descriptors, scores = state.z, state.descriptors, state.saved[curve, step, SCORE]
    node, step_row = state.path[curve, step], curve * state.saved.shape[1] + step
    point, descriptor = z[node], descriptors[step_row]
    previous = descriptors[step_row - 1] if step > 0 else point
    mix_weight = compute_mix_weight(state, norms, node, step_row - 1)[0] if step > 0 else 1.0
    for channel in range(len(point)):
        descriptor[channel] = previous[channel] + mix_weight * (point[channel] - previous[channel])
    descriptor_term = compute_dot(descriptors, step_row, state.weights, np.int64(1))
    count, total, squares = 0, 0.0, 0.0
    for rank in range(len(scores)):
        row, score = get_candidate(state, curve, node, rank), 0.0
        if row >= 0:
            score, count = compute_dot(z, row, state.weights, np.int64(0)) + descriptor_term, count + 1
        scores[rank], total, squares = score, total + score, squares + score * score
    terms[0, 0, curve], terms[0, 1, curve], terms[0, 2, curve] = count, total, squares


@jit_inline
def _compute_suppression(
    state: State, tolerance: float, step: int, curve: int, direction: Array, offset_norms: Array
) -> None:
    """1 + the cosine between each candidate's offset and the curve's direction, clamped to 0 and 1."""
    z, suppression, zero = state.z, state.saved[curve, step, SUPPRESSION], np.int64(0)
    node, to_float = state.path[curve, step], z.dtype.type
    point, descriptor = z[node], state.descriptors[curve * state.saved.shape[1] + step]
    for channel in range(len(point)):
        direction[0, channel] = point[channel] - descriptor[channel]
    for rank in range(len(suppression)):
        row = get_candidate(state, curve, node, rank)
        suppression[rank], offset_norms[rank] = compute_offset_products(
            z, row if row >= 0 else node, z, node, direction, zero
        )
    direction_norm = np.sqrt(compute_dot(direction, zero, direction, zero))
    # A shorter vector is rounding error, and has no direction.
    min_norm, one = to_float(tolerance) * np.sqrt(compute_dot(z, node, z, node)), to_float(1)
    for rank in range(len(suppression)):
        offset_norm = np.sqrt(offset_norms[rank])
        cosine = suppression[rank] / max(direction_norm * offset_norm, to_float(COSINE_FLOOR))
        has_direction = (offset_norm > min_norm) & (direction_norm > min_norm)
        suppression[rank] = min(max(one + cosine, to_float(0)), one) if has_direction else one


@jit_inline
def _select_candidate(state: State, norm: Norm, tolerance: float, step: int, curve: int) -> int:
    """The first candidate whose logit ties with the largest, or the current point if there is none."""
    node, saved = state.path[curve, step], state.saved[curve, step]
    logits, max_logit = saved[LOGIT], saved.dtype.type(-np.inf)
    for rank in range(len(logits)):
        logit = (standardize(saved[SCORE, rank], norm) * norm.gamma + norm.beta) * saved[SUPPRESSION, rank]
        logits[rank] = logit if get_candidate(state, curve, node, rank) >= 0 else -np.inf
        max_logit = logits[rank] if logits[rank] > max_logit else max_logit
    for rank in range(len(logits)):
        row = get_candidate(state, curve, node, rank)
        if row >= 0 and logits[rank] >= max_logit - tolerance * (1 + abs(max_logit)):
            return row
    return node


@jit_inline
def _advance_curve(state: State, step: int, curve: int, node: int, terms: Array, features: Array) -> None:
    """Moves to ``node``, and leaves the power sums of the momentum's logits in ``terms``."""
    state.path[curve, step + 1], is_present = node, state.curve_mask[curve]
    for rank in range(0, state.index.shape[1] + 7, 8):
        prefetch(state.index, node * state.index.shape[1] + rank)
    point, out = state.z[node], features[curve, step]
    for channel in range(len(point)):
        out[channel] = point[channel]
    for channel in range(1, 1 if len(state.running) else 3):
        logit = (
            np.float64(compute_momentum_logit(state, channel, node, curve * features.shape[1] + step))
            * is_present
        )
        terms[channel, 0, curve], terms[channel, 1, curve], terms[channel, 2, curve] = (
            is_present,
            logit,
            logit**2,
        )
