"""Farthest point sampling in plain torch: the reference, and the path for other devices and export."""

import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import get_tie_tolerance, is_exporting
from pyg_dense.ops.search.reference import compute_squared_distances


def find_outermost(pos: Tensor, clouds: Clouds) -> Tensor:
    """``[B]``, the index within each cloud of the point farthest from its centroid."""
    # Far from the origin, a sum would lose digits.
    offsets = pos - pos[clouds.broadcast_to_points(clouds.ptr[:-1])]
    squared_radius = clouds.apply_per_cloud(offsets, -clouds.mean(offsets), "add").square().sum(1)
    # Written with "<", so that a cloud whose sums overflow to NaN still has a start.
    is_excluded = squared_radius < clouds.broadcast_to_points(clouds.max(squared_radius)) * (
        1 - get_tie_tolerance(pos.dtype)
    )
    # Two points always tie, and so do symmetric shapes: break ties along an oblique direction, not by row.
    direction = 1 / (torch.arange(pos.size(1), device=pos.device) + torch.pi)
    projection = (offsets * direction).sum(1).masked_fill(is_excluded, -torch.inf)
    is_excluded = projection < clouds.broadcast_to_points(clouds.max(projection))
    return -clouds.max(-clouds.rank.masked_fill(is_excluded, clouds.num_points))


def fps(pos: Tensor, clouds: Clouds, samples: Clouds, start: Tensor) -> Tensor:
    """Distinct rows in order of selection. ``start`` is each cloud's first sample, within the cloud."""
    if clouds.is_uniform and samples.is_uniform:
        indices = _sample_uniform_batch(pos.unflatten(0, (len(clouds), -1)), samples.sizes[0], start)
        return (indices + clouds.ptr[:-1, None]).flatten()
    return torch.cat(
        [
            _sample_uniform_batch(cloud[None], count, start[i : i + 1])[0] + clouds.ptr[i]
            for i, (cloud, count) in enumerate(zip(pos.split(list(clouds.sizes)), samples.sizes, strict=True))
            if count > 0
        ]
    )


def _sample_uniform_batch(pos: Tensor, count: int, start: Tensor) -> Tensor:
    def select_next(
        step_index: Tensor, index: Tensor, min_distance: Tensor, indices: Tensor
    ) -> tuple[Tensor, ...]:
        center = pos.gather(1, index[:, :, None].expand(-1, -1, pos.size(2)))
        # A sampled point gets a negative distance, so that its duplicates have a larger one.
        min_distance = torch.minimum(min_distance, compute_squared_distances(pos, center)[:, 0]).scatter(
            1, index, -1.0
        )
        indices = indices.scatter(1, step_index.expand_as(index), index)
        return step_index + 1, min_distance.argmax(1, keepdim=True), min_distance, indices

    min_distance = pos.new_full(pos.shape[:2], torch.inf)
    state: tuple[Tensor, ...] = (
        start.new_zeros(()),
        start[:, None].clone(),
        min_distance,
        start.new_zeros(pos.size(0), count),
    )
    if is_exporting():  # Unrolled, the steps would be most of the exported graph.
        state = torch.while_loop(lambda step_index, *_: step_index < count, select_next, state)
    else:
        for _ in range(count):
            state = select_next(*state)
    *_others, indices = state
    return indices
