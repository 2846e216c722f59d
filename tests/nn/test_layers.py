"""Properties that every layer has."""

import copy
import pickle

import pytest
import torch
from brute_force import draw_edge_case_clouds, get_row_ranges
from hypothesis import given, settings
from layer_results import (
    build_layer,
    call_layer,
    compute_results,
    disable_fusion,
    make_hub_graph,
    make_inputs,
)
from markers import backends_with_slow_interpreter, fused_backends_with_slow_interpreter
from small_models import LAYERS, WIDTH, K, randomize_batch_norm

from pyg_dense import Clouds, set_backend
from pyg_dense.nn import CurveConv, CurveGrouping

every_layer = pytest.mark.parametrize("name", LAYERS)
slow = pytest.mark.slow


@every_layer
@pytest.mark.parametrize("training", [False, True])
@fused_backends_with_slow_interpreter
def test_kernels_match_the_reference(fused_backend, name, training):
    dtype = torch.float32 if fused_backend[0] == "triton" else torch.float64
    layer, data = build_layer(name, dtype).train(training and name != "pool"), make_inputs(dtype=dtype)
    actual = compute_results(name, layer, *data, fused_backend[1])
    with set_backend("torch"):
        expected = compute_results(name, layer, *data)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["grouping", "curve-conv"])
@fused_backends_with_slow_interpreter
def test_inference_walk_matches_the_reference(fused_backend, name):
    layer = build_layer(name, torch.float32).eval().to(fused_backend[1])
    data = [value.to(fused_backend[1]) for value in make_inputs((1, 2, 25), torch.float32)]
    with torch.no_grad():
        actual = call_layer(name, layer, *data)
    with set_backend("torch"):
        torch.testing.assert_close(actual, call_layer(name, layer, *data))


def test_walk_with_wide_features_and_dead_ends(fused_backend):
    layer, (_, pos, clouds, table) = (
        randomize_batch_norm(CurveGrouping(37, 3, 4)),
        make_inputs(dtype=torch.float32),
    )
    data = torch.randn(len(pos), 37), pos, clouds, table.where(torch.rand(table.index.shape) < 0.5)
    actual = compute_results("grouping", layer, *data, fused_backend[1])
    with set_backend("torch"):
        torch.testing.assert_close(actual, compute_results("grouping", layer, *data), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("frozen", ["policy", "momentum"])
def test_walk_with_one_frozen_norm(frozen):
    layer, data = build_layer("grouping"), make_inputs()
    getattr(layer, frozen).eval()
    results, before = compute_results("grouping", layer, *data), layer.state_dict()
    for block in ("policy", "momentum"):
        key = f"{block}.norm.running_mean"
        assert torch.equal(results[key], before[key]) == (block == frozen)
        assert results[f"{block}.lin.weight"].any()


def test_blocks_can_share_their_geometry():
    layer, (x, pos, clouds, _) = build_layer("curve-conv"), make_inputs()
    shared = build_layer("curve-conv").geometry(pos, clouds.batch)
    torch.testing.assert_close(layer(x, pos, clouds, shared), layer(x, pos, clouds))
    with pytest.raises(ValueError, match="geometry is of 25 points"):
        layer(x[:9], pos[:9], None, shared)
    with pytest.raises(ValueError, match="geometry is for k=4"):
        CurveConv(WIDTH, 12, K + 1).double()(x, pos, clouds, shared)


@pytest.mark.parametrize("training", [False, True])
@fused_backends_with_slow_interpreter
def test_walk_of_one_step_matches_propagate(fused_backend, training):
    layer, data = (
        randomize_batch_norm(CurveGrouping(WIDTH, 3, 1)).train(training),
        make_inputs(dtype=torch.float32),
    )
    expected = compute_results("grouping", disable_fusion(layer), *data)
    actual = compute_results("grouping", layer, *data, fused_backend[1])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("prepare", [copy.deepcopy, disable_fusion])
def test_random_walk_follows_the_edges(prepare):
    x, _, clouds, table = make_inputs((9, 14))
    table = table.slice_ranks(1, K).where(torch.arange(23)[:, None] > 2)  # Rows 0 to 2 are dead ends.
    layer = prepare(CurveGrouping(WIDTH, 9, 6, "random").double())
    curves = layer(x, table, clouds)
    steps = set(
        zip(curves.path[..., 1:].flatten().tolist(), curves.path[..., :-1].flatten().tolist(), strict=True)
    )
    assert steps <= {*map(tuple, table.edge_index().t().tolist()), (0, 0), (1, 1), (2, 2)} and len(steps) > 25
    torch.testing.assert_close(curves.features, layer.apply_gate(x)[0][curves.path[..., 1:]])


@every_layer
def test_copies_pickles_and_resets(name):
    layer, data, call = build_layer(name), make_inputs(), LAYERS[name][1]
    call(layer, *data).sum()  # A training call must leave no graph on the module.
    expected = call(layer.eval(), *data)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(call(clone, *data), expected)
    before = copy.deepcopy(layer.state_dict())
    layer.reset_parameters()
    assert not any(torch.equal(value, before[key]) for key, value in layer.named_parameters())
    assert repr(layer).startswith(type(layer).__name__ + "(") and "\n" not in repr(layer)


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, data = build_layer(name, torch.float32).eval(), make_inputs(dtype=torch.float32)
    exact = compute_results(name, layer, *data, device)["out"]
    with torch.autocast(device, dtype):
        rounded, trained = (
            compute_results(name, layer, *data, device),
            compute_results(name, layer.train(), *data, device),
        )
    assert (rounded["out"] - exact).abs().median() < 0.02
    assert all(value.isfinite().all() for value in trained.values())


@every_layer
def test_sync_batch_norm_matches_in_one_process(name):
    layer, data = build_layer(name), make_inputs()
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer))
    torch.testing.assert_close(compute_results(name, converted, *data), compute_results(name, layer, *data))


