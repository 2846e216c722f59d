"""CurveNet's encoder and decoder, built from a table of stages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyg_dense.nn.ball_max_pool import BallMaxPool
from pyg_dense.nn.conv.curve_conv import CurveConv, Geometry
from pyg_dense.nn.conv.curve_grouping import Walk
from pyg_dense.nn.conv.lpfa_conv import LPFAConv
from pyg_dense.nn.feature_propagation import FeaturePropagation
from pyg_dense.nn.models.base import Input, Layout, PointModel
from pyg_dense.nn.models.registry import register_model
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.sample import Sampling, check_sampling
from pyg_dense.ops.search import search_self_knn


@dataclass(frozen=True)
class Stage:
    """One level of the encoder.

    Attributes:
        channels: The output width.
        points: Larger clouds are first pooled to this many points; ``None`` never pools.
        radius: The radius of that pooling.
        num_curves, curve_length: The curves of each block; 0 for none.
        blocks: The number of ``CurveConv`` blocks.
        k: Neighbours; ``None`` takes the model's.
    """

    channels: int
    points: int | None = None
    radius: float = 0.1
    num_curves: int = 0
    curve_length: int = 5
    blocks: int = 2
    k: int | None = None


Stages = Sequence[Stage | Mapping[str, Any]]

CLASSIFIER_STAGES = (
    Stage(64, 1024, 0.05, num_curves=100),
    Stage(128, 1024, 0.05, num_curves=100),
    Stage(256, 256, 0.1),
    Stage(512, 64, 0.2),
)


def parse_stages(stages: Stages) -> list[Stage]:
    if not stages:
        raise ValueError("'stages' must hold at least one Stage")
    try:
        return [stage if isinstance(stage, Stage) else Stage(**stage) for stage in stages]
    except TypeError as error:
        raise ValueError(f"'stages' must be a list of Stage, or of dicts of its fields: {error}") from None


class Level(NamedTuple):
    """The output of one stage, and the search that its blocks shared."""

    x: Tensor
    pos: Tensor
    clouds: Clouds
    graph: Neighbors


_BlockOutput = tuple[Level, Geometry | None, list[Tensor]]


class CurveTrace(NamedTuple):
    """One block's curves: ``path`` ``[B, n, L + 1]`` holds rows of its level's ``pos``, or -1."""

    path: Tensor
    pos: Tensor


@register_model("curvenet")
class CurveNetEncoder(PointModel):
    """The LPFA stem, then stages of pooling and ``CurveConv`` blocks.

    Args:
        stages: The levels; by default the classifier's.
        in_channels: The width of extra features ``x``, which enter the stem.
        k: Neighbours.
        stem_channels: The stem's width.
        depth: Layers in each LPFA.
        walk: ``"guided"`` or ``"random"``.
        sampling: ``"geometric"``, or the authors' order-dependent ``"index"``.
        relative_only: Whether to read only differences of positions, so that a translation has no effect.

    Returns a ``Level`` for each stage, and with ``return_curves`` also a ``CurveTrace`` for each block
    that has curves, named ``"enc<stage><block>"`` counting from 1.
    """

    def __init__(
        self,
        stages: Stages = CLASSIFIER_STAGES,
        in_channels: int = 0,
        k: int = 20,
        stem_channels: int = 32,
        depth: int = 1,
        walk: Walk = "guided",
        sampling: Sampling = "geometric",
        relative_only: bool = False,
    ) -> None:
        super().__init__()
        check_sampling(sampling)
        self.in_channels, self.k = in_channels, k
        self.stem = LPFAConv(in_channels, stem_channels, stem=True, relative_only=relative_only)
        self.stages = nn.ModuleList()
        width, conv_args = stem_channels, {"depth": depth, "walk": walk, "relative_only": relative_only}
        for stage in parse_stages(stages):
            self.stages.append(_EncoderStage(width, stage, stage.k or k, sampling, **conv_args))
            width = stage.channels
        self.stem.opt_out_of_explain()

    def forward(
        self, data: Input, batch: Layout = None, x: Tensor | None = None, return_curves: bool = False
    ) -> list[Level] | tuple[list[Level], dict[str, CurveTrace]]:
        pos, clouds, x, *_ = self.validate_input(data, batch, x)
        graph = search_self_knn(pos, clouds, self.k + 1)
        level = Level(self.stem(x, pos, graph.slice_ranks(0, self.k)), pos, clouds, graph)
        levels, traces = [], {}
        geometry: Geometry | None = None
        for index, stage in enumerate(self.stages, 1):
            level, geometry, paths = stage(level, geometry, return_curves)
            levels.append(level)
            for block, path in enumerate(paths, 1):
                traces[f"enc{index}{block}"] = CurveTrace(path, level.pos)
        return (levels, traces) if return_curves else levels

    def compute_plot_inputs(self, data: Input) -> dict[str, tuple[Any, ...]]:
        traces = self(data, return_curves=True)[1]
        return {"curves": (traces,)} if traces else {}


class _EncoderStage(nn.Module):
    def __init__(self, in_channels: int, stage: Stage, k: int, sampling: Sampling, **conv_args: Any) -> None:
        super().__init__()
        require_positive(blocks=stage.blocks)
        self.k = k
        self.pool = None if stage.points is None else BallMaxPool(stage.points, stage.radius, k, sampling)
        self.blocks = nn.ModuleList(
            CurveConv(width, stage.channels, k, stage.num_curves, stage.curve_length, bottleneck, **conv_args)
            for width, bottleneck in [(in_channels, 2), *[(stage.channels, 4)] * (stage.blocks - 1)]
        )

    def forward(self, level: Level, geometry: Geometry | None, return_curves: bool) -> _BlockOutput:
        """``geometry`` is the previous stage's, which holds while the points and the search do."""
        x, pos, clouds, graph = level
        if self.pool is not None:
            x, pos, clouds = self.pool(x, pos, clouds, graph)
        if pos.size(0) != level.pos.size(0) or graph.k <= self.k:
            graph, geometry = search_self_knn(pos, clouds, self.k + 1), None
        return _apply_blocks(self.blocks, Level(x, pos, clouds, graph), geometry, return_curves)


