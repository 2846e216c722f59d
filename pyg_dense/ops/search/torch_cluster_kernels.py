"""Search by torch-cluster. docs/performance.md lists where its results differ."""

import torch
import torch_cluster
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import compute_edge_ranks
from pyg_dense.ops.search.reference import ball

# torch-cluster's radius search keeps arbitrary points on the CPU, so it cannot give the lowest rows.
__all__ = ["ball", "knn"]

_CUDA_MAX_K = 100


def knn(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, k: int, self_first: bool
) -> tuple[Tensor, Tensor]:
    num_neighbors = min(k, max(sources.sizes))
    if x.is_cuda and num_neighbors > _CUDA_MAX_K:
        raise ValueError(
            f"torch-cluster finds at most {_CUDA_MAX_K} neighbours on CUDA, not k={num_neighbors}"
        )
    query, source = torch_cluster.knn(
        x, y, num_neighbors, sources.batch, queries.batch, batch_size=len(sources)
    )
    distance = (x[source] - y[query]).square().sum(1)
    if self_first:  # Among duplicates, torch-cluster may leave the point itself out.
        is_not_loop, loops = source != query, torch.arange(x.size(0), device=x.device)
        query, source = torch.cat([loops, query[is_not_loop]]), torch.cat([loops, source[is_not_loop]])
        distance = torch.cat([x.new_full(loops.shape, -1), distance[is_not_loop]])
    rank = compute_edge_ranks(torch.stack([source, query]), distance)
    keep = rank < k
    index = source.new_full((y.size(0), k), -1)
    distance_table = x.new_full((y.size(0), k), torch.inf)
    index[query[keep], rank[keep]] = source[keep]
    distance_table[query[keep], rank[keep]] = distance[keep].clamp(min=0)
    return index, distance_table