@pytest.mark.parametrize("name", ["lpfa", "stem", "error-minimizing", "aggregation", "propagation"])
def test_gradients_match_finite_differences(name):
    layer, (x, pos, clouds, table) = build_layer(name), make_inputs((6, 3))
    leaves = (x.requires_grad_(), pos.requires_grad_())
    assert torch.autograd.gradcheck(
        lambda *args: call_layer(name, layer, *args, clouds, table), leaves, fast_mode=True
    )


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        # The first two contain most of the other layers.
        pytest.param(
            name, sizes, marks=[] if name in ("curve-conv", "adpg-conv") and len(sizes) > 1 else [slow]
        )
        for name in LAYERS
        for sizes in [(20,), (9, 2, 14)]
    ],
    ids=str,
)
def test_compiles_as_one_graph(name, sizes):
    assert_compiles(name, build_layer(name).train(name != "pool"), sizes, *make_inputs(sizes))


@slow
@pytest.mark.parametrize("name", ["lpfa", "error-minimizing", "grouping"])
def test_training_on_an_edge_index_compiles_as_one_graph(name):
    assert_compiles(name, build_layer(name), (20,), *make_inputs((20,))[:3], make_hub_graph(20))


@slow
def test_triton_ops_compile_as_one_graph(triton_device):
    data = [value.to(triton_device) for value in make_inputs((9, 2), torch.float32)]
    assert_compiles("curve-conv", build_layer("curve-conv", torch.float32).to(triton_device), (9, 2), *data)


def assert_compiles(name, layer, sizes, x, pos, clouds, table):
    torch.compiler.reset()
    batch = None if len(sizes) == 1 and name != "aggregation" else clouds
    clone, x = copy.deepcopy(layer), x.requires_grad_()
    compiled = torch.compile(clone, fullgraph=True, backend="aot_eager")
    outs = [call_layer(name, module, x, pos, batch, table) for module in (compiled, layer)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*[torch.autograd.grad(out.square().sum(), x) for out in outs])
    torch.testing.assert_close(clone.state_dict(), layer.state_dict())


@pytest.mark.parametrize("name", ["adpg-conv", "curve-conv", "pool"])
@settings(max_examples=6)
@given(clouds=draw_edge_case_clouds(K))
@backends_with_slow_interpreter
def test_output_is_batch_independent(backend, name, clouds):
    (pos, sizes), device = clouds, backend[1]
    dtype = torch.float32 if backend[0] == "triton" else torch.float64
    pos, x = pos.to(device, dtype), (pos @ torch.randn(3, WIDTH)).sin().to(device, dtype)
    layer = build_layer(name, dtype).eval().to(device)

    def call(rows, batch):
        return (
            layer(x[rows], batch)
            if name == "adpg-conv"
            else call_layer(name, layer, x[rows], pos[rows], batch, None)
        )

    batched = call(slice(None), Clouds.from_sizes(sizes, device))
    separate = torch.cat([call(slice(*span), None) for span in get_row_ranges(sizes)])
    torch.testing.assert_close(
        batched, separate, **({"atol": 1e-2, "rtol": 1e-3} if dtype == torch.float32 else {})
    )
    assert call(slice(None), Clouds.from_sizes(sizes, device)).isfinite().all()
    layer.train()
    assert call(slice(None), Clouds.from_sizes(sizes, device)).isfinite().all()
