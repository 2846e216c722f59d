"""Voxel thinning and column crops."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.config.literals import Axis
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import promote_to_float32, require_positive
from pyg_dense.transforms.geometry import convert_up_axis, get_axis_index
from pyg_dense.transforms.storage import take_rows

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_INT64_MAX = torch.iinfo(torch.int64).max


class VoxelSelection(NamedTuple):
    """``rows`` has one point of each voxel, in the voxels' order; ``inverse`` has each point's voxel."""

    rows: Tensor
    inverse: Tensor


def group_by_cell(cells: Tensor) -> tuple[Tensor, int]:
    """The index of each integer-valued row among the distinct rows in sorted order, and their number."""
    low, high = cells.aminmax(dim=0)
    sizes = (high.double() - low.double() + 1).tolist() if not cells.is_mps else (high - low + 1).tolist()
    if not math.prod(sizes) < 2**62:
        distinct, inverse = cells.unique(dim=0, return_inverse=True)
        return inverse, len(distinct)
    key = torch.zeros(len(cells), dtype=torch.long, device=cells.device)
    for column, start, size in zip(cells.unbind(1), low, sizes, strict=True):
        key = key * int(size) + (column.long() - start.long())
    distinct, inverse = key.unique(return_inverse=True)
    return inverse, len(distinct)


def compute_group_argmin(values: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """The first row with the lowest value in each group. No group may be empty."""
    lowest = values.new_empty(num_groups).scatter_reduce_(0, group, values, "amin", include_self=False)
    rows = (values == lowest[group]).nonzero()[:, 0]
    return group.new_full((num_groups,), _INT64_MAX).scatter_reduce_(0, group[rows], rows, "amin")


def select_voxel_points(pos: Tensor, size: float, attributes: Tensor | None = None) -> VoxelSelection:
    """Selects by a hash of ``pos`` and ``attributes``, so neither order nor chunking changes the result."""
    pos = promote_to_float32(pos)
    inverse, num_voxels = group_by_cell((pos / size).floor())
    priority = torch.zeros_like(inverse)
    for column in (*pos.unbind(1), *(() if attributes is None else attributes.unbind(1))):
        bits = column.view(torch.int64 if column.element_size() == 8 else torch.int32)
        priority = (priority ^ bits) * _HASH_MULTIPLIER
        priority ^= priority >> 29
    return VoxelSelection(compute_group_argmin(priority * _HASH_MULTIPLIER, inverse, num_voxels), inverse)


@dataclass(eq=False)
class VoxelSubsample(BaseTransform):
    """Keeps one point of each cube of side ``size``, whatever the order of the points.

    Unlike PyG's ``GridSampling``, it keeps real points with their labels instead of means, aligns the grid
    with the origin so that adjacent tiles agree, and needs no pyg-lib.
    """

    size: float

    def __post_init__(self) -> None:
        require_positive(size=self.size)

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        clouds.require_finite(data.pos, "'pos'")
        rows = [
            select_voxel_points(data.pos[indices], self.size).rows + indices[0] if len(indices) else indices
            for indices in torch.arange(clouds.num_points, device=data.pos.device).split(clouds.sizes)
        ]
        return take_rows(data, torch.cat(rows), clouds.resized([len(kept) for kept in rows]))


@dataclass(eq=False)
class CropColumn(BaseTransform):
    """Keeps the ``num_points`` points that are horizontally nearest to ``center``, nearest first.

    ``center`` is a point ``(x, y, z)``; by default it is a random point of each cloud.
    """

    num_points: int
    center: tuple[float, float, float] | None = None
    up: Axis = "z"

    def __post_init__(self) -> None:
        require_positive(num_points=self.num_points)
        get_axis_index(self.up)

    def forward(self, data: Data) -> Data:
        clouds, pos = Clouds.from_data(data), promote_to_float32(data.pos)
        if self.center is None:
            ranks = torch.randint_like(clouds.counts, 1 << 62) % clouds.counts.clamp(min=1)
            center = pos[clouds.broadcast_to_points(clouds.ptr[:-1] + ranks)]
        else:
            center = pos.new_tensor(self.center)
        distance = convert_up_axis(pos - center, self.up, "z")[:, :2].norm(dim=1)
        kept = clouds.clamp_sizes(self.num_points)
        rows = clouds.argsort(distance)[kept.rank + kept.broadcast_to_points(clouds.ptr[:-1])]
        return take_rows(data, rows, kept)
