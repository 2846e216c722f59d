"""kNN and ball query: vectorized brute force, and a k-d tree for large clouds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.numba_jit import Array
from pyg_dense.ops.kernel_utils.numba_kdtree import build_tree, order_points
from pyg_dense.ops.kernel_utils.numba_panels import MAX_POSITION_WIDTH
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows, to_arrays
from pyg_dense.ops.search.numba_kernels.brute_force import QUERY_BLOCK_SIZE, query_balls, search_clouds
from pyg_dense.ops.search.numba_kernels.projection import Keys, Projection, compute_keys, fit_projection
from pyg_dense.ops.search.numba_kernels.select import Output
from pyg_dense.ops.search.numba_kernels.tree import search_tree

_OPERATIONS_PER_QUERY = 4096  # The cost of selecting one query's neighbors.


def knn(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, k: int, self_first: bool
) -> tuple[Tensor, Tensor]:
    index, distance = torch.empty(y.size(0), k, dtype=torch.long), x.new_empty(y.size(0), k)
    xs, ys, ptr_x, ptr_y, *out = to_arrays(x, y, sources.ptr, queries.ptr, index, distance)
    width, sizes = x.size(1), list(zip(sources.sizes, queries.sizes, strict=True))
    uses_tree = [_is_tree_faster(n, m, width, k) for n, m in sizes]
    if not all(uses_tree):
        ranges = split_rows(
            len(ys), sum(m * (n * width + _OPERATIONS_PER_QUERY) for n, m in sizes), QUERY_BLOCK_SIZE
        )
        args = (xs, ys, ptr_x, ptr_y, np.array(uses_tree), self_first, *out)
        run_tasks(search_clouds, [(*args, *rows) for rows in ranges])
    clouds = []
    for cloud in [cloud for cloud, is_large in enumerate(uses_tree) if is_large]:
        points, rows = xs[ptr_x[cloud] : ptr_x[cloud + 1]], slice(ptr_y[cloud], ptr_y[cloud + 1])
        output = Output(out[0][rows], out[1][rows], ptr_x[cloud], self_first)
        clouds.append(
            (points, ys[rows], fit_projection(points) if width > MAX_POSITION_WIDTH else None, output)
        )
    if clouds:
        run_tasks(search_tree, [task for tasks in run_tasks(_plan_tree_search, clouds) for task in tasks])
    return index, distance


def ball(x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, radius: float, k: int) -> Tensor:
    index = torch.full((len(y), k), -1)
    args = (*to_arrays(x, y, sources.ptr, queries.ptr, index), radius * radius)
    run_tasks(query_balls, [(*args, *rows) for rows in split_rows(len(y), len(y) * max(sources.sizes))])
    return index


def _is_tree_faster(num_sources: int, num_queries: int, width: int, k: int) -> bool:
    """Many queries amortize building the tree, and many sources amortize traversing it."""
    return num_queries > 128 and num_sources > (1024 if width <= MAX_POSITION_WIDTH else 1536) + 12 * k


def _plan_tree_search(
    x: Array, y: Array, projection: Projection | None, output: Output
) -> list[tuple[Any, ...]]:
    """Builds the tree of one cloud, and returns the arguments of ``search_tree`` for each task."""

    def get_keys(points: Array) -> Keys:
        return (
            Keys(points, np.empty(0, x.dtype), 0.0)
            if projection is None
            else compute_keys(points, projection)
        )

    keys = get_keys(x)
    tree = build_tree(x, keys.values)
    order = tree.rows
    if not output.self_first:
        keys = get_keys(y)
        order = order_points(keys.values, QUERY_BLOCK_SIZE)
    return [
        (tree, y, keys, order, output, *rows) for rows in split_rows(len(y), len(y) * _OPERATIONS_PER_QUERY)
    ]
