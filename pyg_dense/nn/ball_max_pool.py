import torch
from torch import Tensor, nn

from pyg_dense.nn.validation import Graph, resolve_graph
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.edge_mlp import edge_mlp
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import promote_to_float32, require_positive
from pyg_dense.ops.sample import Sampling, check_sampling, get_start_rule, sample_farthest_points
from pyg_dense.ops.search import filter_by_radius, query_ball, search_knn


class BallMaxPool(nn.Module):
    r"""CurveNet's down-sampling: farthest points, each with the channel-wise max over its ball.

    The new points come in order of selection. A cloud with at most ``num_points`` points is left as it is.

    Args:
        num_points: Points to keep in each cloud.
        radius: The radius of a ball.
        k: The most points in a ball.
        sampling: ``"geometric"`` starts at the point farthest from the centroid (at random in training) and
            keeps a ball's nearest. ``"index"`` is the authors' rule: start at row 0, keep the lowest rows.

    Shapes:
        ``x`` ``[N, C]``, ``pos`` ``[N, 3]``, ``batch`` ``[N]``; optionally ``graph``, a table of each point's
        nearest, to reuse. The output is ``(x, pos, batch)``, with a ``Clouds`` if one came in.
    """

    def __init__(self, num_points: int, radius: float, k: int = 20, sampling: Sampling = "geometric") -> None:
        super().__init__()
        require_positive(num_points=num_points, radius=radius, k=k)
        check_sampling(sampling)
        self.num_points, self.radius, self.k, self.sampling = num_points, radius, k, sampling

    def reset_parameters(self) -> None:
        """There are none; PyG's containers expect the method."""

    def forward(
        self, x: Tensor, pos: Tensor, batch: Tensor | Clouds | None = None, graph: Graph | None = None
    ) -> tuple[Tensor, Tensor, Tensor | Clouds]:
        clouds = Clouds.resolve_batch(batch, pos)
        if x.dim() != 2 or x.size(0) != pos.size(0):
            raise ValueError(f"'x' must have the shape [{pos.size(0)}, C], not {list(x.shape)}")
        graph = None if graph is None else resolve_graph(graph, pos.size(0), pos.size(0))
        if max(clouds.sizes) > self.num_points:
            sample, balls, clouds = self.select(pos, clouds, graph)
            x, pos = _pool_max(x, balls), pos.index_select(0, sample)
        return x, pos, clouds if isinstance(batch, Clouds) else clouds.batch

    def select(
        self, pos: Tensor, clouds: Clouds, graph: Graph | None = None
    ) -> tuple[Tensor, Neighbors, Clouds]:
        """The rows kept, the members of their balls, and the new layout."""
        pooled_clouds = clouds.clamp_sizes(self.num_points)
        sample = sample_farthest_points(
            pos, clouds, pooled_clouds, get_start_rule(self.sampling, self.training)
        )
        if self.sampling == "index":
            balls = query_ball(pos, clouds, pos[sample], pooled_clouds, self.radius, self.k)
        elif isinstance(graph, Neighbors) and graph.distance is not None and graph.k >= self.k:
            balls = filter_by_radius(graph.slice_ranks(0, self.k).select_rows(sample), self.radius)
        else:
            balls = filter_by_radius(search_knn(pos, clouds, pos[sample], pooled_clouds, self.k), self.radius)
        if min(clouds.sizes) > self.num_points:
            return sample, balls, pooled_clouds
        is_unpooled = pooled_clouds.broadcast_to_points(clouds.counts <= self.num_points)[:, None]
        self_index = (pooled_clouds.rank + pooled_clouds.broadcast_to_points(clouds.ptr[:-1]))[:, None]
        mask = torch.where(is_unpooled, torch.arange(self.k, device=pos.device) == 0, balls.dense_mask)
        return (
            self_index.where(is_unpooled, sample[:, None])[:, 0],
            Neighbors(self_index.where(is_unpooled, balls.index), mask),
            pooled_clouds,
        )

    def __repr__(self) -> str:
        return f"BallMaxPool({self.num_points}, radius={self.radius}, k={self.k})"


def _pool_max(x: Tensor, balls: Neighbors) -> Tensor:
    source = promote_to_float32(x)
    zero_target = source.new_zeros(balls.index.size(0), x.size(1))
    return edge_mlp(zero_target, source, balls.marked_index, "max", slope=1.0).to(x.dtype)
