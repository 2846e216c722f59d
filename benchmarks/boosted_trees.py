"""What a surveyor would use instead of a network. It needs scikit-learn."""

from collections.abc import Sequence
from pathlib import Path

import laspy
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from sklearn.ensemble import HistGradientBoostingClassifier

from pyg_dense.io import read_cloud


def compute_point_features(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Local shape at five scales, heights, intensity and return numbers; and the classes."""
    las = laspy.read(path)
    pos = las.xyz - np.median(las.xyz, 0)
    columns = [las.intensity, las.return_number, las.number_of_returns]
    for voxel_size in (0.15, 0.3, 0.6, 1.2, 2.4):
        thinned = pos[np.unique(np.floor(pos / voxel_size), axis=0, return_index=True)[1]]
        offsets = thinned[KDTree(thinned).query(pos, 16, workers=-1)[1]] - pos[:, None]
        centered, elevation = offsets - offsets.mean(1, keepdims=True), offsets[..., 2]
        values, vectors = np.linalg.eigh(centered.transpose(0, 2, 1) @ centered)
        columns += [
            *(values / (values.sum(1, keepdims=True) + 1e-12)).T,
            values.sum(1),
            *abs(vectors[:, 2]).T,
        ]
        columns += [elevation.min(1), elevation.max(1), elevation.mean(1)]
    cell = tuple((pos[:, :2] - pos[:, :2].min(0)).astype(int).T)
    lowest = np.full([axis.max() + 1 for axis in cell], np.inf)
    np.minimum.at(lowest, cell, pos[:, 2])
    columns += [pos[:, 2] - ndimage.minimum_filter(lowest, size)[cell] for size in (1, 3, 9, 27)]
    return np.stack(columns, 1).astype(np.float32), np.asarray(las.classification)


def load_points(directory: Path, ignored: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    files = sorted(directory.glob("*.laz"))
    x, y = map(np.concatenate, zip(*map(compute_point_features, files), strict=True))
    return x[~np.isin(y, ignored)], y[~np.isin(y, ignored)]


def load_objects(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each object's point count, size, shape and distribution of heights; and its class directory."""
    files, rows = sorted(directory.glob("*/*")), []
    for file in files:
        pos = read_cloud(file).pos.numpy()
        pos = pos - pos.mean(0)
        values, height = np.linalg.eigvalsh(np.cov(pos.T)), pos[:, 2] - pos[:, 2].min()
        sides = np.ptp(pos[:, :2] @ np.linalg.eigh(np.cov(pos[:, :2].T))[1], axis=0)
        sizes = [len(pos), *sides, height.max(), len(pos) / (sides.prod() + 1e-6)]
        rows.append([*sizes, *values / values.sum(), *np.quantile(height, [0.25, 0.5, 0.75]) / height.max()])
    return np.array(rows), np.array([file.parent.name for file in files])


def fit_trees(x: np.ndarray, y: np.ndarray) -> HistGradientBoostingClassifier:
    return HistGradientBoostingClassifier(max_iter=200, l2_regularization=1, random_state=0).fit(x, y)
