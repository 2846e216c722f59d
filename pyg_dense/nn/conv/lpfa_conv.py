from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.utils import is_sparse, to_edge_index

from pyg_dense.nn.fused_edge_mlp import EdgeTerms, FusedEdgeMLP
from pyg_dense.nn.fused_message_passing import FusedBlock, FusedMessagePassing
from pyg_dense.nn.lazy import build_linear_norm, materialize
from pyg_dense.nn.linear_norm import SLOPE
from pyg_dense.nn.module_utils import get_parameter_dtype
from pyg_dense.nn.validation import Graph, Pair, resolve_graph, resolve_in_channels, resolve_pair
from pyg_dense.ops.chunked_table import ChunkedTable
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.norm import Moments
from pyg_dense.ops.numerics import promote_to_float32, require_positive

GEOMETRY_CHANNELS = 9


class LPFAConv(FusedMessagePassing, fused_aggrs=("mean", "max", "sum")):
    r"""Local point-feature aggregation, from `"Walk in the Cloud" <https://arxiv.org/abs/2105.01288>`_.

    With the edge geometry :math:`g_{ij} = [p_i; p_j; p_j - p_i]`,

    .. math::
        y_i = \mathrm{mean}_j \, \mathrm{MLP}(\phi(x_j - x_i + \mathrm{BN}(W g_{ij}))),

    and for the stem :math:`y_i = \max_j \phi(\mathrm{BN}(W [g_{ij}; x_i; x_j - x_i]))`. The paper's graph
    includes self-loops. A node without edges gets zeros.

    Args:
        in_channels: The width of ``x``, or -1 to take it from the first input. For the stem it may be 0.
        out_channels: The output width; by default ``in_channels``.
        depth: The number of layers in the MLP. The stem has none.
        stem: Whether this is the simplified first layer of CurveNet.
        relative_only: Whether :math:`g_{ij}` is :math:`p_j - p_i` alone, which no translation changes.
        **kwargs: Arguments of ``MessagePassing``, such as ``aggr`` and ``flow``.

    Shapes:
        ``x`` ``[N, in_channels]`` or ``None``, and ``pos`` ``[N, 3]``, or bipartite pairs of them;
        ``edge_index`` ``[2, E]``, a sparse ``adj_t`` or ``Neighbors``; optionally ``edge_attr`` ``[E, 9]``,
        which then stands for the geometry. The output is ``[N, out_channels]``.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int | None = None,
        depth: int = 1,
        stem: bool = False,
        *,
        relative_only: bool = False,
        **kwargs: Any,
    ) -> None:
        in_channels = resolve_in_channels(in_channels)
        if in_channels == 0 and not stem:
            raise ValueError("'in_channels' is 0, but only the stem works without features: pass stem=True")
        if in_channels < -1:
            raise ValueError(f"'in_channels' must be a width or -1, but is {in_channels}")
        if out_channels is not None or in_channels != -1:
            require_positive(out_channels=in_channels if out_channels is None else out_channels)
        require_positive(depth=depth)
        kwargs.setdefault("aggr", "max" if stem else "mean")
        super().__init__(**kwargs)
        self.in_channels, self.out_channels = in_channels, out_channels or in_channels
        self.depth, self.stem, self.relative_only = depth, stem, relative_only
        widths = pairwise(self._compute_widths(self.in_channels, self.out_channels))
        self.mlp = nn.ModuleList(
            [build_linear_norm(a, b, self._get_slope(number)) for number, (a, b) in enumerate(widths)]
        )

    def forward(
        self,
        x: Tensor | Sequence[Tensor] | None,
        pos: Tensor | Sequence[Tensor],
        edge_index: Graph,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        pos_pair, x_pair = resolve_pair("pos", pos, 3, self.flow), None
        sizes = (pos_pair.source.size(0), pos_pair.target.size(0))
        graph = resolve_graph(edge_index, *sizes, self.flow)
        has_features = (x[0] if isinstance(x, tuple | list) else x) is not None
        if self.in_channels != 0 and (has_features or self.in_channels != -1 or not self.stem):
            x_pair = resolve_pair("x", x, self.in_channels, self.flow)
            x_sizes = (x_pair.source.size(0), x_pair.target.size(0))
            if x_sizes != sizes:
                raise ValueError(
                    f"'x' and 'pos' must have the same number of rows, not {x_sizes} and {sizes}"
                )
        if self.in_channels == -1:
            self._materialize(0 if x_pair is None else x_pair.source.size(1))
        if edge_attr is None and is_sparse(edge_index):  # As in PyG, vector values are edge attributes.
            values = to_edge_index(edge_index)[1]
            edge_attr = values if values.dim() == 2 else None
        if edge_attr is not None:
            _check_edge_attr(edge_attr, graph)
        if edge_attr is None and self.can_fuse(graph):
            return self._convolve_fused(x_pair, self._compute_geometry_terms(pos_pair), graph)
        return self._convolve(x_pair, pos_pair, graph, edge_attr)

    def message(
        self,
        x_i: Tensor,
        x_j: Tensor,
        pos_i: Tensor,
        pos_j: Tensor,
        edge_attr: Optional[Tensor] = None,  # noqa: UP045
    ) -> Tensor:
        embed, *layers = self.mlp
        geometry = torch.cat([pos_i, pos_j, pos_j - pos_i], -1) if edge_attr is None else edge_attr
        geometry = geometry[:, -3:] if self.relative_only else geometry
        geometry = geometry.to(get_parameter_dtype(embed, geometry.dtype))
        if self.stem:
            return embed(geometry if x_i is None else torch.cat([geometry, x_i, x_j - x_i], -1))
        out = F.leaky_relu(x_j - x_i + embed(geometry), SLOPE)
        for layer in layers:
            out = layer(out)
        return out

    def _convolve(self, x: Pair | None, pos: Pair, graph: Graph, edge_attr: Tensor | None = None) -> Tensor:
        if x is not None:
            dtype = get_parameter_dtype(self.mlp, x.source.dtype)
            x = Pair(x.source.to(dtype), x.target.to(dtype))
        return self.propagate_graph(
            graph, pos.source.size(0), pos.target.size(0), x=x, pos=pos, edge_attr=edge_attr
        )

    def _convolve_fused(
        self, x: Pair | None, geometry: EdgeTerms, graph: Graph, moments: Moments | None = None
    ) -> Tensor:
        blocks: list[Any] = list(self.mlp)
        mlp = FusedEdgeMLP(blocks, ChunkedTable.from_graph(graph, geometry.target.size(0)))
        if self.stem and x is not None:
            x_source, x_target = x.source.to(geometry.source), x.target.to(geometry.target)
            target = torch.cat([geometry.target, x_target, -x_target], 1)
            source = torch.cat([geometry.source, torch.zeros_like(x_source), x_source], 1)
            terms = mlp.apply_first_norm(EdgeTerms(target, source).apply_linear(blocks[0].lin.weight))
        else:
            terms = mlp.apply_first_block(geometry, moments, x)
        passes = mlp.create_passes(terms)
        return mlp.aggregate(passes, mlp.fold_later_blocks(passes), self.get_fused_aggr())

    def _compute_geometry_terms(self, pos: Pair) -> EdgeTerms:
        """Rows whose sum over an edge is its geometry."""
        dtype = torch.promote_types(get_parameter_dtype(self.mlp, torch.float32), torch.float32)
        source, target = pos
        if self.relative_only:  # Far from the origin, rounding the two terms would lose their difference.
            origin = promote_to_float32(source.detach()).nan_to_num().mean(0)
            return EdgeTerms((origin - target).to(dtype), (source - origin).to(dtype))
        source, target = source.to(dtype), target.to(dtype)
        return EdgeTerms(
            torch.cat([target, torch.zeros_like(target), -target], 1),
            torch.cat([torch.zeros_like(source), source, source], 1),
        )

    def get_fused_blocks(self) -> list[FusedBlock]:
        return [FusedBlock(block, self._get_slope(number)) for number, block in enumerate(self.mlp)]

    def _get_slope(self, block_number: int) -> float:
        """Outside the stem, the first activation follows the sum with ``x_j - x_i``."""
        return 1 if block_number == 0 and not self.stem else SLOPE

    def _compute_widths(self, in_channels: int, out_channels: int) -> list[int]:
        geometry_channels = 3 if self.relative_only else GEOMETRY_CHANNELS
        if self.stem:
            return [-1 if in_channels == -1 else geometry_channels + 2 * in_channels, out_channels]
        return [geometry_channels, in_channels, *[out_channels] * self.depth]

    def _materialize(self, in_channels: int) -> None:
        out_channels = in_channels if self.out_channels == -1 else self.out_channels
        require_positive(out_channels=out_channels)
        for block, widths in zip(
            self.mlp, pairwise(self._compute_widths(in_channels, out_channels)), strict=False
        ):
            materialize(block, *widths)
        self.in_channels, self.out_channels = in_channels, out_channels

    def __repr__(self) -> str:
        options = "stem=True" if self.stem else f"depth={self.depth}"
        options += ", relative_only=True" if self.relative_only else ""
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {options})"


def compute_edge_geometry(pos: Tensor, edge_index: Tensor) -> Tensor:
    """``[E, 9]``: ``[p_i; p_j; p_j − p_i]`` for each edge from ``j`` to ``i``."""
    source, target = pos[edge_index]
    return torch.cat([target, source, source - target], 1)


def _check_edge_attr(edge_attr: Tensor, graph: Graph) -> None:
    num_edges = graph.select(graph.index).size(0) if isinstance(graph, Neighbors) else graph.size(1)
    if edge_attr.shape != (num_edges, GEOMETRY_CHANNELS):
        raise ValueError(
            f"'edge_attr' must have the shape [{num_edges}, {GEOMETRY_CHANNELS}], a row for each edge, "
            f"not {list(edge_attr.shape)}"
        )
