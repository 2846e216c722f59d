"""Squared distances between wide features, for as many queries at a time as fit a buffer."""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.triton_planes import to_planes

BUFFER = 1 << 25  # Distances that are stored at a time.
_BLOCK = tl.constexpr(64)


class _Group(NamedTuple):
    """Whole clouds, or some queries of one cloud. The sizes are the largest among them, in blocks."""

    clouds: range
    rows: range
    row_blocks: int
    col_blocks: int
    is_whole: bool = True


def compute_distances(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds
) -> Iterator[tuple[range, Tensor]]:
    """Rows of ``y`` with their distances to the points of their cloud, valid until the next are yielded."""
    xs, groups = to_planes(x, padding=_BLOCK.value), _group_queries(sources, queries)
    ys = xs if y is x else to_planes(y, padding=_BLOCK.value)
    buffer = x.new_empty(max(len(group.rows) * group.col_blocks for group in groups) * _BLOCK.value)
    for clouds, rows, row_blocks, col_blocks, is_whole in groups:
        stride = col_blocks * _BLOCK.value
        is_symmetric = is_whole and y is x and sources.sizes == queries.sizes
        grid = (row_blocks * (col_blocks // 2 + 1 if is_symmetric else col_blocks), len(clouds))
        sizes = (xs.size(1), ys.size(1), x.size(1), clouds.start, rows.start, rows.stop, row_blocks, stride)
        _fill_buffer[grid](
            xs, ys, buffer, sources.ptr, queries.ptr, *sizes, is_symmetric, enable_fp_fusion=True
        )
        yield rows, buffer[: len(rows) * stride].view(-1, stride)


def _group_queries(sources: Clouds, queries: Clouds) -> list[_Group]:
    """Each group's clouds, padded to its largest, fit the buffer, which also bounds the idle programs."""
    groups: list[_Group] = []
    max_blocks, end = BUFFER // _BLOCK.value**2, 0
    for cloud, (num_sources, num_queries) in enumerate(zip(sources.sizes, queries.sizes, strict=True)):
        begin, end = end, end + num_queries
        row_blocks, col_blocks = (max(triton.cdiv(n, _BLOCK.value), 1) for n in (num_queries, num_sources))
        if groups and (last := groups[-1]).is_whole:
            clouds, rows = range(last.clouds.start, cloud + 1), range(last.rows.start, end)
            merged = _Group(clouds, rows, max(last.row_blocks, row_blocks), max(last.col_blocks, col_blocks))
            if len(clouds) * merged.row_blocks * merged.col_blocks <= max_blocks:
                groups[-1] = merged
                continue
        step = min(max(max_blocks // col_blocks, 1), row_blocks)
        for first in range(begin, end, step * _BLOCK.value):
            rows = range(first, min(first + step * _BLOCK.value, end))
            groups.append(_Group(range(cloud, cloud + 1), rows, step, col_blocks, step == row_blocks))
    return groups


@triton.jit(do_not_specialize=["num_x", "num_y", "width", "first_cloud", "begin", "end", "row_blocks"])
def _fill_buffer(
    xs: tl.tensor,
    ys: tl.tensor,
    buffer: tl.tensor,
    ptr_x: tl.tensor,
    ptr_y: tl.tensor,
    num_x: tl.int64,
    num_y: tl.int64,
    width: tl.int32,
    first_cloud: tl.int32,
    begin: tl.int64,
    end: tl.int64,
    row_blocks: tl.int32,
    stride: tl.tensor,
    SYMMETRIC: tl.constexpr,
) -> None:
    """Sums of differences, not a matrix product: exact at any offset."""
    cloud = first_cloud + tl.program_id(1)
    offset, first_query = tl.load(ptr_x + cloud), tl.maximum(tl.load(ptr_y + cloud), begin)
    num_points = (tl.load(ptr_x + cloud + 1) - offset).to(tl.int32)
    num_queries = (tl.minimum(tl.load(ptr_y + cloud + 1), end) - first_query).to(tl.int32)
    row_block, col_block = tl.program_id(0) % row_blocks, tl.program_id(0) // row_blocks
    is_needed = (row_block * _BLOCK < num_queries) & (col_block * _BLOCK < num_points)
    if SYMMETRIC:  # Each block of rows takes the next half of the blocks, cyclically, and stores both ways.
        num_blocks = tl.maximum(tl.cdiv(num_points, _BLOCK), 1)
        is_needed &= 2 * col_block + (row_block >= col_block).to(tl.int32) <= num_blocks
        col_block = (row_block + col_block) % num_blocks
    if is_needed:
        # The threads spread over the last two axes, so each gets 8 × 4 pairs from 12 loads, not 32 from 33.
        row = 8 * tl.arange(0, 8)[:, None, None, None] + tl.arange(0, 8)[None, None, :, None]
        col = 16 * tl.arange(0, 4)[None, :, None, None] + tl.arange(0, 16)[None, None, None, :]
        queries, points = ys + first_query + row_block * _BLOCK, xs + offset + col_block * _BLOCK
        total = tl.zeros((8, 4, 8, 16), tl.float32)
        for _ in range(width):
            delta = tl.load(queries + row) - tl.load(points + col)
            total, queries, points = total + delta * delta, queries + num_y, points + num_x
        row, col = row + row_block * _BLOCK, col + col_block * _BLOCK
        buffer += (first_query - begin) * stride
        tl.store(buffer + row * stride + col, total, mask=row < num_queries)
        if SYMMETRIC:
            tl.store(
                buffer + col * stride + row,
                total,
                mask=col < tl.where(row_block == col_block, 0, num_queries),
            )
