"""The candidates of a walk's steps, from any kind of graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.nn.validation import Graph
from pyg_dense.ops.chunked_table import ChunkedTable, compute_squared_distances, count_degrees
from pyg_dense.ops.neighbors import Neighbors, argsort_edges
from pyg_dense.ops.numerics import can_read_values

_MAX_PADDING_RATIO = 4  # The most table entries per edge that the conversion of an edge list makes.


class Candidates(NamedTuple):
    """The edges of one step, grouped by curve and in the order that breaks ties."""

    edge_index: Tensor  # [2, T], from points to curves
    edge_id: Tensor  # [T], the same edges in the user's graph


class CandidateTable(NamedTuple):
    """Each point's candidates. A walk on it is exact unless it steps from a truncated row."""

    index: Tensor  # type: ignore[assignment]  # [N, k], with -1 where absent
    is_truncated: Tensor | None = None  # [N], or None if no row is


class CandidateIndex:
    """Finds the edges into the curves' current points, at a cost that follows their number."""

    def __init__(self, graph: Graph, num_points: int, pos: Tensor | None) -> None:
        self.graph = graph
        if isinstance(graph, Neighbors):
            self.edge_id = (graph.dense_mask.flatten().cumsum(0) - 1).view(graph.index.shape)
        else:
            self.edge_id = argsort_edges(graph, _compute_edge_lengths(graph, pos))
            self.degree = count_degrees(graph, num_points)
            self.offset = self.degree.cumsum(0) - self.degree

    def find_candidates(self, node: Tensor, curve_mask: Tensor | None) -> Candidates:
        if isinstance(self.graph, Neighbors):
            table = self.graph.select_rows(node)
            table = table if curve_mask is None else table.where(curve_mask[:, None])
            return Candidates(table.edge_index(), table.select(self.edge_id[node]))
        degree = self.degree[node] if curve_mask is None else self.degree[node] * curve_mask
        curve = torch.repeat_interleave(degree)
        shift = self.offset[node] - (degree.cumsum(0) - degree)
        edge_id = self.edge_id[torch.arange(curve.size(0), device=node.device) + shift[curve]]
        return Candidates(torch.stack([self.graph[0][edge_id], curve]), edge_id)


def convert_to_table(graph: Graph, num_points: int, pos: Tensor | None) -> CandidateTable:
    """The table of the fused walk. A hub's row is truncated, or else the table would be mostly padding."""
    if isinstance(graph, Neighbors):
        return CandidateTable(graph.marked_index)
    if not can_read_values(graph):  # torch.compile traces a data-dependent width, but cannot branch on it.
        lengths = _compute_edge_lengths(graph, pos)
        return CandidateTable(Neighbors.from_edge_index(graph, num_points, lengths).marked_index)
    degree = count_degrees(graph, num_points)
    is_hub = degree > _MAX_PADDING_RATIO * (graph.size(1) + num_points) // num_points
    width = max(int(degree.masked_fill(is_hub, 0).max()), 1)
    chunks = ChunkedTable.from_graph(graph, num_points, width)
    table = ChunkedTable(chunks.index[:num_points], None if chunks.mask is None else chunks.mask[:num_points])
    index = table.index.sort(1).values if pos is None else table.select_nearest(pos, pos, width)
    return CandidateTable(index, None if chunks.overflow_target is None else is_hub)


def _compute_edge_lengths(edge_index: Tensor, pos: Tensor | None) -> Tensor | None:
    if pos is None:
        return None
    return compute_squared_distances(pos, pos[edge_index[1]], edge_index[0, :, None])[:, 0]
