"""Height above the ground, which a progressive morphological filter (Zhang et al. 2003) estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.config.literals import Axis
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import promote_to_float32, require_positive
from pyg_dense.transforms.geometry import convert_up_axis, get_axis_index
from pyg_dense.transforms.outliers import search_nearest
from pyg_dense.transforms.storage import append_features
from pyg_dense.transforms.voxels import compute_group_argmin, group_by_cell

WINDOWS = (3, 9, 27, 81)

_MAX_RASTER_CELLS = 1 << 28
_NUM_GROUND_NEIGHBORS = 4
_NOISE_WINDOW = 9
_NUM_NOISE_NEIGHBORS = 48


@dataclass(eq=False)
class AddHeightAboveGround(BaseTransform):
    """Appends to ``x`` each point's height above the ground, one column for each of ``windows``.

    The ground of a window is what remains when objects narrower than ``window * cell_size`` are removed.
    It follows slopes, and isolated points below or above the scan do not move it.

    Args:
        cell_size: The side of a raster cell: about twice the point spacing.
        windows: Odd numbers of cells, in ascending order.
    """

    cell_size: float = 0.5
    windows: Sequence[int] = WINDOWS
    up: Axis = "z"

    def __post_init__(self) -> None:
        require_positive(cell_size=self.cell_size)
        get_axis_index(self.up)
        if not self.windows or any(w < 1 or w % 2 == 0 for w in self.windows):
            raise ValueError(f"'windows' must be positive odd numbers, not {self.windows}")

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        clouds.require_finite(data.pos, "'pos'")
        scaled = convert_up_axis(promote_to_float32(data.pos), self.up, "z") / self.cell_size
        heights = [
            compute_ground_heights((pos - pos.median(0).values.floor()).float(), self.windows)
            for pos in scaled.split(clouds.sizes)
            if len(pos)
        ]
        return append_features(data, torch.cat(heights) * self.cell_size, clouds)


def compute_ground_heights(pos: Tensor, windows: Sequence[int] = WINDOWS) -> Tensor:
    """``[N, len(windows)]`` for one cloud with z up. The unit of both is one raster cell."""
    seeds = _select_lowest_points(pos)
    raster, is_ground = _Raster(seeds, max(windows)), torch.ones_like(seeds[:, 0], dtype=torch.bool)
    horizontal, k = pos[:, :2].contiguous(), _NUM_GROUND_NEIGHBORS
    neighbors = torch.zeros(len(pos), k, dtype=torch.long, device=pos.device)
    stale_rows, height = torch.arange(len(pos), device=pos.device), pos[:, 2].clone()
    heights: list[Tensor] = []
    for window in windows:
        opening = raster.compute_window_max(-raster.compute_window_max(-seeds[:, 2], window), window)
        # The opening cuts more off a hilltop the wider its window is.
        is_ground &= seeds[:, 2] - opening <= max(0.5, window / 27)
        if heights:  # Only points that lost a neighbor have another ground height.
            stale_rows = (~is_ground[neighbors].all(1)).nonzero()[:, 0]
        if len(stale_rows):
            ground_rows = is_ground.nonzero()[:, 0]
            index, distance = search_nearest(seeds[ground_rows, :2], horizontal[stale_rows], k)
            weight = (1 / (distance.square() + 0.25)).masked_fill(index < 0, 0)
            neighbors[stale_rows] = index = ground_rows[index.clamp(min=0)]
            offset = pos[stale_rows, 2:] - seeds[:, 2][index]
            height[stale_rows] = (offset * weight).sum(1) / weight.sum(1)
        heights.append(height.clone())
    return torch.stack(heights, 1)


def _select_lowest_points(pos: Tensor) -> Tensor:
    """The lowest point of each cell that is not low noise. A cell with nothing else is left out."""
    cell, num_cells = group_by_cell(pos[:, :2].floor())
    level = pos[:, 2].clone()
    for is_last in (False, False, True):  # Noise can hide other noise.
        rows = compute_group_argmin(level, cell, num_cells)
        rows = rows[level[rows].isfinite()]
        if is_last or len(rows) <= _NUM_NOISE_NEIGHBORS:
            break
        seeds = pos[rows]
        window_min = -_Raster(seeds, _NOISE_WINDOW).compute_window_max(-seeds[:, 2], _NOISE_WINDOW)
        minima = (seeds[:, 2] == window_min).nonzero()[:, 0]
        index, distance = search_nearest(seeds[:, :2], seeds[minima, :2], _NUM_NOISE_NEIGHBORS)
        # Neighbors that a slope of 1 in 2 could connect to it, itself included.
        support_count = (seeds[:, 2][index] - seeds[minima, 2:] <= 1 + distance / 2).sum(1)
        level[rows[minima[support_count <= 2]]] = torch.inf
    return pos[rows]


class _Raster:
    """The cells of points that have one each. Gaps are shortened to ``max_window`` cells."""

    def __init__(self, pos: Tensor, max_window: int) -> None:
        indices = []
        for column in pos[:, :2].floor().unbind(1):
            distinct, inverse = column.unique(return_inverse=True)
            indices.append(
                distinct.diff(prepend=distinct[:1]).clamp(max=max_window).long().cumsum(0)[inverse]
            )
        self.indices, self.shape = tuple(indices), tuple(int(index.max()) + 1 for index in indices)
        if self.shape[0] * self.shape[1] > _MAX_RASTER_CELLS:
            raise ValueError(
                f"the cloud spans {self.shape[0]:,} by {self.shape[1]:,} cells, and the limit is "
                f"{_MAX_RASTER_CELLS:,}: raise 'cell_size', or split the cloud"
            )

    def compute_window_max(self, values: Tensor, window: int) -> Tensor:
        grid = values.new_full(self.shape, -torch.inf).index_put_(self.indices, values)
        grid = F.pad(grid, [window // 2] * 4, value=-torch.inf)
        width = 1
        while width < window:  # Doubling takes log(window) passes, where max_pool2d takes `window`.
            shift = min(width, window - width)
            grid = torch.maximum(grid[shift:], grid[:-shift])
            grid, width = torch.maximum(grid[:, shift:], grid[:, :-shift]), width + shift
        return grid[self.indices]
