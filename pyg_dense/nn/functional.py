"""``torch_geometric.nn``'s search functions, with its signatures and layouts, on our backends.

``num_workers`` is accepted and unused: the CPU kernels follow ``torch.get_num_threads()``.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.interpolate import build_interpolation
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import can_read_values, promote_to_float32, require_positive
from pyg_dense.ops.sample import sample_farthest_points
from pyg_dense.ops.search import filter_by_radius, prepare_points, search_knn, search_self_knn

Batch = Tensor | Clouds | None

_INITIAL_BALL_SIZE = 32
_BALL_GROWTH_FACTOR = 4


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Batch = None,
    batch_y: Batch = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """``[2, E]``: each row of ``y``, over its ``k`` nearest rows of ``x``, nearest first."""
    x, y = _flatten_points(x), _flatten_points(y)
    sources, queries = _resolve_batch_pair(x, batch_x, y, batch_y, batch_size)
    if cosine:
        x, y = _embed_directions(x), _embed_directions(y)
    table = search_knn(x, sources, y, queries, _clamp_neighbor_count(k, sources))
    return _to_edge_index(table, "target_to_source")


def knn_graph(
    x: Tensor,
    k: int,
    batch: Batch = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """``[2, E]``: edges from each point's ``k`` nearest. With ``loop`` the first is the point itself."""
    x = _flatten_points(x)
    clouds = Clouds.resolve_batch(batch, x, batch_size)
    x = _embed_directions(x) if cosine else x
    return _to_edge_index(search_self_knn(x, clouds, _clamp_neighbor_count(k, clouds), loop), flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Batch = None,
    batch_y: Batch = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """``[2, E]``: each row of ``y``, over the nearest rows of ``x`` at a distance of at most ``r``."""
    x, y = _flatten_points(x), _flatten_points(y)
    sources, queries = _resolve_batch_pair(x, batch_x, y, batch_y, batch_size)
    return _search_radius(x, sources, y, queries, r, max_num_neighbors, None, "target_to_source")


def radius_graph(
    x: Tensor,
    r: float,
    batch: Batch = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """``[2, E]``: edges from each point's nearest at a distance of at most ``r``."""
    x = _flatten_points(x)
    clouds = Clouds.resolve_batch(batch, x, batch_size)
    return _search_radius(x, clouds, x, clouds, r, max_num_neighbors, loop, flow)


def fps(
    x: Tensor,
    batch: Batch = None,
    ratio: float | Tensor = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """``⌈ratio · n⌉`` distinct rows of each cloud, in order of selection. ``m / n`` gives exactly ``m``.

    ``ptr`` gives the clouds as ``[B + 1]`` row offsets, and takes precedence over ``batch``.
    """
    x = _flatten_points(x)
    clouds = Clouds.resolve_batch(batch, x, batch_size) if ptr is None else resolve_ptr(ptr, x)
    ratio_tensor = promote_to_float32(ratio) if isinstance(ratio, Tensor) else None
    ratios = (
        [float(ratio)] * len(clouds) if ratio_tensor is None else ratio_tensor.expand(len(clouds)).tolist()
    )
    if not all(0 < value <= 1 for value in ratios):
        raise ValueError(f"'ratio' must be above 0 and at most 1, but is {ratio}")
    # m / n is rounded, so its product with n can exceed m by a rounding error.
    factor = 1 - 2 * torch.finfo(torch.float64 if ratio_tensor is None else ratio_tensor.dtype).eps
    counts = [math.ceil(value * size * factor) for value, size in zip(ratios, clouds.sizes, strict=True)]
    return sample_farthest_points(x, clouds, clouds.resized(counts), "random" if random_start else "first")


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Batch = None,
    batch_y: Batch = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """``x`` at ``pos_y``, from the ``k`` nearest of ``pos_x``, weighted by inverse squared distance."""
    if x.size(0) != pos_x.size(0):
        raise ValueError(f"'x' has {x.size(0)} rows, but 'pos_x' has {pos_x.size(0)}")
    pos_x, pos_y = _flatten_points(pos_x).detach(), _flatten_points(pos_y).detach()
    sources, queries = _resolve_batch_pair(pos_x, batch_x, pos_y, batch_y, None)
    if not (pos_x.is_floating_point() and pos_y.is_floating_point()):  # Exact offsets from one origin.
        pos_x, pos_y = prepare_points(torch.cat([pos_x, pos_y])).split([len(pos_x), len(pos_y)])
    interpolate = build_interpolation(pos_x, sources, pos_y, queries, lambda d: d.clamp(min=1e-16), k)
    return interpolate(_flatten_points(x))


def resolve_ptr(ptr: Tensor | Sequence[int] | None, x: Tensor) -> Clouds:
    """The layout of ``x`` from row offsets, with the checks that a ``batch`` vector gets."""
    if ptr is None:
        return Clouds.resolve_batch(None, x)
    ptr = torch.as_tensor(ptr)
    if ptr.is_floating_point():
        raise ValueError(f"'ptr' must hold integers, not {ptr.dtype}")
    clouds = Clouds.from_ptr(ptr).to(x.device)
    if clouds.num_points != x.size(0):
        raise ValueError(f"'ptr' ends at {clouds.num_points}, but there are {x.size(0)} points")
    if can_read_values(x):
        clouds.require_finite(x)
    return clouds


def _flatten_points(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 1 else x.flatten(1)


def _clamp_neighbor_count(k: int, clouds: Clouds) -> int:
    require_positive(k=k)
    return min(k, max(*clouds.sizes, 1))


def _resolve_batch_pair(
    x: Tensor, batch_x: Batch, y: Tensor, batch_y: Batch, size: int | None
) -> tuple[Clouds, Clouds]:
    """Both layouts with the same number of clouds: a batch vector cannot show empty clouds at its end."""
    sources = Clouds.resolve_batch(batch_x, x, size)
    if y is x and batch_y is batch_x:
        return sources, sources
    layouts = sources, Clouds.resolve_batch(batch_y, y, size)
    count = max(len(layouts[0]), len(layouts[1]))
    if count > 1 and (batch_x is None or batch_y is None):
        raise ValueError("give both 'batch_x' and 'batch_y', or neither")
    sources, queries = [
        c if len(c) == count else c.resized([*c.sizes, *[0] * (count - len(c))]) for c in layouts
    ]
    return sources, queries


def _embed_directions(x: Tensor) -> Tensor:
    """Points whose distances order as the cosine distances of ``x``; a zero row is orthogonal to all."""
    x = prepare_points(x, origin=x.new_zeros(()))
    length = x.norm(dim=1, keepdim=True)
    return torch.cat([x / length.masked_fill(length == 0, 1), (length == 0).to(length)], 1)


def _search_radius(
    x: Tensor, sources: Clouds, y: Tensor, queries: Clouds, r: float, limit: int, loop: bool | None, flow: str
) -> Tensor:
    """The edges of a radius search. ``loop`` is ``None`` unless ``y`` is ``x``.

    Users pass a very large ``limit`` to mean "all". So the search starts with a small ``k``, and is repeated
    with a larger one only for the queries whose result is full: time and memory follow the number of edges.
    """
    if not r >= 0:
        raise ValueError(f"'r' must not be negative, but is {r}")
    require_positive(max_num_neighbors=limit)
    limit = _clamp_neighbor_count(limit, sources)
    k = min(limit, _INITIAL_BALL_SIZE)
    table = search_knn(x, sources, y, queries, k) if loop is None else search_self_knn(x, sources, k, loop)
    table = filter_by_radius(table, r)
    if k == limit:
        return _to_edge_index(table, flow)

    target_row = _get_target_row(flow)
    query_index, parts = torch.arange(y.size(0), device=y.device), []
    while True:
        is_full = (table.dense_mask.sum(1) == k) & (k < limit)
        part = _to_edge_index(table.where(~is_full[:, None]), flow)
        part[target_row] = query_index[part[target_row]]
        parts.append(part)
        query_index = query_index[is_full]
        if query_index.numel() == 0:
            break
        k = min(limit, _BALL_GROWTH_FACTOR * k)
        subset = Clouds.from_batch(queries.batch[query_index], len(queries))
        table = filter_by_radius(search_knn(x, sources, y[query_index], subset, k + (loop is not None)), r)
        if loop is not None:
            table = _apply_self_loop(table, query_index, loop)
    if len(parts) == 1:
        return parts[0]
    edge_index = torch.cat(parts, 1)
    return edge_index[:, edge_index[target_row].argsort(stable=True)]


def _apply_self_loop(table: Neighbors, query_index: Tensor, loop: bool) -> Neighbors:
    """From each query's ``k + 1`` nearest, ``k`` entries: itself first if ``loop``, and else only others."""
    is_other = table.dense_mask & (table.index != query_index[:, None])
    index = torch.cat([query_index[:, None], table.index], 1)
    mask = torch.cat([is_other.new_full((len(query_index), 1), loop), is_other], 1)
    return Neighbors(index, mask & (mask.cumsum(1) < table.k))


def _get_target_row(flow: str) -> int:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"'flow' must be 'source_to_target' or 'target_to_source', not '{flow}'")
    return int(flow == "source_to_target")


def _to_edge_index(table: Neighbors, flow: str) -> Tensor:
    return table.edge_index() if _get_target_row(flow) == 1 else table.edge_index().flip(0)
