"""Farthest point sampling: a vectorized sweep, pruned by a k-d tree on large clouds of positions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_kdtree import LEAF_SIZE, NO_ROW, Tree, build_tree, compute_box_distance
from pyg_dense.ops.kernel_utils.numba_panels import MAX_POSITION_WIDTH, compute_panel_distances, to_panels
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    count_trailing_zeros,
    full,
    load,
    load_scalar,
    mask_less_equal,
    maximum,
    minimum,
    reduce_max,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows, to_arrays


def fps(pos: Tensor, clouds: Clouds, samples: Clouds, start: Tensor) -> Tensor:
    index = torch.empty(samples.num_points, dtype=torch.long)
    all_points, ptr, sample_ptr, first_rows, all_rows = to_arrays(pos, clouds.ptr, samples.ptr, start, index)

    def sample_clouds(begin: int, end: int) -> None:
        for cloud in range(begin, end):
            points = all_points[ptr[cloud] : ptr[cloud + 1]]
            rows = all_rows[sample_ptr[cloud] : sample_ptr[cloud + 1]]
            if points.shape[1] <= MAX_POSITION_WIDTH and len(points) > 1024 and len(rows) >= 128:
                # A sample updates all points up to its neighboring samples, so few samples need no fine tree.
                group_size = LEAF_SIZE << min((len(points) // len(rows) // LEAF_SIZE).bit_length(), 3)
                _sample_tree(
                    build_tree(points, points, group_size), group_size, points, first_rows[cloud], rows
                )
            elif len(rows):
                _sample_brute_force(points, first_rows[cloud], rows)
            rows += ptr[cloud]

    run_tasks(sample_clouds, split_rows(len(clouds), int(np.dot(clouds.sizes, samples.sizes))))
    return index


@jit_inline
def _update_distances(
    panels: Array, min_distances: Array, begin: int, end: int, points: Array, row: int
) -> Any:
    """Lowers ``min_distances[begin:end]`` to the distances from ``points[row]``. Returns their maximum."""
    largest = full(points, -1)
    for slot in range(begin, end, LANES):
        distances = minimum(
            load(min_distances, slot), compute_panel_distances(panels, slot // LANES, points, row)
        )
        store(min_distances, slot, distances)
        largest = maximum(largest, distances)
    return reduce_max(largest)


@jit_kernel
def _sample_brute_force(points: Array, row: int, out: Array) -> None:
    panels = to_panels(points)
    min_distances = np.full(len(panels) * LANES, -1, points.dtype)  # Samples and padding stay negative.
    min_distances[: len(points)] = np.inf
    for step in range(len(out)):
        out[step], min_distances[row] = row, -1
        largest = _update_distances(panels, min_distances, np.int64(0), len(min_distances), points, row)
        for slot in range(0, len(min_distances), LANES):
            bits = mask_less_equal(full(points, largest), load(min_distances, slot))
            if bits:
                row = slot + count_trailing_zeros(bits)
                break


@jit_inline
def _find_lowest_row(rows: Array, min_distances: Array, begin: int, end: int, distance: float) -> int:
    """Among the slots ``begin:end`` that reach ``distance``, the one with the lowest row."""
    best_slot, best_row = begin, NO_ROW
    for first in range(begin, end, LEAF_SIZE):
        bits = 0
        for lane in range(0, LEAF_SIZE, LANES):
            bits |= mask_less_equal(full(min_distances, distance), load(min_distances, first + lane)) << lane
        while bits:
            slot = first + count_trailing_zeros(bits)
            bits &= bits - 1
            if load_scalar(rows, slot) < best_row:
                best_slot, best_row = slot, load_scalar(rows, slot)
    return best_slot


@jit_kernel
def _sample_tree(tree: Tree, group_size: int, points: Array, row: int, out: Array) -> None:
    """Treats the nodes of ``group_size`` slots as the leaves."""
    rows, num_groups = tree.rows, len(tree.boxes) // 2 * LEAF_SIZE // group_size
    min_distances, slot = np.empty(len(rows), points.dtype), 0
    for other in range(len(rows)):
        min_distances[other] = np.inf if rows[other] >= 0 else -1
        slot = other if rows[other] == row else slot
    # The largest of `min_distances` below each node, and its slot. An empty node keeps these values.
    max_distances, max_slots = np.full(2 * num_groups, -2, points.dtype), np.full(2 * num_groups, -1)
    queue = np.empty(2 * num_groups, np.int64)
    for step in range(len(out)):
        row = rows[slot]
        out[step], min_distances[slot] = row, -1
        queue[0], head, tail = 1, 0, 1
        while head < tail:
            node = load_scalar(queue, head)
            head += 1
            if node >= num_groups:
                begin = (node - num_groups) * group_size
                end = min(begin + group_size, len(rows))
                largest = _update_distances(tree.panels, min_distances, begin, end, points, row)
                max_distances[node] = largest
                max_slots[node] = _find_lowest_row(rows, min_distances, begin, end, largest)
                continue
            for child in range(2 * node, 2 * node + 2):
                is_near = compute_box_distance(tree.boxes, child, points, row) < load_scalar(
                    max_distances, child
                )
                is_new = step == 0 and tree.min_rows[child] != NO_ROW
                store(queue, tail, child)
                tail += is_near | is_new | (load_scalar(max_slots, child) == slot)
        for position in range(tail - 1, -1, -1):  # Children before their parents.
            node = load_scalar(queue, position)
            if node < num_groups:
                left, right = load_scalar(max_distances, 2 * node), load_scalar(max_distances, 2 * node + 1)
                best = 2 * node + (right > left)
                if left == right and rows[max_slots[2 * node + 1]] < rows[max_slots[2 * node]]:
                    best += 1
                store(max_distances, node, load_scalar(max_distances, best))
                store(max_slots, node, load_scalar(max_slots, best))
        slot = max_slots[1]
