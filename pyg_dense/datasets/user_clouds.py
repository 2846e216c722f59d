"""Prepares a user's own clouds exactly as ``predict`` does."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.datasets.description import CloudSource, DatasetDescription, SkippedFile
from pyg_dense.datasets.hdf5.arrays import create_row_reader
from pyg_dense.datasets.labels import map_codes
from pyg_dense.datasets.listing import read_annotated_cloud
from pyg_dense.datasets.raw_files import name_file_in_errors, show_progress
from pyg_dense.datasets.splits import OriginalCloud
from pyg_dense.ops.backend import set_backend
from pyg_dense.tasks import TASKS
from pyg_dense.transforms.geometry import center_positions, convert_up_axis
from pyg_dense.transforms.preprocessing import Preprocessing, get_input_mask
from pyg_dense.transforms.sampling import keep_points

_MAX_INSERTED_RADIUS = 1.25  # Of the sample's radius. A point farther out would change the scale.


class UserCloudLoader:
    """Reads and samples clouds, each at most once for training and once as a held-out cloud.

    Attributes:
        point_labels: The names of the labels on all points of each cloud that has been read.
    """

    def __init__(self, description: DatasetDescription) -> None:
        self.description, self.task = description, TASKS[description.task]
        self.preprocessing = Preprocessing.from_config(description.preprocessing)
        self.has_point_labels = self.task.is_per_point and self.task.has_labels
        self.point_labels: dict[CloudSource, dict[int, str]] = {}
        self._read: Callable[[CloudSource], Data] = (
            create_row_reader(description) if description.layout == "hdf5" else self._read_file
        )
        self._prepared: dict[tuple[CloudSource, bool], Data] = {}

    def scan(self, sources: Sequence[CloudSource], is_held_out: bool) -> list[CloudSource]:
        """The usable sources. The others are added to the description's skipped files."""
        usable, skipped = [], []
        for source in show_progress(sources):
            try:
                self._prepare(source, is_held_out)
                usable.append(source)
            except ValueError as error:
                reason = str(error).removeprefix(f"{self.description.get_path(source.path)}: ")
                skipped.append(SkippedFile(str(source), reason))
        self.description.skipped[:0] = skipped
        return usable

    def load(self, sources: Sequence[CloudSource], is_held_out: bool) -> list[Data]:
        """The clouds, with point labels as indices into the description's labels."""
        clouds = []
        indices = {name: index for index, name in enumerate(self.description.labels)}
        indices |= dict.fromkeys(self.description.ignored_labels, -1)
        for source in show_progress(sources):
            with name_file_in_errors(self.description.get_path(str(source))):
                cloud = self._prepare(source, is_held_out)
                del self._prepared[source, is_held_out]
                if self.has_point_labels:
                    _encode_labels(cloud, self.point_labels[source], indices)
            clouds.append(cloud)
        return clouds

    def _read_file(self, source: CloudSource) -> Data:
        path = self.description.get_path(source.path)
        return read_annotated_cloud(path, self.description.label_column, self.has_point_labels)

    def _prepare(self, source: CloudSource, is_held_out: bool) -> Data:
        if (source, is_held_out) in self._prepared:
            return self._prepared[source, is_held_out]
        cloud = self._read(source)
        cloud = keep_points(cloud, get_input_mask(cloud))
        cloud.withheld = None
        has_point_targets = self._prepare_target(cloud, source)
        with set_backend("auto"):  # On the CPU, whichever backend trains, so the data never depend on it.
            sample = self.preprocessing.sample(cloud)
        if self.has_point_labels and not is_held_out:
            _insert_missing_labels(sample, cloud, self.point_labels[source])
        prepared = self.preprocessing.normalize(sample)
        if is_held_out and has_point_targets and (len(sample.pos) < len(cloud.pos) or "face" in cloud):
            target = cloud[self.task.target_key]
            if not self.task.has_labels:
                target = convert_up_axis(target, self.preprocessing.default_input_up, self.preprocessing.up)
            mask = self.task.get_target_mask(target)
            prepared.original = OriginalCloud(center_positions(cloud.pos[mask], sample.pos), target[mask])
            prepared.sample_pos = center_positions(sample.pos)
        self._prepared[source, is_held_out] = prepared
        return prepared

    def _prepare_target(self, cloud: Data, source: CloudSource) -> bool:
        """Checks the target, and returns whether the cloud's own points carry it."""
        if self.has_point_labels:
            if cloud.y is None:
                raise ValueError(
                    "it has no label column and no label file; name a column with --label-column"
                )
            cloud.y = map_codes(cloud.y, self.description.label_mapping.map_code)
            codes = cloud.y[cloud.y >= 0].unique().tolist()
            if not codes:
                raise ValueError("none of its points has a label")
            prefix = "" if source.group is None else f"{source.group} "
            self.point_labels[source] = {code: f"{prefix}{code}" for code in codes}
            return True
        cloud.y = None
        if not self.task.is_per_point or "face" in cloud:  # A mesh's normals are those of its faces.
            return False
        if "normal" not in cloud:
            raise ValueError("it has neither normals nor faces")
        cloud.normal = cloud.normal.masked_fill(~cloud.normal.isfinite().all(1, keepdim=True), 0)
        if not self.task.get_target_mask(cloud.normal).any():
            raise ValueError("all its normals are zero")
        return True


def _insert_missing_labels(sample: Data, cloud: Data, codes: Iterable[int]) -> None:
    """Gives each label that the sampling missed one point, instead of a point of the most frequent label."""
    center = sample.pos.mean(0)
    max_distance = _MAX_INSERTED_RADIUS * (sample.pos - center).norm(dim=1).max()
    for code in sorted(set(codes) - set(sample.y.tolist())):
        candidates = (cloud.y == code).nonzero()[:, 0]
        distance, nearest = (cloud.pos[candidates] - center).norm(dim=1).min(0)
        replaceable = (sample.y == sample.y.mode().values).nonzero()[:, 0]
        if distance <= max_distance and len(replaceable) > 1:
            for key in set(sample.keys()) & set(cloud.keys()):
                sample[key][replaceable[-1]] = cloud[key][candidates[nearest]]


def _encode_labels(cloud: Data, names: dict[int, str], indices: dict[str, int]) -> None:
    if unknown := [name for name in names.values() if name not in indices]:
        raise ValueError(f"it has the label '{unknown[0]}', which the model lacks")
    codes, table = torch.tensor([-1, *names]), torch.tensor([-1, *(indices[name] for name in names.values())])

    def encode(labels: Tensor) -> Tensor:
        return table[torch.searchsorted(codes, labels.clamp(min=-1))]

    cloud.y = encode(cloud.y)
    if "original" in cloud:
        cloud.original = OriginalCloud(cloud.original.pos, encode(cloud.original.target))
