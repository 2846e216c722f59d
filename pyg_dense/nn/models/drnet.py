"""The models of `"Dense-Resolution Network" <https://arxiv.org/abs/2005.06734>`_.

Each takes the arguments of ``DRNetEncoder``. With ``return_error`` it also returns the sum of the modules'
errors, weighted by ``error_weights``, to add to the loss.
"""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyg_dense.nn.adpg import Dilation
from pyg_dense.nn.linear_norm import LinearNorm, call_with_context
from pyg_dense.nn.models.base import Input, Layout, ModelInput, PointModel
from pyg_dense.nn.models.drnet_encoder import WIDTH, DRNetEncoder, Merge
from pyg_dense.nn.models.registry import register_model
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.sample import Sampling

ERROR_WEIGHTS = (0.1, 0.01, 0.01, 0.01)


class DRNet(PointModel):
    """The trunk and the error term, under either head."""

    normalizes_over_clouds = True
    dropout: nn.Module
    out: nn.Module

    def __init__(self, encoder: DRNetEncoder, error_weights: Sequence[float], return_error: bool) -> None:
        super().__init__()
        if len(error_weights) != len(ERROR_WEIGHTS):
            raise ValueError(f"'error_weights' must hold {len(ERROR_WEIGHTS)} numbers, one for each module")
        self.encoder, self.in_channels = encoder, encoder.in_channels
        self.error_weights, self.return_error = tuple(error_weights), return_error

    @property
    def has_auxiliary_loss(self) -> bool:
        # A subclass may override `forward` without the `return_error` parameter.
        parameters = inspect.signature(self.forward).parameters.values()
        return any(p.name == "return_error" or p.kind is p.VAR_KEYWORD for p in parameters)

    def forward(
        self,
        data: Input,
        batch: Layout = None,
        x: Tensor | None = None,
        category: Tensor | int | None = None,
        return_error: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        points = self.validate_input(data, batch, x, category)
        if not (self.return_error if return_error is None else return_error):
            return self.out(self.dropout(self.forward_features(points)))
        features, error = self.forward_features(points, return_error=True)
        return self.out(self.dropout(features)), error

    def forward_features(
        self,
        data: Input,
        batch: Layout = None,
        x: Tensor | None = None,
        category: Tensor | int | None = None,
        return_error: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The input of the head ``out``, before dropout: one row for each row of the output."""
        points = self.validate_input(data, batch, x, category)
        encoding = self.encoder(points, return_error=return_error)
        features = self._decode(encoding.x, points)
        if not return_error:
            return features
        terms = [weight * error for weight, error in zip(self.error_weights, encoding.errors, strict=False)]
        return features, torch.stack(terms).sum()

    def _decode(self, h: Tensor, points: ModelInput) -> Tensor:
        raise NotImplementedError


@register_model("drnet", "classification")
class DRNetClassifier(DRNet):
    """``[B, num_classes]`` logits. The paper gives no widths for this head; these follow DGCNN's."""

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        k: int = 20,
        max_dilation: int = 5,
        dilation: Dilation = "learned",
        back_projection: bool = True,
        merge: Merge = "gate",
        sampling: Sampling = "geometric",
        error_weights: Sequence[float] = ERROR_WEIGHTS,
        dropout: float = 0.5,
        return_error: bool = False,
    ) -> None:
        require_positive(num_classes=num_classes)
        encoder = DRNetEncoder(in_channels, k, max_dilation, dilation, back_projection, merge, sampling)
        super().__init__(encoder, error_weights, return_error)
        self.fc1 = LinearNorm(WIDTH, 512)
        self.fc2 = LinearNorm(512, 256)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(256, num_classes)

    def _decode(self, h: Tensor, points: ModelInput) -> Tensor:
        return self.fc2(self.dropout(self.fc1(points.clouds.max(h))))


@register_model("drnet", "normals", num_classes=3, num_categories=0)
@register_model("drnet", "segmentation")
class DRNetSegmenter(DRNet):
    """``[N, num_classes]`` logits, in input order. With ``num_categories`` it needs each cloud's category."""

    def __init__(
        self,
        num_classes: int,
        num_categories: int = 0,
        in_channels: int = 0,
        k: int = 20,
        max_dilation: int = 5,
        dilation: Dilation = "learned",
        back_projection: bool = True,
        merge: Merge = "gate",
        sampling: Sampling = "geometric",
        error_weights: Sequence[float] = ERROR_WEIGHTS,
        dropout: float = 0.5,
        return_error: bool = False,
    ) -> None:
        require_positive(num_classes=num_classes)
        encoder = DRNetEncoder(in_channels, k, max_dilation, dilation, back_projection, merge, sampling)
        super().__init__(encoder, error_weights, return_error)
        self.num_categories = num_categories
        self.normalizes_over_clouds = encoder.normalizes_over_clouds or num_categories > 0
        self.category = LinearNorm(num_categories, 64) if num_categories else None
        self.seg1 = LinearNorm(2 * WIDTH + (64 if num_categories else 0), WIDTH)
        self.seg2 = LinearNorm(WIDTH, 128)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(128, num_classes)

    def _decode(self, h: Tensor, points: ModelInput) -> Tensor:
        context = points.clouds.max(h)
        if self.category is not None:
            context = torch.cat([context, self.category(points.one_hot)], 1)
        return points.restore_shape(self.seg2(call_with_context(self.seg1, h, context, points.clouds)))
