"""``ops.norm_activation`` in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu_

from pyg_dense.ops.numerics import promote_to_float32


def apply_activation(y: Tensor, residual: Tensor | None, slope: float) -> Tensor:
    """``LeakyReLU(y + residual)``, which may overwrite ``y``."""
    if residual is not None:
        y = y.add_(residual) if y.dtype == residual.dtype else y + residual
    return y if slope == 1 else leaky_relu_(y, slope)


def normalize_batch(
    y: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, eps: float, slope: float
) -> Tensor:
    variance, mean = torch.var_mean(promote_to_float32(y), 0, correction=0)
    normalized = (y - mean) * torch.rsqrt(variance + eps) * gamma + beta
    return apply_activation(normalized.to(y.dtype), residual, slope)
