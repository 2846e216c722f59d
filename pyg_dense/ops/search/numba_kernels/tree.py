"""Search in a k-d tree. A packet of 16 nearby queries, one in each lane, traverses the tree together."""

from typing import Any, NamedTuple

import numpy as np

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_kdtree import LEAF_SIZE, MAX_DEPTH, NO_ROW, Tree, compute_box_distance
from pyg_dense.ops.kernel_utils.numba_panels import fill_distances
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    count_bits,
    count_trailing_zeros,
    full,
    load,
    load_scalar,
    mask_less_equal,
    maximum,
    prefetch,
    splat,
    store,
)
from pyg_dense.ops.search.numba_kernels.projection import Keys
from pyg_dense.ops.search.numba_kernels.select import (
    Output,
    Selection,
    allocate_selection,
    compute_upper_bound,
    copy_selection,
    sort_candidates,
    write_neighbors,
)

_PANELS_PER_LEAF = LEAF_SIZE // LANES


class _Packet(NamedTuple):
    """The state of each lane."""

    queries: Array
    run_starts: Array  # [17], where each query and its duplicates start in the order of the queries
    keys: Array  # [key width, 16]
    bounds: Array  # No neighbor has a larger squared distance
    key_bounds: Array  # No neighbor's key has a larger squared distance; -1 in an unused lane
    last_rows: Array  # No neighbor at exactly the bound has a higher row
    counts: Array
    distances: Array  # [16, capacity], the candidates
    rows: Array  # [16, capacity]


class _Scratch(NamedTuple):
    block: Array  # [16, seed size], squared distances
    active_queries: Array
    stack_nodes: Array
    stack_distances: Array  # [depth, 16]
    selection: Selection


@jit_kernel
def search_tree(tree: Tree, y: Array, keys: Keys, order: Array, output: Output, begin: int, end: int) -> None:
    """Searches for the queries ``order[begin:end]``. With ``self_first``, ``order`` is that of the tree."""
    k, seed_size = output.index.shape[1], LEAF_SIZE
    while seed_size < 3 * k:
        seed_size *= 2
    capacity = _get_max_candidates(k) + LEAF_SIZE + LANES
    packet = _Packet(
        np.empty(LANES, np.int64),
        np.empty(LANES + 1, np.int64),
        np.zeros((keys.values.shape[1], LANES), y.dtype),
        np.empty(LANES, y.dtype),
        np.empty(LANES, y.dtype),
        np.empty(LANES, np.int32),
        np.empty(LANES, np.int64),
        np.empty((LANES, capacity), y.dtype),
        np.empty((LANES, capacity), np.int32),
    )
    scratch = _Scratch(
        np.empty((LANES, min(seed_size, len(tree.rows))), y.dtype),
        np.empty(LANES, np.int64),
        np.empty(MAX_DEPTH, np.int64),
        np.empty((MAX_DEPTH, LANES), y.dtype),
        allocate_selection(k, y),
    )
    while begin < end:
        num_lanes = _fill_packet(y, order, begin, end, output, packet)
        _seed_bounds(tree, y, keys, output, seed_size, num_lanes, packet, scratch)
        _traverse_tree(tree, y, keys, k, packet, scratch)
        _write_packet(order, output, num_lanes, packet, scratch.selection)
        begin = packet.run_starts[num_lanes]


@jit_inline
def _get_max_candidates(k: int) -> int:
    return 2 * k + 32


@jit_inline
def _fill_packet(y: Array, order: Array, position: int, end: int, output: Output, packet: _Packet) -> int:
    """Takes up to 16 queries and returns their number. Consecutive duplicates share one lane."""
    num_lanes, k = 0, output.index.shape[1]
    while position < end and num_lanes < LANES:
        query = packet.queries[num_lanes] = order[position]
        packet.run_starts[num_lanes] = position
        # The rows of `order` are scattered over memory.
        prefetch(y, order[min(position + LANES, end - 1)] * y.shape[1])
        for rank in range(0, k + 7, 8):
            prefetch(output.index, query * k + rank)
            prefetch(output.distance, query * k + rank)
        num_lanes, position = num_lanes + 1, position + 1
        while position < end and _are_equal(y, query, order[position]):
            position += 1
    packet.run_starts[num_lanes] = position
    return num_lanes


