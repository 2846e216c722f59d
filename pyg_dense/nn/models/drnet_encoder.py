"""DRNet's trunk: a full-resolution branch, a multi-resolution branch, and their merge."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from pyg_dense.nn.adpg import Dilation
from pyg_dense.nn.conv.adpg_conv import ADPGConv
from pyg_dense.nn.linear_norm import LinearNorm, concatenate_inputs
from pyg_dense.nn.models.base import Input, Layout, PointModel
from pyg_dense.nn.models.registry import register_model
from pyg_dense.nn.multi_resolution import MultiResolution
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.sample import Sampling, check_sampling

Merge = Literal["gate", "equation4", "fr", "mr", "concat", "sum", "product"]

WIDTH = 1024
_MODULES = ((64, 2), (64, 2), (128, 1), (256, 1))  # The width and depth of each full-resolution module.


class Encoding(NamedTuple):
    """Features ``[N, 1024]``, their layout, and each module's error (if asked for) and factors ``[N]``."""

    x: Tensor
    clouds: Clouds
    errors: list[Tensor]
    dilations: list[Tensor]


class Gate(nn.Module):
    """Scales the full-resolution channels by a per-cloud summary of the other branch."""

    def __init__(self, channels: int, equation4: bool = False) -> None:
        super().__init__()
        self.equation4 = equation4
        self.squeeze = LinearNorm(channels, channels // 8, slope=0)
        self.excite = LinearNorm(channels // 8, channels, slope=1)

    def forward(self, full: Tensor, multi: Tensor, clouds: Clouds) -> Tensor:
        scale = self.excite(
            self.squeeze(clouds.max(multi) if self.equation4 else clouds.mean(multi))
        ).sigmoid()
        return clouds.apply_per_cloud(full, scale if self.equation4 else 1 + scale, "mul")


@register_model("drnet")
class DRNetEncoder(PointModel):
    """Per-point features, as an ``Encoding``.

    Args:
        in_channels: The width of extra features ``x``. They enter the first conv, but not its search.
        k, max_dilation, dilation: As in ``ADPG``. ``dilation=1`` is the paper's "no ADPG".
        back_projection: ``False`` is the paper's "no E-M".
        merge: ``"gate"`` as released, ``"equation4"`` as printed; one branch alone, ``"fr"`` or ``"mr"``;
            or ``"concat"``, ``"sum"`` or ``"product"``.
        sampling: ``"geometric"``, or the authors' order-dependent ``"index"``.
    """

    def __init__(
        self,
        in_channels: int = 0,
        k: int = 20,
        max_dilation: int = 5,
        dilation: Dilation = "learned",
        back_projection: bool = True,
        merge: Merge = "gate",
        sampling: Sampling = "geometric",
    ) -> None:
        super().__init__()
        check_sampling(sampling)
        if merge not in get_args(Merge):
            raise ValueError(f"'merge' must be one of {', '.join(get_args(Merge))}, not '{merge}'")
        self.in_channels, self.merge = in_channels, merge
        self.normalizes_over_clouds = merge in ("gate", "equation4")
        modules = _MODULES[:1] if merge == "mr" else _MODULES
        inputs = [3 + in_channels, *[width for width, _ in modules]]
        self.convs = nn.ModuleList(
            ADPGConv(in_width, width, k, max_dilation, dilation, depth, back_projection)
            for in_width, (width, depth) in zip(inputs, modules, strict=False)
        )
        self.full = None if merge == "mr" else LinearNorm(sum(inputs[1:]), WIDTH)
        self.multi = None if merge == "fr" else MultiResolution(inputs[1], k, sampling)
        self.gate = Gate(WIDTH, merge == "equation4") if self.normalizes_over_clouds else None
        self.post = LinearNorm(2 * WIDTH if merge == "concat" else WIDTH, WIDTH)

    def forward(
        self, data: Input, batch: Layout = None, x: Tensor | None = None, return_error: bool = False
    ) -> Encoding:
        pos, clouds, x, *_ = self.validate_input(data, batch, x)
        search_features, h = pos, pos if x is None else torch.cat([pos, x], 1)
        outputs, errors, dilations = [], [], []
        for conv in self.convs:
            if hasattr(conv, "adpg"):
                graph, factor = conv.adpg(search_features, clouds, return_dilation=True)  # type: ignore[operator]
                h = conv(h, clouds, return_error=return_error, graph=graph)
                dilations.append(factor)
            else:  # A user's replacement builds its own graph.
                h = conv(h, clouds, return_error=return_error)
            if return_error:
                h, error = h
                errors.append(error)
            search_features = h
            outputs.append(h)
        return Encoding(self.post(self._merge_branches(outputs, pos, clouds)), clouds, errors, dilations)

    def compute_plot_inputs(self, data: Input) -> dict[str, tuple[Any, ...]]:
        points = self.validate_input(data)
        return {"dilations": (points.pos, self(points).dilations, self.config["max_dilation"])}

    def _merge_branches(self, outputs: list[Tensor], pos: Tensor, clouds: Clouds) -> Tensor:
        branches = [] if self.full is None else [self.full(concatenate_inputs(*outputs))]
        if self.multi is not None:
            branches.append(self.multi(outputs[0], pos, clouds))
        if self.gate is not None:
            return self.gate(*branches, clouds)
        if self.merge in ("sum", "product"):
            return branches[0] + branches[1] if self.merge == "sum" else branches[0] * branches[1]
        return torch.cat(branches, 1)
