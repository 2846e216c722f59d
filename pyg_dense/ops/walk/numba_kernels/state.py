"""What the forward and the backward pass of ``ops.walk`` share."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    fma,
    full,
    load,
    load_scalar,
    prevent_unrolling,
    reduce_sum,
)
from pyg_dense.ops.kernel_utils.numba_threads import to_arrays

# The rows of `State.saved` for each step: the score before the norm; the logit after the norm and the
# suppression, or -inf for an absent candidate; and the suppression.
SCORE, LOGIT, SUPPRESSION = range(3)


class State(NamedTuple):
    """The op's tensors. A *step row* is ``curve * length + step``."""

    z: Array
    index: Array  # type: ignore[assignment]
    curve_mask: Array
    weights: Array  # [6, C]: for each normalized channel, the weights of the point and of the descriptor
    affine: Array
    running: Array
    path: Array
    power_sums: Array
    descriptors: Array  # [step rows, C]
    saved: Array  # [curves, length, 3, k]
    policy_eps: float
    momentum_eps: float


class Norm(NamedTuple):
    mean: float
    rstd: float
    gamma: float
    beta: float
    inverse_count: float  # 0 with running statistics


class StepNorms(NamedTuple):
    policy: Norm
    point: Norm  # Of the momentum's logit for the point
    descriptor: Norm  # Of its logit for the previous descriptor


def create_state(tensors: tuple[Tensor, ...], policy_eps: float, momentum_eps: float) -> State:
    state = State(*to_arrays(*tensors), policy_eps, momentum_eps)  # type: ignore[arg-type, call-arg]
    width = state.z.shape[1]
    return state._replace(
        weights=state.weights.reshape(-1, width), descriptors=state.descriptors.reshape(-1, width)
    )


@jit_inline
def compute_dot(a: Array, row: int, b: Array, other_row: int) -> Any:
    width = a.shape[1]
    vector_end, column, sums = width & -LANES, 0, full(a, 0)
    while column < vector_end:
        sums = fma(load(a, row * width + column), load(b, other_row * width + column), sums)
        column = prevent_unrolling(column + LANES)
    total = reduce_sum(sums)
    while column < width:
        total += load_scalar(a, row * width + column) * load_scalar(b, other_row * width + column)
        column = prevent_unrolling(column + 1)
    return total


@jit_inline
def compute_offset_products(
    z: Array, row: int, origins: Array, origin_row: int, directions: Array, direction_row: int
) -> tuple[Any, Any]:
    """The products of ``z[row] - origins[origin_row]`` with ``directions[direction_row]`` and with itself."""
    width = z.shape[1]
    vector_end, column = width & -LANES, 0
    dots = squares = full(z, 0)
    while column < vector_end:
        offsets = load(z, row * width + column) - load(origins, origin_row * width + column)
        dots = fma(offsets, load(directions, direction_row * width + column), dots)
        squares = fma(offsets, offsets, squares)
        column = prevent_unrolling(column + LANES)
    dot, squared_norm = reduce_sum(dots), reduce_sum(squares)
    while column < width:
        offset = load_scalar(z, row * width + column) - load_scalar(origins, origin_row * width + column)
        dot += offset * load_scalar(directions, direction_row * width + column)
        squared_norm += offset * offset
        column = prevent_unrolling(column + 1)
    return dot, squared_norm


@jit_inline
def get_candidate(state: State, curve: int, node: int, rank: int) -> int:
    """The row of a candidate, or -1 if it is absent."""
    row = load_scalar(state.index, node * state.index.shape[1] + rank)
    return row if state.curve_mask[curve] and 0 <= row < len(state.z) else -1


@jit_inline
def _load_norm(state: State, step: int, channel: int, eps: float) -> Norm:
    if len(state.running):
        mean, variance = np.float64(state.running[0, channel]), np.float64(state.running[1, channel])
        inverse_count = 0.0
    else:
        inverse_count = 1 / max(state.power_sums[step, channel, 0], 1.0)
        mean = state.power_sums[step, channel, 1] * inverse_count
        variance = max(state.power_sums[step, channel, 2] * inverse_count - mean * mean, np.float64(0))
    gamma, beta = np.float64(state.affine[0, channel]), np.float64(state.affine[1, channel])
    return Norm(mean, 1 / np.sqrt(variance + eps), gamma, beta, inverse_count)


@jit_inline
def load_norms(state: State, step: int) -> StepNorms:
    return StepNorms(
        _load_norm(state, step, np.int64(0), state.policy_eps),
        _load_norm(state, step, np.int64(1), state.momentum_eps),
        _load_norm(state, step, np.int64(2), state.momentum_eps),
    )


@jit_inline
def standardize(value: float, norm: Norm) -> float:
    return (value - norm.mean) * norm.rstd


@jit_inline
def compute_momentum_logit(state: State, channel: int, node: int, step_row: int) -> Any:
    """The logit of ``channel`` 1 or 2 before its norm, for a point and the descriptor at ``step_row``."""
    point_term = compute_dot(state.z, node, state.weights, 2 * channel)
    return point_term + compute_dot(state.descriptors, step_row, state.weights, 2 * channel + 1)


@jit_inline
def compute_mix_weight(
    state: State, norms: StepNorms, node: int, step_row: int
) -> tuple[float, float, float]:
    """The weight of the point in the descriptor after ``step_row``, and the two standardized logits."""
    point = standardize(compute_momentum_logit(state, np.int64(1), node, step_row), norms.point)
    descriptor = standardize(compute_momentum_logit(state, np.int64(2), node, step_row), norms.descriptor)
    gap = (
        descriptor * norms.descriptor.gamma
        + norms.descriptor.beta
        - point * norms.point.gamma
        - norms.point.beta
    )
    return 1 / (1 + np.exp(gap)), point, descriptor
