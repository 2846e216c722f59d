"""The layers on every kind of graph, and with the options of PyG's own layers."""

import copy
from dataclasses import replace

import pytest
import torch
from layer_results import (
    OpRecorder,
    build_layer,
    call_layer,
    compute_results,
    disable_fusion,
    make_hub_graph,
    make_inputs,
)
from markers import fused_backends_with_slow_interpreter
from small_models import WIDTH, K, randomize_batch_norm
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn import to_hetero
from torch_geometric.utils import coalesce, to_torch_sparse_tensor

from benchmarks.measure import measure_peak_bytes
from pyg_dense import Neighbors, nn
from pyg_dense.nn.conv.lpfa_conv import compute_edge_geometry
from pyg_dense.ops.chunked_table import ChunkedTable

CONVS = {
    "lpfa": lambda width=WIDTH, **kwargs: nn.LPFAConv(width, 12, depth=2, **kwargs),
    "stem": lambda width=WIDTH, **kwargs: nn.LPFAConv(width, 12, stem=True, **kwargs),
    "error-minimizing": lambda width=WIDTH, **kwargs: nn.ErrorMinimizingConv(width, 12, K, depth=2, **kwargs),
}
conv_names = pytest.mark.parametrize("name", CONVS)
graph_layer_names = pytest.mark.parametrize("name", [*CONVS, "grouping"])


def build_conv(name, **kwargs):
    torch.manual_seed(1)
    return randomize_batch_norm(CONVS[name](**kwargs)).double()


@graph_layer_names
@pytest.mark.parametrize(("convert", "training"), [(torch.clone, True), (EdgeIndex, False)])
def test_table_matches_its_shuffled_edge_index(name, convert, training):
    x, pos, clouds, table = make_inputs()
    degree = torch.randint(K + 1, (len(x), 1))  # Some nodes are isolated.
    table, layer = table.where(torch.arange(K) < degree), build_layer(name).train(training)
    edge_index = table.edge_index()
    edge_index = convert(edge_index[:, torch.randperm(edge_index.size(1))])
    expected = compute_results(name, layer, x, pos, clouds, table)
    assert_close(compute_results(name, layer, x, pos, clouds, edge_index), expected)
    assert_close(compute_results(name, disable_fusion(layer), x, pos, clouds, edge_index), expected)


@conv_names
@fused_backends_with_slow_interpreter
def test_hubs_are_fused_and_match_propagate(fused_backend, name):
    dtype, tolerance = (torch.float32, 1e-4) if fused_backend[0] == "triton" else (torch.float64, 1e-10)
    layer, inputs = build_layer(name, dtype), (*make_inputs((12,), dtype)[:3], make_hub_graph(12, 20))
    with OpRecorder() as recorder:
        actual = compute_results(name, layer, *inputs, fused_backend[1])
    assert "pyg_dense::edge_mlp_backward" in recorder.get_names()
    expected = compute_results(name, disable_fusion(layer), *inputs)
    assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


def test_chunked_table_has_every_edge_and_little_padding():
    edge_index = make_hub_graph(1000, 3000)
    table = ChunkedTable.from_graph(edge_index, 1000)
    chunked = Neighbors(table.index, table.mask).edge_index()
    target = table.broadcast_to_rows(torch.arange(1000))[chunked[1]]
    assert torch.equal(
        (chunked[0] * 1000 + target).sort()[0], (edge_index[0] * 1000 + edge_index[1]).sort()[0]
    )
    assert table.index.numel() < 1.5 * edge_index.size(1)


@pytest.mark.parametrize("training", [False, True])
def test_walk_on_hubs_matches_the_table(training):
    x, pos, clouds, _ = make_inputs()
    edge_index, layer = make_hub_graph(len(x)), build_layer("grouping").train(training)
    distance = (pos[edge_index[0]] - pos[edge_index[1]]).square().sum(1)
    table = Neighbors.from_edge_index(edge_index, len(x), distance)
    assert_close(
        *[compute_results("grouping", layer, x, pos, clouds, graph) for graph in (edge_index, table)]
    )


def test_curve_conv_reads_the_nearest_edges_of_a_hub():
    (x, pos, _, _), layer = make_inputs((25,)), build_layer("curve-conv")
    hub_edges = torch.stack([torch.arange(25), torch.full((25,), 3)])
    edge_index = coalesce(torch.cat([nn.knn_graph(pos, K), hub_edges], 1))
    assert_close(layer(x, pos, graph=edge_index), layer(x, pos))
    assert layer(x, pos, graph=edge_index[:, :0]).isfinite().all()


