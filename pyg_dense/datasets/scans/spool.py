"""A scan's points in a temporary file, grouped by tile, so that any area loads without the rest."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch

from pyg_dense.config.features import FEATURES, select_attributes
from pyg_dense.config.scan import ScanConfig
from pyg_dense.datasets.scans.files import AttributeTracker, ScanFile
from pyg_dense.io.formats import CloudFileError
from pyg_dense.transforms.features import describe_missing_feature
from pyg_dense.transforms.voxels import group_by_cell

Tile = tuple[int, int]

TILE_SIZE = 128  # In voxels.

_MAX_BYTES_IN_MEMORY = 1 << 24
_RECORDS_PER_BATCH = 1 << 21
_STEPS_PER_VOXEL = 1024
_GRID_SHIFT = 0.381966  # In voxels. Rounded coordinates would otherwise lie exactly on voxel boundaries.
_MIN_POINTS_PER_TILE = 4
_MAX_SPARSE_TILES = 1024


class RecordStore:
    """Arrays of ``dtype`` under keys, in a file that the system deletes however the process ends."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.segments: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)  # Offsets and counts.
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def append(self, key: Hashable, records: np.ndarray) -> None:
        self.segments[key].append((self._file.seek(0, os.SEEK_END), len(records)))
        try:
            self._file.write(records.tobytes())
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}; set TMPDIR", tempfile.gettempdir()) from error

    def read(self, keys: Iterable[Hashable]) -> Iterator[np.ndarray]:
        """The records of ``keys``, in batches of bounded size."""
        buffer = bytearray()
        for offset, count in [segment for key in keys for segment in self.segments.get(key, ())]:
            self._file.seek(offset)
            buffer += self._file.read(count * self.dtype.itemsize)
            if len(buffer) >= _RECORDS_PER_BATCH * self.dtype.itemsize:
                yield np.frombuffer(buffer, self.dtype)
                buffer = bytearray()
        if buffer:
            yield np.frombuffer(buffer, self.dtype)


class ScanSpool:
    """Reads ``file`` once. Its records have ``pos`` in voxels, ``row``, ``y`` and ``attributes``."""

    def __init__(
        self, file: ScanFile, config: ScanConfig, features: Sequence[str], with_labels: bool
    ) -> None:
        widths = {name: FEATURES[name].in_file for name in select_attributes(features)}
        fields = [
            ("pos", "f8", (3,)),
            ("y", "i8"),
            ("row", "i4"),
            ("attributes", "f4", (sum(widths.values()),)),
        ]
        self.store, tracker, count = RecordStore(np.dtype(fields)), AttributeTracker(), 0
        for chunk in file.read_chunks(with_labels):
            tracker.update(chunk)
            pos = convert_to_voxels(chunk.pos, config)
            tiles = (pos[:, :2] / TILE_SIZE).floor()
            tile_index = group_by_cell(tiles)[0]
            order, records = tile_index.argsort(stable=True), np.empty(len(pos), self.store.dtype)
            columns = [chunk.get(name, torch.zeros(len(pos), width)) for name, width in widths.items()]
            attributes = torch.cat([torch.zeros(len(pos), 0), *columns], 1)
            for key, values in {"pos": pos, "y": chunk.y, "row": chunk.row, "attributes": attributes}.items():
                records[key] = values[order].numpy()
            start, count = 0, count + len(pos)
            for end in tile_index.bincount().cumsum(0).tolist():
                self.store.append(tuple(tiles[order[start]].long().tolist()), records[start:end])
                start = end
                if len(self.store.segments) > max(
                    _MAX_SPARSE_TILES, file.header.num_points / _MIN_POINTS_PER_TILE
                ):
                    raise CloudFileError(
                        f"{file.path}: its points are far too sparse for voxels of {config.voxel_size:g}: "
                        "it seems to have another unit than the training files"
                    )
        # A flat area can truly have single returns only, so a constant counts unless there is an alternative.
        present = tracker.varying if config.feature_dropout else tracker.nonzero
        if (
            (missing := [name for name in widths if name not in present])
            and count
            and not config.feature_dropout
        ):
            raise CloudFileError(f"{file.path}: {describe_missing_feature(missing[0])}")
        self._is_missing = np.repeat([name in missing for name in widths], list(widths.values())).astype(bool)

    @property
    def tiles(self) -> list[Tile]:
        return list(self.store.segments)  # type: ignore[arg-type]

    def read(self, tiles: Iterable[Tile]) -> Iterator[np.ndarray]:
        """An attribute that the file lacks is NaN."""
        for records in self.store.read(tiles):
            records["attributes"][:, self._is_missing] = np.nan
            yield records


def convert_to_voxels(pos: torch.Tensor, config: ScanConfig) -> torch.Tensor:
    """Rounded, so that a point has the same position whatever the scale and offset of its file."""
    return ((pos / config.voxel_size + _GRID_SHIFT) * _STEPS_PER_VOXEL).round() / _STEPS_PER_VOXEL


def convert_from_voxels(pos: torch.Tensor, config: ScanConfig) -> torch.Tensor:
    return (pos - _GRID_SHIFT) * config.voxel_size
