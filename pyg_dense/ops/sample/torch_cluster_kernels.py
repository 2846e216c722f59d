"""Farthest point sampling by torch-cluster."""

import torch
import torch_cluster
from torch import Tensor

from pyg_dense.ops.clouds import Clouds


def fps(pos: Tensor, clouds: Clouds, samples: Clouds, start: Tensor) -> Tensor:
    # torch-cluster starts at row 0 and takes no empty cloud: rotate each start there, and drop those.
    is_sampled = samples.counts > 0
    rows = (clouds.rank + clouds.broadcast_to_points(start)) % clouds.broadcast_to_points(
        clouds.counts
    ) + clouds.ptr[clouds.batch]
    rows = rows[clouds.broadcast_to_points(is_sampled)]
    sizes = clouds.counts[is_sampled]
    ratio = ((samples.counts[is_sampled] - 0.5) / sizes).to(pos.dtype)  # It rounds the count up.
    ptr = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    return rows[torch_cluster.fps(pos[rows], ratio=ratio, random_start=False, ptr=ptr)]
