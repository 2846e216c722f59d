"""Selects the k smallest of some distances, in order, with ties to the lower row."""

from typing import Any, NamedTuple

import numpy as np

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    count_bits,
    full,
    increment_less,
    load,
    load_scalar,
    mask_less_equal,
    maximum,
    minimum,
    reduce_max,
    select_less,
    splat,
    store,
)

_MAX_BISECTIONS = 16


class Selection(NamedTuple):
    """The result of ``sort_candidates``, and the scratch memory of this module."""

    distances: Array
    rows: Array
    ranks: Array
    tie_counts: Array
    minima: Array


class Output(NamedTuple):
    """The result of a search in one cloud."""

    index: Array  # type: ignore[assignment]  # [queries, k]
    distance: Array  # [queries, k]
    first_source: int  # The cloud's first row in the batch, which is added to each index
    self_first: bool


@jit_kernel
def allocate_selection(k: int, like: Array) -> Selection:
    size = 4 * k + 64 + LANES
    return Selection(
        np.empty(size, like.dtype),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(size, like.dtype),
    )


@jit_inline
def compute_upper_bound(distances: Array, count: int, k: int, minima: Array) -> Any:
    """A value that at least ``k`` of ``distances[:count]`` do not exceed, and rarely many more.

    ``count`` is a multiple of 16, with infinite padding. The minima of interleaved groups belong to distinct
    points, so it is enough to bound the k-th smallest of those.
    """
    to_float = distances.dtype.type
    num_groups = min((3 * k + LANES - 1) // LANES * LANES, count)
    if num_groups < k:
        return to_float(np.inf)
    max_finite, infinity = full(distances, 0), full(distances, np.inf)
    for group in range(0, num_groups, LANES):
        smallest, offset = load(distances, group), group + num_groups
        while offset < count:
            smallest, offset = minimum(smallest, load(distances, offset)), offset + num_groups
        store(minima, group, smallest)
        max_finite = maximum(max_finite, select_less(smallest, infinity, smallest, max_finite))
    low, high, low_count, high_count = to_float(0), to_float(np.inf), 0, num_groups
    middle, max_count = reduce_max(max_finite), k + k // 8 + 1
    for _ in range(_MAX_BISECTIONS):
        middle_count = 0
        for group in range(0, num_groups, LANES):
            middle_count += count_bits(mask_less_equal(load(minima, group), full(distances, middle)))
        if k <= middle_count <= max_count:
            return middle
        is_low = middle_count < k
        low, low_count = (middle, middle_count) if is_low else (low, low_count)
        high, high_count = (high, high_count) if is_low else (middle, middle_count)
        if high == low or high == np.inf:
            break
        fraction = to_float(k + max_count - 2 * low_count) / to_float(2 * (high_count - low_count))
        middle = low + (high - low) * min(max(fraction, to_float(0.15)), to_float(0.85))
    return high


@jit_inline
def sort_candidates(distances: Array, rows: Array, count: int, k: int, selection: Selection) -> None:
    """Sorts the best ``k`` of ``count`` candidates into ``selection``. It may overwrite the candidates."""
    # Ranking takes quadratic time, so the many candidates that ties leave are merged a window at a time.
    window = len(selection.rows) - LANES
    position = num_kept = min(count, window)
    while True:
        _rank_candidates(distances, rows, num_kept, k, selection)
        if position == count:
            return
        copy_selection(selection, k, distances, rows)
        num_kept, last_distance, last_row = k, distances[k - 1], rows[k - 1]
        while position < count and num_kept < window:
            distance, row = distances[position], rows[position]
            distances[num_kept], rows[num_kept] = distance, row
            num_kept += (distance < last_distance) | ((distance == last_distance) & (row < last_row))
            position += 1


@jit_inline
def copy_selection(selection: Selection, k: int, distances: Array, rows: Array) -> None:
    for rank in range(k):
        distances[rank], rows[rank] = selection.distances[rank], selection.rows[rank]


@jit_inline
def _rank_candidates(distances: Array, rows: Array, count: int, k: int, selection: Selection) -> None:
    """A candidate's rank is the number of smaller ones, so almost no branch depends on the data."""
    ranks, sorted_rows = selection.ranks, selection.rows
    for first in range(0, count, LANES):
        candidates, num_smaller = load(distances, first), full(ranks, 0)
        for other in range(count):
            num_smaller = increment_less(num_smaller, splat(distances, other), candidates)
        store(ranks, first, num_smaller)
    rank_sum = 0
    for candidate in range(count):
        rank = ranks[candidate]
        rank_sum += rank
        store(selection.distances, rank, distances[candidate])
        store(sorted_rows, rank, rows[candidate])
    if 2 * rank_sum == count * (count - 1):  # Tied candidates share a rank, which lowers the sum.
        return
    selection.tie_counts[:count] = 0
    for candidate in range(count):  # An insertion sort by row within each group of ties.
        rank, row = ranks[candidate], rows[candidate]
        if rank < k:
            position = rank + load_scalar(selection.tie_counts, rank)
            store(selection.tie_counts, rank, position + 1 - rank)
            store(selection.distances, position, distances[candidate])
            while position > rank and load_scalar(sorted_rows, position - 1) > row:
                store(sorted_rows, position, load_scalar(sorted_rows, position - 1))
                position -= 1
            store(sorted_rows, position, row)


@jit_inline
def write_neighbors(selection: Selection, num_sources: int, query: int, output: Output) -> None:
    """Copies ``selection`` to the row ``query`` of ``output``."""
    index, distance, rows = output.index[query], output.distance[query], selection.rows
    count = min(len(index), num_sources)
    for rank in range(count):
        index[rank], distance[rank] = rows[rank] + output.first_source, selection.distances[rank]
    for rank in range(count, len(index)):
        index[rank], distance[rank] = -1, np.inf
    if output.self_first and rows[0] != query:  # Only duplicates precede it, and their distances are 0 too.
        index[0] = query + output.first_source
        for rank in range(1, count):
            if rows[rank - 1] == query:
                break
            index[rank] = rows[rank - 1] + output.first_source
