"""A graph of any degrees in the layout of the table kernels: long rows are split into chunks."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_dense.ops.neighbors import Neighbors, compute_edge_ranks
from pyg_dense.ops.numerics import can_read_values, promote_to_float32

MAX_WIDTH = 128  # The most ranks for which every Triton kernel exists.
_ROW_COST = 2  # The cost of a row apart from its entries, in entries.
_CPU_BLOCK_SIZE, _GPU_BLOCK_SIZE = 1 << 17, 1 << 26  # Gathered values at a time: a CPU's fit its cache.


class ChunkedTable(NamedTuple):
    """Row ``i < N`` holds the first sources of target ``i``; ``X`` overflow rows hold the others.

    Attributes:
        index: ``[N + X, width]``, contiguous, with -1 for an absent entry.
        mask: ``index >= 0``, or ``None`` if every entry is present.
        overflow_target: ``[X]``, the target of each overflow row, or ``None`` if there is none.
    """

    index: Tensor  # type: ignore[assignment]
    mask: Tensor | None = None
    overflow_target: Tensor | None = None

    @staticmethod
    def from_graph(graph: Tensor | Neighbors, num_targets: int, width: int | None = None) -> ChunkedTable:
        """Converts a table, or a source-to-target ``edge_index`` with at least one edge.

        Under compile and CUDA graph capture, the shape depends only on the numbers of edges and targets.
        """
        if isinstance(graph, Neighbors):
            return ChunkedTable(graph.marked_index.contiguous(), graph.mask)
        source, target = graph[0], graph[1]
        num_edges, is_eager = graph.size(1), can_read_values(graph)
        mean_degree = (num_edges + num_targets - 1) // num_targets
        if is_eager and num_edges == mean_degree * num_targets and mean_degree <= (width or MAX_WIDTH):
            row = torch.arange(num_targets, device=graph.device)[:, None]
            if torch.equal(target.reshape(num_targets, -1), row.expand(-1, mean_degree)):  # A kNN graph.
                return ChunkedTable(source.reshape(num_targets, -1).contiguous())
        if not is_eager or bool((target[1:] < target[:-1]).any()):
            source = source.index_select(0, target.int().argsort(stable=True))  # int32 sorts faster.

        degree = count_degrees(graph, num_targets)
        if width is None:
            width = _choose_width(degree) if is_eager else min(mean_degree, MAX_WIDTH)
        end = degree.cumsum(0)
        begin, num_chunks = end - degree, (degree - 1).clamp(min=0) // width
        chunk_end = num_chunks.cumsum(0)
        num_overflow_rows, overflow_target = int(chunk_end[-1]) if is_eager else num_edges // width, None
        if num_overflow_rows > 0:
            row = torch.arange(num_overflow_rows, device=graph.device)
            # Rows past the last chunk go to the last target, and begin after its last edge: they are empty.
            overflow_target = torch.searchsorted(chunk_end, row, right=True).clamp(max=num_targets - 1)
            chunk_number = row + 1 - (chunk_end - num_chunks)[overflow_target]
            begin = torch.cat([begin, begin[overflow_target] + chunk_number * width])
            end = torch.cat([end, end[overflow_target]])
        edge_id = begin[:, None] + torch.arange(width, device=graph.device)
        mask = edge_id < end[:, None]
        index = source.index_select(0, edge_id.clamp(max=num_edges - 1).flatten()).view_as(mask)
        return ChunkedTable(index.where(mask, -1), mask, overflow_target)

    @property
    def num_targets(self) -> int:
        return self.index.size(0) - (0 if self.overflow_target is None else self.overflow_target.size(0))

    def count_edges(self) -> Tensor | int:
        """At least 1, so that it can be a divisor."""
        return self.index.numel() if self.mask is None else self.mask.sum().clamp(min=1)

    def broadcast_to_rows(self, per_target: Tensor) -> Tensor:
        """``[N, ...]`` to ``[N + X, ...]``."""
        if self.overflow_target is None:
            return per_target
        return torch.cat([per_target, per_target.index_select(0, self.overflow_target)])

    def merge_rows(self, per_row: Tensor, aggr: str) -> Tensor:
        """Each target's ``"max"``, ``"mean"`` or ``"sum"``, from each row's max or, for the others, mean."""
        if self.overflow_target is None and aggr != "sum":
            return per_row
        if self.mask is None:
            return per_row * self.index.size(1)
        count = self.mask.sum(1, keepdim=True)
        if self.overflow_target is None:
            return per_row * count
        sizes = [self.num_targets, self.overflow_target.size(0)]
        first_count, overflow_count = count.split(sizes)
        if aggr == "max":
            first, overflow = per_row.split(sizes)
            overflow = overflow.masked_fill(overflow_count == 0, -torch.inf)
            return first.scatter_reduce(
                0, self.overflow_target[:, None].expand_as(overflow), overflow, "amax"
            )
        first, overflow = (per_row * count).split(sizes)
        total = first.index_add(0, self.overflow_target, overflow)
        if aggr == "sum":
            return total
        return total / first_count.index_add(0, self.overflow_target, overflow_count).clamp(min=1)

    def select_nearest(self, x_source: Tensor, x_target: Tensor, k: int) -> Tensor:
        """``[N, <= k]``, each target's sources by increasing distance, then by index; -1 for absent ranks."""
        index, num_targets = self.index, self.num_targets
        distance = compute_squared_distances(x_source, self.broadcast_to_rows(x_target.detach()), index)
        if self.mask is not None:
            distance = distance.masked_fill(~self.mask, torch.inf)
        nearest = _sort_rows(index[:num_targets], distance[:num_targets])[:, :k]
        if self.overflow_target is None:
            return nearest

        # The targets with several rows are ranked as an edge list.
        row_target = self.broadcast_to_rows(torch.arange(num_targets, device=index.device))
        if can_read_values(index):
            rows = torch.isin(row_target, self.overflow_target).nonzero()[:, 0]
            index, distance, row_target = index[rows], distance[rows], row_target[rows]
        edge_index = torch.stack([index, row_target[:, None].expand_as(index)]).flatten(1)
        rank = compute_edge_ranks(edge_index, distance.flatten()).clamp(max=k)  # Column k is discarded.
        nearest = pad(nearest, (0, k + 1 - nearest.size(1)), value=-1)
        return nearest.index_put((edge_index[1], rank), edge_index[0])[:, :k]


