from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyg_dense.nn.fused_edge_mlp import EdgeTerms, FusedEdgeMLP
from pyg_dense.nn.fused_message_passing import FusedBlock, FusedMessagePassing
from pyg_dense.nn.lazy import build_linear_norm, materialize
from pyg_dense.nn.linear_norm import SLOPE
from pyg_dense.nn.module_utils import get_parameter_dtype, is_unmodified
from pyg_dense.nn.validation import Graph, Pair, resolve_graph, resolve_in_channels, resolve_pair
from pyg_dense.ops.chunked_table import ChunkedTable, compute_squared_distances
from pyg_dense.ops.neighbors import Neighbors, compute_edge_ranks
from pyg_dense.ops.numerics import disable_autocast, is_exporting, promote_to_float32, require_positive


class ErrorMinimizingConv(FusedMessagePassing, fused_aggrs=("max", "mean", "sum")):
    r"""The error-minimizing module of `"Dense-Resolution Network" <https://arxiv.org/abs/2005.06734>`_.

    An edge convolution whose messages, in order of rank, must also reconstruct the input:

    .. math::
        f_{ir} = \mathrm{MLP}([x_j - x_i; x_i]), \quad y_i = \max_r f_{ir}, \quad
        \mathrm{error} = \mathrm{mean}_i \| \mathrm{back}([f_{i0}; \ldots; f_{i,k-1}]) - x_i \|.

    On every kind of graph, the ranks are each node's ``k`` nearest neighbours by feature distance, with zeros
    for absent ranks. A node without edges gets zeros.

    Args:
        in_channels: The input width, or -1 to take it from the first input.
        out_channels: The output width.
        k: The ranks that the back-projection reads.
        depth: Layers in the MLP.
        hidden_channels: Their width, but for the last; by default ``out_channels``.
        back_projection: ``False`` leaves a plain edge convolution, whose error is 0.
        return_error: The default of the argument of ``forward``, for ``Sequential``.
        aggr, **kwargs: Arguments of ``MessagePassing``, such as ``flow``.

    Shapes:
        ``x`` ``[N, in_channels]`` or a bipartite pair; ``edge_index`` ``[2, E]``, a sparse ``adj_t`` or
        ``Neighbors``. The output is ``[N, out_channels]``, and with ``return_error`` also a scalar to add to
        the loss.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        k: int = 20,
        depth: int = 1,
        hidden_channels: int | None = None,
        back_projection: bool = True,
        return_error: bool = False,
        aggr: Any = "max",
        **kwargs: Any,
    ) -> None:
        in_channels = resolve_in_channels(in_channels)
        if in_channels != -1:
            require_positive(in_channels=in_channels)
        require_positive(out_channels=out_channels, k=k, depth=depth)
        super().__init__(aggr=aggr, **kwargs)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.k, self.return_error = k, return_error
        self.widths = [*[hidden_channels or out_channels] * (depth - 1), out_channels]
        self.mlp = nn.Sequential(
            *[build_linear_norm(a, b) for a, b in pairwise([2 * in_channels, *self.widths])]
        )
        self.back = build_linear_norm(k * out_channels, in_channels) if back_projection else None

    def forward(
        self, x: Tensor | Sequence[Tensor], edge_index: Graph, return_error: bool | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        pair = resolve_pair("x", x, self.in_channels, self.flow)
        graph = resolve_graph(edge_index, pair.source.size(0), pair.target.size(0), self.flow)
        if self.in_channels == -1:
            self._materialize(pair.source.size(1))
        return_error = self.return_error if return_error is None else return_error
        convolve = self._convolve_fused if self.can_fuse(graph) else self._convolve
        out, reconstruction = convolve(pair, graph, return_error and self.back is not None)
        if not return_error:
            return out
        if reconstruction is None:
            return out, promote_to_float32(out.new_zeros(()))
        error = torch.linalg.vector_norm(promote_to_float32(reconstruction - pair.target), dim=1)
        return out, error.sum() / max(error.size(0), 1)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.mlp(torch.cat([x_j - x_i, x_i], -1))

    def _convolve(self, x: Pair, graph: Graph, reconstruct: bool) -> tuple[Tensor, Tensor | None]:
        """The output and, if ``reconstruct``, the back-projection of the messages."""
        dtype, sizes = get_parameter_dtype(self.mlp, x.source.dtype), (x.source.size(0), x.target.size(0))
        edge_index = graph.edge_index() if isinstance(graph, Neighbors) else graph
        inputs: dict[str, Any] = {
            "x": Pair(x.source.to(dtype), x.target.to(dtype)),
            "dilation_scale": _get_dilation_scale(graph),
        }
        if not reconstruct:
            return self._add_back_dependency(self.propagate_graph(edge_index, *sizes, **inputs)), None

        assert self.back is not None
        out, messages = self.propagate_with_messages(edge_index, *sizes, **inputs)
        x_i = x.target.detach().index_select(0, edge_index[1])
        distance = compute_squared_distances(x.source, x_i, edge_index[0, :, None])[:, 0]
        rank = compute_edge_ranks(edge_index, distance).clamp(max=self.k)  # Rank k is discarded.
        by_rank = messages.new_zeros(x.target.size(0), self.k + 1, messages.size(1))
        return out, self.back(by_rank.index_put((edge_index[1], rank), messages)[:, : self.k].flatten(1))

    def _convolve_fused(self, x: Pair, graph: Graph, reconstruct: bool) -> tuple[Tensor, Tensor | None]:
        table = ChunkedTable.from_graph(graph, x.target.size(0))
        blocks = self._get_mlp_blocks()
        mlp = FusedEdgeMLP(blocks, table)
        is_folded = not blocks[0].uses_batch_statistics  # That saves two passes over the terms.
        weight, bias = blocks[0].fold_norm() if is_folded else (blocks[0].lin.weight, None)
        weight = promote_to_float32(weight if reconstruct else self._add_back_dependency(weight))
        terms = _compute_terms(x, weight, bias, _get_dilation_scale(graph))
        passes = mlp.create_passes(terms if is_folded else mlp.apply_first_norm(terms))
        layers = mlp.fold_later_blocks(passes)
        out = mlp.aggregate(passes, layers, self.get_fused_aggr())
        if not reconstruct:
            return out, None

        assert self.back is not None
        is_ranked = isinstance(graph, Neighbors) and graph.is_ranked_by(x.source) and x.source is x.target
        nearest = table.index if is_ranked else table.select_nearest(x.source, x.target, self.k)
        projection = self.back.lin.weight.unflatten(1, (self.k, -1)).transpose(0, 1)
        return out, self.back.apply_norm_activation(mlp.project(passes, layers, nearest, projection))

    def get_fused_blocks(self) -> list[FusedBlock]:
        blocks = self._get_mlp_blocks() + ([] if self.back is None else [self.back])
        return [FusedBlock(block, SLOPE) for block in blocks]

    def _get_mlp_blocks(self) -> list[Any]:
        return list(self.mlp) if is_unmodified(self.mlp, nn.Sequential) else [self.mlp]

    def _add_back_dependency(self, x: Tensor) -> Tensor:
        """``x`` plus a zero that depends on ``back``, so that DDP finds it used when the error is not."""
        if self.back is None or not torch.is_grad_enabled() or is_exporting() or torch.jit.is_tracing():
            return x
        empty_slices = [parameter.flatten()[:0] for parameter in self.back.parameters()]
        return x + torch.cat(empty_slices).sum() if empty_slices else x

    def _materialize(self, in_channels: int) -> None:
        materialize(self.mlp, 2 * in_channels, self.widths[0])
        if self.back is not None:
            materialize(self.back, self.k * self.out_channels, in_channels)
        self.in_channels = in_channels

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, k={self.k})"


def _get_dilation_scale(graph: Graph) -> Tensor | None:
    return graph.dilation_scale if isinstance(graph, Neighbors) else None


def _compute_terms(x: Pair, weight: Tensor, bias: Tensor | None, dilation_scale: Tensor | None) -> EdgeTerms:
    """``weight · [dilation_scale_i (x_j − x_i); x_i] + bias``, as a term of ``i`` plus a term of ``j``."""
    offset_weight, center_weight = weight.chunk(2, 1)
    bias = None if bias is None else bias.to(weight)
    with disable_autocast(weight):  # In bf16, rounding the two terms would lose their small difference.
        source, target = x.source.to(weight), x.target.to(weight)
        source_term = F.linear(source, offset_weight)
        if dilation_scale is None:
            return EdgeTerms(F.linear(target, center_weight - offset_weight, bias), source_term)
        offset_term = source_term if source is target else F.linear(target, offset_weight)
        target_term = torch.addcmul(
            F.linear(target, center_weight, bias), dilation_scale[:, None], offset_term, value=-1
        )
        return EdgeTerms(target_term, source_term, dilation_scale)
