"""A synthetic aerial scan of a village, so that tests and examples need no data."""

from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

BUILT_IN_SCANS = "built-in synthetic scans"
TILE_SPLITS = ("train", "train", "train", "test")

_GROUND, _LOW_VEGETATION, _HIGH_VEGETATION, _BUILDING = 2, 3, 5, 6
_MEAN_INTENSITY = {_GROUND: 1100, _LOW_VEGETATION: 900, _HIGH_VEGETATION: 500, _BUILDING: 1000}
_PLOT_SIZE = 12.0
_ORIGIN = (500_000.0, 5_400_000.0, 200.0)
_EPSG = 32632


def generate_scan(index: int = 0, size: float = 48.0, density: float = 10.0) -> Data:
    """The tile ``index`` of a row of adjacent tiles, as ``read_cloud`` would give it.

    It is ``size`` meters square, with ``density`` points to the square meter, and has the ASPRS classes of
    ground, low and high vegetation, and buildings.
    """
    generator = np.random.default_rng(index)
    count = int(size * size * density)
    horizontal = generator.uniform(0, size, (count, 2))
    height, labels = np.zeros(count), np.full(count, _GROUND)
    centers = np.arange(_PLOT_SIZE / 2, size, _PLOT_SIZE)
    kinds = generator.permutation(
        np.resize([_BUILDING, _HIGH_VEGETATION, _LOW_VEGETATION], len(centers) ** 2)
    )
    for kind, center in zip(kinds, np.stack(np.meshgrid(centers, centers), -1).reshape(-1, 2), strict=True):
        angle = generator.uniform(0, np.pi)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        offset = (horizontal - center - generator.uniform(-1, 1, 2)) @ rotation / generator.uniform(2.5, 4, 2)
        if kind == _BUILDING:
            is_hit = np.abs(offset).max(1) < 1
            top = generator.uniform(5, 9) - generator.uniform(0, 2) * np.abs(offset[:, 0])
        else:  # Some pulses pass through a crown, and the others return from inside it.
            dome = np.sqrt((1 - np.square(offset).sum(1)).clip(0))
            is_hit = (dome > 0) & (generator.random(count) < 0.75)
            scale = generator.uniform(6, 12) if kind == _HIGH_VEGETATION else 0.6
            top = scale * (0.4 + 0.6 * dome * generator.random(count) ** 0.4)
        height[is_hit], labels[is_hit] = top[is_hit], kind
    horizontal[:, 0] += index * size
    terrain = 1.5 * np.sin(horizontal[:, 0] / 17) + 0.06 * horizontal[:, 1]
    pos = np.column_stack([horizontal, terrain + height + generator.normal(0, 0.02, count)]) + _ORIGIN
    intensity = np.vectorize(_MEAN_INTENSITY.get)(labels) * generator.lognormal(0, 0.3, count)
    num_returns = 1 + (labels == _HIGH_VEGETATION) * generator.integers(0, 3, count)
    return Data(
        pos=torch.from_numpy(pos.round(3)),
        y=torch.from_numpy(labels),
        intensity=torch.from_numpy(intensity.round()).float(),
        return_numbers=torch.from_numpy(
            np.column_stack([generator.integers(0, num_returns) + 1, num_returns])
        ),
    )


def write_synthetic_scans(directory: str | Path, size: float = 48.0, density: float = 10.0) -> None:
    """Writes a data set of four tiles of ``generate_scan``: ``train/0.laz`` to ``test/3.laz``."""
    import laspy
    import pyproj

    for index, split in enumerate(TILE_SPLITS):
        scan, header = generate_scan(index, size, density), laspy.LasHeader(version="1.4", point_format=6)
        header.scales, header.offsets = np.full(3, 0.001), np.array(_ORIGIN)
        header.add_crs(pyproj.CRS.from_epsg(_EPSG))
        las = laspy.LasData(header)
        las.xyz = scan.pos.numpy()
        las.classification, las.intensity = scan.y.numpy().astype("u1"), scan.intensity.numpy().astype("u2")
        las.return_number, las.number_of_returns = scan.return_numbers.numpy().astype("u1").T
        Path(directory, split).mkdir(parents=True, exist_ok=True)
        las.write(Path(directory, split, f"{index}.laz"))
