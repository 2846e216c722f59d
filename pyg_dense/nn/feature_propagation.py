import torch
from torch import Tensor, nn

from pyg_dense.nn.linear_norm import LinearNorm, call_with_residual
from pyg_dense.nn.module_utils import reset_children
from pyg_dense.nn.validation import require_channels
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.interpolate import add_epsilon, build_interpolation
from pyg_dense.ops.numerics import require_positive


class FeaturePropagation(nn.Module):
    r"""CurveNet's up-sampling: interpolation, joined with skip features that an attention gate scales.

    .. math::
        y_i = \mathrm{MLP}([\psi(u_i, x_i) \, x_i; u_i]),

    where :math:`u_i` weights up to three nearest coarse points by inverse squared distance.

    Args:
        coarse_channels, skip_channels, out_channels: The widths.
        gate_channels: The hidden width of the gate; by default half of ``skip_channels``.

    Shapes:
        ``x_coarse`` ``[M, coarse_channels]``, ``pos_coarse`` ``[M, 3]``, ``batch_coarse`` ``[M]``, ``x``
        ``[N, skip_channels]``, ``pos`` ``[N, 3]``, ``batch`` ``[N]``. The output is ``[N, out_channels]``.
    """

    def __init__(
        self, coarse_channels: int, skip_channels: int, out_channels: int, gate_channels: int | None = None
    ) -> None:
        super().__init__()
        require_positive(
            coarse_channels=coarse_channels, skip_channels=skip_channels, out_channels=out_channels
        )
        hidden = gate_channels or max(skip_channels // 2, 1)
        self.coarse_channels, self.skip_channels = coarse_channels, skip_channels
        self.out_channels = out_channels
        self.att_coarse = LinearNorm(coarse_channels, hidden, slope=1, bias=True)
        self.att_skip = LinearNorm(skip_channels, hidden, slope=1, bias=True)
        self.att_out = LinearNorm(hidden, 1, slope=1, bias=True)
        self.mlp1 = LinearNorm(skip_channels + coarse_channels, out_channels, bias=True)
        self.mlp2 = LinearNorm(out_channels, out_channels, bias=True)

    def reset_parameters(self) -> None:
        reset_children(self)

    def forward(
        self,
        x_coarse: Tensor,
        pos_coarse: Tensor,
        batch_coarse: Tensor | Clouds | None,
        x: Tensor,
        pos: Tensor,
        batch: Tensor | Clouds | None = None,
    ) -> Tensor:
        require_channels("x_coarse", x_coarse, self.coarse_channels)
        require_channels("x", x, self.skip_channels)
        if (x_coarse.size(0), x.size(0)) != (pos_coarse.size(0), pos.size(0)):
            raise ValueError("at each level, features and positions must have the same number of rows")
        clouds = Clouds.resolve_batch(batch, pos)
        coarse = Clouds.resolve_batch(batch_coarse, pos_coarse, len(clouds))
        upsampled = build_interpolation(pos_coarse, coarse, pos, clouds, add_epsilon)(x_coarse)
        gate = self.att_out(call_with_residual(self.att_coarse, upsampled, self.att_skip(x))).sigmoid()
        return self.mlp2(self.mlp1(torch.cat([gate * x, upsampled], 1)))

    def __repr__(self) -> str:
        return f"FeaturePropagation({self.coarse_channels}, {self.skip_channels}, {self.out_channels})"
