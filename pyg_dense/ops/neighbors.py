"""A graph as a table with one row of neighbours for each point."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.ops.numerics import can_read_values, gather_rows


class Ranking(NamedTuple):
    """A table's ``index`` and ``mask``, and the ``features`` by whose distances its rows are sorted."""

    features: Tensor
    index: Tensor  # type: ignore[assignment]
    mask: Tensor | None


@dataclass(frozen=True, eq=False)
class Neighbors:
    """Each target's sources, nearest first.

    Attributes:
        index: ``[N, k]`` rows of the sources. The value of an absent entry means nothing.
        mask: ``[N, k]``, true where an entry is present, or ``None`` if all are.
        distance: ``[N, k]`` squared distances without a gradient, if a search made the table.
        dilation_scale: ``[N]`` ones that carry the gradient to the ``ADPG`` that made the table.
        ranking: The order of the rows, if an ``ADPG`` made the table (``is_ranked_by``).
        num_sources: A known bound on the entries, which saves layers a wait for the GPU (``with_bound``).
    """

    index: Tensor
    mask: Tensor | None = None
    distance: Tensor | None = None
    dilation_scale: Tensor | None = None
    ranking: Ranking | None = field(default=None, repr=False)
    # Not an argument, so that `dataclasses.replace(table, index=...)` does not inherit it.
    num_sources: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.index.dim() != 2 or self.index.dtype != torch.long:
            raise ValueError(f"'index' must be int64 [N, k], not {self.index.dtype} {list(self.index.shape)}")
        if self.mask is not None and (self.mask.shape != self.index.shape or self.mask.dtype != torch.bool):
            raise ValueError(
                f"'mask' must be bool {list(self.index.shape)}, not {self.mask.dtype} {list(self.mask.shape)}"
            )

    @staticmethod
    def from_edge_index(edge_index: Tensor, num_nodes: int, key: Tensor | None = None) -> Neighbors:
        """The table of a source-to-target graph, by increasing per-edge ``key``, then by source.

        It is as wide as the largest degree. Layers take a graph with hubs as an ``edge_index``.
        """
        require_in_range("edge_index[1]", edge_index[1], num_nodes)
        rank = compute_edge_ranks(edge_index, key)
        index = rank.new_zeros(num_nodes, int(rank.max()) + 1 if rank.numel() else 1)
        mask, entries = torch.zeros_like(index, dtype=torch.bool), (edge_index[1].long(), rank)
        return Neighbors(
            index.index_put(entries, edge_index[0].long()), mask.index_put(entries, mask.new_ones(()))
        )

    @property
    def k(self) -> int:
        return self.index.size(1)

    @property
    def marked_index(self) -> Tensor:
        """``index`` with -1 for the absent entries, as the kernels read it."""
        return self.index if self.mask is None else self.index.masked_fill(~self.mask, -1)

    @property
    def dense_mask(self) -> Tensor:
        """``mask``, also when all entries are present."""
        return torch.ones_like(self.index, dtype=torch.bool) if self.mask is None else self.mask

    def is_ranked_by(self, x: Tensor) -> bool:
        """Whether the rows are known to be sorted by distance in ``x``. Replacing a field undoes that."""
        known = self.ranking
        return (
            known is not None
            and known.features is x
            and known.index is self.index
            and known.mask is self.mask
        )

    def with_bound(self, num_sources: int | None) -> Neighbors:
        """The table, for a caller who guarantees that its entries are from 0 to ``num_sources - 1``."""
        if torch.compiler.is_compiling():  # No values are checked there.
            return self
        table = Neighbors(self.index, self.mask, self.distance, self.dilation_scale, self.ranking)
        object.__setattr__(table, "num_sources", num_sources)
        return table

    def to(self, device: torch.device | str) -> Neighbors:
        mask, distance, scale = [
            None if t is None else t.to(device) for t in (self.mask, self.distance, self.dilation_scale)
        ]
        return Neighbors(self.index.to(device), mask, distance, scale).with_bound(self.num_sources)

    def slice_ranks(self, start: int, stop: int, step: int = 1) -> Neighbors:
        """A slice of the columns."""
        mask, distance = [None if t is None else t[:, start:stop:step] for t in (self.mask, self.distance)]
        table = Neighbors(self.index[:, start:stop:step], mask, distance, self.dilation_scale)
        return table.with_bound(self.num_sources)

    def contiguous(self) -> Neighbors:
        """The table in the layout that kernels read, without its distances."""
        mask = None if self.mask is None else self.mask.contiguous()
        table = Neighbors(self.index.contiguous(), mask, dilation_scale=self.dilation_scale)
        return table.with_bound(self.num_sources)

    def select_rows(self, targets: Tensor) -> Neighbors:
        """The table of some targets."""
        mask, distance, scale = [
            None if t is None else t[targets] for t in (self.mask, self.distance, self.dilation_scale)
        ]
        return Neighbors(self.index.index_select(0, targets), mask, distance, scale).with_bound(
            self.num_sources
        )

    def where(self, keep: Tensor) -> Neighbors:
        """The table with only the entries that ``keep``, which broadcasts, marks."""
        table = Neighbors(self.index, self.dense_mask & keep, self.distance, self.dilation_scale)
        return table.with_bound(self.num_sources)

    def gather(self, x: Tensor) -> Tensor:
        """``[M, ...]`` to ``[N, k, ...]``. Absent entries hold some other row."""
        if x.size(0) == 0:
            return x.new_zeros(*self.index.shape, *x.shape[1:])
        index = self.index if self.mask is None else self.index * self.mask
        return gather_rows(x, index.flatten()).view(*index.shape, *x.shape[1:])

    def select(self, per_entry: Tensor) -> Tensor:
        """``[N, k, ...]`` to ``[E, ...]``, in the order of ``edge_index()``."""
        return per_entry.flatten(0, 1) if self.mask is None else per_entry[self.mask]

    def edge_index(self) -> Tensor:
        """``[2, E]``, source to target, sorted by target and then by rank."""
        target = torch.arange(self.index.size(0), device=self.index.device)[:, None].expand_as(self.index)
        if self.mask is None:  # Flattening each half first would copy it twice.
            return torch.stack([self.index, target]).flatten(1)
        return torch.stack([self.select(self.index), self.select(target)])

    def validate(self, num_sources: int, num_targets: int) -> Neighbors:
        """Checks the shape and the entries, and returns the table with its bound."""
        if self.index.size(0) != num_targets:
            raise ValueError(f"the table has {self.index.size(0)} rows, but there are {num_targets} points")
        is_bounded = self.num_sources is not None and self.num_sources <= num_sources
        if can_read_values(self.index) and (self.index.is_cpu or not is_bounded):
            entries = self.index if self.mask is None else self.index[self.mask]
            require_in_range("Neighbors.index", entries, num_sources)
        return self.with_bound(num_sources)


def require_in_range(name: str, index: Tensor, size: int) -> None:
    """Raises unless ``0 <= index < size``. Under compile and CUDA graph capture, values cannot be checked."""
    if index.numel() > 0 and can_read_values(index):
        low, high = torch.stack(index.aminmax()).tolist()
        if low < 0 or high >= size:
            raise IndexError(f"'{name}' has the entry {low if low < 0 else high}, outside 0 to {size - 1}")


def argsort_edges(edge_index: Tensor, key: Tensor | None = None) -> Tensor:
    """``[E]``, the edges by target, then by increasing ``key``, then by source."""
    source, target = edge_index[0], edge_index[1]
    order = source.argsort(stable=True)
    for major_key in [target] if key is None else [key, target]:
        order = order[major_key[order].argsort(stable=True)]
    return order


def compute_edge_ranks(edge_index: Tensor, key: Tensor | None = None) -> Tensor:
    """``[E]``, each edge's rank among those of its target, by increasing ``key``, then by source."""
    order = argsort_edges(edge_index, key)
    target = edge_index[1][order]
    rank = torch.arange(order.numel(), device=order.device) - torch.searchsorted(target, target)
    return torch.empty_like(rank).scatter(0, order, rank)
