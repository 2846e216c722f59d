"""The forward pass of ``ops.walk``, with one program for each curve, and what the backward pass shares."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import LAUNCH_OPTIONS, load_block, load_row, store_row
from pyg_dense.ops.norm.triton_kernels import load_statistics
from pyg_dense.ops.walk.reference import COSINE_FLOOR

_FLOOR = tl.constexpr(COSINE_FLOOR)
RUNTIME_SIZES = ["count", "length", "k", "num_running_stats", "phase", "first", "last"]


def walk(state: tuple[Tensor, ...], policy_eps: float, momentum_eps: float, *rest: Any) -> None:
    launch_per_curve(_walk, state, policy_eps, momentum_eps, *rest)


def launch_per_curve(
    kernel: Any, state: tuple[Tensor, ...], policy_eps: float, momentum_eps: float, *rest: Any
) -> None:
    z, index, curve_mask, _, _, running, path, *_ = state
    ranks, block = triton.next_power_of_2(index.size(1)), triton.next_power_of_2(z.size(1))
    sizes = (len(z), path.size(1) - 1, index.size(1), len(running))
    warps = min(max(ranks * block // 1024, 1), 8)
    kernel[(len(curve_mask),)](
        *state,
        policy_eps,
        momentum_eps,
        *sizes,
        *rest,
        z.size(1),
        ranks,
        block,
        num_warps=warps,
        **LAUNCH_OPTIONS,
    )


@triton.jit
def load_candidates(
    z: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    rank: tl.tensor,
    col: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The rows that one row of the table names, whether they are present, and their features."""
    row = tl.load(entries + rank, mask=rank < k, other=-1)
    mask = (row >= 0) & (row < count)
    return row, mask, load_block(z, row, mask, col, C)


@triton.jit
def load_norm(norms: tl.tuple, step: tl.tensor, channel: tl.constexpr, eps: tl.tensor) -> tl.tuple:
    """The mean, ``rstd``, gamma, beta, and the inverse of the count of values."""
    affine, running, power_sums, num_running_stats = norms
    if num_running_stats > 0:
        mean, variance, inverse_count = (
            tl.load(running + channel),
            tl.load(running + 3 + channel),
            tl.zeros((), tl.float32),
        )
    else:
        values, mean, variance = load_statistics(power_sums + 3 * (3 * step + channel))
        inverse_count = 1 / tl.maximum(values, 1.0)
    return (
        mean,
        tl.rsqrt(variance + eps),
        tl.load(affine + channel),
        tl.load(affine + 3 + channel),
        inverse_count,
    )


@triton.jit
def standardize(value: tl.tensor, norm: tl.tuple) -> tl.tensor:
    return (value - norm[0]) * norm[1]


@triton.jit
def _normalize(value: tl.tensor, norm: tl.tuple) -> tl.tensor:
    return standardize(value, norm) * norm[2] + norm[3]


