import pytest
import torch
import torch_geometric.nn as pyg
import torch_geometric.typing
from brute_force import make_batch_vector
from global_state import PYG_FLAGS, restore_pyg_flags  # noqa: F401
from torch_geometric.data import Data
from torch_geometric.transforms import KNNGraph, RadiusGraph

import pyg_dense
from pyg_dense import nn

pytestmark = pytest.mark.skipif(torch_geometric.typing.WITH_PYG_LIB, reason="pyg-lib is installed")


@pytest.fixture
def patched_pyg(request):
    request.getfixturevalue("restore_pyg_flags")
    pyg_dense.patch_pyg()
    pyg_dense.patch_pyg()


def test_import_does_not_patch_pyg():
    assert callable(pyg_dense.patch_pyg)
    with pytest.raises(ImportError, match="pyg-lib"):
        pyg.knn_graph(torch.rand(5, 3), 2)


@pytest.mark.usefixtures("restore_pyg_flags")
def test_ops_of_pyg_lib_are_not_replaced(monkeypatch):
    registered = []
    for flag in PYG_FLAGS:
        setattr(torch_geometric.typing, flag, True)
    monkeypatch.setattr(torch.ops, "pyg", object())
    monkeypatch.setattr(torch.library, "custom_op", lambda name, *_, **__: registered.append(name))
    pyg_dense.patch_pyg()
    assert registered == []


@pytest.mark.parametrize("sizes", [None, [25, 0, 2, 13]])
def test_pyg_functions_match_ours(patched_pyg, sizes):
    x, batch = torch.rand(40, 3), sizes and make_batch_vector(sizes)
    y, batch_y = torch.rand(9, 3), sizes and make_batch_vector([5, 0, 4])
    x[:8] = x[0]  # More duplicates than `k`: PyG's `knn_graph` must still find each loop to remove it.
    for name, args, kwargs in [
        ("knn", (x, y, 3, batch, batch_y), {"cosine": True}),
        ("knn_graph", (x, 3, batch), {}),
        ("knn_graph", (x, 3, batch), {"loop": True, "flow": "target_to_source"}),
        ("radius", (x, y, 0.5, batch, batch_y, 4), {}),
        ("radius_graph", (x, 0.5, batch), {"max_num_neighbors": 4}),
        ("radius_graph", (x, 0.5, batch), {"loop": True}),
        ("fps", (x, batch, 0.3, False), {}),
        ("knn_interpolate", (x, x, y, batch, batch_y), {}),
    ]:
        torch.testing.assert_close(getattr(pyg, name)(*args, **kwargs), getattr(nn, name)(*args, **kwargs))
    assert torch.equal(pyg.nearest(y, x, batch_y, batch), nn.knn(x, y, 1, batch, batch_y)[1])


def test_pyg_transforms_run(patched_pyg):
    pos = torch.rand(30, 3)
    assert torch.equal(KNNGraph(4)(Data(pos=pos)).edge_index, nn.knn_graph(pos, 4))
    assert torch.equal(RadiusGraph(0.4)(Data(pos=pos)).edge_index, nn.radius_graph(pos, 0.4))


def test_pyg_layers_train(patched_pyg):
    x, batch = torch.rand(40, 3, requires_grad=True), make_batch_vector([25, 15])
    dynamic_conv, static_conv = (
        pyg.DynamicEdgeConv(torch.nn.Linear(6, 8), 4),
        pyg.EdgeConv(torch.nn.Identity()),
    )
    static_conv.nn = dynamic_conv.nn
    torch.testing.assert_close(dynamic_conv(x, batch), static_conv(x, nn.knn_graph(x, 4, batch, loop=True)))
    for out in (
        dynamic_conv(x, batch),
        pyg.XConv(3, 8, dim=3, kernel_size=3, hidden_channels=4, dilation=2)(x, x, batch),
        pyg.GravNetConv(3, 8, 4, 4, k=4)(x, batch),
    ):
        assert out.shape == (40, 8) and torch.autograd.grad(out.square().sum(), x)[0].any()


def test_patched_op_compiles(patched_pyg):
    x, y = torch.rand(20, 3), torch.rand(5, 3)
    compiled = torch.compile(lambda: pyg.knn(x, y, 3).flip(0), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(), nn.knn(x, y, 3).flip(0))