def count_degrees(edge_index: Tensor, num_targets: int) -> Tensor:
    """``[N]``, the number of edges into each target. Unlike ``bincount``, it does not wait for the device."""
    target = edge_index[1]
    return target.new_zeros(num_targets).scatter_add(0, target, target.new_ones(()).expand_as(target))


@torch.no_grad()
def compute_squared_distances(x_source: Tensor, x_target: Tensor, index: Tensor) -> Tensor:
    """``[N, k]``, from each target to its sources ``index``, without storing ``[N, k, C]``."""
    x_source, x_target = promote_to_float32(x_source.detach()), promote_to_float32(x_target.detach())
    index, blocks = index.clamp(min=0), []
    if torch.compiler.is_compiling():
        return (x_source[index] - x_target[:, None]).square().sum(2)
    block_size = _CPU_BLOCK_SIZE if index.is_cpu else _GPU_BLOCK_SIZE
    num_rows = max(block_size // max(index.size(1) * x_source.size(1), 1), 1)
    for block_index, block_target in zip(index.split(num_rows), x_target.split(num_rows), strict=True):
        offset = Neighbors(block_index).gather(x_source).sub_(block_target[:, None])
        blocks.append(offset.mul_(offset).sum(2))
    return torch.cat(blocks)


def _sort_rows(index: Tensor, distance: Tensor) -> Tensor:
    """Each row of ``index`` by increasing ``distance``, then by value."""
    if distance.dtype == torch.float32 and not torch.compiler.is_compiling():
        # Non-negative floats have the order of their bit patterns, so one sort serves both keys.
        key = torch.add(index + 1, distance.view(torch.int32).long(), alpha=1 << 32)
        if index.is_cpu:  # A search has sorted nearly all rows already.
            rows = (key[:, 1:] < key[:, :-1]).any(1).nonzero()[:, 0]
            return index.index_copy(0, rows, index[rows].gather(1, key[rows].argsort(1)))
        return index.gather(1, key.argsort(1))
    index, order = index.sort(1)
    return index.gather(1, distance.gather(1, order).argsort(dim=1, stable=True))


def _choose_width(degree: Tensor) -> int:
    """The width of the cheapest table for these degrees."""
    histogram = degree.cpu().bincount()
    degrees = histogram.nonzero()[:, 0]
    widths = torch.arange(1, MAX_WIDTH + 1, device="cpu")
    num_rows = (((degrees - 1).clamp(min=0) // widths[:, None] + 1) * histogram[degrees]).sum(1)
    return int(widths[(num_rows * (widths + _ROW_COST)).argmin()])
