import brute_force
import pytest
import torch
from brute_force import draw_edge_case_clouds, make_grid_points
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from pyg_dense import Clouds, set_backend
from pyg_dense.ops.sample import sample_farthest_points
from pyg_dense.ops.search import query_ball, search_knn, search_self_knn


def assert_matches_brute_force(backend, x, sizes_x, k, y=None, sizes_y=None):
    name, device = backend
    sources = Clouds.from_sizes(sizes_x, device)
    if y is None:
        table = search_self_knn(x.to(device), sources, k)
        index, distance = brute_force.knn(x, sizes_x, x, sizes_x, k, self_first=True)
    else:
        table = search_knn(x.to(device), sources, y.to(device), Clouds.from_sizes(sizes_y, device), k)
        index, distance = brute_force.knn(x, sizes_x, y, sizes_y, k)
    torch.testing.assert_close(table.distance.cpu().double(), distance, rtol=1e-6, atol=0)
    if name != "torch_cluster":  # Its tie-breaking differs.
        assert torch.equal(table.marked_index.cpu(), index)


@given(st.data(), st.sampled_from([1, 4]), st.sampled_from([1, 2, 3, 7]))
def test_self_search_on_edge_case_clouds(backend, data, k, width):
    assert_matches_brute_force(backend, *data.draw(draw_edge_case_clouds(k, width)), k)


@given(draw_edge_case_clouds(4), st.data())
def test_bipartite_search_on_edge_case_clouds(backend, clouds, data):
    x, sizes = clouds
    queries = [data.draw(st.integers(0, 3)) for _ in sizes]
    assert_matches_brute_force(backend, x, sizes, 4, make_grid_points(sum(queries)), queries)


@pytest.mark.parametrize(
    ("width", "k", "steps"),
    [
        (3, 21, 64),
        (3, 100, 2),
        (64, 20, 2),
        *[  # In Triton's interpreter, they take 15 s together.
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(3, 21, 2), (3, 100, 64), (64, 20, 64), (130, 100, 2), (130, 100, 64)]
        ],
    ],
)
def test_clouds_of_many_blocks(backend, width, k, steps):
    assert_matches_brute_force(
        backend,
        make_grid_points(1977, width, steps),
        [1300, 0, 77, 600],
        k,
        make_grid_points(7, width, steps),
        [3, 1, 1, 2],
    )


@pytest.mark.parametrize(("width", "k"), [(1, 1), (3, 3), (2, 4)])
def test_small_k_with_many_queries(backend, width, k):
    x, y = make_grid_points(24, width, steps=3), make_grid_points(300, width, steps=3)
    assert_matches_brute_force(backend, x, [13, 0, 2, 9], k, y, [150, 5, 15, 130])
    assert_matches_brute_force(backend, y, [5, 2, 0, 8] * 20, k)


def test_small_k_keeps_sources_at_infinite_distance(fused_backend):
    x, y = torch.tensor([[3e38], [0.0], [-3e38]]), torch.zeros(50, 1)
    sources, queries = (Clouds.from_sizes([size], fused_backend[1]) for size in (3, 50))
    table = search_knn(x.to(fused_backend[1]), sources, y.to(fused_backend[1]), queries, 3)
    assert table.index.tolist() == [[1, 0, 2]] * 50


@pytest.mark.parametrize("k", [160, 450])
def test_k_has_no_limit(backend, k):
    if backend == ("torch_cluster", torch.device("cuda")):
        with pytest.raises(ValueError, match="at most 100"):
            assert_matches_brute_force(backend, make_grid_points(500), [500], k)
    else:
        assert_matches_brute_force(backend, make_grid_points(500), [500], k, make_grid_points(2), [2])


@pytest.mark.parametrize(
    "shape", ["volume", pytest.param("duplicates", marks=pytest.mark.slow), "line", "outlier"]
)
def test_triton_prunes_large_clouds_exactly(triton_device, shape):
    x = make_grid_points(34_100, steps=3 if shape == "duplicates" else 200)
    if shape == "line":
        x[:, 1:] = 0
    if shape == "outlier":
        x[7] = 2.0**40
    count = 4 if triton_device.type == "cpu" else 300  # The interpreter is slow.
    assert_matches_brute_force(
        ("triton", triton_device), x, [100, 34_000], 5, torch.cat([x[:1], x[-count:] + 1]), [1, count]
    )


def test_self_is_first_neighbor_in_pruned_search(fused_backend, monkeypatch):
    if fused_backend[0] == "triton":
        monkeypatch.setattr("pyg_dense.ops.search.triton_kernels.TILED_FROM", 8)
    sizes = [5, 0, 12] if fused_backend[0] == "triton" else [5, 0, 1200]
    assert_matches_brute_force(fused_backend, make_grid_points(sum(sizes), steps=2), sizes, 3)


def test_wide_search_in_several_buffers(fused_backend, monkeypatch):
    if fused_backend[0] == "triton":
        monkeypatch.setattr("pyg_dense.ops.search.triton_kernels.feature_distances.BUFFER", 64 * 7)
    assert_matches_brute_force(fused_backend, make_grid_points(20, 5), [9, 11], 3)


