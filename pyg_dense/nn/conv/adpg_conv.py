from typing import Any

from torch import Tensor

from pyg_dense.nn.adpg import ADPG, Dilation
from pyg_dense.nn.conv.error_minimizing_conv import ErrorMinimizingConv
from pyg_dense.nn.validation import Graph, require_channels
from pyg_dense.ops.clouds import Clouds


class ADPGConv(ErrorMinimizingConv):
    r"""``ErrorMinimizingConv`` on the graph that ``ADPG`` builds from the same features.

    From `"Dense-Resolution Network" <https://arxiv.org/abs/2005.06734>`_. It builds its own graph, so
    explainers' edge masks skip it. The arguments are those of the two parts; ``flow`` applies to an
    ``edge_index`` given as ``graph``.

    Shapes:
        ``x`` ``[N, in_channels]``, ``batch`` ``[N]``; optionally a ``graph`` to use instead of the search.
        The output is ``[N, out_channels]``, and with ``return_error`` also a scalar to add to the loss.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        k: int = 20,
        max_dilation: int = 5,
        dilation: Dilation = "learned",
        depth: int = 1,
        back_projection: bool = True,
        return_error: bool = False,
        aggr: Any = "max",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, k, depth, None, back_projection, return_error, aggr, **kwargs
        )
        self.adpg = ADPG(k, max_dilation, dilation)
        self.opt_out_of_explain()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        batch: Tensor | Clouds | None = None,
        return_error: bool | None = None,
        graph: Graph | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        require_channels("x", x, self.in_channels)
        return super().forward(x, self.adpg(x, batch) if graph is None else graph, return_error)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, max_dilation={self.adpg.max_dilation})"
