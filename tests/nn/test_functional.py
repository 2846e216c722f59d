import inspect

import brute_force
import pytest
import torch
import torch_geometric.nn
from brute_force import draw_edge_case_clouds, make_batch_vector
from hypothesis import given

from pyg_dense import nn
from pyg_dense.ops import search


@pytest.mark.parametrize("name", ["knn", "knn_graph", "fps", "radius", "radius_graph", "knn_interpolate"])
def test_signatures_match_pyg(name):
    actual, expected = (
        inspect.signature(getattr(module, name)).parameters for module in (nn, torch_geometric.nn)
    )
    shared = [(p.name, p.default) for p in actual.values() if p.name != "ptr"]
    assert shared == [(p.name, p.default) for p in expected.values()]


def test_layouts_match_pyg(backend):
    x, y = (torch.tensor(values, device=backend[1]) for values in ([0.0, 1, 3, 7], [2.9, 6]))
    assert nn.knn(x, y, 2).tolist() == [[0, 0, 1, 1], [2, 1, 3, 2]]
    assert nn.radius(x, y, 2).tolist() == [[0, 0, 1], [2, 1, 3]]
    assert nn.knn_graph(x, 1).tolist() == [[1, 0, 1, 2], [0, 1, 2, 3]]
    assert nn.knn_graph(x, 1, flow="target_to_source").tolist() == [[0, 1, 2, 3], [1, 0, 1, 2]]
    assert nn.radius_graph(x, 1.5).tolist() == [[1, 0], [0, 1]]
    assert nn.radius_graph(x, 1.5, loop=True, flow="target_to_source")[1].tolist() == [0, 1, 1, 0, 2, 3]
    assert nn.fps(x, ratio=0.75, random_start=False).tolist() == [0, 3, 2]


def test_cosine_search_ranks_by_angle(backend):
    x = torch.randn(12, 5) * torch.rand(12, 1) * 100
    cosine = torch.cosine_similarity(x[:, None], x, dim=2)
    x = x.to(backend[1])
    assert torch.equal(nn.knn(x, x[:4], 3, cosine=True)[1].cpu(), cosine[:4].topk(3).indices.flatten())
    assert torch.equal(nn.knn_graph(x, 2, cosine=True)[0].cpu(), cosine.topk(3).indices[:, 1:].flatten())


def test_large_max_num_neighbors_returns_all_edges():
    x = torch.rand(400, 3)
    edges = nn.radius_graph(x, 0.7, loop=True, max_num_neighbors=10**9)
    assert edges.size(1) == (brute_force.compute_squared_distances(x, x) <= 0.49).sum()


def search_radius_reference(x, y, batch_x, batch_y, r, limit, loop=None):
    """`[query, source]` pairs by query, then distance, then source."""
    distance = brute_force.compute_squared_distances(x, y).masked_fill(batch_y[:, None] != batch_x, torch.inf)
    if loop is not None:
        distance.fill_diagonal_(-1 if loop else torch.inf)
    distance, source = (part[:, :limit] for part in distance.sort(stable=True))
    is_inside = distance <= r * r
    return torch.stack([is_inside.nonzero()[:, 0], source[is_inside]])


@pytest.mark.parametrize("limit", [31, 32, 33, 128, 149, 10**9])
def test_radius_is_exact_for_uneven_degrees(limit):
    x, batch = brute_force.make_grid_points(500, steps=16), make_batch_vector([40, 0, 300, 160])
    x[100:250], x[400:440] = x[100], x[400]
    for loop in (True, False):
        expected = search_radius_reference(x, x, batch, batch, 4, limit, loop)
        assert torch.equal(nn.radius_graph(x, 4, batch, loop, limit), expected.flip(0))
        assert torch.equal(nn.radius_graph(x, 4, batch, loop, limit, "target_to_source"), expected)
    expected = search_radius_reference(x, x[::3], batch, batch[::3], 4, limit)
    assert torch.equal(nn.radius(x, x[::3], 4, batch, batch[::3], limit), expected)


