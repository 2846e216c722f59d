from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch_geometric.utils import softmax

from pyg_dense.nn.curves import Curves
from pyg_dense.nn.fused_message_passing import FusedBlock, FusedMessagePassing
from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.nn.module_utils import get_parameter_dtype, is_unmodified
from pyg_dense.nn.validation import Graph, require_channels, resolve_graph
from pyg_dense.nn.walk_candidates import CandidateIndex, CandidateTable, convert_to_table
from pyg_dense.ops import curve_gate
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.curve_starts import curve_starts
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import disable_autocast, promote_to_float32, require_positive
from pyg_dense.ops.walk import Walker, walk
from pyg_dense.ops.walk.reference import compute_suppression, is_tied

Walk = Literal["guided", "random"]


class CurveGrouping(FusedMessagePassing, fused_aggrs=("sum",)):
    r"""Curve grouping, from `"Walk in the Cloud" <https://arxiv.org/abs/2105.01288>`_.

    A gate :math:`a_i = \sigma(w^\top x_i)` picks each cloud's starts and scales the features to
    :math:`z_i = a_i x_i`. Each curve keeps a descriptor :math:`r` by learned momentum, and steps to

    .. math::
        \arg\max_j \; d_j \cdot \mathrm{BN}(W [z_j; r]),

    where :math:`d_j` suppresses turning back. The choice is straight-through, and a tie goes to the first
    candidate. A curve with no candidate stays put. Each step passes messages from candidates to curves.

    Args:
        channels: The width of ``x``.
        num_curves: Curves for each cloud; a smaller cloud gets one for each point.
        curve_length: Steps in each curve.
        walk: ``"random"`` steps uniformly, in evaluation too, as in the paper's ablation.

    Shapes:
        ``x`` ``[N, channels]``; ``edge_index`` ``[2, E]``, a sparse ``adj_t`` or ``Neighbors``, from
        candidates to points and in the paper without self-loops; ``batch`` ``[N]``; optionally ``pos``
        ``[N, 3]``, which orders the candidates of an ``edge_index`` by distance and not by row.
        The output is a ``Curves``.
    """

    def __init__(
        self, channels: int, num_curves: int = 100, curve_length: int = 5, walk: Walk = "guided"
    ) -> None:
        super().__init__(aggr="sum")
        require_positive(channels=channels, num_curves=num_curves, curve_length=curve_length)
        if walk not in ("guided", "random"):
            raise ValueError(f"'walk' must be 'guided' or 'random', not '{walk}'")
        self.channels, self.walk = channels, walk
        self.num_curves, self.curve_length = num_curves, curve_length
        self.gate = nn.Linear(channels, 1, bias=False)
        self.policy = LinearNorm(2 * channels, 1, slope=1) if walk == "guided" else None
        # A curve of one step never uses its momentum, and DDP refuses unused parameters.
        self.momentum = (
            LinearNorm(2 * channels, 2, slope=1) if walk == "guided" and curve_length > 1 else None
        )

    def forward(
        self, x: Tensor, edge_index: Graph, batch: Tensor | Clouds | None = None, pos: Tensor | None = None
    ) -> Curves:
        clouds = Clouds.resolve_batch(batch, require_channels("x", x, self.channels))
        graph = resolve_graph(edge_index, x.size(0), x.size(0))
        if pos is not None and pos.size(0) != x.size(0):
            raise ValueError(f"'x' has {x.size(0)} rows, but 'pos' has {pos.size(0)}")
        shape = (len(clouds), self.num_curves, self.curve_length)
        if x.size(0) == 0:
            path = clouds.ptr.new_full((*shape[:2], self.curve_length + 1), -1)
            return Curves(x.new_zeros(*shape, self.channels), path, path[..., 0] >= 0)

        with disable_autocast(x):  # bfloat16 rounding creates ties that change the argmax of `score`.
            z, logit = self.apply_gate(x)
            start, mask = curve_starts(logit, clouds, self.num_curves)
            curve_mask = None if mask is None else mask.flatten()
            result = None
            if self.can_fuse(graph):
                result = self._walk_fused(z, convert_to_table(graph, x.size(0), pos), start, curve_mask)
            if result is None:
                result = self._walk(z, CandidateIndex(graph, x.size(0), pos), start, curve_mask)
        features, path = result
        path = path.view(*shape[:2], -1)
        path = path if mask is None else path.masked_fill(~mask[..., None], -1)
        return Curves(features.view(*shape, self.channels).to(get_parameter_dtype(self, x.dtype)), path, mask)

    def apply_gate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features that curves carry, and the gate's detached logit, in at least float32."""
        if is_unmodified(self.gate, nn.Linear) and self.gate.bias is None:
            return curve_gate.apply_gate(x, self.gate.weight)
        x = promote_to_float32(x)
        return curve_gate.reference.scale_by_logit(x, _call_in_own_dtype(self.gate, x)[:, 0])

    def message(self, z_j: Tensor, weight: Tensor) -> Tensor:
        """``weight`` is one-hot on the candidate of largest score, with the gradient of a softmax."""
        return weight[:, None] * z_j

    def explain_message(self, inputs: Tensor, edge_id: Tensor) -> Tensor:
        """Applies the mask of the user's graph to the candidate edges of one step."""
        return inputs * self.get_edge_mask()[edge_id, None]

    def _walk(
        self, z: Tensor, graph: CandidateIndex, node: Tensor, curve_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        current = descriptor = z.index_select(0, node)
        features, path, num_curves = [], [node], node.size(0)
        for step in range(self.curve_length):
            edge_index, edge_id = graph.find_candidates(node, curve_mask)
            source, curve = edge_index[0], edge_index[1]
            if self.policy is None:
                score = torch.rand(source.shape, dtype=z.dtype, device=z.device)
            else:
                if step > 0:
                    descriptor = self._update_descriptor(descriptor, current, curve_mask)
                z_j, r_i = z.index_select(0, source), descriptor.index_select(0, curve)
                score = _call_in_own_dtype(self.policy, torch.cat([z_j, r_i], 1))[:, 0]
                score = score * compute_suppression(z_j, z.index_select(0, node[curve]), r_i)

            chosen = _find_first_max(score.detach(), curve, num_curves)
            probability = softmax(score, curve, num_nodes=num_curves)
            is_chosen = torch.arange(curve.size(0), device=z.device) == chosen[curve]
            weight = is_chosen + (probability - probability.detach())
            out = self.propagate(
                edge_index, size=(z.size(0), num_curves), z=z, weight=weight, edge_id=edge_id
            )
            has_candidate = chosen < curve.size(0)
            node = pad(source, (0, 1))[chosen].where(has_candidate, node)
            current = out.where(has_candidate[:, None], z.index_select(0, node))
            features.append(current)
            path.append(node)
        return torch.stack(features, 1), torch.stack(path, 1)

    def _update_descriptor(self, descriptor: Tensor, current: Tensor, curve_mask: Tensor | None) -> Tensor:
        assert self.momentum is not None
        inputs = torch.cat([current, descriptor], 1)
        if curve_mask is None:
            logits = _call_in_own_dtype(self.momentum, inputs)
        else:  # Absent curves must not enter the norm.
            logits = _call_in_own_dtype(self.momentum, inputs[curve_mask])
            logits = inputs.new_zeros(inputs.size(0), 2).index_put((curve_mask,), logits)
        return descriptor.lerp(current, logits.softmax(1)[:, :1])

    def get_fused_blocks(self) -> list[FusedBlock]:
        return [FusedBlock(block, 1) for block in (self.policy, self.momentum) if block is not None]

    def _walk_fused(
        self, z: Tensor, table: CandidateTable, start: Tensor, curve_mask: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """The result of ``_walk``, or ``None``, with no change of state, if the table cannot give it."""
        policy, momentum = self.policy, self.momentum
        if policy is None:  # Repeating only the random walks that reach a hub would bias them.
            return (
                _walk_randomly(z, table.index, start, self.curve_length)
                if table.is_truncated is None
                else None
            )
        if momentum is not None and momentum.uses_batch_statistics != policy.uses_batch_statistics:
            return None  # The op uses batch statistics in both norms or in neither.
        # A walk of one step reads no momentum, so any values can fill those two channels.
        blocks: list[Any] = [policy] * 3 if momentum is None else [policy, momentum]

        def stack_norm_tensors(*names: str) -> Tensor:
            return (
                torch.cat([getattr(block.norm, name) for name in names for block in blocks]).view(2, 3).to(z)
            )

        walker = Walker(
            torch.cat([block.lin.weight for block in blocks]).to(z),
            stack_norm_tensors("weight", "bias"),
            z.new_empty(0, 3)
            if policy.uses_batch_statistics
            else stack_norm_tensors("running_mean", "running_var"),
            [policy.norm.eps, blocks[1].norm.eps],
        )
        curve_mask = torch.ones_like(start, dtype=torch.bool) if curve_mask is None else curve_mask
        features, path, power_sums = walk(z, table.index, start, curve_mask, walker, self.curve_length)
        if table.is_truncated is not None and table.is_truncated[path[curve_mask, :-1]].any():
            return None
        policy.update_running_stats(power_sums[:, :1])
        if momentum is not None:
            momentum.update_running_stats(power_sums[1:, 1:])
        return features, path

    def __repr__(self) -> str:
        options = f"num_curves={self.num_curves}, curve_length={self.curve_length}"
        return f"{type(self).__name__}({self.channels}, {options})"


def _walk_randomly(z: Tensor, index: Tensor, node: Tensor, length: int) -> tuple[Tensor, Tensor]:
    path = [node]
    for _ in range(length):
        entries = index.index_select(0, node)
        score = torch.rand(entries.shape, dtype=z.dtype, device=z.device).masked_fill(entries < 0, -1)
        chosen = entries.gather(1, score.argmax(1, keepdim=True))[:, 0]
        node = chosen.where(chosen >= 0, node)
        path.append(node)
    return Neighbors(torch.stack(path[1:], 1)).gather(z), torch.stack(path, 1)


def _find_first_max(score: Tensor, curve: Tensor, num_curves: int) -> Tensor:
    """For each curve, the first of its edges that tie for the largest score, or else ``len(score)``."""
    num_edges = score.size(0)
    max_score = score.new_full((num_curves,), -torch.inf).scatter_reduce(0, curve, score, "amax")
    edge = torch.arange(num_edges, device=score.device).where(is_tied(score, max_score[curve]), num_edges)
    return curve.new_full((num_curves,), num_edges).scatter_reduce(0, curve, edge, "amin")


def _call_in_own_dtype(module: nn.Module, x: Tensor) -> Tensor:
    return module(x.to(get_parameter_dtype(module, x.dtype))).to(x.dtype)
