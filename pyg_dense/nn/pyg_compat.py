"""Runs PyG's own point-cloud functions, layers and transforms on our search, without pyg-lib.

PyG calls ``torch.ops.pyg.<name>`` if ``torch_geometric.typing.WITH_<NAME>`` is set. The functions below have
the schemas of those ops.
"""

from functools import partial

import torch
import torch_geometric.typing
from torch import Tensor

from pyg_dense.nn import functional
from pyg_dense.nn.functional import resolve_ptr
from pyg_dense.ops.clouds import Clouds


def patch_pyg() -> None:
    """Provides the ops behind PyG's ``knn``, ``radius``, ``fps`` and ``nearest`` in this process.

    An op that pyg-lib provides is not replaced. A second call changes nothing.
    """
    for name, function, output_rows in (
        ("knn", _knn, (2,)),
        ("radius", _radius, (2,)),
        ("fps", _fps, ()),
        ("nearest", _nearest, ()),
    ):
        flag = f"WITH_{name.upper()}"
        if getattr(torch_geometric.typing, flag):
            continue
        if not hasattr(torch.ops.pyg, name):
            op = torch.library.custom_op(f"pyg::{name}", function, mutates_args=())
            op.register_fake(partial(_allocate_output, output_rows))
        setattr(torch_geometric.typing, flag, True)


def _allocate_output(leading_shape: tuple[int, ...], x: Tensor, *args: object) -> Tensor:
    """An index tensor whose last size depends on the data, for ``torch.compile``."""
    return x.new_empty((*leading_shape, torch.library.get_ctx().new_dynamic_size()), dtype=torch.long)


def _resolve_layouts(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None
) -> tuple[Clouds, Clouds, bool]:
    """Both layouts, and whether the queries are the sources, so that each is its own first neighbor."""
    sources = resolve_ptr(ptr_x, x)
    queries = sources if x is y and ptr_x is ptr_y else resolve_ptr(ptr_y, y)
    if (ptr_x is None) != (ptr_y is None) and max(len(sources), len(queries)) > 1:
        raise ValueError("give both 'batch_x' and 'batch_y', or neither")
    return sources, queries, x is y and sources.sizes == queries.sizes


def _knn(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool, num_workers: int
) -> Tensor:
    sources, queries, is_self_search = _resolve_layouts(x, y, ptr_x, ptr_y)
    if is_self_search:  # PyG's `knn_graph` searches `k + 1` and removes the loop, so it must be present.
        return functional.knn_graph(x, k, sources, loop=True, flow="target_to_source", cosine=cosine)
    return functional.knn(x, y, k, sources, queries, cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    r: float,
    max_num_neighbors: int,
    num_workers: int,
    ignore_same_index: bool,
) -> Tensor:
    sources, queries, is_self_search = _resolve_layouts(x, y, ptr_x, ptr_y)
    if is_self_search or ignore_same_index:  # Only `radius_graph` sets `ignore_same_index`.
        return functional.radius_graph(
            x, r, sources, not ignore_same_index, max_num_neighbors, flow="target_to_source"
        )
    return functional.radius(x, y, r, sources, queries, max_num_neighbors)


def _fps(src: Tensor, ptr: Tensor, ratio: float, random_start: bool) -> Tensor:
    return functional.fps(src, ratio=ratio, random_start=random_start, ptr=ptr)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    queries, sources, _ = _resolve_layouts(x, y, ptr_x, ptr_y)
    index = functional.knn(y, x, 1, sources, queries)[1]
    if index.numel() != x.size(0):
        raise ValueError("each cloud of 'x' needs at least one point in the same cloud of 'y'")
    return index.clone()  # A custom op must not return a view with a storage offset.