@pytest.mark.parametrize("name", ["curve-conv", "grouping", "error-minimizing"])
def test_memory_follows_the_number_of_edges(name):
    (x, pos, clouds, table), layer = make_inputs((4000,), torch.float32), build_layer(name, torch.float32)
    edge_index = table.edge_index()
    with_hub = torch.cat([edge_index, torch.stack([torch.arange(4000), torch.full((4000,), 3)])], 1)

    def call(graph):
        return (
            layer(x, pos, clouds, graph)
            if name == "curve-conv"
            else call_layer(name, layer, x, pos, clouds, graph)
        )

    call(with_hub)  # Loads the kernels.
    assert measure_peak_bytes(lambda: call(with_hub)) < 3 * measure_peak_bytes(lambda: call(edge_index))


@conv_names
@pytest.mark.parametrize("aggr", ["add", "mean", "max", "min", "softmax"])
def test_aggr_reduces_the_messages(name, aggr):
    x, pos, clouds, table = make_inputs((12,))
    layer, messages = build_conv(name, aggr=aggr), []
    unfused = copy.deepcopy(layer)
    unfused.register_message_forward_hook(lambda _, __, out: messages.append(out))
    for graph in (table, table.where(table.index > 3), make_hub_graph(12)):
        assert_close(*[compute_results(name, each, x, pos, clouds, graph) for each in (layer, unfused)])
    out = unfused(x, graph) if name == "error-minimizing" else unfused(x, pos, graph)
    assert_close(out, layer.aggr_module(messages[-1], graph[1], dim_size=12))


@conv_names
@pytest.mark.parametrize("prepare", [copy.deepcopy, disable_fusion])
def test_bipartite_input_and_flow(name, prepare):
    x, pos, clouds, table = make_inputs()
    rows, layer = torch.tensor([3, 9, 20]), prepare(build_conv(name).eval())
    reverse, edge_index = (
        prepare(build_conv(name, flow="target_to_source").eval()),
        table.select_rows(rows).edge_index(),
    )

    def call(conv, x, pos, graph):
        return conv(x, graph) if name == "error-minimizing" else conv(x, pos, graph)

    expected = call(layer, x, pos, table)[rows]
    for graph in (edge_index, table.select_rows(rows)):
        assert_close(call(layer, (x, x[rows]), (pos, pos[rows]), graph), expected)
    assert_close(call(reverse, (x[rows], x), (pos[rows], pos), edge_index.flip(0)), expected)
    assert_close(
        compute_results(name, reverse, x, pos, clouds, table.edge_index().flip(0)),
        compute_results(name, layer, x, pos, clouds, table),
    )


@graph_layer_names
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrix_matches_the_table(name, layout):
    (x, pos, clouds, table), layer = make_inputs(), build_layer(name)
    adj_t = to_torch_sparse_tensor(table.edge_index().flip(0), size=(25, 25), layout=layout)
    assert_close(*[compute_results(name, layer, x, pos, clouds, graph) for graph in (adj_t, table)])
    with pytest.raises(ValueError, match=r"shape \[9, 9\]"):
        call_layer(name, layer, x[:9], pos[:9], None, adj_t)


@pytest.mark.parametrize("name", [*CONVS, "adpg-conv"])
def test_lazy_in_channels(name):
    build = CONVS.get(name, lambda width=WIDTH: nn.ADPGConv(width, 12, K, 3))
    inputs, eager, lazy, loaded = make_inputs(), build().double(), build(-1).double(), build(-1).double()
    optimizer = torch.optim.SGD(lazy.parameters(), 0.1)
    lazy.reset_parameters()
    call_layer(name, lazy, *inputs).square().sum().backward()
    optimizer.step()
    assert repr(lazy) == repr(eager) and lazy.can_fuse()
    assert all(parameter.grad is not None for parameter in optimizer.param_groups[0]["params"])
    expected = call_layer(name, lazy.eval(), *inputs)
    for layer in (eager, loaded):
        layer.load_state_dict(lazy.state_dict())
        assert_close(call_layer(name, layer.eval(), *inputs), expected)


