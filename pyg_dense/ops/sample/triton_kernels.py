"""Farthest point sampling, with one program for each cloud.

A small cloud lives in registers. A medium one keeps only its distances there. A large one is sorted into
tiles, and a step visits the few tiles that the new sample can change.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.triton_blocks import load_block, load_row
from pyg_dense.ops.kernel_utils.triton_planes import (
    EXACT_OPTIONS,
    MAX_INDEX,
    MAX_WIDTH,
    TILE,
    compute_box_distances,
    compute_squared_distances,
    pack_key,
    sample_clouds,
    sort_spatially,
    to_planes,
    to_tiles,
    unpack_distance,
)
from pyg_dense.ops.sample import reference

SMALL, MEDIUM = 2048, 16384  # The largest cloud size of each class.

_INFINITY_KEY = 0x7F800000 << 32
_BOXES, _ROWS, _PI = tl.constexpr(512), tl.constexpr(2048), tl.constexpr(math.pi)


def fps(pos: Tensor, clouds: Clouds, samples: Clouds, start: Tensor) -> Tensor:
    if pos.size(1) > MAX_WIDTH:
        return reference.fps(pos, clouds, samples, start)
    if pos.size(1) < MAX_WIDTH:
        pos = torch.nn.functional.pad(pos, (0, MAX_WIDTH - pos.size(1)))
    sample_rows, grid = start.new_empty(samples.num_points), (len(clouds),)
    cloud_args = (pos, clouds.ptr, samples.ptr, start.contiguous(), sample_rows)
    for min_size, max_size, warps in ((0, SMALL, 4), (SMALL, MEDIUM, 16)):
        if any(min_size < size <= max_size for size in clouds.sizes):
            planes = to_planes(pos, padding=max_size)
            _block_fps[grid](
                *cloud_args, planes, planes.size(1), min_size, max_size, num_warps=warps, **EXACT_OPTIONS
            )
    if max(clouds.sizes) > MEDIUM:
        tiles = to_tiles(pos, clouds, sort_spatially(pos, clouds.batch, sample_clouds(pos, clouds)))
        nearest = torch.full_like(tiles.planes[0], torch.inf)
        tile_keys = start.new_full((tiles.boxes.size(2),), _INFINITY_KEY)
        _tiled_fps[grid](
            *cloud_args, *tiles, nearest, tile_keys, len(nearest), MEDIUM, num_warps=4, **EXACT_OPTIONS
        )
    return sample_rows


def find_outermost(pos: Tensor, ptr: Tensor, tolerance: float, indices: Tensor) -> None:
    _find_outermost[(len(indices),)](pos, ptr, indices, 1 - tolerance, num_warps=8, **EXACT_OPTIONS)


@triton.jit
def _load_offsets(points: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Some rows of a cloud, and their offsets ``[rows, 4]`` from its first point."""
    row, axis = first + tl.arange(0, _ROWS), tl.arange(0, 4)
    offsets = load_block(points, row, row < count, axis, 3) - load_row(points, 0, axis, 3)[None, :]
    return row, tl.where((row < count)[:, None], offsets, 0.0)


@triton.jit
def _find_outermost(pos: tl.tensor, ptr: tl.tensor, indices: tl.tensor, tie_factor: tl.float32) -> None:
    """Three passes: for the centroid, for the radius, and among the points tied at the radius."""
    offset = tl.load(ptr + tl.program_id(0))
    points, count = pos + 3 * offset, (tl.load(ptr + tl.program_id(0) + 1) - offset).to(tl.int32)
    sums = tl.zeros((_ROWS, 4), tl.float32)
    for first in range(0, count, _ROWS):
        sums += _load_offsets(points, first, count)[1]
    centroid, direction = (tl.sum(sums, 0) / count)[None, :], 1 / (tl.arange(0, 4)[None, :] + _PI)
    max_squared, max_projection = tl.zeros((), tl.float32), tl.full((), -float("inf"), tl.float32)
    index = tl.zeros((), tl.int32)
    for is_last_pass in tl.static_range(2):
        for first in range(0, count, _ROWS):
            row, offsets = _load_offsets(points, first, count)
            squared = tl.where(row < count, tl.sum((offsets - centroid) * (offsets - centroid), 1), -1.0)
            if is_last_pass:
                projection = tl.where(
                    squared < max_squared * tie_factor, -float("inf"), tl.sum(offsets * direction, 1)
                )
                block_max = tl.max(projection)
                block_index = tl.min(tl.where(projection == block_max, row, MAX_INDEX))
                index = tl.where(block_max > max_projection, block_index, index)
                max_projection = tl.where(block_max > max_projection, block_max, max_projection)
            else:
                max_squared = tl.maximum(max_squared, tl.max(squared))
    tl.store(indices + tl.program_id(0), index)


