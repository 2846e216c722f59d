"""Maps a layer's MLP over edges to ``ops.edge_mlp``: per-point terms, and norms folded into weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.nn.linear_norm import SLOPE, LinearNorm, Statistics
from pyg_dense.nn.validation import Pair
from pyg_dense.ops.chunked_table import ChunkedTable
from pyg_dense.ops.edge_mlp import EdgePasses, Layers, Reduction
from pyg_dense.ops.edge_terms import compute_edge_terms
from pyg_dense.ops.norm import Moments
from pyg_dense.ops.numerics import disable_autocast


class EdgeTerms(NamedTuple):
    """The vector ``target_i + dilation_scale_i · source_j`` on each edge ``(i, j)``.

    Both papers' first maps are linear in the two ends of an edge, so they apply per point, not per edge.
    """

    target: Tensor
    source: Tensor
    dilation_scale: Tensor | None = None

    def apply_linear(self, weight: Tensor, bias: Tensor | None = None, x: Pair | None = None) -> "EdgeTerms":
        """The terms after a linear map, plus ``x_j - x_i``."""
        skip = () if x is None else (x.target, x.source)
        return EdgeTerms(
            *compute_edge_terms(self.target, self.source, weight, bias, *skip), self.dilation_scale
        )

    def compute_pivot(self) -> Tensor:
        """A typical value. Sums of squares are taken around it, since a large mean hides the variance."""
        return self.target.detach().mean(0) + self.source.detach().mean(0)


class FusedEdgeMLP:
    """One call of an MLP on the edges of ``table``. Each norm's batch statistics take one pass of the op."""

    def __init__(self, blocks: Sequence[LinearNorm], table: ChunkedTable) -> None:
        self.blocks, self.table = blocks, table
        self.num_edges = table.count_edges() if any(b.uses_batch_statistics for b in blocks) else 0

    def compute_input_moments(self, inputs: EdgeTerms) -> Moments:
        """The moments of the first map's input, which depend on no weight."""
        pivot = inputs.compute_pivot()
        with disable_autocast(pivot):
            sums = self._sum_over_edges(EdgeTerms(inputs.target - pivot, inputs.source), "gram")
        return Moments(sums.contiguous(), self.num_edges, pivot)

    def apply_first_block(self, inputs: EdgeTerms, moments: Moments | None, x: Pair | None) -> EdgeTerms:
        """The first map and norm, plus ``x_j - x_i``. The ``moments`` of narrow ``inputs`` are cheap."""
        block = self.blocks[0]
        if not block.uses_batch_statistics:
            moments = None
        elif moments is None:
            moments = self.compute_input_moments(inputs)
        return inputs.apply_linear(*block.fold_norm(moments), x)

    def apply_first_norm(self, terms: EdgeTerms) -> EdgeTerms:
        """The first norm, on ``terms`` that have passed the first map."""
        block, target = self.blocks[0], terms.target
        if block.uses_batch_statistics:
            pivot = terms.compute_pivot()
            target = target - pivot
            centered = EdgeTerms(target, terms.source, terms.dilation_scale)
            mean, mean_square = self._sum_over_edges(centered, "moments") / self.num_edges
            variance = (mean_square - mean * mean).clamp(min=0)
            scale, shift = block.compute_scale_shift(Statistics(mean + pivot, variance, self.num_edges))
            shift = torch.addcmul(shift, pivot, scale)  # So that backward saves only the centered copy.
        else:
            scale, shift = block.compute_scale_shift()
        return EdgeTerms(torch.addcmul(shift, target, scale), terms.source * scale, terms.dilation_scale)

    def create_passes(self, terms: EdgeTerms) -> EdgePasses:
        """The op's inputs, for the rows of the table. ``terms`` are the first activation's input."""
        table, scale = self.table, terms.dilation_scale
        scale = None if scale is None else table.broadcast_to_rows(scale)
        return EdgePasses(table.broadcast_to_rows(terms.target), terms.source, scale)

    def fold_later_blocks(self, passes: EdgePasses) -> Layers:
        """The weight and bias of each block after the first."""
        layers: list[tuple[Tensor, Tensor]] = []
        for block in self.blocks[1:]:
            moments = None
            if block.uses_batch_statistics:
                sums = passes.run_pass(self.table.index, "gram", layers, slope=SLOPE)
                moments = Moments(sums, self.num_edges)
            layers.append(block.fold_norm(moments))
        return layers

    def aggregate(self, passes: EdgePasses, layers: Layers, aggr: str | None) -> Tensor:
        assert aggr is not None
        per_row = passes.run_pass(self.table.index, "max" if aggr == "max" else "mean", layers, slope=SLOPE)
        return self.table.merge_rows(per_row, aggr).to(self.blocks[0].lin.weight.dtype)

    def project(self, passes: EdgePasses, layers: Layers, index: Tensor, projection: Tensor) -> Tensor:
        """``Σ_r projection[r] · message_r``, where ``index`` ``[N, ranks]`` has each target's sources."""
        if index.size(1) < projection.size(0):
            projection = projection[: index.size(1)]
        rows = self.table.broadcast_to_rows(index[:, : projection.size(0)])
        out = passes.run_pass(rows, "project", layers, projection, SLOPE).to(projection.dtype)
        return out if self.table.overflow_target is None else out[: index.size(0)]

    def _sum_over_edges(self, terms: EdgeTerms, reduce: Reduction) -> Tensor:
        return self.create_passes(terms).run_pass(self.table.index, reduce, slope=1.0)
