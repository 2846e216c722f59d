"""Brute-force float64 results of search and sampling, and generators of their inputs."""

from itertools import accumulate, pairwise

import torch
from hypothesis import strategies as st


def make_batch_vector(sizes, device="cpu"):
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device)


def get_row_ranges(sizes):
    return list(pairwise([0, *accumulate(sizes)]))


def compute_squared_distances(x, y):
    return (y.cpu().double()[:, None] - x.cpu().double()).square().sum(2)


def knn(x, sizes_x, y, sizes_y, k, self_first=False):
    """Rows and squared distances, with -1 and infinity where absent."""
    index, distance = torch.full((len(y), k), -1), torch.full((len(y), k), torch.inf, dtype=torch.float64)
    for (a, b), (c, d) in zip(get_row_ranges(sizes_x), get_row_ranges(sizes_y), strict=True):
        block = compute_squared_distances(x[a:b], y[c:d])
        values, order = (block.fill_diagonal_(-1) if self_first else block).sort(stable=True)
        index[c:d, : b - a], distance[c:d, : b - a] = order[:, :k] + a, values[:, :k].clamp(min=0)
    return index, distance


def fps(pos, sizes, counts):
    indices = []
    for (a, b), count in zip(get_row_ranges(sizes), counts, strict=True):
        min_distance, index = torch.full((b - a,), torch.inf, dtype=torch.float64), 0
        for _ in range(count):
            indices.append(a + index)
            min_distance = min_distance.minimum(compute_squared_distances(pos[a:b], pos[a + index][None])[0])
            min_distance[index] = -1
            index = int(min_distance.argmax())
    return torch.tensor(indices, dtype=torch.long)


def make_grid_points(count, width=3, steps=64):
    """Points whose distances are exact in float32, so that every backend must give the float64 order."""
    return torch.randint(steps, (count, width)).float()


@st.composite
def draw_edge_case_clouds(draw, k, width=3, min_size=0):
    """Points and sizes around ``k``, with duplicates or without, near the origin or far from it."""
    options = [size for size in (0, 1, k - 1, k, k + 1, 2 * k + 3) if size >= min_size]
    sizes = draw(st.lists(st.sampled_from(options), min_size=1, max_size=3))
    torch.manual_seed(draw(st.integers(0, 1000)))
    return make_grid_points(sum(sizes), width, draw(st.sampled_from([2, 64]))) + draw(
        st.sampled_from([0, 4096])
    ), sizes