@triton.jit
def compute_momentum_logit(
    weights: tl.tensor, channel: tl.constexpr, pair: tl.tuple, col: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """One of the momentum's logits, for the current features and the previous descriptor."""
    return tl.sum(
        load_row(weights, 2 * channel, col, C) * pair[0]
        + load_row(weights, 2 * channel + 1, col, C) * pair[1]
    )


@triton.jit
def compute_mix_weight(
    weights: tl.tensor,
    norms: tl.tuple,
    step: tl.tensor,
    eps: tl.tensor,
    pair: tl.tuple,
    col: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The weight of the current features in the new descriptor, and the two standardised logits."""
    first, first_norm = compute_momentum_logit(weights, 1, pair, col, C), load_norm(norms, step, 1, eps)
    second, second_norm = compute_momentum_logit(weights, 2, pair, col, C), load_norm(norms, step, 2, eps)
    mix_weight = tl.sigmoid(_normalize(first, first_norm) - _normalize(second, second_norm))
    return mix_weight, standardize(first, first_norm), standardize(second, second_norm)


@triton.jit
def store_term(terms: tl.tensor, term: tl.constexpr, value: tl.tensor) -> None:
    tl.store(terms + term * tl.num_programs(0) + tl.program_id(0), value)


@triton.jit
def _store_power_sums(
    terms: tl.tensor, channel: tl.constexpr, num_values: tl.tensor, total: tl.tensor, squares: tl.tensor
) -> None:
    store_term(terms, 3 * channel, num_values.to(tl.float64))
    store_term(terms, 3 * channel + 1, total)
    store_term(terms, 3 * channel + 2, squares)


@triton.jit
def _select_candidate(
    candidates: tl.tuple,
    score: tl.tensor,
    node: tl.tensor,
    current: tl.tensor,
    direction: tl.tensor,
    tolerance: tl.tensor,
) -> tl.tuple:
    """The row to step to, the suppressed scores, and their suppression."""
    row, mask, features = candidates
    offset, rank = features - current[None, :], tl.arange(0, row.shape[0])
    dot_product, offset_norm_squared = tl.sum(offset * direction[None, :], 1), tl.sum(offset * offset, 1)
    direction_norm_squared = tl.sum(direction * direction)
    has_direction = tl.minimum(offset_norm_squared, direction_norm_squared) > tolerance * tolerance * tl.sum(
        current * current
    )
    cosine = tl.where(
        has_direction,
        dot_product / tl.maximum(tl.sqrt(direction_norm_squared * offset_norm_squared), _FLOOR),
        0.0,
    )
    suppression = tl.minimum(tl.maximum(1 + cosine, 0.0), 1.0)
    score = tl.where(mask, score * suppression, -float("inf"))
    max_score = tl.max(score)
    choice = tl.min(
        tl.where(mask & (score >= max_score - tolerance * (1 + tl.abs(max_score))), rank, row.shape[0])
    )
    return tl.where(choice < row.shape[0], tl.sum(tl.where(rank == choice, row, 0)), node), score, suppression


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _walk(
    z: tl.tensor,
    index: tl.tensor,
    curve_mask: tl.tensor,
    weights: tl.tensor,
    affine: tl.tensor,
    running: tl.tensor,
    path: tl.tensor,
    power_sums: tl.tensor,
    descriptors: tl.tensor,
    saved: tl.tensor,
    policy_eps: tl.float32,
    momentum_eps: tl.float32,
    count: tl.int64,
    length: tl.int32,
    k: tl.int32,
    num_running_stats: tl.int32,
    tolerance: tl.float32,
    first: tl.int32,
    last: tl.int32,
    terms: tl.tensor,
    features: tl.tensor,
    C: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    curve, rank, col = tl.program_id(0).to(tl.int64), tl.arange(0, RANKS), tl.arange(0, BLOCK)
    is_active = tl.load(curve_mask + curve).to(tl.int32)
    norms = (affine, running, power_sums, num_running_stats)
    for phase in range(first, last):
        step = phase // 2
        row_index = curve * length + step
        node = tl.load(path + row_index + curve)
        current, candidates = (
            load_row(z, node, col, C),
            load_candidates(z, index + node * k, count, k * is_active, rank, col, C),
        )
        if phase % 2 == 0:
            descriptor = current
            if step > 0:
                previous = load_row(descriptors, row_index - 1, col, C)
                mix_weight = compute_mix_weight(
                    weights, norms, step, momentum_eps, (current, previous), col, C
                )[0]
                descriptor = previous + mix_weight * (current - previous)
            store_row(descriptors, row_index, col, descriptor, C)
            score = tl.sum(candidates[2] * load_row(weights, 0, col, C)[None, :], 1)
            score += tl.sum(descriptor * load_row(weights, 1, col, C))
            store_row(saved, 3 * row_index, rank, score, k)
            masked_score = tl.where(candidates[1], score, 0.0).to(tl.float64)
            _store_power_sums(
                terms,
                0,
                tl.sum(candidates[1].to(tl.int32)),
                tl.sum(masked_score),
                tl.sum(masked_score * masked_score),
            )
        else:
            descriptor = load_row(descriptors, row_index, col, C)
            score = _normalize(load_row(saved, 3 * row_index, rank, k), load_norm(norms, step, 0, policy_eps))
            node, score, suppression = _select_candidate(
                candidates, score, node, current, current - descriptor, tolerance
            )
            probability, next_features = (
                tl.where(candidates[1], tl.exp(score - tl.max(score)), 0.0),
                load_row(z, node, col, C),
            )
            tl.store(path + row_index + curve + 1, node)
            store_row(features, row_index, col, next_features, C)
            store_row(saved, 3 * row_index + 1, rank, probability / tl.maximum(tl.sum(probability), 1.0), k)
            store_row(saved, 3 * row_index + 2, rank, suppression, k)
            for channel in tl.static_range(1, 3):
                logit = (
                    compute_momentum_logit(weights, channel, (next_features, descriptor), col, C) * is_active
                ).to(tl.float64)
                _store_power_sums(terms, channel, is_active, logit, logit * logit)
        tl.debug_barrier()
