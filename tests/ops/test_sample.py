import brute_force
import pytest
import torch
from brute_force import draw_edge_case_clouds, make_grid_points
from hypothesis import given
from hypothesis import strategies as st

from pyg_dense import Clouds
from pyg_dense.ops.sample import sample_farthest_points


def sample_indices(device, pos, sizes, counts, start="first"):
    layouts = [Clouds.from_sizes(numbers, device) for numbers in (sizes, counts)]
    return sample_farthest_points(pos.to(device), *layouts, start).cpu()


@given(st.data(), st.sampled_from([1, 3, 5]))
def test_edge_case_clouds(backend, data, width):
    pos, sizes = data.draw(draw_edge_case_clouds(6, width))
    counts = [data.draw(st.integers(0, size)) for size in sizes]
    if backend[0] == "torch_cluster":  # It repeats a point among duplicates, and its tie-breaking differs.
        pos = pos.double() + torch.rand(pos.shape)
    assert torch.equal(sample_indices(backend[1], pos, sizes, counts), brute_force.fps(pos, sizes, counts))


def test_every_size_class_in_one_batch(backend):
    sizes, counts = [512, 513, 2048, 0, 2049, 5000, 16384, 16385], [5, 6, 7, 0, 4, 5, 3, 9]
    pos = torch.rand(sum(sizes), 3)
    assert torch.equal(sample_indices(backend[1], pos, sizes, counts), brute_force.fps(pos, sizes, counts))


@pytest.mark.parametrize("steps", [3, 200])
def test_large_clouds_are_pruned_exactly(fused_backend, steps, monkeypatch):
    sizes, counts = [10, 17_000], [10, 1100]
    if fused_backend[0] == "numba":
        sizes, counts = [10, 2300], [10, 300]
    elif fused_backend[1].type == "cpu":  # The interpreter is slow.
        monkeypatch.setattr("pyg_dense.ops.sample.triton_kernels.MEDIUM", 2048)
        sizes, counts = [10, 2300], [10, 35]
    pos = make_grid_points(sum(sizes), steps=steps)
    assert torch.equal(
        sample_indices(fused_backend[1], pos, sizes, counts), brute_force.fps(pos, sizes, counts)
    )


@pytest.mark.parametrize(("size", "count", "steps"), [(2049, 2049, 6), (20_000, 130, 500), (40_000, 130, 4)])
def test_numba_tree_with_many_and_few_samples(size, count, steps):
    pos = make_grid_points(size, steps=steps)
    assert torch.equal(sample_indices("cpu", pos, [size], [count]), brute_force.fps(pos, [size], [count]))


def test_integer_coordinates_are_sampled_exactly(backend):
    pos = (make_grid_points(40) + torch.arange(40)[:, None] * 64).long()
    assert torch.equal(sample_indices(backend[1], pos + 2**40, [40], [9]), brute_force.fps(pos, [40], [9]))


def test_outermost_start_ignores_point_order(backend):
    pos, order = torch.randn(50, 3), torch.randperm(50)
    original, shuffled = (
        sample_indices(backend[1], points, [50], [9], "outermost") for points in (pos, pos[order])
    )
    assert original[0] == (pos - pos.mean(0)).norm(dim=1).argmax()
    assert torch.equal(order[shuffled], original)


def test_random_start_follows_the_torch_seed(backend):
    pos = torch.randn(200, 3)
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(sample_indices(backend[1], pos, [100, 100], [3, 3], "random").tolist())
    assert results[0] == results[1] != results[2]


def test_unchecked_nan_still_gives_distinct_rows(fused_backend):
    pos = torch.randn(9, 3)
    pos[2], pos[3], pos[4] = torch.nan, torch.inf, -torch.inf
    assert sorted(sample_indices(fused_backend[1], pos, [9], [9], "outermost").tolist()) == list(range(9))


def test_more_samples_than_points_are_rejected():
    with pytest.raises(ValueError, match="cannot sample"):
        sample_indices("cpu", torch.rand(3, 3), [3], [4])
