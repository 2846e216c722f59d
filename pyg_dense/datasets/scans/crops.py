"""Crops of a block: vertical columns with a fixed number of voxels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_dense.config.features import get_feature_columns
from pyg_dense.config.scan import ScanConfig
from pyg_dense.ops.clouds import Clouds

_VOXELS_PER_LEAF = 512
_MAX_ELEVATION = 256  # In voxels from a crop's median, so that far noise cannot dominate a BatchNorm.


def partition_horizontally(pos: np.ndarray, max_size: int) -> Iterator[np.ndarray]:
    """The rows of the fewest compact rectangles of equal count that have at most ``max_size`` points each."""
    x, y = np.ascontiguousarray(pos[:, :2].T)
    stack = [(np.arange(len(pos)), math.ceil(len(pos) / max_size))] * bool(len(pos))
    while stack:
        rows, num_parts = stack.pop()
        if num_parts == 1:
            yield rows
            continue
        coordinate = max(x[rows], y[rows], key=np.ptp)
        count = len(rows) * (num_parts // 2) // num_parts
        rows = rows[coordinate.argpartition(count)]
        stack += [(rows[count:], num_parts - num_parts // 2), (rows[:count], num_parts // 2)]


class ColumnIndex:
    """Finds the points that are horizontally nearest to a rectangle, and reads few of the others.

    Attributes:
        order: The permutation that the caller must apply to the points, after which it may be deleted.
    """

    def __init__(self, pos: np.ndarray) -> None:
        leaves = list(partition_horizontally(pos, _VOXELS_PER_LEAF))
        self.order, self._sizes = np.concatenate(leaves), np.array([len(leaf) for leaf in leaves])
        self._starts, horizontal = self._sizes.cumsum() - self._sizes, pos[self.order, :2]
        self._low, self._high = (f.reduceat(horizontal, self._starts) for f in (np.minimum, np.maximum))

    def query(self, pos: np.ndarray, low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
        """Up to ``count`` rows of the permuted ``pos``, nearest first. ``low``, ``high`` are corners."""

        def compute_distances(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
            gap_x, gap_y = (np.maximum(lows[:, i] - high[i], low[i] - highs[:, i]).clip(0) for i in (0, 1))
            return gap_x * gap_x + gap_y * gap_y

        # The farthest corners of the nearest leaves bound the radius.
        far = compute_distances(self._high, self._low)
        nearest = far.argsort()
        radius = far[nearest[min(int(self._sizes[nearest].cumsum().searchsorted(count)), len(far) - 1)]]
        leaves = (compute_distances(self._low, self._high) <= radius).nonzero()[0]
        rows = np.concatenate([self._starts[leaf] + np.arange(self._sizes[leaf]) for leaf in leaves])
        candidates = pos[rows]
        return rows[compute_distances(candidates, candidates).argsort()[:count]]


def collate_crops(
    positions: Sequence[np.ndarray],
    xs: Sequence[np.ndarray],
    config: ScanConfig,
    features: Sequence[str],
    layout: Clouds,
) -> Data:
    """A model's input on the device of ``layout``, which caches the layouts that recur."""
    centered = []
    for pos in positions:
        pos = pos - np.array([pos[:, 0].mean(), pos[:, 1].mean(), np.median(pos[:, 2])], pos.dtype)
        pos[:, 2] = pos[:, 2].clip(-_MAX_ELEVATION, _MAX_ELEVATION)
        centered.append(pos * (config.voxel_size / config.scale))
    clouds = layout.resized([len(pos) for pos in positions])
    points, x = (torch.from_numpy(np.concatenate(a)).to(clouds.ptr.device).float() for a in (centered, xs))
    batch = Data(pos=points, x=x, batch=clouds.batch, clouds=clouds)
    if "normal" in features:  # Augmentations rotate this attribute, and `UpdateFeatures` copies it back.
        batch.normal = x[:, get_feature_columns(features, is_scan=True)["normal"]][:, :3].clone()
    return batch
