"""Inputs on which point-cloud tools commonly fail. Those of transforms and data are with their tests."""

import subprocess
import sys

import brute_force
import pytest
import torch
from brute_force import make_batch_vector
from markers import backends_with_slow_interpreter
from small_models import MODELS

from benchmarks.measure import measure_peak_bytes
from pyg_dense import nn


@pytest.fixture
def device(backend):
    return backend[1]


@pytest.fixture
def exact_device(backend):
    if backend[0] == "torch_cluster":
        pytest.skip("torch-cluster breaks ties in its own way")
    return backend[1]


def test_layers_import_no_optional_dependency():
    code = """
import sys
sys.modules.update(dict.fromkeys(["pyg_lib", "torch_cluster", "torch_scatter", "triton"]))
import torch
from pyg_dense import nn
assert not {"lightning_fabric", "matplotlib", "trimesh", "typer", "safetensors"} & set(sys.modules)
assert not [name for name in sys.modules if name.startswith("pyg_dense") and "_kernels" in name]
pos = torch.rand(50, 3)
nn.CurveConv(8, 8)(nn.ADPGConv(3, 8)(pos), pos).sum().backward()
print(len(nn.fps(pos)), nn.radius_graph(pos, 9.0).size(1))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["25", "1600"]


@backends_with_slow_interpreter
def test_axes_of_size_one_are_kept(device):
    x, pos = torch.randn(2, 12, 3, device=device)
    grouping = nn.CurveGrouping(3, 1, 1).eval().to(device)
    single = grouping(x[:7], nn.knn_graph(pos[:7], 1))
    assert single.features.shape == (1, 1, 1, 3) and single.path.shape == (1, 1, 2)
    for layer, args in ((nn.CurveConv(3, 4, 1, 1, 1), (x, pos)), (nn.ADPGConv(3, 1, 1, 1), (x,))):
        layer = layer.eval().to(device)
        torch.testing.assert_close(
            layer(*[a[:7] for a in args]), layer(*args, make_batch_vector([7, 5], device))[:7]
        )


@pytest.mark.parametrize("model_class", [nn.CurveNetSegmenter, nn.DRNetSegmenter])
@pytest.mark.slow
def test_ragged_batch_with_extreme_sizes(model_class):
    model, pos = model_class(4).eval(), torch.rand(5538, 3)
    with torch.no_grad():
        out = model(pos, make_batch_vector([1, 37, 500, 5000]))
        torch.testing.assert_close(out[1:38], model(pos[1:38]))
    assert out.shape == (5538, 4)


def test_160_candidates(backend, exact_device):
    if backend == ("triton", torch.device("cpu")):
        pytest.skip("too slow in Triton's interpreter; tests/ops has single queries of this size")
    x = brute_force.make_grid_points(300)
    table = nn.ADPG(32, dilation=5)(x.to(exact_device))
    assert torch.equal(table.index.cpu(), brute_force.knn(x, [300], x, [300], 160, True)[0][:, ::5])


def test_duplicate_points_have_distinct_neighbors(device):
    source = nn.knn_graph(torch.ones(8, 3, device=device), 3)[0].view(8, 3)
    assert all(len(set(row) - {target}) == 3 for target, row in enumerate(source.tolist()))


def test_samples_of_duplicates_are_distinct(exact_device):
    assert len(nn.fps(torch.rand(4, 3, device=exact_device).repeat(2, 1), ratio=6 / 8).unique()) == 6


@backends_with_slow_interpreter
def test_ties_go_to_the_lower_index(exact_device):
    x = torch.cartesian_prod(*[torch.arange(4.0)] * 3)
    expected = brute_force.knn(x, [64], x, [64], 5, True)[0][:, 1:]
    assert torch.equal(nn.knn_graph(x.to(exact_device), 4)[0].cpu(), expected.flatten())


@pytest.mark.parametrize(("count", "size"), [(100, 732), (7, 25), (15, 29), (1, 49)])
def test_fps_ratio_gives_the_exact_count(device, count, size):
    pos = torch.rand(size, 3, device=device)
    assert len(nn.fps(pos, ratio=count / size)) == len(nn.fps(pos, ratio=torch.tensor(count / size))) == count


def test_truncated_radius_keeps_the_nearest(device):
    x = torch.tensor([[0.9], [0.8], [0.1], [0.2]], device=device)
    assert nn.radius(x, x[:1] * 0, 1, max_num_neighbors=2)[1].tolist() == [2, 3]


@pytest.mark.parametrize("sampling", ["geometric", "index"])
@backends_with_slow_interpreter
def test_empty_ball_keeps_its_center(device, sampling):
    pos = torch.rand(30, 3, device=device) * 1000
    x, centers, _ = nn.BallMaxPool(8, 0.05, 4, sampling)(pos, pos)
    assert torch.equal(x, centers)


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1, 1000), (1e11, 0)])
@backends_with_slow_interpreter
def test_large_coordinates(device, scale, shift):
    x = torch.rand(24, 3) * scale + shift
    expected = brute_force.knn(x, [24], x, [24], 4, True)[0]
    assert torch.equal(nn.knn_graph(x.to(device), 4, loop=True)[0].cpu(), expected.flatten())


@pytest.mark.parametrize("width", [3, 16])
@backends_with_slow_interpreter
def test_autocast_does_not_change_neighbours(device, width):
    x = torch.rand(24, width, device=device) + 5
    with torch.autocast(device.type, torch.bfloat16):
        edges = nn.knn_graph(x, 4)
    assert torch.equal(edges, nn.knn_graph(x, 4))


def test_unsorted_batch_is_refused():
    pos, batch = torch.rand(4, 3), torch.tensor([0, 1, 0, 1])
    for call in (nn.fps, nn.ADPGConv(3, 4), MODELS["curvenet-classifier"]()):
        with pytest.raises(ValueError, match="must be sorted"):
            call(pos, batch)


@backends_with_slow_interpreter
def test_empty_clouds(device):
    pos, batch = torch.rand(10, 3, device=device), make_batch_vector([5, 0, 5, 0], device)
    source, target = nn.knn_graph(pos, 8, batch, batch_size=4)
    assert len(source) == 40 and torch.equal(batch[source], batch[target])
    assert batch[nn.fps(pos, batch, 0.4, batch_size=4)].tolist() == [0, 0, 2, 2]
    empty = pos[:0]
    for edges in (
        nn.knn_graph(empty, 3),
        nn.radius_graph(empty, 1),
        nn.knn(empty, pos, 3),
        nn.radius(pos, empty, 1),
    ):
        assert edges.shape == (2, 0)
    assert nn.fps(empty).shape == (0,)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_coordinate_error_names_the_cloud(device, value):
    pos, batch = torch.rand(10, 3, device=device), make_batch_vector([5, 5], device)
    pos[7, 1] = value
    for call in (
        nn.fps,
        nn.ADPG(),
        lambda p, b: nn.knn_graph(p, 2, b),
        lambda p, b: nn.CurveConv(3, 3)(p, p, b),
    ):
        with pytest.raises(ValueError, match="cloud 1 has NaN or infinity"):
            call(pos, batch)


def test_features_change_the_output_but_not_the_position_graph():
    encoder, pos = nn.CurveNetEncoder(in_channels=6).eval(), torch.rand(60, 3)
    first, second = (encoder(pos, x=torch.rand(60, 6))[0] for _ in range(2))
    assert torch.equal(first.graph.index, second.graph.index) and not torch.allclose(first.x, second.x)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: lambda pos, batch: nn.knn_graph(pos, 16, batch), id="search"),
        pytest.param(lambda: MODELS["curvenet-segmenter"]().eval(), id="model", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_ragged_batch_needs_no_padding_memory(build):
    function, pos = build(), torch.rand(53_100, 3)
    function(pos[:50_000], None)  # Loads the kernels.
    single = measure_peak_bytes(lambda: function(pos[:50_000], make_batch_vector([50_000])))
    assert measure_peak_bytes(lambda: function(pos, make_batch_vector([50_000, *[100] * 31]))) < 1.2 * single


def test_interpolated_uint8_colors_survive_a_cast_back():
    color = torch.full((20, 3), 200, dtype=torch.uint8)
    assert nn.knn_interpolate(color, torch.rand(20, 3), torch.rand(500, 3)).byte().eq(200).all()
