"""A scan's file as a stream of chunks, and which files lie side by side."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.config.features import FEATURES, select_attributes
from pyg_dense.config.literals import Axis
from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.listing import find_label_file, read_annotated_cloud
from pyg_dense.datasets.raw_files import name_file_in_errors
from pyg_dense.io.formats import CloudFileError
from pyg_dense.io.formats.las import LAS_SUFFIXES
from pyg_dense.io.formats.las_header import REPROJECTION_HINT, LasHeader, read_las_header
from pyg_dense.io.formats.read import stream_las
from pyg_dense.transforms.geometry import convert_cloud_up_axis, convert_up_axis
from pyg_dense.transforms.preprocessing import get_input_mask

MAX_COORDINATE = 1e10  # Larger values, such as -3.4e38, mark missing data.
_MAX_OVERLAP = 0.5


@dataclass(eq=False)
class ScanFile:
    """Gives points with z up, in meters if the file has a coordinate system.

    Attributes:
        default_unit: The length of one unit if it has none.
        x_range: Only points whose x lies in this half-open interval keep their labels.
        cloud: The content, if it is in memory. ``path`` is then only a name.
    """

    path: Path
    label_column: int | str | None = None
    up: Axis = "z"
    default_unit: float = 1.0
    x_range: Sequence[float] | None = None
    cloud: Data | None = None

    @staticmethod
    def from_card(
        path: Path,
        card: ModelCard,
        label_column: int | str | None = None,
        up: Axis | None = None,
        cloud: Data | None = None,
    ) -> "ScanFile":
        """A file with the up axis and the default unit of the model's training files."""
        unit = card.scan.default_unit if card.scan else 1.0
        return ScanFile(path, label_column, up or card.preprocessing.default_input_up, unit, cloud=cloud)

    @property
    def is_las(self) -> bool:
        return self.path.suffix.lower() in LAS_SUFFIXES and self.cloud is None and not self.path.is_dir()

    @functools.cached_property
    def header(self) -> LasHeader:
        """For another format than LAS, this reads the whole file."""
        if self.is_las:
            header = read_las_header(self.path)
        else:
            cloud = self.read_cloud(with_labels=False)
            pos = cloud.pos[_get_valid_mask(cloud)]
            if not len(pos):
                raise CloudFileError(f"{self.path}: all its points are withheld or not finite")
            header = LasHeader(len(cloud.pos), torch.stack(pos.aminmax(dim=0)).double().numpy(), None)
        extent = np.ptp(header.bounds, axis=0)
        is_on_globe = header.units is None and (np.abs(header.bounds[:, :2]) <= 360).all()
        if is_on_globe and self.up == "z" and 0 < 100 * extent[:2].max() < extent[2]:
            raise CloudFileError(
                f"{self.path}: x and y seem to be in degrees, since they span {extent[:2].max():.3g} and "
                f"z spans {extent[2]:.3g}: {REPROJECTION_HINT}"
            )
        return header

    @functools.cached_property
    def footprint(self) -> np.ndarray:
        """``[2, 2]``: the lowest and the highest x and y."""
        bounds = convert_up_axis(torch.from_numpy(self.header.bounds) * self._get_units(), self.up, "z")
        return np.sort(bounds.numpy()[:, :2], axis=0)

    def read_cloud(self, with_labels: bool = True) -> Data:
        """The whole file, in its own coordinates."""
        if self.cloud is not None:
            return self.cloud
        with name_file_in_errors(self.path):
            return read_annotated_cloud(self.path, self.label_column, with_labels)

    def read_chunks(self, with_labels: bool = True) -> Iterator[Data]:
        """The points that a model may see, with their ``row`` in the file. ``y`` is -1 for no label."""
        units, start = self._get_units(), 0
        is_streamed = self.is_las and not (with_labels and find_label_file(self.path))
        for cloud in (
            stream_las(self.path, self.label_column) if is_streamed else [self.read_cloud(with_labels)]
        ):
            count, mask = len(cloud.pos), _get_valid_mask(cloud)
            chunk = Data(pos=cloud.pos * units, row=torch.arange(start, start + count))
            chunk.y = (
                torch.full((count,), -1)
                if cloud.y is None or len(cloud.y) != count
                else cloud.y.long().clamp(min=-1)
            )
            for name in select_attributes(FEATURES):
                chunk[name] = cloud[name].float().reshape(count, -1) if name in cloud else None
            chunk, start = convert_cloud_up_axis(chunk, self.up, "z"), start + count
            if self.x_range is not None:
                low, high = self.x_range
                chunk.y = chunk.y.where((chunk.pos[:, 0] >= low) & (chunk.pos[:, 0] < high), -1)
            if mask.any():
                yield chunk if mask.all() else Data(**{key: value[mask] for key, value in chunk})

    def _get_units(self) -> Tensor:
        return torch.tensor(self.header.units or (self.default_unit,) * 3, dtype=torch.float64)


class AttributeTracker:
    """Finds the attributes that a file really has: LAS stores a constant where a sensor gives nothing."""

    def __init__(self) -> None:
        self.varying: set[str] = set()
        self.nonzero: set[str] = set()
        self._first_values: dict[str, Tensor] = {}

    def update(self, chunk: Data) -> None:
        for name in set(select_attributes(FEATURES)) & set(chunk.keys()) - self.varying:
            values = chunk[name].nan_to_num()
            if (values != self._first_values.setdefault(name, values[0].clone())).any():
                self.varying.add(name)
            if values.any():
                self.nonzero.add(name)


def group_adjacent_files(files: Sequence[ScanFile]) -> list[list[ScanFile]]:
    """Mosaics, whose files lie side by side and are one scan, each sorted by position.

    Files that cover the same area, such as two surveys or frames in sensor coordinates, are separate scans.
    """
    mosaics: list[list[ScanFile]] = []
    footprints: list[np.ndarray] = []
    for file in sorted(files, key=lambda file: str(file.path)):
        low, high = file.footprint
        for index, boxes in enumerate(footprints):
            overlap = (np.minimum(boxes[:, 1], high) - np.maximum(boxes[:, 0], low)).clip(0).prod(1)
            smaller_area = np.minimum((boxes[:, 1] - boxes[:, 0]).prod(1), (high - low).prod())
            if (overlap < _MAX_OVERLAP * smaller_area).all():
                mosaics[index].append(file)
                footprints[index] = np.concatenate([boxes, file.footprint[None]])
                break
        else:
            mosaics.append([file])
            footprints.append(file.footprint[None])
    return [sorted(mosaic, key=lambda file: file.footprint[0].tolist()) for mosaic in mosaics]


def _get_valid_mask(cloud: Data) -> Tensor:
    return get_input_mask(cloud) & (cloud.pos.abs().amax(1) < MAX_COORDINATE)
