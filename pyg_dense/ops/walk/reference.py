"""``ops.walk`` in plain torch, one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import get_tie_tolerance

COSINE_FLOOR = 1e-8
POLICY, MOMENTUM = slice(0, 1), slice(1, 3)


class Walker(NamedTuple):
    """The parameters of a walk, by normalised channel."""

    weights: Tensor  # [3, 2 C], on a point's features and then on the descriptor
    affine: Tensor  # [2, 3], gamma and beta
    running: Tensor  # [2, 3], the mean and the variance; or empty, to use each step's batch statistics
    eps: list[float]  # Of the policy and of the momentum


class WalkOutput(NamedTuple):
    features: Tensor  # [M, length, C], of the points reached
    path: Tensor  # [M, length + 1]
    power_sums: Tensor  # [length, 3, 3]; zeros with running statistics, and for the first step's momentum


def walk(
    z: Tensor,
    index: Tensor,
    start: Tensor,
    curve_mask: Tensor,
    walker: Walker,
    length: int,
    fixed_path: Tensor | None = None,
) -> WalkOutput:
    """``fixed_path`` replaces the argmax, so that a recomputed walk takes the steps that a kernel took."""
    node = start
    current = descriptor = z.index_select(0, node)
    point_weight, descriptor_weight = walker.weights.chunk(2, 1)
    point_score = (z @ point_weight[POLICY].t())[:, 0]
    features, path, power_sums = [], [node], []
    for step in range(length):
        momentum_sums = z.new_zeros(2, 3)
        if step > 0:
            logits = torch.cat([current, descriptor], 1) @ walker.weights[MOMENTUM].t()
            logits, momentum_sums = _normalize(logits, curve_mask, walker, MOMENTUM, walker.eps[1])
            descriptor = descriptor.lerp(current, logits.softmax(1)[:, :1])

        entries = index.index_select(0, node)
        mask = (entries >= 0) & (entries < z.size(0)) & curve_mask[:, None]
        candidates = Neighbors(entries.where(mask, node[:, None]))  # With no candidate, a curve stays put.
        score = candidates.gather(point_score) + descriptor @ descriptor_weight[POLICY].t()
        score, policy_sums = _normalize(score.view(-1, 1), mask.flatten(), walker, POLICY, walker.eps[0])
        z_j = candidates.gather(z)
        score = score.view_as(mask) * compute_suppression(z_j, current[:, None], descriptor[:, None])
        score = score.masked_fill(~mask, torch.finfo(score.dtype).min / 2)

        if fixed_path is None:
            is_best = is_tied(score, score.amax(1, keepdim=True))
            node = candidates.index.gather(1, is_best.to(score).argmax(1, keepdim=True)).squeeze(1)
        else:
            node = fixed_path[:, step + 1]
        current = z.index_select(0, node)
        if torch.is_grad_enabled():  # The straight-through estimator: a zero with the softmax's gradient.
            probability = score.softmax(1)
            current = current + ((probability - probability.detach())[..., None] * z_j).sum(1)
        features.append(current)
        path.append(node)
        power_sums.append(torch.cat([policy_sums, momentum_sums]))
    return WalkOutput(torch.stack(features, 1), torch.stack(path, 1), torch.stack(power_sums))


def compute_suppression(candidate: Tensor, current: Tensor, descriptor: Tensor) -> Tensor:
    """``clamp(1 + cos θ, 0, 1)`` between a step and the curve's direction, without a gradient."""
    current = current.detach()
    direction, offset = current - descriptor.detach(), candidate.detach() - current
    offset_norm_squared, direction_norm_squared = offset.square().sum(-1), direction.square().sum(-1)
    norm_product = (offset_norm_squared * direction_norm_squared).sqrt()
    cosine = (offset * direction).sum(-1) / norm_product.clamp(min=COSINE_FLOOR)
    # Between features that differ only by rounding, the direction is noise.
    threshold = get_tie_tolerance(current.dtype) ** 2 * current.square().sum(-1)
    has_direction = offset_norm_squared.minimum(direction_norm_squared) > threshold
    return (1 + cosine * has_direction).clamp(0, 1)


def is_tied(score: Tensor, max_score: Tensor) -> Tensor:
    return score >= max_score - get_tie_tolerance(score.dtype) * (1 + max_score.abs())


def _normalize(x: Tensor, mask: Tensor, walker: Walker, channels: slice, eps: float) -> tuple[Tensor, Tensor]:
    """The BatchNorm of ``x`` over the rows in ``mask``, and their power sums ``[channels, 3]``."""
    if walker.running.size(0) > 0:
        mean, variance = walker.running[:, channels].unbind()
        power_sums = x.new_zeros(x.size(1), 3)
    else:
        absent, count = ~mask[:, None], mask.sum().to(x)
        included = x.masked_fill(absent, 0)
        mean = included.sum(0) / count.clamp(min=1)
        variance = (x - mean).masked_fill(absent, 0).square().sum(0) / count.clamp(min=1)
        power_sums = torch.stack([count.expand_as(mean), included.sum(0), included.square().sum(0)], 1)
    gamma, beta = walker.affine[:, channels].unbind()
    return (x - mean) * torch.rsqrt(variance + eps) * gamma + beta, power_sums.detach()
