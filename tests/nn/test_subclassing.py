"""An override, a hook or a replaced submodule changes the result as it would in any PyG layer."""

import copy

import pytest
import torch
from layer_results import OpRecorder, build_layer, call_layer, compute_results, make_inputs
from small_models import LAYERS, WIDTH, K
from torch.testing import assert_close
from torch_geometric.nn import MessagePassing

from pyg_dense import nn

MESSAGE_PASSING = [name for name in LAYERS if name not in ("pool", "propagation")]


class DoubledMessage(nn.ADPGConv):
    def message(self, x_i, x_j):
        return 2 * super().message(x_i, x_j)


class DoubledAggregate(nn.ADPGConv):
    def aggregate(self, inputs, index, dim_size):
        return 2 * super().aggregate(inputs, index, dim_size=dim_size)


class DoubledUpdate(nn.ADPGConv):
    def update(self, inputs):
        return 2 * inputs


@pytest.mark.parametrize("subclass", [DoubledMessage, DoubledAggregate, DoubledUpdate])
def test_override_counts_and_trains_the_dilations(subclass):
    (x, _, clouds, table), base = make_inputs(), build_layer("adpg-conv")
    layer = subclass(WIDTH, 12, K, 3).double()
    layer.load_state_dict(base.state_dict())
    for graph in (table, table.edge_index(), None):
        out, error = layer(x, clouds, True, graph)
        expected, expected_error = base(x, clouds, True, graph)
        assert_close(out, 2 * expected)
        assert subclass is DoubledMessage or torch.isclose(error, expected_error)
    (grad,) = torch.autograd.grad(out.sum(), layer.adpg.dil1.lin.weight)
    assert_close(grad, 2 * torch.autograd.grad(expected.sum(), base.adpg.dil1.lin.weight)[0])
    assert grad.any()


@pytest.mark.parametrize("name", MESSAGE_PASSING)
@pytest.mark.parametrize("method", ["message", "aggregate", "update"])
def test_method_replaced_on_the_instance_or_class_counts(monkeypatch, name, method):
    layer, inputs = build_layer(name).eval(), make_inputs()
    before, original = call_layer(name, layer, *inputs), getattr(type(layer), method)

    def doubled(self, *args, **kwargs):
        return 2 * original(self, *args, **kwargs)

    patched = copy.deepcopy(layer)
    setattr(patched, method, doubled.__get__(patched))
    after = call_layer(name, patched, *inputs)
    monkeypatch.setattr(type(layer), method, doubled)
    assert_close(call_layer(name, layer, *inputs), after)
    assert not torch.allclose(after, before)


def test_subclass_message_may_take_other_arguments():
    class PositionConv(nn.LPFAConv):
        def message(self, pos_j, index):
            return pos_j + index[:, None]

    x, pos, _, table = make_inputs((9,))
    assert_close(PositionConv(WIDTH)(x, pos, table), pos[table.index].mean(1) + torch.arange(9)[:, None])


def test_plain_subclass_stays_fused():
    class RenamedConv(nn.ErrorMinimizingConv):
        pass

    x, _, _, table = make_inputs(dtype=torch.float32)
    with OpRecorder() as recorder:
        RenamedConv(WIDTH, 4)(x, table)
    assert "pyg_dense::edge_mlp" in recorder.get_names()


@pytest.mark.parametrize("name", MESSAGE_PASSING)
@pytest.mark.parametrize("training", [False, True])
def test_message_hook_fires_and_changes_nothing(name, training):
    layer, inputs, dims = build_layer(name).train(training), make_inputs(), []
    assert isinstance(layer, MessagePassing)
    expected = compute_results(name, layer, *inputs)
    layer.register_message_forward_hook(lambda _, __, out: dims.append(out.dim()))
    assert_close(compute_results(name, layer, *inputs), expected)
    assert set(dims) == {2}


def test_every_pyg_hook_disables_fusion():
    layer = build_layer("lpfa")
    for stage in ("propagate", "message", "aggregate"):
        for hook_type in ("forward_pre_hook", "forward_hook"):
            with getattr(layer, f"register_{stage}_{hook_type}")(lambda *_: None):
                assert not layer.can_fuse()
            assert layer.can_fuse()


def test_changed_slope_bias_or_mlp_counts():
    x, _, _, table = make_inputs((9,), torch.float32)
    features = torch.cat([x[table.index] - x[:, None], x[:, None].expand(-1, K, -1)], 2)
    changes = [
        lambda layer: setattr(layer.mlp[0], "slope", 0.9),
        lambda layer: setattr(layer.mlp[0], "lin", torch.nn.Linear(2 * WIDTH, 12)),
        lambda layer: setattr(layer.mlp[0], "norm", torch.nn.LayerNorm(12)),
        lambda layer: setattr(layer, "mlp", torch.nn.Linear(2 * WIDTH, 12)),
        lambda layer: layer.mlp.append(torch.nn.Tanh()),
    ]
    for change in changes:
        layer = nn.ErrorMinimizingConv(WIDTH, 12, K)
        change(layer)
        assert_close(layer.eval()(x, table), layer.mlp(features).amax(1))


@pytest.mark.parametrize("name", ["curve-conv", "adpg-conv"])
def test_unfused_layer_compiles_as_one_graph(name):
    torch.compiler.reset()
    layer, inputs = build_layer(name).eval(), make_inputs((20,))
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out: 2 * out)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(call_layer(name, compiled, *inputs), call_layer(name, layer, *inputs))
