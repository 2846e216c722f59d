"""``ops.edge_mlp`` in plain torch, on an ``[N, k, C]`` tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, linear

from pyg_dense.ops.neighbors import Neighbors


def edge_mlp(
    target: Tensor,
    source: Tensor,
    index: Tensor,
    reduce: str,
    layers: Sequence[tuple[Tensor, Tensor]] = (),
    dilation_scale: Tensor | None = None,
    projection: Tensor | None = None,
    slope: float = 0.2,
) -> Tensor:
    mask = (index >= 0) & (index < source.size(0))
    h = Neighbors(index, mask).gather(source)
    if dilation_scale is not None:
        h = dilation_scale[:, None, None] * h
    h = leaky_relu(target[:, None] + h, slope)
    for weight, bias in layers:
        h = leaky_relu(linear(h, weight.to(h), bias.to(h)), slope)

    absent, degree = ~mask[..., None], mask.sum(1, keepdim=True)
    if reduce == "max" and index.size(1) > 0:
        h = h.masked_fill(absent, -torch.inf)
        # Both propagate NaN. As in the kernels, `max` gives a tie's gradient to one edge.
        return (h.max(1).values if h.requires_grad else h.amax(1)).masked_fill(degree == 0, 0)
    h = h.masked_fill(absent, 0)
    if reduce in ("mean", "max"):
        return h.sum(1) / degree.clamp(min=1)
    if reduce == "project":
        assert projection is not None
        return linear(h.flatten(1), projection.to(h).transpose(0, 1).flatten(1))
    rows = h.flatten(0, 1)
    second_moments = rows.t() @ rows if reduce == "gram" else rows.square().sum(0, keepdim=True)
    return torch.cat([rows.sum(0, keepdim=True), second_moments])
