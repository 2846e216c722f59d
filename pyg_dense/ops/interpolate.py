"""Inverse-distance interpolation from a few nearest points."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import promote_to_float32
from pyg_dense.ops.search import search_knn
from pyg_dense.ops.weighted_gather import gather_weighted


class Interpolation(NamedTuple):
    """Carries features from source points to query points. Build it once for a pair of levels."""

    table: Neighbors
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """An integer ``x``, such as colours, gives a floating-point result."""
        table = self.table
        if x.is_floating_point():
            return gather_weighted(
                x, table.index if table.mask is None else table.index * table.mask, self.weight
            )
        # The weights' sum is rounded. As offsets, equal integers stay exact, and survive a cast back.
        values = table.gather(x).to(self.weight.dtype)
        return values[:, 0] + ((values - values[:, :1]) * self.weight[..., None]).sum(1)


def add_epsilon(distance: Tensor) -> Tensor:
    """The papers' ``distance + 1e-8``, rescaled: ONNX's optimiser takes so small a term for zero."""
    return distance * 1e8 + 1


def build_interpolation(
    pos_x: Tensor,
    sources: Clouds,
    pos_y: Tensor,
    queries: Clouds,
    distance_fn: Callable[[Tensor], Tensor],
    k: int = 3,
) -> Interpolation:
    """Weights up to ``k`` sources by ``1 / distance_fn(squared distance)``, differentiably."""
    for cloud, (num_sources, num_queries) in enumerate(zip(sources.sizes, queries.sizes, strict=True)):
        if num_sources == 0 and num_queries > 0:
            raise ValueError(f"cloud {cloud} has no points to interpolate from")
    table = search_knn(pos_x, sources, pos_y, queries, k)
    distance = distance_fn(
        (table.gather(promote_to_float32(pos_x)) - promote_to_float32(pos_y)[:, None]).square().sum(2)
    )
    # Relative to the nearest, the weights and their gradients stay in range at any scale.
    weight = distance[:, :1].detach() / distance
    if table.mask is not None:
        weight = weight.masked_fill(~table.mask, 0)
    return Interpolation(table, weight / weight.sum(1, keepdim=True))