def _apply_blocks(
    blocks: Iterable[nn.Module], level: Level, geometry: Geometry | None = None, return_curves: bool = False
) -> _BlockOutput:
    """``level`` after the blocks, the last one's geometry, and their curves' paths if ``return_curves``."""
    x, pos, clouds, graph = level
    paths = []
    for block in blocks:
        # A user's replacement may take only `(x, pos, batch)`, or need more neighbors than `graph` has.
        if (
            not isinstance(block, CurveConv)
            or type(block).forward is not CurveConv.forward
            or block.k >= graph.k
        ):
            x = block(x, pos, clouds)
            continue
        if geometry is None or (geometry.k, geometry.relative_only) != (block.k, block.relative_only):
            geometry = block.geometry(pos, clouds, graph)
        if not return_curves:
            x = block(x, pos, clouds, geometry)
            continue
        x, curves = block(x, pos, clouds, geometry, return_curves=True)
        if curves is not None:
            paths.append(curves.path)
    return level._replace(x=x), geometry, paths


class CurveNetDecoder(nn.Module):
    """Upsamples, then concatenates a per-cloud context and, unless ``relative_only``, ``pos``."""

    def __init__(
        self,
        stages: Sequence[Stage],
        k: int,
        gate_ratio: int,
        context_channels: int,
        out_channels: int,
        relative_only: bool = False,
    ) -> None:
        super().__init__()

        def build_block(in_width: int, out_width: int, stage: Stage) -> CurveConv:
            return CurveConv(
                in_width,
                out_width,
                stage.k or k,
                num_curves=0,
                bottleneck=4,
                depth=2,
                relative_only=relative_only,
            )

        if stages[0].points is not None:
            raise ValueError("a per-point model cannot pool in its first stage: set its 'points' to None")
        self.up = nn.ModuleList(
            FeaturePropagation(coarse.channels, fine.channels, fine.channels, coarse.channels // gate_ratio)
            for fine, coarse in pairwise(stages)
        )
        self.blocks = nn.ModuleList(
            build_block(stage.channels, stage.channels, stage) for stage in stages[1:-1]
        )
        self.relative_only = relative_only
        widths = ((0 if relative_only else 3) + stages[0].channels + context_channels, out_channels)
        self.final = nn.ModuleList(build_block(width, out_channels, stages[0]) for width in widths)

    def forward(self, levels: list[Level], context: Tensor | None = None) -> Tensor:
        x = levels[-1].x
        for index in range(len(levels) - 2, -1, -1):
            fine, coarse = levels[index], levels[index + 1]
            x = self.up[index](x, coarse.pos, coarse.clouds, fine.x, fine.pos, fine.clouds)
            if index > 0:
                x = _apply_blocks([self.blocks[index - 1]], fine._replace(x=x))[0].x
        parts = [x] if self.relative_only else [levels[0].pos.to(x), x]
        if context is not None:
            parts.append(levels[0].clouds.broadcast_to_points(context.to(x)))
        return _apply_blocks(self.final, levels[0]._replace(x=torch.cat(parts, 1)))[0].x
