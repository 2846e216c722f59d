"""Search that compares every query with every source of its cloud."""

import numpy as np

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_panels import (
    MAX_POSITION_WIDTH,
    compute_panel_distances,
    fill_distances,
    to_panels,
)
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    append_less_equal,
    count_trailing_zeros,
    full,
    load,
    load_scalar,
    mask_less_equal,
)
from pyg_dense.ops.search.numba_kernels.select import (
    Output,
    Selection,
    allocate_selection,
    compute_upper_bound,
    sort_candidates,
    write_neighbors,
)

QUERY_BLOCK_SIZE = 16  # Queries that share each panel while it is in the cache.


@jit_kernel
def search_clouds(
    x: Array,
    y: Array,
    ptr_x: Array,
    ptr_y: Array,
    is_skipped: Array,
    self_first: bool,
    index: Array,
    distance: Array,
    begin: int,
    end: int,
) -> None:
    """Fills the rows ``begin:end`` of ``index`` and ``distance``, except in clouds that are skipped."""
    selection = allocate_selection(index.shape[1], x)
    for cloud in range(len(is_skipped)):
        first_query, num_sources = ptr_y[cloud], ptr_x[cloud + 1] - ptr_x[cloud]
        first, last = max(begin, first_query), min(end, ptr_y[cloud + 1])
        if first >= last or is_skipped[cloud]:
            continue
        panels = to_panels(x[ptr_x[cloud] : ptr_x[cloud + 1]])
        output = Output(index[first_query:], distance[first_query:], ptr_x[cloud], self_first)
        num_slots = len(panels) * LANES
        block = np.empty((QUERY_BLOCK_SIZE if x.shape[1] > MAX_POSITION_WIDTH else 1, num_slots), x.dtype)
        distances, rows = np.empty(num_slots + LANES, x.dtype), np.empty(num_slots + LANES, np.int32)
        queries = np.arange(first - first_query, last - first_query)
        _search_cloud(
            panels, num_sources, y[first_query:], queries, block, distances, rows, selection, output
        )


@jit_inline
def _search_cloud(
    panels: Array,
    num_sources: int,
    y: Array,
    queries: Array,
    block: Array,
    distances: Array,
    rows: Array,
    selection: Selection,
    output: Output,
) -> None:
    """``block`` takes the distances from some queries, and ``distances`` and ``rows`` one's candidates."""
    k, num_slots = output.index.shape[1], block.shape[1]
    for first in range(0, len(queries), len(block)):
        block_queries = queries[first : first + len(block)]
        fill_distances(panels, np.int64(0), len(panels), y, block_queries, block)
        for position in range(len(block_queries)):
            values, count = block[position], 0
            bound = full(y, compute_upper_bound(values, num_slots, k, selection.minima))
            for slot in range(0, num_slots, LANES):
                count = append_less_equal(rows, count, load(values, slot), bound, slot)
            while count > 0 and rows[count - 1] >= num_sources:  # An infinite bound admits the padding.
                count -= 1
            for candidate in range(count):
                distances[candidate] = load_scalar(values, rows[candidate])
            sort_candidates(distances, rows, count, k, selection)
            write_neighbors(selection, num_sources, block_queries[position], output)


@jit_kernel
def query_balls(
    x: Array, y: Array, ptr_x: Array, ptr_y: Array, index: Array, squared_radius: float, begin: int, end: int
) -> None:
    for cloud in range(len(ptr_x) - 1):
        first, last = max(begin, ptr_y[cloud]), min(end, ptr_y[cloud + 1])
        if first >= last:
            continue
        panels = to_panels(x[ptr_x[cloud] : ptr_x[cloud + 1]])
        for query in range(first, last):
            count = panel = 0
            while panel < len(panels) and count < index.shape[1]:
                bits = mask_less_equal(
                    compute_panel_distances(panels, panel, y, query), full(x, squared_radius)
                )
                while bits and count < index.shape[1]:
                    row = ptr_x[cloud] + panel * LANES + count_trailing_zeros(bits)
                    bits &= bits - 1
                    if row < ptr_x[cloud + 1]:
                        index[query, count] = row
                        count += 1
                panel += 1
