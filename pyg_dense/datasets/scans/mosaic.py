"""Cuts adjacent files into square blocks on a fixed grid.

A block depends only on the points in and around it: not on their order, nor on how files divide them.
"""

import contextlib
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_dense.config.features import FEATURES, select_attributes
from pyg_dense.config.scan import ScanConfig
from pyg_dense.datasets.scans.files import ScanFile
from pyg_dense.datasets.scans.spool import TILE_SIZE, ScanSpool, Tile, convert_to_voxels
from pyg_dense.io.formats import CloudFileError
from pyg_dense.ops.backend import set_backend
from pyg_dense.transforms.scan_features import compute_scan_features
from pyg_dense.transforms.voxels import select_voxel_points

BlockIndex = tuple[int, int]

_CROP_RADII_PER_BLOCK = 28  # A block then holds about 250 crops.
_MAX_TILES_PER_SIDE = 8


class Block(NamedTuple):
    """One point for each voxel of a block and of a margin of one tile, in the order of the voxels.

    Attributes:
        pos: In voxels, relative to ``origin``.
        y: The labels as they are in the files.
        is_inside: Whether a voxel is in the block, not in the margin.
    """

    origin: Tensor
    pos: Tensor
    x: Tensor
    y: Tensor
    is_inside: Tensor


class Mosaic:
    """``files`` that lie side by side. Each is read when a block first needs it."""

    def __init__(
        self, files: Sequence[ScanFile], config: ScanConfig, features: Sequence[str], with_labels: bool
    ) -> None:
        self.files, self.config, self.features, self.with_labels = list(files), config, features, with_labels
        side = _CROP_RADII_PER_BLOCK * config.scale / config.voxel_size
        self._tiles_per_side = min(max(round(side / TILE_SIZE), 1), _MAX_TILES_PER_SIDE)
        footprints = torch.from_numpy(np.stack([file.footprint for file in files]))
        self._tile_ranges = (convert_to_voxels(footprints, config) / TILE_SIZE).floor().numpy()
        self._spools: dict[ScanFile, ScanSpool] = {}
        self._errors: dict[ScanFile, CloudFileError] = {}

    def get_spool(self, file: ScanFile) -> ScanSpool:
        if file not in self._spools and file not in self._errors:
            try:
                spool = self._spools[file] = ScanSpool(file, self.config, self.features, self.with_labels)
            except CloudFileError as error:
                self._errors[file] = error
            else:
                if spool.tiles:  # A header's bounds can be stale.
                    self._tile_ranges[self.files.index(file)] = np.min(spool.tiles, 0), np.max(spool.tiles, 0)
        if file in self._errors:
            raise self._errors[file]
        return self._spools[file]

    def list_blocks(self, file: ScanFile) -> list[BlockIndex]:
        side = self._tiles_per_side
        shift = side // 2  # Scans in sensor coordinates are densest at the origin, so no border runs there.
        return sorted({((x + shift) // side, (y + shift) // side) for x, y in self.get_spool(file).tiles})

    def list_tiles(self, index: BlockIndex, margin: int = 0) -> list[Tile]:
        side = self._tiles_per_side
        columns, rows = (
            range(i * side - side // 2 - margin, (i + 1) * side - side // 2 + margin) for i in index
        )
        return list(product(columns, rows))

    def open_spools(self, index: BlockIndex) -> dict[ScanFile, ScanSpool]:
        """Those that reach the block or its margin. An unreadable file is left out: it fails on its turn."""
        tiles, spools = self.list_tiles(index, margin=1), {}
        is_near = ((self._tile_ranges[:, 0] <= tiles[-1]) & (self._tile_ranges[:, 1] >= tiles[0])).all(1)
        for file in (self.files[i] for i in np.flatnonzero(is_near)):
            with contextlib.suppress(CloudFileError):
                spools[file] = self.get_spool(file)
        return spools

    def load_block(self, index: BlockIndex, shift: Sequence[float] = (0, 0, 0)) -> Block:
        """A ``shift`` of a few voxels moves the grids, and so selects other points with other features."""
        with set_backend("auto"):  # On the CPU, whichever backend the model uses.
            return self._compute_block(index, self._thin_points(index, shift))

    def _thin_points(self, index: BlockIndex, shift: Sequence[float]) -> np.ndarray:
        tiles, kept = self.list_tiles(index, margin=1), None
        for spool in self.open_spools(index).values():
            for records in spool.read(tiles):
                records["pos"] += shift
                kept = records if kept is None else np.concatenate([kept, records])
                rows = select_voxel_points(get_field(kept, "pos"), 1, get_field(kept, "attributes")).rows
                kept = kept.take(rows.numpy())
        assert kept is not None
        return kept

    def _compute_block(self, index: BlockIndex, kept: np.ndarray) -> Block:
        pos, side = get_field(kept, "pos"), self._tiles_per_side * TILE_SIZE
        # A multiple of the tile size keeps the coarser grids of the features aligned between blocks.
        origin = TILE_SIZE * pos.new_tensor([*self.list_tiles(index)[0], pos[:, 2].median() // TILE_SIZE])
        pos, names = (pos - origin).float(), select_attributes(self.features)
        values = get_field(kept, "attributes").split([FEATURES[name].in_file for name in names], 1)
        x = compute_scan_features(pos, dict(zip(names, values, strict=False)), self.features)
        is_inside = ((pos[:, :2] >= 0) & (pos[:, :2] < side)).all(1)
        return Block(origin, pos, x, get_field(kept, "y"), is_inside)

    def release_spools(self, pending_files: Sequence[ScanFile]) -> None:
        """Frees the disk space of the files that no block of ``pending_files`` can reach."""
        indices, reach = {file: index for index, file in enumerate(self.files)}, self._tiles_per_side + 1
        pending = self._tile_ranges[[indices[file] for file in pending_files]]
        for file in list(self._spools):
            low, high = self._tile_ranges[indices[file]]
            if not ((pending[:, 0] - reach <= high) & (pending[:, 1] + reach >= low)).all(1).any():
                del self._spools[file]


def get_field(records: np.ndarray, name: str) -> Tensor:
    return torch.from_numpy(records[name].copy())
