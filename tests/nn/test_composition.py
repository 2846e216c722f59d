"""Our layers among PyG's."""

import pytest
import torch
from brute_force import make_batch_vector
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GCNConv, Sequential, global_max_pool

from pyg_dense import nn


def build_mixed_model():
    return Sequential(
        "pos, edge_index, batch",
        [
            (nn.ADPGConv(3, 8, 4, 2, return_error=True), "pos, batch -> x, error"),
            (GCNConv(8, 8), "x, edge_index -> x"),
            (nn.LPFAConv(8), "x, pos, edge_index -> x"),
            (nn.ErrorMinimizingConv(8, 8, 4), "x, edge_index -> x"),
            (nn.CurveGrouping(8, 3, 2), "x, edge_index, batch -> curves"),
            (nn.CurveAggregation(8), "x, curves, batch -> x"),
            (nn.CurveConv(8, 8, 4, 3, 2), "x, pos, batch -> x"),
            (nn.BallMaxPool(6, 0.5, 4), "x, pos, batch -> x_coarse, pos_coarse, batch_coarse"),
            (nn.FeaturePropagation(8, 8, 8), "x_coarse, pos_coarse, batch_coarse, x, pos, batch -> x"),
            (nn.ADPG(4, 2, "frozen", as_edge_index=True), "x, batch -> dilated"),
            (GCNConv(8, 3), "x, dilated -> x"),
            (global_max_pool, "x, batch -> x"),
            (lambda x, error: x + error, "x, error -> x"),
        ],
    )


def test_all_layers_train_in_one_sequential():
    pos, batch, model = torch.rand(40, 3), make_batch_vector([15, 25]), build_mixed_model()
    out = model(pos, nn.knn_graph(pos, 4, batch), batch)
    out.sum().backward()
    assert out.shape == (2, 3)
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    model.reset_parameters()


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [(nn.LPFAConv(3, 8), "x, x, edge_index -> x")],
        lambda: [(nn.ErrorMinimizingConv(3, 8, 4), "x, edge_index -> x")],
        lambda: [(nn.CurveGrouping(3, 4, 3), "x, edge_index -> c"), (nn.CurveAggregation(3), "x, c -> x")],
        lambda: [
            (nn.ADPGConv(3, 8, 3, 2), "x -> h"),
            (nn.CurveConv(8, 8, 5, 3, 2), "h, x -> h"),
            (nn.LPFAConv(8), "h, x, edge_index -> x"),
        ],
    ],
    ids=["lpfa", "error-minimizing", "grouping", "beside layers with their own graphs"],
)
def test_explainer_learns_an_edge_mask(build_layers):
    x = torch.rand(20, 3)
    model, edge_index = Sequential("x, edge_index", build_layers()), nn.knn_graph(x, 4)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
    mask = explainer(x, edge_index).edge_mask
    assert mask.shape == (80,) and mask.std() > 0
    assert not any(getattr(module, "explain", False) for module in model.modules())
