"""Checks of the layers' inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import is_sparse, to_edge_index

from pyg_dense.ops.neighbors import Neighbors, require_in_range

Graph = Tensor | Neighbors


class Pair(NamedTuple):
    """A node attribute of a bipartite graph."""

    source: Tensor
    target: Tensor


def require_channels(name: str, x: Tensor | None, channels: int) -> Tensor:
    """``x``, which must be ``[N, channels]``; -1 accepts any positive width."""
    if x is not None and not isinstance(x, Tensor):
        raise TypeError(f"'{name}' must be a tensor, not {type(x).__name__}")
    if x is None or x.dim() != 2 or (x.size(1) == 0 if channels == -1 else x.size(1) != channels):
        expected, actual = "C" if channels == -1 else channels, None if x is None else list(x.shape)
        raise ValueError(f"'{name}' must have the shape [N, {expected}], not {actual}")
    return x


def resolve_in_channels(in_channels: int | Sequence[int]) -> int:
    """The width of both halves of a bipartite input. As in PyG, it may be given for each half."""
    if not isinstance(in_channels, Sequence):
        return in_channels
    if len(in_channels) != 2 or in_channels[0] != in_channels[1]:
        raise ValueError(
            f"'in_channels' must be one width or two equal ones, for x_j - x_i, not {in_channels}"
        )
    return in_channels[0]


def resolve_pair(name: str, x: Tensor | Sequence[Tensor] | None, channels: int, flow: str) -> Pair:
    """As in PyG, row 0 of an ``edge_index`` indexes ``x[0]`` and row 1 ``x[1]``, whatever the ``flow``."""
    first, second = x if isinstance(x, tuple | list) else (x, x)
    first = require_channels(name, first, channels)
    second = require_channels(name, second, first.size(1))
    return Pair(first, second) if flow == "source_to_target" else Pair(second, first)


def resolve_graph(graph: Graph, num_sources: int, num_targets: int, flow: str = "source_to_target") -> Graph:
    """A user's graph, checked, as a table or as a plain source-to-target ``[2, E]`` tensor."""
    if isinstance(graph, Neighbors):
        return graph.validate(num_sources, num_targets)
    if is_sparse(graph):
        if flow != "source_to_target":
            raise ValueError(f"flow='{flow}' is invalid for a sparse matrix; pass its transpose instead")
        if (graph.size(0), graph.size(1)) != (num_targets, num_sources):
            raise ValueError(
                f"the sparse matrix 'adj_t' must have the shape [{num_targets}, {num_sources}] "
                f"(targets, sources), not [{graph.size(0)}, {graph.size(1)}]"
            )
        edge_index = to_edge_index(graph)[0].flip(0)
    elif not isinstance(graph, Tensor) or graph.dim() != 2 or graph.size(0) != 2 or graph.is_floating_point():
        raise ValueError(
            "the graph must be an integer 'edge_index' of shape [2, E], a sparse matrix or a Neighbors table"
        )
    else:
        edge_index = (graph.as_tensor() if isinstance(graph, EdgeIndex) else graph).to(torch.long)
        edge_index = edge_index if flow == "source_to_target" else edge_index.flip(0)
    if num_sources == num_targets:  # One wait for the device.
        require_in_range("edge_index", edge_index, num_sources)
    else:
        require_in_range("edge_index", edge_index[0], num_sources)
        require_in_range("edge_index", edge_index[1], num_targets)
    return edge_index
