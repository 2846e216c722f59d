from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.nn.conv.curve_aggregation import CurveAggregation
from pyg_dense.nn.conv.curve_grouping import CurveGrouping, Walk
from pyg_dense.nn.conv.lpfa_conv import LPFAConv
from pyg_dense.nn.curves import Curves
from pyg_dense.nn.fused_edge_mlp import EdgeTerms, FusedEdgeMLP
from pyg_dense.nn.linear_norm import LinearNorm, call_with_residual
from pyg_dense.nn.validation import Graph, Pair, require_channels, resolve_graph
from pyg_dense.ops.chunked_table import ChunkedTable
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.norm import Moments
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.search import search_self_knn


class Geometry(NamedTuple):
    """What blocks of the same ``k`` and ``relative_only`` on the same points can share."""

    table: Neighbors  # LPFA's graph
    candidates: Neighbors  # The walk's graph
    terms: EdgeTerms  # The edge geometry, for the fused op
    moments: Moments | None  # Its moments over the edges, in training
    k: int
    relative_only: bool


class CurveConv(LPFAConv):
    r"""The curve intervention convolution of `"Walk in the Cloud" <https://arxiv.org/abs/2105.01288>`_.

    A residual bottleneck, without the paper's down-sampling (see ``BallMaxPool``):

    .. math::
        h = \mathrm{reduce}(x), \quad
        y = \phi(\mathrm{expand}(\mathrm{LPFA}(\mathrm{aggregate}(h, \mathrm{curves}(h)), p)) + x).

    Its messages are LPFA's. It searches its own graph, by position, so explainers' edge masks skip it.

    Args:
        in_channels, out_channels: The widths.
        k: Neighbours for LPFA, the point included, and candidates for a step, the point excluded.
        num_curves: Curves for each cloud; 0 for none.
        curve_length: Steps in each curve.
        bottleneck: The inner width is ``in_channels // bottleneck``, and at least 1.
        depth: Layers in LPFA's MLP.
        walk: ``"guided"`` or ``"random"``.
        relative_only: Whether LPFA reads :math:`p_j - p_i` alone, which no translation changes.

    Shapes:
        ``x`` ``[N, in_channels]``, ``pos`` ``[N, 3]``, ``batch`` ``[N]``. Optionally ``graph``, each point's
        ``k + 1`` nearest with self-loops as ``Neighbors`` or ``[2, E]``, to skip the search, or what
        ``geometry()`` made of it; and ``curve_index``, stored paths, to skip the walk. The output is
        ``[N, out_channels]``, and with ``return_curves`` also the ``Curves``.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int = 20,
        num_curves: int = 100,
        curve_length: int = 5,
        bottleneck: int = 2,
        depth: int = 1,
        walk: Walk = "guided",
        *,
        relative_only: bool = False,
    ) -> None:
        require_positive(
            in_channels=in_channels, out_channels=out_channels, k=k, bottleneck=bottleneck, depth=depth
        )
        inner = max(in_channels // bottleneck, 1)
        super().__init__(inner, depth=depth, relative_only=relative_only)
        self.in_channels, self.out_channels, self.k = in_channels, out_channels, k
        self.reduce = LinearNorm(in_channels, inner)
        self.grouping = CurveGrouping(inner, num_curves, curve_length, walk) if num_curves else None
        self.aggregation = CurveAggregation(inner) if num_curves else None
        self.expand = LinearNorm(inner, out_channels, slope=1)
        self.shortcut = (
            LinearNorm(in_channels, out_channels, slope=1) if in_channels != out_channels else None
        )
        self.opt_out_of_explain()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        pos: Tensor,
        batch: Tensor | Clouds | None = None,
        graph: Graph | Geometry | None = None,
        curve_index: Tensor | None = None,
        return_curves: bool = False,
    ) -> Tensor | tuple[Tensor, Curves | None]:
        clouds = Clouds.resolve_batch(batch, require_channels("pos", pos, 3))
        if require_channels("x", x, self.in_channels).size(0) != pos.size(0):
            raise ValueError(f"'x' has {x.size(0)} rows, but 'pos' has {pos.size(0)}")
        geometry = graph if isinstance(graph, Geometry) else self.geometry(pos, clouds, graph)
        self._check_geometry(geometry, pos.size(0))
        h, curves = self.reduce(x), None
        if self.grouping is not None and self.aggregation is not None:
            if curve_index is None:
                curves = self.grouping(h, geometry.candidates, clouds)
            else:
                curves = Curves.from_index(self.grouping.apply_gate(h)[0].to(h), curve_index, clouds)
            h = self.aggregation(h, curves, clouds)
        if self.can_fuse(geometry.table):
            h = self._convolve_fused(Pair(h, h), geometry.terms, geometry.table, geometry.moments)
        else:
            h = self._convolve(Pair(h, h), Pair(pos, pos), geometry.table)
        out = call_with_residual(self.expand, h, x if self.shortcut is None else self.shortcut(x))
        return (out, curves) if return_curves else out

    def geometry(
        self, pos: Tensor, batch: Tensor | Clouds | None = None, graph: Graph | None = None
    ) -> Geometry:
        """The part of ``forward`` that depends on neither the features nor the weights."""
        clouds = Clouds.resolve_batch(batch, require_channels("pos", pos, 3))
        nearest = (
            search_self_knn(pos, clouds, self.k + 1) if graph is None else self._select_nearest(pos, graph)
        )
        table, candidates = nearest.slice_ranks(0, self.k).contiguous(), nearest.slice_ranks(1, self.k + 1)
        if self.grouping is not None:
            candidates = candidates.contiguous()
        terms, moments, embed = self._compute_geometry_terms(Pair(pos, pos)), None, self.mlp[0]
        if self.can_fuse(table) and embed.uses_batch_statistics:
            mlp = FusedEdgeMLP([embed], ChunkedTable.from_graph(table, pos.size(0)))  # type: ignore[list-item]
            moments = mlp.compute_input_moments(terms)
        return Geometry(table, candidates, terms, moments, self.k, self.relative_only)

    def _select_nearest(self, pos: Tensor, graph: Graph) -> Neighbors:
        """A user's graph as a table. On an edge list, rank 0 is the point itself, with or without loops."""
        num_points = pos.size(0)
        graph = resolve_graph(graph, num_points, num_points)
        if isinstance(graph, Neighbors):
            return graph
        index = torch.arange(num_points, device=pos.device)[:, None]
        if graph.numel() > 0:
            table = ChunkedTable.from_graph(graph, num_points)
            others = table.index.masked_fill(table.index == table.broadcast_to_rows(index), -1)
            table = ChunkedTable(others, others >= 0, table.overflow_target)
            index = torch.cat([index, table.select_nearest(pos, pos, self.k)], 1)
        return Neighbors(index, index >= 0).with_bound(num_points)

    def _check_geometry(self, geometry: Geometry, num_points: int) -> None:
        if geometry.table.index.size(0) != num_points:
            raise ValueError(
                f"the geometry is of {geometry.table.index.size(0)} points, but 'pos' has {num_points}"
            )
        if (geometry.k, geometry.relative_only) != (self.k, self.relative_only):
            raise ValueError(
                f"the geometry is for k={geometry.k} and relative_only={geometry.relative_only}, "
                f"but this block has k={self.k} and relative_only={self.relative_only}"
            )

    def __repr__(self) -> str:
        grouping = self.grouping
        curves = "0" if grouping is None else f"{grouping.num_curves}, curve_length={grouping.curve_length}"
        options = f"k={self.k}, num_curves={curves}" + (", relative_only=True" if self.relative_only else "")
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {options})"
