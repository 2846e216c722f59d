"""The k-d tree and the brute-force search of the numba backend, each forced on small clouds."""

import brute_force
import numpy as np
import pytest
import torch
from brute_force import make_grid_points

from pyg_dense import Clouds
from pyg_dense.ops.kernel_utils.numba_kdtree import build_tree
from pyg_dense.ops.search import numba_kernels, search_knn, search_self_knn

DISTRIBUTIONS = {
    "uniform": lambda x: x,
    "sorted": lambda x: x[x[:, 0].argsort()],
    "duplicates": lambda x: x[torch.randint(5, (len(x),))],
    "one_location": lambda x: x * 0,
    "lattice": lambda x: (x * 2).round(),
    "surface": lambda x: (x[:, :2] @ torch.randn(2, x.size(1))).sin(),
    "far_from_origin": lambda x: x + 1e5,
    "outliers": lambda x: x * torch.where(torch.rand(len(x), 1) < 0.01, 1e12, 1),
    "distant_clusters": lambda x: x + 1e6 * torch.randint(2, (len(x), 1)),
    "many_scales": lambda x: x * (20 * torch.randn(len(x), 1)).exp(),
    "underflow": lambda x: x * 1e-23,
    "overflow": lambda x: x * 3e38,
}


@pytest.fixture
def use_tree(monkeypatch):
    return lambda value: monkeypatch.setattr(
        numba_kernels, "_is_tree_faster", lambda n, m, *_: value and n > 32
    )


def search(x, sizes, y, query_sizes, k):
    sources = Clouds.from_sizes(sizes)
    return search_self_knn(x, sources, k), search_knn(x, sources, y, Clouds.from_sizes(query_sizes), k)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("width", "k"), [(2, 1), (3, 16), (3, 100), (7, 5), (40, 30)])
def test_tree_equals_brute_force_bit_for_bit(use_tree, distribution, width, k):
    points = DISTRIBUTIONS[distribution](torch.randn(2700, width))
    x, y = points[:2400], points[2400:]
    results = []
    for value in (False, True):
        use_tree(value)
        results.append(search(x, [2049, 0, 20, 331], y, [200, 5, 5, 90], k))
    for expected, actual in zip(*results, strict=True):
        assert torch.equal(actual.index, expected.index)
        assert torch.equal(actual.distance, expected.distance)


@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(
    ("width", "k", "steps"), [(3, 1, 64), (3, 16, 2), (3, 100, 12), (20, 9, 2), (1, 800, 9)]
)
def test_search_matches_float64(use_tree, is_tree, width, k, steps):
    use_tree(is_tree)
    x, y = make_grid_points(600, width, steps), make_grid_points(50, width, steps + 3)
    self_table, table = search(x, [600], y, [50], k)
    assert torch.equal(self_table.marked_index, brute_force.knn(x, [600], x, [600], k, self_first=True)[0])
    assert torch.equal(table.marked_index, brute_force.knn(x, [600], y, [50], k)[0])


def test_outliers_and_distant_clusters_keep_the_leaves_small():
    points = torch.rand(8192, 3) + 1e4 * torch.randint(3, (8192, 1))
    points[0] = 1e9
    boxes = build_tree(points.numpy(), points.numpy()).boxes[128:]
    assert np.mean(np.prod(boxes[:, 1].astype(float) - boxes[:, 0], 1) < 0.1) > 0.95


def test_duplicates_are_adjacent_and_in_row_order():
    """Search takes linear time on duplicates because it reuses results and prunes ties by row."""
    location = torch.randint(10, (20_000,))
    points = torch.rand(10, 3)[location].numpy()
    rows = build_tree(points, points).rows[:20_000]
    assert np.count_nonzero(np.diff(location[rows])) < 100
    assert all((np.diff(rows[location.numpy()[rows] == i]) > 0).all() for i in range(10))