def test_radius_search_size_follows_edge_count(monkeypatch):
    table_sizes = []

    def record_size(table, r):
        table_sizes.append(table.index.numel())
        return search.filter_by_radius(table, r)

    monkeypatch.setattr("pyg_dense.nn.functional.filter_by_radius", record_size)
    x = torch.rand(1000, 3)
    x[:200] = x[0]
    edge_count = nn.radius_graph(x, 0.05, max_num_neighbors=10**9).size(1)
    assert edge_count > 200 * 199 and sum(table_sizes) < 32 * len(x) + 6 * edge_count


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_large_integer_coordinates_are_exact(dtype):
    local, features = brute_force.make_grid_points(200), torch.rand(200, 2)
    shifted = local.to(dtype) + 2**30 + 1
    for function in (
        lambda pos: nn.knn_graph(pos, 5),
        lambda pos: nn.knn(pos[50:], pos[:50], 5),
        lambda pos: nn.radius_graph(pos, 30, max_num_neighbors=200),
        lambda pos: nn.radius(pos[50:], pos[:50], 9),
        lambda pos: nn.fps(pos, random_start=False),
        lambda pos: nn.knn_interpolate(features[50:], pos[50:], pos[:50]),
    ):
        torch.testing.assert_close(function(shifted), function(local))


def test_knn_interpolate_keeps_constant_uint8_colors():
    color = torch.full((20, 3), 200, dtype=torch.uint8)
    actual = nn.knn_interpolate(color, torch.rand(20, 3), torch.rand(50, 3))
    torch.testing.assert_close(actual.float(), torch.full((50, 3), 200.0))


@pytest.mark.parametrize("convert", [list, torch.tensor, lambda ptr: torch.tensor(ptr).int()])
def test_fps_ptr_matches_batch(convert):
    x = torch.rand(40, 3)
    expected = nn.fps(x, make_batch_vector([10, 0, 30]), random_start=False)
    assert torch.equal(nn.fps(x, random_start=False, ptr=convert([0, 10, 10, 40])), expected)


def test_fps_accepts_ratio_per_cloud(backend):
    batch = make_batch_vector([10, 30], backend[1])
    rows = nn.fps(torch.rand(40, 3, device=backend[1]), batch, torch.tensor([0.3, 0.1]))
    assert batch[rows].tolist() == [0, 0, 0, 1, 1, 1]


def test_knn_interpolate_matches_reference_with_gradient(backend):
    sizes_x, sizes_y, device = [2, 9], [3, 4], backend[1]
    x, pos_x, pos_y = torch.randn(11, 4, requires_grad=True), torch.rand(11, 3), torch.rand(7, 3)
    index, distance = brute_force.knn(pos_x, sizes_x, pos_y, sizes_y, 3)
    weight = (1 / distance).float()[..., None]
    expected = (x[index] * weight).sum(1) / weight.sum(1)
    inputs = [t.to(device) for t in (x, pos_x, pos_y, make_batch_vector(sizes_x), make_batch_vector(sizes_y))]
    actual = nn.knn_interpolate(*inputs).cpu()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*[torch.autograd.grad(out.square().sum(), x) for out in (actual, expected)])


@given(draw_edge_case_clouds(3))
def test_edges_do_not_cross_clouds(clouds):
    pos, batch = clouds[0], make_batch_vector(clouds[1])
    source, target = edges = nn.knn_graph(pos, 3, batch)
    assert torch.equal(batch[source], batch[target]) and (source != target).all()
    assert len(set(map(tuple, edges.t().tolist()))) == sum(n * min(3, n - 1) for n in clouds[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.knn_graph(x, 0), "'k' must be positive"),
        (lambda x: nn.knn_graph(x, 2, flow="up"), "'flow'"),
        (lambda x: nn.knn(x, x[:, :2], 2), "3 channels"),
        (lambda x: nn.knn(x, x, 2, make_batch_vector([2, 2])), "both"),
        (lambda x: nn.knn_graph(x, 2, make_batch_vector([3])), "covers 3 points"),
        (lambda x: nn.fps(x, ratio=1.5), "'ratio'"),
        (lambda x: nn.fps(x, ptr=[0, 3]), "'ptr' ends at 3"),
        (lambda x: nn.fps(x, ptr=[1, 4]), "starts at 0"),
        (lambda x: nn.fps(x, ptr=[0, 5, 4]), "non-negative"),
        (lambda x: nn.fps(x, ptr=[0.0, 4.0]), "integers"),
        (lambda x: nn.fps(x / 0, ptr=[0, 4]), "NaN or infinity"),
        (lambda x: nn.radius_graph(x, -1), "negative"),
        (lambda x: nn.radius_graph(x, 1, max_num_neighbors=0), "'max_num_neighbors'"),
        (
            lambda x: nn.knn_interpolate(x, x, x, make_batch_vector([4]), make_batch_vector([2, 2])),
            "cloud 1 has no points",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(4, 3))
