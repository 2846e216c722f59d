from typing import Literal

import torch
from torch import Tensor, nn

from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.nn.module_utils import get_parameter_dtype, reset_children
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors, Ranking
from pyg_dense.ops.numerics import disable_autocast, require_positive
from pyg_dense.ops.search import clamp_dilation, search_self_knn, select_dilated_ranks

Dilation = Literal["learned", "frozen"] | int


class ADPG(nn.Module):
    r"""Adaptive dilated point grouping, from `"Dense-Resolution Network" <https://arxiv.org/abs/2005.06734>`_.

    An MLP maps the squared distances of each point's :math:`k \, d_{max}` nearest in feature space to
    :math:`z_i`. The point then takes the neighbours of ranks :math:`0, d_i, 2 d_i, \ldots`, itself first:

    .. math::
        d_i = \min(d_{max}, 1 + \lfloor d_{max} \, \sigma(-z_i) \rfloor).

    In a small cloud, :math:`d_i` is capped so that the ranks fit. Rounding has no gradient, so the table
    carries a ``dilation_scale`` of ones through which ``ErrorMinimizingConv`` trains the MLP
    (docs/differences.md).

    Args:
        k: Neighbours for each point.
        max_dilation: The largest factor.
        dilation: ``"learned"``; ``"frozen"``, the MLP with its initial weights, as the authors released it;
            or one fixed factor, where 1 is plain kNN.
        as_edge_index: Whether to return ``[2, E]`` for any PyG conv. That carries no gradient.

    Shapes:
        ``x`` ``[N, C]``, ``batch`` ``[N]``. The output is ``Neighbors``, and with ``return_dilation`` also
        the factors ``[N]``.
    """

    def __init__(
        self, k: int = 20, max_dilation: int = 5, dilation: Dilation = "learned", as_edge_index: bool = False
    ) -> None:
        super().__init__()
        require_positive(k=k, max_dilation=max_dilation)
        if dilation not in ("learned", "frozen") and not (isinstance(dilation, int) and dilation > 0):
            raise ValueError(
                f"'dilation' must be 'learned', 'frozen' or a positive integer, not {dilation!r}"
            )
        self.k, self.dilation, self.as_edge_index = k, dilation, as_edge_index
        self.max_dilation = dilation if isinstance(dilation, int) else max_dilation
        if not isinstance(dilation, int):
            hidden = max(k * max_dilation // 2, 1)
            self.dil1 = LinearNorm(k * max_dilation, hidden, bias=True)
            self.dil2 = LinearNorm(hidden, 1, slope=1, bias=True)
            self.requires_grad_(dilation == "learned")

    def reset_parameters(self) -> None:
        reset_children(self)

    def forward(
        self, x: Tensor, batch: Tensor | Clouds | None = None, return_dilation: bool = False
    ) -> Neighbors | Tensor | tuple[Neighbors | Tensor, Tensor]:
        table, factor = self.group(x, Clouds.resolve_batch(batch, x))
        graph = table.edge_index() if self.as_edge_index else table
        return (graph, factor) if return_dilation else graph

    def group(self, x: Tensor, clouds: Clouds) -> tuple[Neighbors, Tensor]:
        """The table and the factors."""
        candidates = search_self_knn(x, clouds, self.k * self.max_dilation)
        factor, dilation_scale = clamp_dilation(clouds, self.k, self.max_dilation), None
        if not isinstance(self.dilation, int):
            unrounded = self.max_dilation * torch.sigmoid(-self._compute_logit(candidates))
            factor = torch.minimum(1 + unrounded.detach().nan_to_num().long(), factor)
            if unrounded.requires_grad:
                # On a surface the distance of rank r·d grows like √d, so a change of d rescales the offsets.
                dilation_scale = 1 + (unrounded - unrounded.detach()) / (2 * factor)
        table = select_dilated_ranks(candidates, factor, self.k)
        table = Neighbors(table.index, table.mask, None, dilation_scale, Ranking(x, table.index, table.mask))
        return table.with_bound(x.size(0)), factor

    def _compute_logit(self, candidates: Neighbors) -> Tensor:
        """``z`` for each point. A small cloud repeats its last distance."""
        distance = candidates.distance
        assert distance is not None
        if candidates.mask is not None:
            last = distance.masked_fill(~candidates.mask, 0).amax(1, keepdim=True)
            distance = distance.where(candidates.mask, last)
        with disable_autocast(distance):  # Squared distances overflow fp16.
            return self.dil2(self.dil1(distance.to(get_parameter_dtype(self.dil1, distance.dtype))))[:, 0]

    def __repr__(self) -> str:
        return f"ADPG(k={self.k}, max_dilation={self.max_dilation}, dilation={self.dilation!r})"
