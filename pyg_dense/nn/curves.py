"""What a walk gives, and what curve aggregation reads."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors, require_in_range
from pyg_dense.ops.numerics import gather_rows


class Curves(NamedTuple):
    """``n`` curves of ``L`` steps in each of ``B`` clouds, in the order of their starting rows.

    Attributes:
        features: ``[B, n, L, C]``, the points reached. The start is not among them.
        path: ``[B, n, L + 1]``, the rows visited, from the start; -1 for an absent curve.
        mask: ``[B, n]``, false where a cloud has fewer points than curves; ``None`` if none has.
    """

    features: Tensor
    path: Tensor
    mask: Tensor | None = None

    @staticmethod
    def from_index(x: Tensor, curve_index: Tensor, batch: Tensor | Clouds | None = None) -> Curves:
        """The features ``x`` along stored paths ``[L + 1, curves]``, as ``curve_index()`` gives them."""
        if curve_index.dim() != 2 or curve_index.size(0) < 2:
            raise ValueError(
                f"'curve_index' must have the shape [L + 1, curves], not {list(curve_index.shape)}"
            )
        require_in_range("curve_index", curve_index, x.size(0))
        clouds = Clouds.resolve_batch(batch, x)
        curve_to_cloud = torch.stack(
            [torch.arange(curve_index.size(1), device=x.device), clouds.batch[curve_index[0]]]
        )
        cloud_curves = Neighbors.from_edge_index(curve_to_cloud, len(clouds))
        path = cloud_curves.gather(curve_index.t())
        features = gather_rows(x, path[..., 1:].flatten()).view(*path.shape[:2], path.size(2) - 1, x.size(1))
        return Curves(features, path.masked_fill(~cloud_curves.dense_mask[..., None], -1), cloud_curves.mask)

    def curve_index(self) -> Tensor:
        """``[L + 1, curves]``, the paths in a layout that PyG's collation offsets and joins correctly."""
        return (self.path.flatten(0, 1) if self.mask is None else self.path[self.mask]).t().contiguous()