def test_lazy_lpfa_takes_its_output_width_from_the_input():
    x, pos, _, table = make_inputs(dtype=torch.float32)
    assert nn.LPFAConv(-1, depth=2)(x, pos, table).shape == x.shape
    assert nn.LPFAConv(-1, 5, stem=True)(None, pos, table).shape == (25, 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_error_ranks_by_feature_distance_on_any_table(dtype):
    x, pos, clouds, _ = make_inputs((30,), dtype)
    x = x.round()  # Equal distances are ranked by index.
    layer, wide = (
        build_layer("error-minimizing", dtype).eval(),
        Neighbors(torch.rand(30, 30).argsort()[:, :9]),
    )
    by_position = nn.ADPG(K, 2).to(dtype)(pos, clouds)
    for table in (wide, by_position, nn.ADPG(K, 2).to(dtype)(x, clouds)):
        expected = disable_fusion(layer)(x, table.edge_index().flip(1), return_error=True)
        assert_close(layer(x, table, return_error=True), expected)


@pytest.mark.parametrize("name", ["lpfa", "stem", "curve-conv"])
@pytest.mark.parametrize("training", [False, True])
def test_relative_only_is_translation_invariant(name, training):
    build = CONVS.get(name, lambda **kwargs: nn.CurveConv(WIDTH, 12, K, 3, 3, **kwargs))
    layer = randomize_batch_norm(build(relative_only=True)).double().train(training)
    x, pos, clouds, table = make_inputs()
    expected = compute_results(name, disable_fusion(layer), x, pos, clouds, table)
    assert layer.can_fuse(table)
    assert_close(compute_results(name, layer, x, pos + 1000, clouds, table), expected)


@pytest.mark.parametrize("relative_only", [False, True])
def test_edge_attr_stands_for_the_geometry(relative_only):
    (x, pos, _, table), layer = make_inputs(), build_conv("lpfa", relative_only=relative_only)
    edge_attr = compute_edge_geometry(pos, table.edge_index())
    for graph in (table, table.edge_index()):
        assert_close(layer(x, torch.zeros_like(pos), graph, edge_attr), layer(x, pos, graph))
        with pytest.raises(ValueError, match="a row for each edge"):
            layer(x, pos, graph, edge_attr[:1])


@pytest.mark.parametrize("name", [*CONVS, "grouping", "curve-conv", "pool"])
@pytest.mark.parametrize("entry", [-1, 9, 10**9])
def test_index_out_of_range_is_refused(name, entry):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, pos, clouds, table = (value.to(device) for value in make_inputs((9,)))
    layer, index = build_layer(name).to(device), table.index.clone()
    index[4, 2] = entry
    edge_index = Neighbors(index).edge_index()
    for graph in (replace(table, index=index), edge_index, edge_index.flip(0)):
        with pytest.raises(IndexError, match=f"{entry}, outside 0 to 8"):
            if name in ("curve-conv", "pool"):
                layer(x, pos, clouds, graph)
            else:
                call_layer(name, layer, x, pos, clouds, graph)


def test_stored_curves_out_of_range_are_refused():
    x, pos, _, _ = make_inputs((9,))
    with pytest.raises(IndexError, match="'curve_index' has the entry -1"):
        build_layer("curve-conv")(x, pos, curve_index=torch.tensor([[-1], [2]]))


def test_searched_tables_need_no_values_off_the_cpu():
    x, pos, _, table = make_inputs()  # A meta tensor has no values, so reading one raises.
    for searched in (table.slice_ranks(1, 3).contiguous(), nn.ADPG(K, 2).double()(x)):
        assert searched.to("meta").validate(len(pos), len(pos)).num_sources == len(pos)
    with pytest.raises((RuntimeError, NotImplementedError)):
        Neighbors(table.index).to("meta").validate(len(pos), len(pos))


@pytest.mark.parametrize("name", [pytest.param("stem", marks=pytest.mark.slow), "error-minimizing"])
def test_compiles_on_edge_indices_of_changing_size(name):
    torch.compiler.reset()
    layer = build_layer(name).eval()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for num_nodes in (25, 30):
        inputs = (*make_inputs((num_nodes,))[:3], make_hub_graph(num_nodes))
        assert_close(call_layer(name, compiled, *inputs), call_layer(name, layer, *inputs))


@pytest.mark.parametrize("name", [*CONVS, "grouping", "aggregation"])
@fused_backends_with_slow_interpreter
def test_second_derivatives_match_propagate(fused_backend, name):
    dtype, tolerance = (torch.float32, 1e-3) if fused_backend[0] == "triton" else (torch.float64, 1e-9)
    x, pos, clouds, table = (value.to(fused_backend[1]) for value in make_inputs((7, 5), dtype))
    graph = table if name == "grouping" else make_hub_graph(12, 10).to(x.device)

    def compute_penalty_gradients(layer):
        out = call_layer(name, layer, x.requires_grad_(), pos, clouds, graph)
        (grad,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().mean(), [x, *layer.parameters()], materialize_grads=True)

    layer = build_layer(name, dtype).to(x.device)
    expected = compute_penalty_gradients(disable_fusion(layer))
    assert_close(compute_penalty_gradients(layer), expected, rtol=10 * tolerance, atol=tolerance)


@graph_layer_names
@pytest.mark.parametrize("training", [False, True])
def test_graph_without_edges(name, training):
    (x, pos, clouds, table), layer = make_inputs(), build_layer(name).train(training)
    graphs = [table.where(table.index < 0), table.slice_ranks(0, 0), table.edge_index()[:, :0]]
    expected, *outputs = (compute_results(name, layer, x, pos, clouds, graph)["out"] for graph in graphs)
    assert expected.isfinite().all()
    assert_close(outputs, [expected, expected])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_trace_and_export_do_not_fix_the_degrees():
    (x, _, _, table), layer = make_inputs(), build_layer("error-minimizing").eval()
    regular = table.where(table.index >= 0).edge_index()[:, :75]
    irregular = torch.randint_like(regular, 25)
    for traced in (torch.jit.trace(layer, (x, regular)), torch.export.export(layer, (x, regular)).module()):
        assert_close(traced(x, irregular), layer(x, irregular))


@conv_names
def test_lazy_layer_can_be_copied(name):
    layer = CONVS[name]((-1, -1), node_dim=-2).double()
    duplicate, inputs = copy.deepcopy(layer), make_inputs()
    expected = call_layer(name, layer, *inputs)
    duplicate.load_state_dict(layer.state_dict())
    assert_close(call_layer(name, duplicate, *inputs), expected)
    assert duplicate.can_fuse()


def test_lazy_layer_converts_to_hetero():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.ErrorMinimizingConv(-1, 6)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    edge_types, edge_index = [("a", "to", "b"), ("b", "to", "a")], torch.randint(5, (2, 20))
    x = {"a": torch.randn(5, 4), "b": torch.randn(7, 4)}
    out = to_hetero(Model(), (["a", "b"], edge_types))(x, dict.fromkeys(edge_types, edge_index))
    assert (out["a"].shape, out["b"].shape) == ((5, 6), (7, 6))


def test_lazy_stem_takes_a_pair_without_features():
    pos, layer = torch.rand(9, 3), nn.LPFAConv(-1, 6, stem=True)
    assert layer((None, None), (pos, pos[:4]), nn.knn(pos, pos[:4], 3).flip(0)).shape == (4, 6)


@conv_names
@pytest.mark.parametrize("option", [{"width": (3, 4)}, {"node_dim": 1}, {"decomposed_layers": 2}], ids=str)
def test_inapplicable_pyg_option_is_refused(name, option):
    with pytest.raises(ValueError, match=r"'(in_channels|node_dim|decomposed_layers)' must be"):
        CONVS[name](**option)


def test_error_is_ranked_again_after_an_adpg_table_is_edited():
    x, _, clouds, _ = make_inputs((12,))
    layer, table = build_conv("error-minimizing"), nn.ADPG(K, 2).double()(x, clouds)
    assert table.is_ranked_by(x)
    for change in ({"index": table.index.flip(1)}, {"mask": (torch.arange(K) != 1).expand(12, K)}):
        edited = replace(table, **change)
        assert_close(layer(x, edited, True), layer(x, edited.edge_index(), True))


@pytest.mark.parametrize("is_hub_visited", [False, True])
def test_walk_is_fused_unless_it_visits_a_hub(is_hub_visited):
    (x, pos, clouds, table), layer = make_inputs((60,)), build_layer("grouping")
    logit = layer.apply_gate(x)[1]
    hub, edge_index = (logit.argmax() if is_hub_visited else logit.argmin()), table.edge_index()
    edge_index = torch.cat([edge_index, torch.stack([torch.arange(60), hub.expand(60)])], 1)
    inputs = (x, pos, clouds, edge_index[:, edge_index[0] != hub])
    with OpRecorder() as recorder:
        actual = compute_results("grouping", layer, *inputs)
    assert_close(actual, compute_results("grouping", disable_fusion(layer), *inputs))
    assert ("pyg_dense::walk_backward" in recorder.get_names()) != is_hub_visited
