"""A k-d tree over one large cloud, which prunes both search and sampling.

The tree is complete: node ``v`` has the children ``2v`` and ``2v + 1``, the root is node 1, and leaf ``l``
is node ``num_leaves + l``. Each leaf owns ``LEAF_SIZE`` slots, and the points fill the slots from the left,
so the last leaves may be empty. Splits and boxes use *keys*: the positions themselves, or a projection of
wider points. Any order of the points gives a correct tree, so the splits are only approximate medians.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_panels import store_point
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    load,
    load_scalar,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_min,
    splat,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows

LEAF_SIZE = 64
MAX_DEPTH = 32
NO_ROW = 2**31 - 1

_MAX_BINS = 256
_OPERATIONS_PER_POINT = 128  # The cost of one pass over the points.


class Tree(NamedTuple):
    rows: Array  # [slots], int32: the row in each slot, or -1 in the padding of the last nonempty leaf
    panels: Array  # The points of the slots
    boxes: Array  # [nodes, 2, key width], the lower and the upper corner; infinitely distant if empty
    min_rows: Array  # [nodes], the lowest row below each node; NO_ROW if empty


class _SortBuffers(NamedTuple):
    values: Array
    bins: Array
    rows: Array
    bin_ends: Array
    pending: Array  # [4, 2], ranges that still have to be sorted


def build_tree(points: Array, keys: Array, group_size: int = LEAF_SIZE) -> Tree:
    """``group_size``, a power of two, is the number of slots below which the points stay unordered."""
    num_slots, num_leaves = -(-len(keys) // LEAF_SIZE) * LEAF_SIZE, _count_leaves(len(keys))
    rows = np.append(order_points(keys, group_size), np.full(num_slots - len(keys), -1, np.int32))
    panels = np.empty((num_slots // LANES, points.shape[1], LANES), points.dtype)
    boxes = np.empty((2 * num_leaves, 2, keys.shape[1]), keys.dtype)
    tree = Tree(rows, panels, boxes, np.empty(2 * num_leaves, np.int32))
    ranges = split_rows(num_slots // LEAF_SIZE, num_slots * _OPERATIONS_PER_POINT)
    run_tasks(_fill_leaves, [(tree, points, keys, *leaves) for leaves in ranges])
    _fill_inner_nodes(tree)
    return tree


def order_points(keys: Array, group_size: int = LEAF_SIZE) -> Array:
    """The rows in the order of the tree's slots. Duplicate points keep their relative order."""
    rows, node_size = np.arange(len(keys), dtype=np.int32), _count_leaves(len(keys)) * LEAF_SIZE
    while node_size > group_size:
        # Level by level while there are too few nodes for the threads; then each subtree completely.
        num_threads = torch.get_num_threads()
        is_shared = num_threads > 1 and node_size > max(len(keys) // (2 * num_threads), 8192, 4 * group_size)
        final_size = node_size // 4 if is_shared else group_size
        num_operations = len(keys) * _OPERATIONS_PER_POINT * (node_size // final_size - 1).bit_length() // 2
        ranges = split_rows(len(keys), num_operations, node_size)
        run_tasks(_split_nodes, [(keys, rows, node_size, final_size, *slots) for slots in ranges])
        node_size = final_size
    return rows


def _count_leaves(num_points: int) -> int:
    return 1 << max((num_points - 1) // LEAF_SIZE, 0).bit_length()


@jit_kernel
def _split_nodes(keys: Array, rows: Array, node_size: int, final_size: int, begin: int, end: int) -> None:
    """Splits the nodes of ``node_size`` slots in ``begin:end`` down to ``final_size``, depth first."""
    capacity = min(node_size, end - begin) + LANES
    buffers = _SortBuffers(
        np.empty(capacity, keys.dtype),
        np.empty(capacity, np.uint8),
        np.empty(capacity, np.int32),
        np.empty(_MAX_BINS, np.int32),
        np.empty((4, 2), np.int64),
    )
    for first in range(begin, end, final_size):
        size = node_size
        while size > final_size:
            # Four parts save passes over the points; two keep the boxes of the last levels near to cubes.
            part_size = max(size // 4 if size >= 16 * LEAF_SIZE else size // 2, final_size)
            if first & (size - 1) == 0 and first + part_size < end:
                _partition(keys, rows, first, min(first + size, end), part_size, buffers)
            size = part_size


@jit_inline
def _partition(keys: Array, rows: Array, begin: int, end: int, part_size: int, buffers: _SortBuffers) -> None:
    """Orders ``rows[begin:end]`` along the widest axis, accurately near each multiple of ``part_size``."""
    axis, pending, num_pending = _find_widest_axis(keys, rows, begin, end), buffers.pending, 1
    pending[0, 0], pending[0, 1] = begin, end
    while num_pending > 0:
        num_pending -= 1
        first, last = pending[num_pending, 0], pending[num_pending, 1]
        bin_begin = first
        for bin_index in range(_sort_into_bins(keys, axis, rows, first, last, buffers)):
            bin_end = first + buffers.bin_ends[bin_index]
            # Clusters and outliers make large bins. One that contains a boundary is sorted again.
            if 8 * (bin_end - bin_begin) > part_size and (bin_begin ^ (bin_end - 1)) >= part_size:
                pending[num_pending, 0], pending[num_pending, 1] = bin_begin, bin_end
                num_pending += 1
            bin_begin = bin_end


@jit_inline
def _find_widest_axis(keys: Array, rows: Array, begin: int, end: int) -> int:
    """Estimated from a sample."""
    widest_axis, max_extent, width = 0, -1.0, keys.shape[1]
    for axis in range(width):
        low = high = keys[rows[begin], axis]
        for slot in range(begin, end, 1 + (end - begin) // 32):
            value = load_scalar(keys, load_scalar(rows, slot) * width + axis)
            low, high = value if value < low else low, value if value > high else high
        if high - low > max_extent:
            widest_axis, max_extent = axis, high - low
    return widest_axis


@jit_inline
def _sort_into_bins(keys: Array, axis: int, rows: Array, begin: int, end: int, buffers: _SortBuffers) -> int:
    """A stable counting sort into bins of equal width. Returns their number, or 0 if all keys are equal."""
    values, bins, bin_ends, count = buffers.values, buffers.bins, buffers.bin_ends, end - begin
    for i in range(count):
        row = buffers.rows[i] = load_scalar(rows, begin + i)
        values[i] = load_scalar(keys, row * keys.shape[1] + axis)
    lows = highs = splat(values, 0)
    store(values, count, lows)
    for i in range(0, count, LANES):
        lows, highs = minimum(lows, load(values, i)), maximum(highs, load(values, i))
    # The keys are halved so that their differences cannot overflow.
    num_bins, low = min(max(count // 4, 4), _MAX_BINS), 0.5 * reduce_min(lows)
    scale = (num_bins - 0.5) / (0.5 * reduce_max(highs) - low)
    if not scale < np.inf:
        return 0
    for i in range(count):
        bins[i] = np.int32((0.5 * values[i] - low) * scale)
    bin_ends[:num_bins] = 0
    for i in range(count):
        bin_ends[bins[i]] += 1
    total = 0
    for bin_index in range(num_bins):
        bin_ends[bin_index], total = total, total + bin_ends[bin_index]
    for i in range(count):
        position = bin_ends[bins[i]]
        bin_ends[bins[i]] = position + 1
        store(rows, begin + position, buffers.rows[i])
    return num_bins


@jit_kernel
def _fill_leaves(tree: Tree, points: Array, keys: Array, begin: int, end: int) -> None:
    rows, boxes, width = tree.rows, tree.boxes, keys.shape[1]
    values = np.empty(LEAF_SIZE, keys.dtype)
    for leaf in range(begin, end):
        node, first, min_row = len(boxes) // 2 + leaf, leaf * LEAF_SIZE, NO_ROW
        for slot in range(first, first + LEAF_SIZE):
            prefetch(points, load_scalar(rows, min(slot + LEAF_SIZE, len(rows) - 1)) * points.shape[1])
            row = load_scalar(rows, slot)
            store_point(tree.panels, slot, points, row)
            min_row = min(min_row, row if row >= 0 else NO_ROW)
        tree.min_rows[node] = min_row
        for axis in range(width):
            for i in range(LEAF_SIZE):
                values[i] = load_scalar(keys, max(load_scalar(rows, first + i), min_row) * width + axis)
            lows = highs = load(values, 0)
            for i in range(LANES, LEAF_SIZE, LANES):
                lows, highs = minimum(lows, load(values, i)), maximum(highs, load(values, i))
            boxes[node, 0, axis], boxes[node, 1, axis] = reduce_min(lows), reduce_max(highs)


@jit_kernel
def _fill_inner_nodes(tree: Tree) -> None:
    """Also fills the empty leaves."""
    boxes, min_rows, num_leaves = tree.boxes, tree.min_rows, len(tree.boxes) // 2
    for node in range(num_leaves + len(tree.rows) // LEAF_SIZE, 2 * num_leaves):
        min_rows[node] = NO_ROW
        for axis in range(boxes.shape[2]):
            boxes[node, 0, axis], boxes[node, 1, axis] = np.inf, -np.inf
    for node in range(num_leaves - 1, 0, -1):
        min_rows[node] = min(min_rows[2 * node], min_rows[2 * node + 1])
        for axis in range(boxes.shape[2]):
            boxes[node, 0, axis] = min(boxes[2 * node, 0, axis], boxes[2 * node + 1, 0, axis])
            boxes[node, 1, axis] = max(boxes[2 * node, 1, axis], boxes[2 * node + 1, 1, axis])


@jit_inline
def compute_box_distance(boxes: Array, node: int, keys: Array, row: int) -> Any:
    """A lower bound on the rounded squared distances from ``keys[row]`` to the keys below ``node``."""
    zero = total = boxes.dtype.type(0)
    width = keys.shape[1]
    for axis in range(width):
        key = load_scalar(keys, row * width + axis)
        below = load_scalar(boxes, 2 * node * width + axis) - key
        above = key - load_scalar(boxes, (2 * node + 1) * width + axis)
        gap = below if below > above else above
        gap = gap if gap > zero else zero
        total += gap * gap
    return total