@triton.jit
def _load_cloud(
    pos: tl.tensor, ptr: tl.tensor, sample_ptr: tl.tensor, start: tl.tensor, sample_rows: tl.tensor
) -> tl.tuple:
    """This program's points, their first row and their count, then its output, steps and first sample."""
    cloud = tl.program_id(0)
    offset, first = tl.load(ptr + cloud), tl.load(sample_ptr + cloud)
    count, steps = tl.load(ptr + cloud + 1) - offset, tl.load(sample_ptr + cloud + 1) - first
    sample = tl.load(start + cloud).to(tl.int32)
    return pos + offset * 3, offset, count.to(tl.int32), sample_rows + first, steps.to(tl.int32), sample


@triton.jit
def _sample_block(
    cloud_args: tl.tuple,
    planes: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    points, offset, count, out, steps, sample = cloud_args
    col = tl.arange(0, BLOCK)
    if IN_REGISTERS:
        pointers = planes + offset + col
        x, y, z = tl.load(pointers), tl.load(pointers + stride), tl.load(pointers + 2 * stride)
    nearest = tl.where(col < count, float("inf"), -1.0)  # Sampled points and padding stay below zero.
    for step in tl.range(steps, disable_licm=not IN_REGISTERS):
        tl.store(out + step, offset + sample)
        point = points + sample * 3
        if IN_REGISTERS:
            dx, dy, dz = x - tl.load(point), y - tl.load(point + 1), z - tl.load(point + 2)
            distance = dx * dx + dy * dy + dz * dz
        else:
            distance = tl.zeros((BLOCK,), tl.float32)
            for axis in range(3):  # Not unrolled, so that one axis at a time is in the registers.
                delta = tl.load(planes + (offset + axis * stride) + col) - tl.load(point + axis)
                distance += delta * delta
        nearest = tl.where(col == sample, -1.0, tl.minimum(nearest, distance))
        # Two integer reductions have their own instruction; argmax has not.
        bits = nearest.to(tl.int32, bitcast=True)
        sample = tl.min(tl.where(bits == tl.max(bits), col, BLOCK))


@triton.jit(do_not_specialize=["stride"])
def _block_fps(
    pos: tl.tensor,
    ptr: tl.tensor,
    sample_ptr: tl.tensor,
    start: tl.tensor,
    sample_rows: tl.tensor,
    planes: tl.tensor,
    stride: tl.int64,
    MIN_SIZE: tl.constexpr,
    MAX_SIZE: tl.constexpr,
) -> None:
    cloud_args = _load_cloud(pos, ptr, sample_ptr, start, sample_rows)
    count = cloud_args[2]
    for shift in tl.static_range(3):  # Each cloud takes the smallest block that holds it.
        if (count <= MAX_SIZE >> shift) & (count > (MAX_SIZE >> shift + 1 if shift < 2 else MIN_SIZE)):
            _sample_block(cloud_args, planes, stride, MAX_SIZE >> shift, MIN_SIZE == 0)


@triton.jit(do_not_specialize=["stride", "min_size"])
def _tiled_fps(
    pos: tl.tensor,
    ptr: tl.tensor,
    sample_ptr: tl.tensor,
    start: tl.tensor,
    sample_rows: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    boxes: tl.tensor,
    ptr_tiles: tl.tensor,
    nearest: tl.tensor,
    tile_keys: tl.tensor,
    stride: tl.int64,
    min_size: tl.int32,
) -> None:
    """``tile_keys`` holds the key of each tile's farthest point, which is larger for a lower row."""
    points, offset, count, out, steps, sample = _load_cloud(pos, ptr, sample_ptr, start, sample_rows)
    first_tile, tiles = tl.load(ptr_tiles + tl.program_id(0)), tl.cdiv(count, TILE)
    for step in range(tl.where(count > min_size, steps, 0)):
        tl.store(out + step, offset + sample)
        point, max_key = points + sample * 3, tl.zeros((_BOXES,), tl.int64)
        for first in range(0, tiles, _BOXES):
            tile = first + tl.arange(0, _BOXES)
            tile_key = tl.load(tile_keys + first_tile + tile, mask=tile < tiles, other=0)
            box_distance = compute_box_distances(
                boxes + first_tile, stride // TILE, tile, tile < tiles, point, 3
            )
            pending = tl.where((tile < tiles) & (box_distance <= unpack_distance(tile_key)), tile, MAX_INDEX)
            next_tile = tl.min(pending)
            while next_tile < MAX_INDEX:
                valid = next_tile * TILE + tl.arange(0, TILE) < count
                slot = (first_tile + next_tile) * TILE + tl.arange(0, TILE)
                row = tl.load(rows + slot)
                min_distance = tl.minimum(
                    tl.load(nearest + slot), compute_squared_distances(planes, stride, slot, valid, point, 3)
                )
                min_distance = tl.where(valid & (row != sample), min_distance, -1.0)
                tl.store(nearest + slot, min_distance)
                tile_key = tl.where(
                    tile == next_tile, tl.max(pack_key(min_distance, row ^ MAX_INDEX)), tile_key
                )
                next_tile = tl.min(tl.where(pending > next_tile, pending, MAX_INDEX))
            tl.store(tile_keys + first_tile + tile, tile_key, mask=pending < MAX_INDEX)
            max_key = tl.maximum(max_key, tile_key)
        sample = tl.max(max_key).to(tl.int32) ^ MAX_INDEX
        tl.debug_barrier()
