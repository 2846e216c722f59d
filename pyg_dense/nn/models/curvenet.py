"""The models of `"Walk in the Cloud" <https://arxiv.org/abs/2105.01288>`_.

Each takes the arguments of ``CurveNetEncoder`` that it names, and with ``return_curves`` also returns the
encoder's curves.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from pyg_dense.nn.conv.curve_grouping import Walk
from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.nn.models.base import Input, Layout, ModelInput, PointModel
from pyg_dense.nn.models.curvenet_encoder import (
    CLASSIFIER_STAGES,
    CurveNetDecoder,
    CurveNetEncoder,
    CurveTrace,
    Level,
    Stage,
    Stages,
    parse_stages,
)
from pyg_dense.nn.models.registry import register_model
from pyg_dense.nn.principal_axis import PrincipalAxisHead
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.sample import Sampling

CurveSetting = Literal["default", "long", "none"]
Output = Tensor | tuple[Tensor, dict[str, CurveTrace]]

_NUM_CURVES = 100
SEGMENTER_STAGES = (
    Stage(64, num_curves=100),
    Stage(128, 512, 0.4, num_curves=100),
    Stage(256, 128, 0.8),
    Stage(512, 32, 1.2, k=31),
    Stage(1024, 8, 2.0, k=7, blocks=3),
)
NORMAL_STAGES = (
    Stage(128, num_curves=100),
    Stage(256, 256, 0.2, num_curves=100),
    Stage(512, 64, 0.4),
    Stage(1024, 16, 0.8, k=15),
)


def _apply_curve_setting(stages: Stages, curves: CurveSetting) -> list[Stage]:
    stage_list = parse_stages(stages)
    if curves == "default":
        return stage_list
    if curves not in ("long", "none"):
        raise ValueError(f"'curves' must be 'default', 'long' or 'none', not '{curves}'")
    without_curves = [replace(stage, num_curves=0) for stage in stage_list]
    return (
        without_curves
        if curves == "none"
        else [replace(stage_list[0], num_curves=10, curve_length=30), *without_curves[1:]]
    )


def _override_curves(
    stages: list[Stage], curve_stages: Sequence[int] | None, num_curves: int | None, curve_length: int | None
) -> list[Stage]:
    numbers = range(1, len(stages) + 1)
    if curve_stages is None:
        curve_stages = [number for number in numbers if stages[number - 1].num_curves]
    if not isinstance(curve_stages, Sequence) or not all(number in numbers for number in curve_stages):
        raise ValueError(f"'curve_stages' must be a list of numbers from 1 to {len(stages)}: {curve_stages}")
    return [
        replace(
            stage,
            num_curves=(stage.num_curves or _NUM_CURVES) if num_curves is None else num_curves,
            curve_length=stage.curve_length if curve_length is None else curve_length,
        )
        if number in curve_stages
        else replace(stage, num_curves=0)
        for number, stage in zip(numbers, stages, strict=True)
    ]


class CurveNet(PointModel):
    """``forward`` for every CurveNet: the head ``out`` on the result of ``forward_features``."""

    encoder: CurveNetEncoder
    dropout: nn.Module
    out: nn.Module

    def forward(
        self, data: Input, batch: Layout = None, x: Tensor | None = None, return_curves: bool = False
    ) -> Output:
        return self._predict(self.validate_input(data, batch, x), return_curves)

    def forward_features(
        self,
        data: Input,
        batch: Layout = None,
        x: Tensor | None = None,
        category: Tensor | int | None = None,
        return_curves: bool = False,
    ) -> Output:
        """The input of the head ``out``, before dropout: one row for each row of the output."""
        points = self.validate_input(data, batch, x, category)
        if not return_curves:
            return self._decode(self.encoder(points), points)
        levels, traces = self.encoder(points, return_curves=True)
        return self._decode(levels, points), traces

    def _predict(self, points: ModelInput, return_curves: bool) -> Output:
        if not return_curves:
            return self.out(self.dropout(self.forward_features(points)))
        features, traces = self.forward_features(points, return_curves=True)
        return self.out(self.dropout(features)), traces

    def _decode(self, levels: list[Level], points: ModelInput) -> Tensor:
        raise NotImplementedError


@register_model("curvenet", "classification")
class CurveNetClassifier(CurveNet):
    """``[B, num_classes]`` logits.

    ``curves`` is ``"default"`` (as ``stages`` says), ``"long"`` (ten curves of 30 steps, in the first stage
    only) or ``"none"``. For the supplement's ablations, ``num_stages`` keeps only the first stages,
    ``curve_stages`` lists the stages that have curves, counting from 1, and ``num_curves`` and
    ``curve_length`` replace the values of those stages.
    """

    normalizes_over_clouds = True
    vote_scale_range = (2 / 3, 3 / 2)

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        k: int = 20,
        curves: CurveSetting = "default",
        stages: Stages = CLASSIFIER_STAGES,
        walk: Walk = "guided",
        sampling: Sampling = "geometric",
        dropout: float = 0.5,
        num_stages: int | None = None,
        curve_stages: Sequence[int] | None = None,
        num_curves: int | None = None,
        curve_length: int | None = None,
        relative_only: bool = False,
    ) -> None:
        super().__init__()
        require_positive(num_classes=num_classes)
        stage_list = _apply_curve_setting(stages, curves)
        if num_stages is not None and not 1 <= num_stages <= len(stage_list):
            raise ValueError(f"'num_stages' must be from 1 to {len(stage_list)}, but is {num_stages}")
        stage_list = _override_curves(stage_list[:num_stages], curve_stages, num_curves, curve_length)
        self.in_channels = in_channels
        self.encoder = CurveNetEncoder(stage_list, in_channels, k, 32, 1, walk, sampling, relative_only)
        self.embed = LinearNorm(stage_list[-1].channels, 1024, slope=0)
        self.fc = LinearNorm(2048, 512, slope=0)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(512, num_classes)

    def _decode(self, levels: list[Level], points: ModelInput) -> Tensor:
        h, clouds = self.embed(levels[-1].x), levels[-1].clouds
        return self.fc(torch.cat([clouds.max(h), clouds.mean(h)], 1))


@register_model("curvenet", "segmentation")
class CurveNetSegmenter(CurveNet):
    """``[N, num_classes]`` logits, in input order. With ``num_categories`` it needs each cloud's category."""

    normalizes_over_clouds = True

    def __init__(
        self,
        num_classes: int,
        num_categories: int = 0,
        in_channels: int = 0,
        k: int = 32,
        curves: CurveSetting = "default",
        stages: Stages = SEGMENTER_STAGES,
        walk: Walk = "guided",
        sampling: Sampling = "geometric",
        dropout: float = 0.5,
        relative_only: bool = False,
    ) -> None:
        super().__init__()
        require_positive(num_classes=num_classes)
        stage_list = _apply_curve_setting(stages, curves)
        if len(stage_list) < 2:
            raise ValueError("the segmenter needs at least two stages")
        self.in_channels, self.num_categories = in_channels, num_categories
        self.encoder = CurveNetEncoder(stage_list, in_channels, k, 32, 2, walk, sampling, relative_only)
        self.summaries = nn.ModuleList(
            [LinearNorm(stage_list[-2].channels, 64), LinearNorm(stage_list[-1].channels, 128)]
        )
        self.decoder = CurveNetDecoder(stage_list, k, 4, 64 + 128 + num_categories, 256, relative_only)
        self.embed = LinearNorm(256, 256)
        self.squeeze = LinearNorm(256, 32)
        self.excite = nn.Linear(32, 256, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(256, num_classes)

    def forward(  # type: ignore[override]
        self,
        data: Input,
        batch: Layout = None,
        x: Tensor | None = None,
        category: Tensor | int | None = None,
        return_curves: bool = False,
    ) -> Output:
        return self._predict(self.validate_input(data, batch, x, category), return_curves)

    def _decode(self, levels: list[Level], points: ModelInput) -> Tensor:
        context = [
            level.clouds.max(mlp(level.x)) for mlp, level in zip(self.summaries, levels[-2:], strict=True)
        ]
        if points.one_hot is not None:
            context.append(points.one_hot.to(context[0]))
        h = self.embed(self.decoder(levels, torch.cat(context, 1)))
        gate = self.excite(self.squeeze(points.clouds.mean(h))).sigmoid()
        return points.restore_shape(points.clouds.apply_per_cloud(h, gate, "mul"))


@register_model("curvenet", "normals")
class CurveNetNormalEstimator(CurveNet):
    """``[N, 3]`` normals, not scaled to unit length. ``width`` multiplies the channels of ``stages``.

    Without ``signed``, the head is a ``PrincipalAxisHead``, for normals whose signs are unreliable.
    """

    def __init__(
        self,
        in_channels: int = 0,
        k: int = 20,
        width: float = 2,
        curves: CurveSetting = "default",
        stages: Stages = NORMAL_STAGES,
        walk: Walk = "guided",
        sampling: Sampling = "geometric",
        relative_only: bool = False,
        signed: bool = True,
    ) -> None:
        super().__init__()
        stage_list = [
            replace(stage, channels=int(width * stage.channels))
            for stage in _apply_curve_setting(stages, curves)
        ]
        self.in_channels = in_channels
        self.encoder = CurveNetEncoder(stage_list, in_channels, k, 64, 2, walk, sampling, relative_only)
        self.decoder = CurveNetDecoder(stage_list, k, 8, 0, stage_list[0].channels, relative_only)
        self.dropout = nn.Identity()
        channels = stage_list[0].channels
        self.out = nn.Linear(channels, 3) if signed else PrincipalAxisHead(channels)

    def _decode(self, levels: list[Level], points: ModelInput) -> Tensor:
        return points.restore_shape(self.decoder(levels))
