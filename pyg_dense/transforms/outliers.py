"""Removal of isolated far points, which would otherwise determine an object's scale."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.search import search_knn
from pyg_dense.transforms.geometry import center_positions
from pyg_dense.transforms.storage import take_rows

_MIN_POINTS = 24  # Fewer distinct points give no usable estimate of the spacing.
_SUBSET_SIZE = 2048
_QUANTILE = 0.9
_LINK_PER_SPACING = 2.5
_LINK_PER_RADIUS = 0.15
_CHAIN_LINK_PER_RADIUS = 0.5
_MIN_PART_FRACTION = 0.02


class RemoveOutliers(BaseTransform):
    """Drops the points of each cloud that no sequence of short links connects to its dense part.

    The link length follows the cloud's own spacing and radius, so sparse and noisy clouds keep their points.
    A chain of three or more points, such as a wire or a pole, may have longer links.
    """

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        masks = [_compute_inlier_mask(center_positions(pos)) for pos in data.pos.split(clouds.sizes)]
        new_clouds = clouds.resized([int(mask.sum()) for mask in masks])
        return (
            data
            if new_clouds.sizes == clouds.sizes
            else take_rows(data, torch.cat(masks).nonzero()[:, 0], new_clouds)
        )


def _compute_inlier_mask(pos: Tensor) -> Tensor:
    subset = pos
    if len(pos) > _SUBSET_SIZE:
        rows = torch.randint(len(pos), (_SUBSET_SIZE,), generator=torch.Generator().manual_seed(0))
        subset = pos[rows.to(pos.device)]
    subset = subset.cpu().unique(dim=0).to(pos.device)  # Duplicates would make the spacing zero.
    if len(subset) < _MIN_POINTS:
        return pos.new_ones(len(pos), dtype=torch.bool)
    # Column 0 is the point itself.
    distance = search_nearest(subset, subset, max(int(_MIN_PART_FRACTION * len(subset)), 3) + 1)[1]
    radius = float((subset - subset.median(0).values).norm(dim=1).quantile(_QUANTILE))
    link = max(_LINK_PER_SPACING * float(distance[:, 1].quantile(_QUANTILE)), _LINK_PER_RADIUS * radius)
    # The second condition excludes a small cluster that is more than a radius from everything else.
    core = subset[(distance[:, 3] <= link) & (distance[:, -1] <= max(radius, link))]
    if 2 * len(core) < len(subset):
        return pos.new_ones(len(pos), dtype=torch.bool)

    mask = search_nearest(core, pos, 1)[1][:, 0] <= link
    candidates, frontier = (~mask).nonzero()[:, 0], pos[mask]
    chain_link = max(_CHAIN_LINK_PER_RADIUS * radius, link)
    max_distance = torch.where(_compute_chain_mask(pos[candidates], chain_link), chain_link, link)
    while len(candidates) and len(frontier):
        is_linked = search_nearest(frontier, pos[candidates], 1)[1][:, 0] <= max_distance
        mask[candidates[is_linked]] = True
        frontier = pos[candidates[is_linked]]
        candidates, max_distance = candidates[~is_linked], max_distance[~is_linked]
    return mask


def _compute_chain_mask(pos: Tensor, link: float) -> Tensor:
    """The points that lie between two neighbors within ``link``, and those neighbors."""
    mask = pos.new_zeros(len(pos), dtype=torch.bool)
    if len(pos) >= 3:
        index, distance = search_nearest(pos, pos, 3)
        offsets = pos[index[:, 1:]] - pos[:, None]
        is_straight = torch.cosine_similarity(offsets[:, 0], offsets[:, 1]).abs() > 0.8
        mask[index[is_straight & (distance[:, 2] <= link)].flatten()] = True
    return mask


def search_nearest(source: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The indices and the Euclidean distances, both ``[len(query), k]``."""
    sources, queries = (Clouds.from_sizes([len(pos)], pos.device) for pos in (source, query))
    table = search_knn(source, sources, query, queries, k)
    assert table.distance is not None
    return table.index, table.distance.sqrt()
