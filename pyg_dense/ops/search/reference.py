"""Search in plain torch: the reference, and the path for other devices and export.

All inputs are finite, contiguous and of one float type. Sources are ``x`` and queries are ``y``.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import is_exporting

_MAX_PAIRS_PER_BLOCK = 1 << 23


def knn(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, k: int, self_first: bool
) -> tuple[Tensor, Tensor]:
    """The ``[M, k]`` nearest rows and their squared distances; -1 and infinity where absent.

    With ``self_first``, ``y`` is ``x`` and each point leads its own row even among duplicates.
    """
    indices, distances = [x.new_empty(0, k, dtype=torch.long)], [x.new_empty(0, k)]
    for distance, first_source, first_query in _iterate_distance_blocks(x, y, sources, queries):
        if self_first:
            query_index = torch.arange(distance.size(1), device=x.device)[:, None] + first_query
            distance = distance.masked_fill(
                query_index == torch.arange(distance.size(2), device=x.device), -1
            )
        smallest, index = _select_smallest(distance, k)
        indices.append(_pad_columns(index + first_source, k, -1))
        distances.append(_pad_columns(smallest.clamp(min=0), k, torch.inf))
    return torch.cat(indices[1:] or indices), torch.cat(distances[1:] or distances)


def ball(x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, radius: float, k: int) -> Tensor:
    """The ``[M, k]`` lowest rows within ``radius``; -1 where absent."""
    indices = [x.new_empty(0, k, dtype=torch.long)]
    for distance, first_source, _ in _iterate_distance_blocks(x, y, sources, queries):
        outside, index = _select_smallest((distance > radius * radius).to(x.dtype), k)
        indices.append(_pad_columns((index + first_source).masked_fill(outside > 0, -1), k, -1))
    return torch.cat(indices[1:] or indices)


def _iterate_distance_blocks(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Blocks ``[clouds, queries, sources]`` in query order, with where their sources and queries start."""
    clouds_per_block = 1
    if sources.is_uniform and queries.is_uniform:
        clouds_per_block = max(1, _MAX_PAIRS_PER_BLOCK // (sources.sizes[0] * queries.sizes[0]))
    x_row = y_row = 0
    for cloud in range(0, len(sources), clouds_per_block):
        count = min(clouds_per_block, len(sources) - cloud)
        n, m = sources.sizes[cloud], queries.sizes[cloud]
        xs = x[x_row : x_row + count * n].view(count, n, x.size(1))
        ys = y[y_row : y_row + count * m].view(count, m, x.size(1))
        x_row, y_row = x_row + count * n, y_row + count * m
        queries_per_block = max(1, _MAX_PAIRS_PER_BLOCK // max(n, 1))
        for first_query in range(0, m, queries_per_block):
            distance = compute_squared_distances(xs, ys[:, first_query : first_query + queries_per_block])
            yield distance, sources.ptr[cloud : cloud + count, None, None], first_query


def compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    if x.size(2) <= 3:  # Axis by axis, as the kernels add them, so that ties fall alike.
        squares = ((y[:, :, None, axis] - x[:, None, :, axis]).square() for axis in range(x.size(2)))
        return sum(squares, next(squares))
    if is_exporting():  # ONNX has no cdist. Float64 keeps the product accurate.
        origin = x[:, :1].to(torch.float32 if x.is_mps else torch.float64)
        xs, ys = x.to(origin) - origin, y.to(origin) - origin
        squared_norms = ys.square().sum(2)[:, :, None] + xs.square().sum(2)[:, None]
        return (squared_norms - 2 * ys @ xs.transpose(1, 2)).clamp(min=0).to(x.dtype)
    return torch.cdist(y, x, compute_mode="donot_use_mm_for_euclid_dist").square()


def _select_smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if is_exporting():  # ONNX has no stable sort, but its TopK breaks ties as one would.
        return values.topk(min(k, values.size(2)), largest=False)
    ordered, index = values.sort(stable=True)
    return ordered[..., :k].contiguous(), index[..., :k]


def _pad_columns(block: Tensor, k: int, fill_value: float) -> Tensor:
    return torch.nn.functional.pad(block.flatten(0, 1), (0, k - block.size(2)), value=fill_value)