@pytest.mark.parametrize("max_blocks", [4, 64])
@pytest.mark.parametrize("query_sizes", [None, [2, 5, 0, 200, 70, 1]])
def test_feature_distances_cover_every_pair(triton_device, monkeypatch, max_blocks, query_sizes):
    from pyg_dense.ops.search.triton_kernels import feature_distances

    monkeypatch.setattr(feature_distances, "BUFFER", max_blocks * 64**2)
    sources = Clouds.from_sizes([3, 0, 65, 130, 256, 1], triton_device)
    x = make_grid_points(sources.num_points, 5).to(triton_device)
    queries = sources if query_sizes is None else sources.resized(query_sizes)
    y = x if query_sizes is None else x[: queries.num_points] + 1
    covered_rows, source_clouds = [], x.split(sources.sizes)
    for rows, distances in feature_distances.compute_distances(x, y, sources, queries):
        covered_rows += rows
        for row, actual in zip(rows, distances, strict=True):
            expected = (source_clouds[queries.batch[row]] - y[row]).square().sum(1)
            assert torch.equal(actual[: len(expected)], expected)
        distances.fill_(torch.nan)
    assert covered_rows == list(range(len(y)))


@pytest.mark.parametrize("width", [3, 64])
def test_real_valued_points_far_from_the_origin(backend, width):
    x = torch.randn(400, width) + 1000
    assert_matches_brute_force(backend, x, [400], 20, x[:6] + 0.1, [6])


def test_float64_stays_float64(backend):
    x = torch.tensor([[1.0], [1 + 3e-12], [1 + 1e-12]], dtype=torch.float64, device=backend[1])
    table = search_self_knn(x, Clouds.from_sizes([3], backend[1]), 3)
    assert table.distance.dtype == torch.float64
    assert table.index[0].tolist() == [0, 2, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("width", [3, 8])
def test_non_finite_values_give_indices_within_the_cloud(fused_backend, value, width):
    x, clouds = torch.randn(12, width), Clouds.from_sizes([6, 6], fused_backend[1])
    x[1], x[2] = value, -value
    table = search_self_knn(x.to(fused_backend[1]), clouds, 6)
    assert torch.equal(table.index.sort().values, clouds.batch[:, None] * 6 + clouds.rank[:6])


def test_query_ball_keeps_the_lowest_indices(backend):
    device, x, y = backend[1], make_grid_points(340, steps=16), make_grid_points(6, steps=16)
    sources, queries = Clouds.from_sizes([300, 40], device), Clouds.from_sizes([4, 2], device)
    table = query_ball(x.to(device), sources, y.to(device), queries, 3.0, 6)
    inside = (brute_force.compute_squared_distances(x, y) <= 9) & (
        queries.batch[:, None] == sources.batch
    ).cpu()
    expected = [[*row.nonzero()[:, 0].tolist(), *[-1] * 6][:6] for row in inside]
    assert table.marked_index.tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.int16, 0), (torch.int32, 2**30), (torch.int64, 2**60)], ids=str
)
def test_integer_coordinates_are_searched_exactly(backend, dtype, offset):
    x, device = make_grid_points(60, steps=20_000).long(), backend[1]
    x[1], x[2] = x[0] + torch.tensor([9000, 1, 0]), x[0] + torch.tensor([9000, 0, 0])  # A tie in float32.
    sources, queries = Clouds.from_sizes([60], device), Clouds.from_sizes([9], device)
    points = (x + offset).to(device, dtype)
    index, distance = brute_force.knn(x, [60], x, [60], 60)
    for table in (search_self_knn(points, sources, 60), search_knn(points, sources, points[:9], queries, 60)):
        assert torch.equal(table.index.cpu(), index[: len(table.index)])
        torch.testing.assert_close(table.distance.cpu(), distance[: len(table.index)], rtol=0, atol=0)


def test_integer_sources_with_float_queries():
    x, y = (
        torch.tensor([[2**30], [2**30 + 1], [2**30 + 2]]),
        torch.tensor([[2**30 + 1.75]], dtype=torch.float64),
    )
    assert search_knn(x, Clouds.from_sizes([3]), y, Clouds.from_sizes([1]), 3).index.tolist() == [[2, 1, 0]]


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 3), (torch.float32, 8), (torch.int32, 3)], ids=str
)
def test_search_and_sampling_need_no_float64_on_mps(monkeypatch, dtype, width):
    class RejectFloat64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    x, clouds, samples = make_grid_points(30, width), Clouds.from_sizes([10, 20]), Clouds.from_sizes([2, 3])
    expected, x = brute_force.knn(x, [10, 20], x, [10, 20], 4, self_first=True)[0], x.to(dtype)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    with set_backend("torch"), RejectFloat64():
        assert torch.equal(search_self_knn(x, clouds, 4).index, expected)
        assert query_ball(x, clouds, x, clouds, 3.0, 4).mask[:, 0].all()
        for start in ("random", "outermost"):
            assert sample_farthest_points(x, clouds, samples, start).unique().numel() == 5


def test_unknown_backend_is_rejected():
    with pytest.raises(ValueError, match="choose from auto, triton"):
        set_backend("cuda")
