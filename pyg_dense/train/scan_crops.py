"""Random training crops of whole scans, from a memory-mapped temporary file."""

import math
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.config.features import get_feature_columns, select_attributes
from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.labels import encode_codes
from pyg_dense.datasets.raw_files import show_progress
from pyg_dense.datasets.scans.crops import ColumnIndex, collate_crops
from pyg_dense.datasets.scans.files import ScanFile, group_adjacent_files
from pyg_dense.datasets.scans.mosaic import Block, Mosaic
from pyg_dense.ops.clouds import Clouds
from pyg_dense.transforms.scan_features import count_scan_channels

_CENTERS_PER_LABEL = 2048  # In each block.
_LABEL_EXPONENT = 0.25  # A crop is centered on a label in proportion to this power of its frequency.
_CROPS_PER_EPOCH = 64  # Times the square root of the data's size in crops.
_INTENSITY_DEVIATION = 0.3
_MIN_STORED_POINTS = 2_000_000
_MAX_SHIFTS = 8
_SHIFT_STEP = (1.625, 2.375, 0.875)  # In voxels.


class _StoredBlock(NamedTuple):
    """``pos``, ``x`` and ``y`` are byte offsets. ``centers`` has a sample of the rows of each label."""

    num_voxels: int
    pos: int
    x: int
    y: int
    column_index: ColumnIndex
    centers: dict[int, np.ndarray]
    label_counts: Tensor


class ScanCrops:
    """What ``PackedClouds`` is for objects. Its length is the number of crops in an epoch."""

    def __init__(self, files: Sequence[ScanFile], card: ModelCard, device: torch.device) -> None:
        assert card.scan is not None
        config, features = card.scan, card.preprocessing.features
        self.config, self.features, self.num_labels = config, features, len(card.labels)
        self.clouds = Clouds.from_sizes([config.crop_size], device)
        self._blocks: list[_StoredBlock] = []
        # A small data set is stored under several shifts of the grid, or its features would be memorized.
        num_points = sum(file.header.num_points for file in files)
        num_shifts = min(math.ceil(_MIN_STORED_POINTS / max(num_points, 1)), _MAX_SHIFTS)
        shifts = (np.arange(num_shifts)[:, None] * _SHIFT_STEP % 4).tolist()
        with tempfile.TemporaryFile() as self._file:
            for mosaic_files in show_progress(group_adjacent_files(files)):
                mosaic, done = Mosaic(mosaic_files, config, features, with_labels=True), set()
                for position, file in enumerate(mosaic_files):
                    for index in (index for index in mosaic.list_blocks(file) if index not in done):
                        for shift in shifts:
                            block = mosaic.load_block(index, shift)
                            self._store_block(block._replace(y=encode_codes(block.y, card)))
                        done.add(index)
                    mosaic.release_spools(mosaic_files[position + 1 :])
            if not self._blocks:
                raise ValueError("no training point has a label")
            self._file.flush()
            self._bytes = np.asarray(np.memmap(self._file, mode="r"))
        counts = torch.stack([block.label_counts for block in self._blocks]).double()
        self.num_voxels = int(counts.sum()) // num_shifts
        self._weights = counts * counts.sum(0).clamp(min=1) ** (_LABEL_EXPONENT - 1)

    def __len__(self) -> int:
        return math.ceil(_CROPS_PER_EPOCH * math.sqrt(max(self.num_voxels / self.config.crop_size, 1)))

    def batch(self, indices: Tensor) -> Data:
        """As many new crops as there are ``indices``, drawn with torch's generator."""
        positions, xs, ys = [], [], []
        for choice in self._weights.flatten().multinomial(len(indices), replacement=True).tolist():
            block_number, label = divmod(choice, self.num_labels)
            block = self._blocks[block_number]
            pos = self._view_array(block, block.pos, np.float32, 3)
            center = pos[block.centers[label][int(torch.randint(len(block.centers[label]), ()))]]
            rows = block.column_index.query(pos, center, center, self.config.crop_size)
            x = self._view_array(block, block.x, np.float16, count_scan_channels(self.features))
            positions.append(pos[rows])
            xs.append(self._augment_attributes(x[rows]))
            ys.append(self._view_array(block, block.y, np.int32, 1)[rows, 0])
        batch = collate_crops(positions, xs, self.config, self.features, self.clouds)
        batch.y = torch.from_numpy(np.concatenate(ys)).long().to(batch.pos.device)
        return batch

    def _store_block(self, block: Block) -> None:
        labels = block.y.where(block.is_inside, -1)
        if not (labels >= 0).any():
            return
        index, offsets = ColumnIndex(block.pos.numpy()), []
        for values in (block.pos, block.x, block.y.int()):
            self._file.write(bytes(-self._file.tell() % 4))
            offsets.append(self._file.tell())
            self._file.write(values.numpy()[index.order].data)
        labels, centers = labels[index.order], {}
        del index.order
        for label in labels[labels >= 0].unique().tolist():
            rows = (labels == label).nonzero()[:, 0]
            centers[label] = rows[:: math.ceil(len(rows) / _CENTERS_PER_LABEL)].numpy().astype(np.int32)
        counts = labels[labels >= 0].bincount(minlength=self.num_labels)
        self._blocks.append(
            _StoredBlock(len(labels), offsets[0], offsets[1], offsets[2], index, centers, counts)
        )

    def _view_array(self, block: _StoredBlock, offset: int, dtype: type, width: int) -> np.ndarray:
        return np.frombuffer(self._bytes, dtype, block.num_voxels * width, offset).reshape(-1, width)

    def _augment_attributes(self, x: np.ndarray) -> np.ndarray:
        columns = get_feature_columns(self.features, is_scan=True)
        if "intensity" in columns:  # The median that it is relative to depends on what a block contains.
            value, is_present = x[:, columns["intensity"]].T
            value += is_present * (_INTENSITY_DEVIATION * float(torch.randn(())))
        # Files tend to lack all attributes or none, so half the crops use one draw for all.
        shared_draw, mode = torch.rand(2).tolist()
        for name in select_attributes(self.features):
            if (shared_draw if mode < 0.5 else float(torch.rand(()))) < self.config.feature_dropout:
                x[:, columns[name]] = 0
        return x
