"""``ops.weighted_gather`` in plain torch."""

import torch
from torch import Tensor

from pyg_dense.ops.numerics import promote_to_float32


def gather_weighted(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    # The backward pass sums over all the rows that read a row of `x`.
    values = promote_to_float32(x) if x.requires_grad and torch.is_grad_enabled() else x
    weight = weight.to(values.dtype)
    out = values.index_select(0, index[:, 0]) * weight[:, :1]
    for rank in range(1, index.size(1)):  # Rank by rank, so that no [N, k, C] tensor is made.
        out = out.addcmul(values.index_select(0, index[:, rank]), weight[:, rank, None])
    return out.to(x.dtype)
