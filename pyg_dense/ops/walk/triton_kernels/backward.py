"""The backward pass of ``ops.walk``, one phase at a time."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import atomic_add_block, atomic_add_row, load_row, store_row
from pyg_dense.ops.walk.triton_kernels.forward import (
    RUNTIME_SIZES,
    compute_mix_weight,
    compute_momentum_logit,
    launch_per_curve,
    load_candidates,
    load_norm,
    standardize,
    store_term,
)


def walk_backward(
    state: tuple[Tensor, ...], policy_eps: float, momentum_eps: float, phase: int, grads: tuple[Tensor, ...]
) -> None:
    launch_per_curve(_walk_backward, state, policy_eps, momentum_eps, phase, *grads)


@triton.jit
def _backpropagate_norm(grad: tl.tensor, value: tl.tensor, norm: tl.tuple, sums: tl.tensor) -> tl.tensor:
    grad_from_statistics = standardize(value, norm) * tl.load(sums) + tl.load(sums + 1)
    return norm[1] * norm[2] * (grad - norm[4] * grad_from_statistics)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _walk_backward(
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
    phase: tl.int32,
    grad: tl.tensor,
    sums: tl.tensor,
    terms: tl.tensor,
    grad_z: tl.tensor,
    per_curve: tl.tensor,
    grad_score: tl.tensor,
    C: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    curve, rank, col = tl.program_id(0).to(tl.int64), tl.arange(0, RANKS), tl.arange(0, BLOCK)
    is_active = tl.load(curve_mask + curve).to(tl.int32)
    norms, step, curve_grads = (
        (affine, running, power_sums, num_running_stats),
        phase // 2,
        per_curve + curve * 8 * C,
    )
    row_index = curve * length + step
    node, descriptor = tl.load(path + row_index + curve), load_row(descriptors, row_index, col, C)
    row, mask, features = load_candidates(z, index + node * k, count, k * is_active, rank, col, C)
    score, policy = load_row(saved, 3 * row_index, rank, k), load_norm(norms, step, 0, policy_eps)
    grad_current, grad_descriptor = load_row(curve_grads, 6, col, C), load_row(curve_grads, 7, col, C)
    tl.debug_barrier()  # Those two rows are overwritten below.
    if phase % 2 == 1:
        node = tl.load(path + row_index + curve + 1)
        next_features = load_row(z, node, col, C)
        grad_current += load_row(grad, row_index, col, C)
        if step + 1 < length:
            for channel in tl.static_range(1, 3):
                logit = compute_momentum_logit(weights, channel, (next_features, descriptor), col, C)
                norm = load_norm(norms, step + 1, channel, momentum_eps)
                grad_logit = tl.load(terms + (2 * channel + 1) * tl.num_programs(0) + curve)
                grad_logit = is_active * _backpropagate_norm(
                    grad_logit, logit, norm, sums + 2 * (3 * step + 3 + channel)
                )
                grad_current += grad_logit * load_row(weights, 2 * channel, col, C)
                grad_descriptor += grad_logit * load_row(weights, 2 * channel + 1, col, C)
                atomic_add_row(curve_grads, 2 * channel, col, grad_logit * next_features, C)
                atomic_add_row(curve_grads, 2 * channel + 1, col, grad_logit * descriptor, C)
        atomic_add_row(grad_z, node, col, grad_current, C)
        store_row(curve_grads, 7, col, grad_descriptor, C)
        dot_product, probability = (
            tl.sum((features - next_features[None, :]) * grad_current[None, :], 1),
            load_row(saved, 3 * row_index + 1, rank, k),
        )
        delta = (
            (dot_product - tl.sum(probability * dot_product))
            * probability
            * load_row(saved, 3 * row_index + 2, rank, k)
        )
        store_row(grad_score, curve, rank, delta, k)
        store_term(terms, 0, tl.sum(delta * standardize(score, policy)))
        store_term(terms, 1, tl.sum(delta))
    else:
        delta = tl.where(
            mask,
            _backpropagate_norm(load_row(grad_score, curve, rank, k), score, policy, sums + 6 * step),
            0.0,
        )
        atomic_add_block(
            grad_z, row, mask[:, None], col, delta[:, None] * load_row(weights, 0, col, C)[None, :], C
        )
        atomic_add_row(curve_grads, 0, col, tl.sum(delta[:, None] * features, 0), C)
        atomic_add_row(curve_grads, 1, col, tl.sum(delta) * descriptor, C)
        grad_descriptor += tl.sum(delta) * load_row(weights, 1, col, C)
        if step == 0:
            atomic_add_row(grad_z, node, col, grad_descriptor, C)
        else:
            current, previous = load_row(z, node, col, C), load_row(descriptors, row_index - 1, col, C)
            mix_weight, first, second = compute_mix_weight(
                weights, norms, step, momentum_eps, (current, previous), col, C
            )
            store_row(curve_grads, 6, col, mix_weight * grad_descriptor, C)
            store_row(curve_grads, 7, col, (1 - mix_weight) * grad_descriptor, C)
            grad_logit_difference = (
                mix_weight * (1 - mix_weight) * tl.sum(grad_descriptor * (current - previous))
            )
            store_term(terms, 2, grad_logit_difference * first)
            store_term(terms, 3, grad_logit_difference)
            store_term(terms, 4, -grad_logit_difference * second)
            store_term(terms, 5, -grad_logit_difference)
