import torch
from torch import Tensor, nn
from torch_geometric.utils import softmax

from pyg_dense.nn.curves import Curves
from pyg_dense.nn.fused_message_passing import FusedMessagePassing
from pyg_dense.nn.linear_norm import LinearNorm, call_with_residual
from pyg_dense.nn.module_utils import get_parameter_dtype, is_unmodified
from pyg_dense.nn.validation import require_channels
from pyg_dense.ops import curve_pooling
from pyg_dense.ops.attention import attend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import disable_autocast, promote_to_float32, require_positive


class CurveAggregation(FusedMessagePassing, fused_aggrs=("sum",)):
    r"""Curve aggregation, from `"Walk in the Cloud" <https://arxiv.org/abs/2105.01288>`_.

    Attentive pooling summarises a cloud's curves into one key :math:`A_s` for each curve and one key
    :math:`S_t` for each step. Every point of the cloud attends to both sets:

    .. math::
        y_i = \phi(x_i + \mathrm{BN}(W [\mathrm{att}(q_i, A); \mathrm{att}(q_i, S)])).

    Messages pass from the keys to the points, first for the curves and then for the steps.

    Args:
        channels: The width of the points and the curves.

    Shapes:
        ``x`` ``[N, channels]``; ``curves``, a ``Curves`` or ``[B, n, L, channels]``; ``batch`` ``[N]``.
        The output is ``[N, channels]``.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(aggr="sum")
        require_positive(channels=channels)
        self.channels = channels
        hidden_channels = max(channels // 2, 1)
        self.score = nn.Linear(channels, 1, bias=False)
        self.key_curve = nn.Linear(channels, hidden_channels, bias=False)
        self.key_step = nn.Linear(channels, hidden_channels, bias=False)
        self.query = nn.Linear(channels, hidden_channels, bias=False)
        self.value_curve = nn.Linear(hidden_channels, hidden_channels, bias=False)
        self.value_step = nn.Linear(hidden_channels, hidden_channels, bias=False)
        self.merge = LinearNorm(2 * hidden_channels, channels, slope=1)
        self.opt_out_of_explain()

    def forward(self, x: Tensor, curves: Curves | Tensor, batch: Tensor | Clouds | None = None) -> Tensor:
        features, mask = (curves, None) if isinstance(curves, Tensor) else (curves.features, curves.mask)
        if features.dim() != 4 or features.size(3) != self.channels:
            raise ValueError(
                f"curves must have the shape [B, n, L, {self.channels}], not {list(features.shape)}"
            )
        clouds = Clouds.resolve_batch(batch, require_channels("x", x, self.channels), features.size(0))
        if len(clouds) != features.size(0):
            raise ValueError(f"there are curves for {features.size(0)} clouds, but points for {len(clouds)}")
        # The keys are few: under autocast, casting would take more launches than computing them.
        with disable_autocast(features):
            features = features.to(get_parameter_dtype(self.score, features.dtype))
            if is_unmodified(self.score, nn.Linear) and self.score.bias is None:
                per_curve, per_step = curve_pooling.pool_curves(features, self.score.weight, mask)
            else:
                per_curve, per_step = curve_pooling.reference.pool_by_score(
                    features, self.score(features), mask
                )
            curve_keys, step_keys = self.key_curve(per_curve), self.key_step(per_step)
            curve_values, step_values = self.value_curve(curve_keys), self.value_step(step_keys)
        query = self.query(x)
        attention_outputs = [
            self._attend(query, curve_keys, curve_values, mask, clouds),
            self._attend(query, step_keys, step_values, None, clouds),
        ]
        return call_with_residual(self.merge, torch.cat(attention_outputs, 1), x)

    def message(self, query_i: Tensor, key_j: Tensor, value_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        score = promote_to_float32((query_i * key_j).sum(1, keepdim=True))
        return (softmax(score, index, num_nodes=size_i) * value_j).to(value_j.dtype)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, clouds: Clouds
    ) -> Tensor:
        if self.can_fuse():
            return attend(query, key, value, mask, clouds)
        key_index = torch.arange(key.size(0) * key.size(1), device=key.device).view(key.shape[:2])
        edge_index = Neighbors(key_index, mask).select_rows(clouds.batch).edge_index()
        size = (key_index.numel(), query.size(0))
        return self.propagate(
            edge_index, size=size, query=query, key=key.flatten(0, 1), value=value.flatten(0, 1)
        )
