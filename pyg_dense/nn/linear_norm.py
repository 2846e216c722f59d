"""The block both papers are built from: a linear map, a BatchNorm and an activation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyg_dense.nn.module_utils import is_unmodified
from pyg_dense.ops import linear as linear_ops
from pyg_dense.ops import norm as norm_ops
from pyg_dense.ops import norm_activation
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.edge_mlp import edge_mlp
from pyg_dense.ops.norm import Moments, Statistics
from pyg_dense.ops.norm_activation.reference import apply_activation
from pyg_dense.ops.numerics import disable_autocast, is_bf16_autocast_enabled

SLOPE = 0.2


class LinearNorm(nn.Module):
    """``LeakyReLU(BatchNorm(W x + b))`` over the last axis. ``slope`` 0 is ReLU, and 1 no activation.

    Unless ``can_fuse``, ``forward`` calls ``lin`` and ``norm``. The other methods read their parameters
    directly, and require ``can_fuse``.
    """

    def __init__(self, in_channels: int, out_channels: int, slope: float = SLOPE, bias: bool = False) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, out_channels, bias=bias)
        self.norm = nn.BatchNorm1d(out_channels)
        self.slope = slope

    @property
    def can_fuse(self) -> bool:
        """Whether ``lin`` and ``norm`` are a plain ``Linear`` and an affine ``BatchNorm1d``, with no hook."""
        return (
            is_unmodified(self.lin, nn.Linear)
            and is_unmodified(self.norm, nn.BatchNorm1d)
            and self.norm.affine
        )

    @property
    def uses_batch_statistics(self) -> bool:
        return norm_ops.uses_batch_statistics(self.norm)

    def forward(self, x: Tensor) -> Tensor:
        if self.can_fuse:
            return self.forward_fused(x, None, self.slope)
        y = self._call_norm(self.lin(x))
        return y if self.slope == 1 else F.leaky_relu(y, self.slope)  # A hook may hold `y`: not in place.

    def forward_fused(self, x: Tensor, residual: Tensor | None, slope: float) -> Tensor:
        """``LeakyReLU(BatchNorm(W x + b) + residual)``, in as few passes over the rows as possible."""
        weight, bias = self.lin.weight, self.lin.bias
        if linear_ops.has_kernel(x, weight, self.norm):
            if not self.uses_batch_statistics:
                return linear_ops.apply_linear_norm(x, weight, bias, self.norm, residual, slope)
            y, sums = linear_ops.apply_linear_and_sum(x, weight, bias)
            return self._normalize(y, residual, slope, sums)
        if self.is_folding_cheaper(x):
            return apply_activation(F.linear(x, *self.fold_norm()), residual, slope)
        if self._is_input_covariance_cheaper(x):
            # With one edge from each row to -mean, this is a Gram matrix that stores no centered copy of x.
            mean, index = x.detach().mean(0), x.new_zeros(x.size(0), 1, dtype=torch.long)
            sums = edge_mlp(x, -mean[None], index, "gram", slope=1.0)
            y = F.linear(x, *self.fold_norm(Moments(sums, x.size(0), mean)))
            return apply_activation(y, residual, slope)
        return self._normalize(self.lin(x), residual, slope)

    def apply_norm_activation(self, y: Tensor) -> Tensor:
        """The norm and the activation, for a caller that has applied the linear map itself."""
        return self._normalize(y, None, self.slope)

    def _normalize(
        self, y: Tensor, residual: Tensor | None, slope: float, sums: Tensor | None = None
    ) -> Tensor:
        if norm_activation.has_norm_kernel(y, self.norm, residual):
            return norm_activation.apply_norm(y, self.norm, residual, slope, sums)
        if y.is_cpu and y.size(-1) == 1 and y.numel() > 1:  # Down one column, BatchNorm does not vectorise.
            return apply_activation(self.norm(y.reshape(1, 1, -1)).view_as(y), residual, slope)
        return apply_activation(self._call_norm(y), residual, slope)

    def _call_norm(self, y: Tensor) -> Tensor:
        norm, rows = self.norm, y.flatten(0, -2)
        if isinstance(norm, nn.BatchNorm1d) and self.uses_batch_statistics and rows.size(0) == 1:
            # BatchNorm refuses one row. It has no variance, so it leaves the running statistics unchanged.
            momentum, norm.momentum = norm.momentum, 0.0
            try:
                return norm(rows.repeat(2, 1))[:1].view_as(y)
            finally:
                norm.momentum = momentum
        return norm(rows) if y.dim() == 2 else norm(rows).view_as(y)

    def is_folding_cheaper(self, x: Tensor) -> bool:
        """Whether running statistics apply, and the weight is cheaper to scale than the rows of ``x``."""
        return not self.uses_batch_statistics and math.prod(x.shape[:-1]) > self.lin.in_features

    def _is_input_covariance_cheaper(self, x: Tensor) -> bool:
        """Whether a narrow input's covariance is cheaper than the norm's passes over the wide output."""
        width = self.lin.in_features
        is_narrow = x.dim() == 2 and 2 * width <= self.lin.out_features and x.size(0) >= 16 * width
        is_full_precision = x.is_cpu and x.element_size() >= 4 and not torch.is_autocast_enabled("cpu")
        return is_narrow and width <= 128 and is_full_precision and self.uses_batch_statistics

    def compute_scale_shift(self, batch: Statistics | None = None) -> tuple[Tensor, Tensor]:
        return norm_ops.compute_scale_shift(self.norm, batch)

    def fold_norm(self, inputs: Moments | None = None) -> tuple[Tensor, Tensor]:
        return norm_ops.fold_norm(self.lin, self.norm, inputs)

    def update_running_stats(self, power_sums: Tensor) -> None:
        norm_ops.update_running_stats(self.norm, power_sums)


def is_fusable(module: object) -> bool:
    """Whether a caller may read the parameters of ``module``, a ``LinearNorm``, instead of calling it."""
    return isinstance(module, LinearNorm) and is_unmodified(module, LinearNorm) and module.can_fuse


def concatenate_inputs(*parts: Tensor) -> Tensor:
    """The input of a linear map. Under autocast, ``torch.cat`` would widen what the map then rounds."""
    dtype = torch.bfloat16 if is_bf16_autocast_enabled(parts[0]) else None
    return torch.cat([part.to(dtype) if part.dtype == torch.float32 else part for part in parts], 1)


def call_with_residual(module: LinearNorm, x: Tensor, residual: Tensor) -> Tensor:
    """``LeakyReLU(module(x) + residual)``."""
    if is_fusable(module) and module.slope == 1:
        return module.forward_fused(x, residual, SLOPE)
    return F.leaky_relu_(module(x) + residual, SLOPE)


def call_with_context(
    module: LinearNorm, x: Tensor, context: Tensor, clouds: Clouds, context_first: bool = False
) -> Tensor:
    """``module`` on ``x`` concatenated with a per-cloud ``context``. Fused, that is a per-cloud bias."""
    if not is_fusable(module):
        context = clouds.broadcast_to_points(context)
        return module(torch.cat([context, x] if context_first else [x, context], 1))

    def split_weight(weight: Tensor) -> tuple[Tensor, ...]:
        """The columns for ``x``, and those for ``context``."""
        step = -1 if context_first else 1
        return weight.split([x.size(1), context.size(1)][::step], 1)[::step]

    x_weight, context_weight = split_weight(module.lin.weight)
    bias: Tensor | None = module.lin.bias
    if not module.uses_batch_statistics and linear_ops.has_kernel(x, x_weight, module.norm):
        with disable_autocast(x):  # The clouds are too few to repay a cast of the weight.
            bias = F.linear(context.to(context_weight), context_weight, bias)
        return linear_ops.apply_linear_norm(x, x_weight, bias, module.norm, None, module.slope, clouds.batch)
    if is_folded := module.is_folding_cheaper(x):
        weight, bias = module.fold_norm()
        x_weight, context_weight = split_weight(weight)
    y = clouds.apply_per_cloud(F.linear(x, x_weight), F.linear(context, context_weight, bias), "add")
    return apply_activation(y, None, module.slope) if is_folded else module.apply_norm_activation(y)
