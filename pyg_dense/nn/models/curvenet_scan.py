"""A small CurveNet for crops of whole scans."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pyg_dense.nn.conv.curve_conv import CurveConv
from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.nn.models.base import Input, Layout, ModelInput
from pyg_dense.nn.models.curvenet import CurveNet, Output
from pyg_dense.nn.models.curvenet_encoder import CurveNetEncoder, Level, Stage
from pyg_dense.nn.models.registry import register_model
from pyg_dense.ops.interpolate import add_epsilon, build_interpolation
from pyg_dense.ops.numerics import require_positive

_POSITION_SCALE = 32  # Gives the offsets between neighbors the magnitude of the features.
_FREQUENCIES = (4, 8, 16)
_POOL_RADIUS = 1e6  # Pools the k nearest, however sparse the crop is.


@register_model("curvenet", "scans")
@register_model("curvenet")
class CurveNetScanSegmenter(CurveNet):
    """``[N, num_classes]`` logits for crops of ``crop_size`` points with a radius of about 1.

    It reads only differences of positions and has no per-cloud context, because the position of a point in
    its crop means nothing. Each of its four levels has a quarter of the points of the one before.

    The head also reads each point's own features, with the columns ``periodic_channels`` of ``x`` encoded as
    sines and cosines. That sharpens classes that a threshold defines, such as strata of vegetation by height.
    """

    task = "segmentation"

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        crop_size: int = 4096,
        channels: int = 32,
        k: int = 12,
        num_curves: int = 32,
        dropout: float = 0.0,
        periodic_channels: Sequence[int] = (),
    ) -> None:
        super().__init__()
        require_positive(
            num_classes=num_classes, in_channels=in_channels, crop_size=crop_size, channels=channels
        )
        if not all(0 <= channel < in_channels for channel in periodic_channels):
            raise ValueError(f"'periodic_channels' must be below {in_channels}, but is {periodic_channels}")
        self.in_channels, self.periodic_channels = in_channels, list(periodic_channels)
        stages = [
            Stage(channels, blocks=1),
            Stage(2 * channels, max(crop_size // 4, 1), _POOL_RADIUS, num_curves),
            Stage(4 * channels, max(crop_size // 16, 1), _POOL_RADIUS),
            Stage(6 * channels, max(crop_size // 64, 1), _POOL_RADIUS),
        ]
        self.encoder = CurveNetEncoder(stages, in_channels, k, channels, relative_only=True)
        self.point_mlp = LinearNorm(in_channels, channels)
        self.reduce = nn.ModuleList(LinearNorm(b.channels, a.channels) for a, b in pairwise(stages))
        self.merge = nn.ModuleList(
            LinearNorm((2 if i else 3) * s.channels, (1 if i else 2) * s.channels)
            for i, s in enumerate(stages[:-1])
        )
        self.final = CurveConv(2 * channels, 2 * channels, k, 0, bottleneck=4, relative_only=True)
        encoded_channels = in_channels + 2 * len(_FREQUENCIES) * len(periodic_channels)
        self.skip_mlp = nn.Sequential(LinearNorm(encoded_channels, channels), LinearNorm(channels, channels))
        self.embed = LinearNorm(3 * channels, 2 * channels)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(2 * channels, num_classes)

    def forward_features(
        self,
        data: Input,
        batch: Layout = None,
        x: Tensor | None = None,
        category: Tensor | int | None = None,
        return_curves: bool = False,
    ) -> Output:
        points = self.validate_input(data, batch, x)
        scaled = points._replace(pos=points.pos * _POSITION_SCALE)
        return super().forward_features(scaled, return_curves=return_curves)

    def _decode(self, levels: list[Level], points: ModelInput) -> Tensor:
        x = levels[-1].x
        for index in reversed(range(len(levels) - 1)):
            fine, coarse = levels[index], levels[index + 1]
            upsample = build_interpolation(coarse.pos, coarse.clouds, fine.pos, fine.clouds, add_epsilon)
            parts = [upsample(self.reduce[index](x)), fine.x]
            parts += [self.point_mlp(points.x)] if index == 0 else []
            x = self.merge[index](torch.cat(parts, 1))
        x = self.final(x, fine.pos, fine.clouds, fine.graph)
        return points.restore_shape(self.embed(torch.cat([x, self.skip_mlp(self._encode_input(points))], 1)))

    def _encode_input(self, points: ModelInput) -> Tensor:
        assert points.x is not None
        if not self.periodic_channels:
            return points.x
        columns = torch.stack([points.x[:, channel] for channel in self.periodic_channels], 1)
        angles = torch.cat([frequency * columns for frequency in _FREQUENCIES], 1)
        return torch.cat([points.x, angles.sin(), angles.cos()], 1)
