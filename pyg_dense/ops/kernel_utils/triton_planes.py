"""Points stored channel by channel, and for large clouds sorted into tiles whose boxes prune the work."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from pyg_dense.ops.clouds import Clouds

MAX_WIDTH = 3
TILE = tl.constexpr(256)
MAX_INDEX = tl.constexpr(0x7FFFFFFF)  # Above every row and every tile.
MAX_KEY = tl.constexpr(0x7FFFFFFFFFFFFFFF)  # Above every result of `pack_key`.
# Without fused multiplies, positions round as in the reference, and ties are the same.
EXACT_OPTIONS = {"enable_fp_fusion": False}

_WORD_BITS = 21  # Of each axis in a 64-bit Morton code.
# Alternating bits keep the cloud's centre off the grid's coarse planes, which would split a flat cloud.
_ORIGIN_CELL = 0x15555555555


class Tiles(NamedTuple):
    """Each cloud in Morton order, filled up to whole tiles with copies of its last point."""

    planes: Tensor  # [C, slots]
    rows: Tensor  # [slots], the row of each slot within its cloud
    boxes: Tensor  # [2, C, tiles], lower and upper corners
    ptr: Tensor  # [B + 1], the first tile of each cloud


def to_planes(points: Tensor, padding: int = 0) -> Tensor:
    """``[C, N + padding]``. With padding a kernel reads past the end without masks, which cost registers."""
    return (pad(points.t(), (0, padding)) if padding else points.t()).contiguous()


def to_tiles(points: Tensor, clouds: Clouds, order: Tensor) -> Tiles:
    """``order`` comes from ``sort_spatially``."""
    tiles = clouds.resized([triton.cdiv(size, TILE.value) for size in clouds.sizes])
    slots = tiles.rank[:, None] * TILE.value + torch.arange(TILE.value, device=points.device)
    first = tiles.broadcast_to_points(clouds.ptr[:-1])[:, None]
    rows = order[first + slots.minimum(tiles.broadcast_to_points(clouds.counts)[:, None] - 1)]
    planes = to_planes(points[rows.flatten()])
    boxes = torch.stack(planes.view(-1, *rows.shape).aminmax(dim=2))
    return Tiles(planes, (rows - first).flatten().int(), boxes, tiles.ptr)


def sort_spatially(points: Tensor, batch: Tensor, sample: Tensor) -> Tensor:
    """The rows by cloud, and within it in Morton order. ``sample`` comes from ``sample_clouds``.

    The grid is centred on the sample's median and scaled by its median deviation, which no distant point
    changes. Its 42 bits an axis reach 2²⁰ deviations, and points beyond that fall into the border cells.
    """
    center = sample.median(1).values
    deviation = (sample - center[:, None]).abs().amax(2).median(1).values
    scale = (1 << _WORD_BITS) / deviation.where(deviation > 0, 1)
    cells = (points - center[batch]) * scale[batch, None] + _ORIGIN_CELL
    cells = cells.clamp(0, (1 << 2 * _WORD_BITS) - 1).long()
    words = torch.stack([cells & ((1 << _WORD_BITS) - 1), cells >> _WORD_BITS])
    for shift, mask in (
        (32, 0x1F00000000FFFF),
        (16, 0x1F0000FF0000FF),
        (8, 0x100F00F00F00F00F),
        (4, 0x10C30C30C30C30C3),
        (2, 0x1249249249249249),
    ):  # Moves each bit to three times its index.
        words = (words | words << shift) & mask
    low_codes, high_codes = (words << torch.arange(points.size(1), device=points.device)).sum(2)
    order = low_codes.argsort()
    for key in [high_codes, batch] if len(sample) > 1 else [high_codes]:
        order = order[key[order].argsort(stable=True)]
    return order


def sample_clouds(points: Tensor, clouds: Clouds) -> Tensor:
    """``[B, 63, C]`` in float64, evenly spaced rows of each cloud."""
    offsets = torch.arange(63, device=points.device) * clouds.counts[:, None] // 63
    return points[(clouds.ptr[:-1, None] + offsets).clamp(max=len(points) - 1)].double()


@triton.jit
def compute_squared_distances(
    planes: tl.tensor, stride: tl.tensor, col: tl.tensor, valid: tl.tensor, point: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """From the coordinates at ``point`` to the columns ``col``."""
    total = tl.zeros(col.shape, tl.float32)
    for axis in tl.static_range(C):
        delta = tl.load(planes + axis * stride + col, mask=valid, other=0.0) - tl.load(point + axis)
        total += delta * delta
    return total


@triton.jit
def compute_box_distances(
    boxes: tl.tensor,
    stride: tl.tensor,
    tile: tl.tensor,
    valid: tl.tensor,
    point: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Squared distances to each box, a lower bound for its points."""
    total = tl.zeros(tile.shape, tl.float32)
    for axis in tl.static_range(C):
        below = tl.load(boxes + axis * stride + tile, mask=valid, other=0.0) - tl.load(point + axis)
        above = tl.load(point + axis) - tl.load(boxes + (C + axis) * stride + tile, mask=valid, other=0.0)
        gap = tl.maximum(tl.maximum(below, above), 0.0)
        total += gap * gap
    return total


@triton.jit
def pack_key(distance: tl.tensor, tie_break: tl.tensor) -> tl.tensor:
    """An integer that orders by distance, then by ``tie_break``. A distance of -1 comes before all others."""
    return (distance.to(tl.int32, bitcast=True).to(tl.int64) << 32) | tie_break.to(tl.int64)


@triton.jit
def unpack_distance(key: tl.tensor) -> tl.tensor:
    return (key >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def store_neighbor(
    index: tl.tensor,
    distance: tl.tensor,
    entry: tl.tensor,
    key: tl.tensor,
    offset: tl.tensor,
    is_found: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Unpacks ``key``, of a cloud that starts at row ``offset``, into a table's ``entry``."""
    tl.store(index + entry, tl.where(is_found, offset + key.to(tl.int32), -1), mask=mask)
    tl.store(
        distance + entry, tl.where(is_found, tl.maximum(unpack_distance(key), 0.0), float("inf")), mask=mask
    )
