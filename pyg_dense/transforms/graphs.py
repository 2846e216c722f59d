"""Transforms that store a graph, its geometry or curves, in forms that collate correctly."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.nn import ADPG, CurveGrouping
from pyg_dense.nn.conv.lpfa_conv import compute_edge_geometry
from pyg_dense.nn.evaluation_mode import set_evaluation_mode
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.search import clamp_dilation, search_self_knn, select_dilated_ranks
from pyg_dense.transforms.storage import drop_attributes, get_graph_keys, set_attribute, set_index_attribute


@dataclass(eq=False)
class KNNGraph(BaseTransform):
    """``edge_index`` from each point's ``k`` nearest by the attribute ``key``, nearest first."""

    k: int = 6
    loop: bool = False
    key: str = "pos"

    def forward(self, data: Data) -> Data:
        x, clouds = _get_search_input(data, self.key)
        return _set_graph(data, search_self_knn(x, clouds, self.k, self.loop), clouds)


@dataclass(eq=False)
class DilatedKNNGraph(BaseTransform):
    """``edge_index`` from every ``dilation``-th neighbour, ``k`` in all. Small clouds dilate less."""

    k: int = 6
    dilation: int = 2
    loop: bool = False
    key: str = "pos"

    def forward(self, data: Data) -> Data:
        require_positive(dilation=self.dilation)
        x, clouds = _get_search_input(data, self.key)
        candidates = search_self_knn(x, clouds, self.k * self.dilation, self.loop)
        factor = clamp_dilation(clouds, self.k, self.dilation, self.loop)
        return _set_graph(data, select_dilated_ranks(candidates, factor, self.k), clouds)


@dataclass(eq=False)
class AdaptiveDilatedGraph(BaseTransform):
    """``edge_index`` and the factors ``dilation`` ``[N]`` from an ``ADPG`` in evaluation mode."""

    adpg: ADPG
    key: str = "pos"

    def forward(self, data: Data) -> Data:
        x, clouds = _get_search_input(data, self.key)
        with set_evaluation_mode(self.adpg), torch.no_grad():
            table, factor = self.adpg.group(x, clouds)
        set_attribute(_set_graph(data, table, clouds), "dilation", factor, clouds)
        return data


@dataclass(eq=False)
class WalkCurves(BaseTransform):
    """``curve_index`` ``[L + 1, curves]`` from a ``CurveGrouping`` in evaluation mode, on features ``key``.

    ``CurveConv(..., curve_index=...)`` and ``Curves.from_index`` read it.
    """

    grouping: CurveGrouping
    k: int = 20
    key: str = "x"

    def forward(self, data: Data) -> Data:
        x, clouds = _get_search_input(data, self.key)
        with set_evaluation_mode(self.grouping), torch.no_grad():
            curves = self.grouping(x, search_self_knn(data.pos, clouds, self.k, loop=False), clouds)
        set_index_attribute(data, "curve_index", curves.curve_index(), clouds)
        return data


class EdgeGeometry(BaseTransform):
    """``edge_attr`` ``[E, 9]``, LPFA's ``[p_i; p_j; p_j − p_i]`` on each edge from ``j`` to ``i``."""

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        if data.edge_index is None:
            raise ValueError("the data has no 'edge_index': apply a graph transform first")
        edges = Clouds.from_batch(clouds.batch[data.edge_index[0]], len(clouds))
        set_attribute(data, "edge_attr", compute_edge_geometry(data.pos, data.edge_index), edges)
        return data


def _get_search_input(data: Data, key: str) -> tuple[Tensor, Clouds]:
    if key not in data:
        raise ValueError(f"the data has no '{key}'")
    clouds = Clouds.from_data(data)
    clouds.require_finite(data[key], f"'{key}'")
    return data[key], clouds


def _set_graph(data: Data, table: Neighbors, clouds: Clouds) -> Data:
    drop_attributes(data, [key for key in get_graph_keys(data) if key != "curve_index"])
    set_index_attribute(data, "edge_index", table.edge_index(), clouds)
    return data