@jit_inline
def _are_equal(y: Array, row: int, other_row: int) -> bool:
    channel = 0
    while channel < y.shape[1] and y[row, channel] == y[other_row, channel]:
        channel += 1
    return channel == y.shape[1]


@jit_inline
def _seed_bounds(
    tree: Tree,
    y: Array,
    keys: Keys,
    output: Output,
    seed_size: int,
    num_lanes: int,
    packet: _Packet,
    scratch: _Scratch,
) -> None:
    """Takes each query's first bound from the nearest node of ``seed_size`` slots."""
    boxes, k, size = tree.boxes, output.index.shape[1], scratch.block.shape[1]
    first_node, node, seeds = max(len(boxes) // 2 * LEAF_SIZE // seed_size, 1), 0, scratch.active_queries
    for lane in range(num_lanes):
        query = packet.queries[lane]
        if output.self_first:
            node = first_node + (packet.run_starts[lane] >> count_trailing_zeros(seed_size))
        elif node == 0 or compute_box_distance(boxes, node, keys.values, query) > 0:
            node = 1
            while node < first_node:
                left_distance = compute_box_distance(boxes, 2 * node, keys.values, query)
                node = 2 * node + (
                    compute_box_distance(boxes, 2 * node + 1, keys.values, query) < left_distance
                )
        seeds[lane] = min((node - first_node) * seed_size, len(tree.rows) - size) // LANES
        for axis in range(len(packet.keys)):
            packet.keys[axis, lane] = keys.values[query, axis]
    first = 0
    for last in range(1, num_lanes + 1):
        if last == num_lanes or seeds[last] != seeds[first]:
            queries, out = packet.queries[first:last], scratch.block[first:last]
            fill_distances(tree.panels, seeds[first], seeds[first] + size // LANES, y, queries, out)
            first = last
    store(packet.key_bounds, 0, full(y, -1))
    for lane in range(num_lanes):
        bound = compute_upper_bound(scratch.block[lane], size, k, scratch.selection.minima)
        _set_bound(keys, packet, lane, bound, np.int32(NO_ROW))
        packet.counts[lane] = 0


@jit_inline
def _set_bound(keys: Keys, packet: _Packet, lane: int, bound: float, last_row: int) -> None:
    packet.bounds[lane], packet.key_bounds[lane], packet.last_rows[lane] = bound, bound, last_row
    if len(keys.margins):
        radius = np.sqrt(bound) * (1 + keys.relative_error) + keys.margins[packet.queries[lane]]
        packet.key_bounds[lane] = radius * radius


@jit_inline
def _compute_box_distances(boxes: Array, node: int, keys: Array) -> Any:
    """``compute_box_distance`` for each lane."""
    zero = total = full(keys, 0)
    width = len(keys)
    for axis in range(width):
        key = load(keys, axis * LANES)
        low, high = splat(boxes, 2 * node * width + axis), splat(boxes, (2 * node + 1) * width + axis)
        gap = maximum(maximum(low - key, key - high), zero)
        total = total + gap * gap
    return total


@jit_inline
def _traverse_tree(tree: Tree, y: Array, keys: Keys, k: int, packet: _Packet, scratch: _Scratch) -> None:
    nodes, node_distances, min_rows = scratch.stack_nodes, scratch.stack_distances, tree.min_rows
    num_leaves, depth = len(min_rows) // 2, 1
    nodes[0] = 1
    store(node_distances, 0, full(y, 0))
    while depth > 0:
        depth -= 1
        node, distances, bounds = (
            nodes[depth],
            load(node_distances, depth * LANES),
            load(packet.key_bounds, 0),
        )
        # Pruning ties by their rows keeps many duplicates from taking quadratic time.
        wins_tie = mask_less_equal(splat(min_rows, node), load(packet.last_rows, 0))
        active = mask_less_equal(distances, bounds) & (wins_tie | ~mask_less_equal(bounds, distances))
        if active == 0 or min_rows[node] == NO_ROW:
            continue
        if node >= num_leaves:
            _visit_leaf(tree, y, keys, k, node - num_leaves, active, packet, scratch)
            continue
        left = _compute_box_distances(tree.boxes, 2 * node, packet.keys)
        right = _compute_box_distances(tree.boxes, 2 * node + 1, packet.keys)
        left_votes = count_bits(mask_less_equal(left, right) & active)
        right_votes = count_bits(mask_less_equal(right, left) & active)
        # The nearer child is pushed last, and so visited first.
        is_left_first = 2 * left_votes + (min_rows[2 * node] < min_rows[2 * node + 1]) > 2 * right_votes
        left_depth, right_depth = depth + is_left_first, depth + 1 - is_left_first
        nodes[left_depth], nodes[right_depth] = 2 * node, 2 * node + 1
        store(node_distances, left_depth * LANES, left)
        store(node_distances, right_depth * LANES, right)
        depth += 2


@jit_inline
def _visit_leaf(
    tree: Tree, y: Array, keys: Keys, k: int, leaf: int, active: int, packet: _Packet, scratch: _Scratch
) -> None:
    """Adds the leaf's points within the bound to the candidates of each lane that ``active`` marks."""
    block, queries, lanes = scratch.block, scratch.active_queries[: count_bits(active)], active
    for query in range(len(queries)):
        queries[query] = load_scalar(packet.queries, count_trailing_zeros(lanes))
        lanes &= lanes - 1
    fill_distances(tree.panels, leaf * _PANELS_PER_LEAF, (leaf + 1) * _PANELS_PER_LEAF, y, queries, block)
    for query in range(len(queries)):
        lane = count_trailing_zeros(active)
        active &= active - 1
        values, distances, rows = block[query], packet.distances[lane], packet.rows[lane]
        bound, count, bits = splat(packet.bounds, lane), load_scalar(packet.counts, lane), 0
        for slot in range(0, LEAF_SIZE, LANES):
            bits |= mask_less_equal(load(values, slot), bound) << slot
        while bits:
            slot = count_trailing_zeros(bits)
            bits &= bits - 1
            row = load_scalar(tree.rows, leaf * LEAF_SIZE + slot)
            store(rows, count, row)
            store(distances, count, load_scalar(values, slot))
            count += row >= 0
        store(packet.counts, lane, count)
        if count > _get_max_candidates(k):
            _tighten_bound(keys, k, packet, lane, scratch.selection)


@jit_inline
def _tighten_bound(keys: Keys, k: int, packet: _Packet, lane: int, selection: Selection) -> None:
    distances, rows = packet.distances[lane], packet.rows[lane]
    bound, count = _filter_candidates(distances, rows, packet.counts[lane], k, selection)
    last_row = np.int32(NO_ROW)
    if 2 * count > k + _get_max_candidates(k):  # Only the exact order can separate ties.
        sort_candidates(distances, rows, count, k, selection)
        copy_selection(selection, k, distances, rows)
        bound, count, last_row = distances[k - 1], k, rows[k - 1]
    _set_bound(keys, packet, lane, bound, last_row)
    packet.counts[lane] = count


@jit_inline
def _filter_candidates(
    distances: Array, rows: Array, count: int, k: int, selection: Selection
) -> tuple[Any, int]:
    """Keeps slightly more than the ``k`` nearest candidates. Returns their bound and their number."""
    store(distances, count, full(distances, np.inf))
    bound = compute_upper_bound(distances, (count + LANES - 1) // LANES * LANES, k, selection.minima)
    num_kept = 0
    for candidate in range(count):
        distance = distances[candidate]
        store(distances, num_kept, distance)
        store(rows, num_kept, rows[candidate])
        num_kept += distance <= bound
    return bound, num_kept


@jit_inline
def _write_packet(
    order: Array, output: Output, num_lanes: int, packet: _Packet, selection: Selection
) -> None:
    k = output.index.shape[1]
    for lane in range(num_lanes):
        distances, rows, count = packet.distances[lane], packet.rows[lane], packet.counts[lane]
        if count > k + k // 4 + 32:
            count = _filter_candidates(distances, rows, count, k, selection)[1]
        sort_candidates(distances, rows, count, k, selection)
        for position in range(packet.run_starts[lane], packet.run_starts[lane + 1]):
            write_neighbors(selection, count, order[position], output)
