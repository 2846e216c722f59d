"""Tells scans from objects, and derives the voxel size, the crop size and the scale from the data."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_dense.datasets.scans.files import ScanFile
from pyg_dense.io.formats.las_header import read_las_point_count
from pyg_dense.transforms.geometry import convert_up_axis
from pyg_dense.transforms.outliers import search_nearest
from pyg_dense.transforms.voxels import group_by_cell, select_voxel_points

_MIN_SCAN_POINTS = 10_000
_MIN_LAS_SCAN_POINTS = 5_000
_MIN_SCAN_LENGTH = 3.0  # A room in meters is longer, and a normalized object is shorter.
_MAX_SAMPLED_FILES = 6
_POINTS_PER_SAMPLE = 500_000
_SAMPLE_PATCHES = 16  # Along each side of a file.
# Doubling the voxel size keeps all of isolated points, half of a scan line, and a quarter of a surface.
_MAX_KEPT_FRACTION = 0.46
_VOXELS_PER_HEIGHT = 80
_CROP_SIZES = (4096, 8192)
_MIN_CROP_RADIUS = 20  # In voxels.
_MIN_CROP_SIZE = 256


def is_scan(file: ScanFile) -> bool:
    """Whether a file has many points, no faces, and is LAS or as long as a room and longer than high."""
    if file.is_las:
        return read_las_point_count(file.path) >= _MIN_LAS_SCAN_POINTS
    cloud = file.read_cloud(with_labels=False)
    pos = cloud.pos[cloud.pos.isfinite().all(1)]
    if "face" in cloud or len(pos) < _MIN_SCAN_POINTS:
        return False
    pos = convert_up_axis(pos[:: len(pos) // _MIN_SCAN_POINTS], file.up, "z")
    extent = pos.quantile(0.995, 0) - pos.quantile(0.005, 0)
    return bool(extent[:2].max() >= extent[2].clamp(min=_MIN_SCAN_LENGTH))


def sample_patches(files: Sequence[ScanFile]) -> list[Tensor]:
    """The centered positions of a few files. Of a large one they are whole patches, to keep its density."""
    samples = []
    for file in files[:: math.ceil(len(files) / _MAX_SAMPLED_FILES)]:
        low, high = torch.from_numpy(file.footprint)
        priority = torch.randperm(_SAMPLE_PATCHES**2, generator=torch.Generator().manual_seed(0))
        kept, ranks = torch.zeros(0, 3, dtype=torch.float64), torch.zeros(0, dtype=torch.long)
        max_rank = len(priority)
        for chunk in file.read_chunks(with_labels=False):
            cell = ((chunk.pos[:, :2] - low) / (high - low)).nan_to_num().clamp(0, 0.999) * _SAMPLE_PATCHES
            chunk_ranks = priority[cell[:, 0].long() * _SAMPLE_PATCHES + cell[:, 1].long()]
            kept, ranks = torch.cat([kept, chunk.pos]), torch.cat([ranks, chunk_ranks])
            if len(ranks) > _POINTS_PER_SAMPLE:
                max_rank = min(max_rank, int(ranks.kthvalue(_POINTS_PER_SAMPLE).values))
            rows = (ranks <= max_rank).nonzero()[: 4 * _POINTS_PER_SAMPLE, 0]
            kept, ranks = kept[rows], ranks[rows]
        samples.append(kept - kept.median(0).values)
    return samples


def derive_voxel_size(samples: Sequence[Tensor]) -> float:
    """The smallest size at which the voxels form surfaces, but at least 1/80 of the scene's height.

    The first follows the sparse parts of an uneven scan, because it counts voxels and not points. The second
    keeps the crops of a very dense scan large enough to hold objects.
    """
    sizes = torch.tensor([_compute_surface_voxel_size(pos) for pos in samples])
    heights = torch.tensor(
        [_compute_scene_height(p, s) for p, s in zip(samples, sizes.tolist(), strict=True)]
    )
    size = max(float(sizes.quantile(0.5)), float(heights.quantile(0.5)) / _VOXELS_PER_HEIGHT)
    return float(f"{size:.2g}")


def derive_crop(samples: Sequence[Tensor], voxel_size: float, crop_size: int | None) -> tuple[int, float]:
    """The number of voxels in a crop, unless ``crop_size`` gives it, and the median radius of such a crop."""
    thinned = [pos[select_voxel_points(pos, voxel_size).rows, :2].float() for pos in samples]
    largest = max(2 ** int(math.log2(max(map(len, thinned)))), _MIN_CROP_SIZE)
    for size in [crop_size] if crop_size else [min(size, largest) for size in _CROP_SIZES]:
        radii = [
            (pos - center).norm(dim=1).kthvalue(min(size, len(pos))).values
            for pos in thinned
            for center in pos[:: math.ceil(len(pos) / 32)]
        ]
        radius = max(float(torch.stack(radii).median()), voxel_size)
        if radius >= _MIN_CROP_RADIUS * voxel_size:
            break
    return size, float(f"{radius:.2g}")


def _compute_surface_voxel_size(pos: Tensor) -> float:
    def count_voxels(size: float) -> int:
        return group_by_cell((pos / size).floor())[1]

    spacing = search_nearest(pos, pos[:: math.ceil(len(pos) / 1000)], min(8, len(pos)))[1]
    if not (spacing > 0).any():
        spacing = pos.norm(dim=1)[:, None]
    if not (spacing > 0).any():
        raise ValueError("all points of a training scan have the same position")
    size = float(spacing[spacing > 0].median()) / 4
    count, previous_fraction = count_voxels(size), 1.0
    while count > _MIN_CROP_SIZE:
        coarser_count = count_voxels(2 * size)
        if (fraction := coarser_count / count) <= _MAX_KEPT_FRACTION:
            return size / 2 ** ((_MAX_KEPT_FRACTION - fraction) / (previous_fraction - fraction))
        size, count, previous_fraction = 2 * size, coarser_count, fraction
    return size


def _compute_scene_height(pos: Tensor, voxel_size: float) -> float:
    """The height above the nearby lowest points that a tenth of the voxels exceed."""
    pos = pos[select_voxel_points(pos, voxel_size).rows]
    cell, num_cells = group_by_cell((pos[:, :2] / (16 * voxel_size)).floor())
    lowest = pos.new_empty(num_cells).scatter_reduce_(0, cell, pos[:, 2], "amin", include_self=False)
    return float((pos[:, 2] - lowest[cell]).quantile(0.9))
