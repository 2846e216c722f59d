"""Describes a data set of whole scans, without keeping any of them in memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyg_dense.config.features import FEATURES, select_attributes
from pyg_dense.config.scan import ScanConfig
from pyg_dense.datasets.description import (
    CloudSource,
    DataOptions,
    DatasetDescription,
    SkippedFile,
    group_by_split,
)
from pyg_dense.datasets.listing import find_label_file
from pyg_dense.datasets.raw_files import show_progress
from pyg_dense.datasets.scans.files import MAX_COORDINATE, AttributeTracker, ScanFile
from pyg_dense.datasets.scans.settings import derive_crop, derive_voxel_size, is_scan, sample_patches
from pyg_dense.datasets.scans.synthetic import BUILT_IN_SCANS, TILE_SPLITS, generate_scan
from pyg_dense.io.formats.las_header import ASPRS_CLASS_NAMES
from pyg_dense.ops.backend import set_backend
from pyg_dense.tasks import TASKS
from pyg_dense.transforms.features import describe_missing_feature

MIN_FILES_TO_HOLD_OUT = 5  # Of fewer files, a strip of each is held out.

_NUM_PROBED_FILES = 5
_NUM_SAMPLED_COORDINATES = 2048


def describe_synthetic_scans() -> DatasetDescription:
    splits = group_by_split((split, CloudSource(str(index))) for index, split in enumerate(TILE_SPLITS))
    return DatasetDescription(BUILT_IN_SCANS, None, "scans", "segmentation", splits)


def resolve_scan_option(options: DataOptions) -> bool | None:
    """Whether ``options`` ask for whole scans or for objects, or ``None`` if they leave it to the files."""
    names = ("voxel_size", "crop_size", "feature_dropout")
    for_scans = [f"--{name.replace('_', '-')}" for name in names if getattr(options, name) is not None]
    for_objects = ["--num-points"] * bool(options.num_points)
    for_objects += [f"--task {options.task}"] * (options.task not in (None, "segmentation"))
    if options.scans is not None:
        (for_scans if options.scans else for_objects).append("--scans" if options.scans else "--objects")
    if options.card is not None:
        (for_scans if options.card.scan else for_objects).append("the trained model")
    if for_scans and for_objects:
        raise ValueError(f"{for_scans[0]} is for whole scans, but {for_objects[0]} is for objects")
    if options.voxel_size is not None and not 0 < options.voxel_size < math.inf:
        raise ValueError(f"--voxel-size must be positive, not {options.voxel_size}")
    return bool(for_scans) if for_scans or for_objects else None


def detect_scans(draft: DatasetDescription, options: DataOptions) -> bool:
    """Whether most of a few files of ``draft`` are whole scans."""
    if (draft.layout, draft.task) != ("files", "segmentation"):
        return False
    sources, votes = draft.get_sources(), []
    for source in sources[:: math.ceil(len(sources) / _NUM_PROBED_FILES)]:
        try:
            votes.append(
                is_scan(ScanFile(draft.get_path(source.path), draft.label_column, options.up or "z"))
            )
        except ValueError:  # It is named when the files are read.
            continue
    return 2 * sum(votes) >= max(len(votes), 1)


class ScanLoader:
    """What ``UserCloudLoader`` is for objects, except that ``load`` reads nothing."""

    has_point_labels = True
    task = TASKS["segmentation"]

    def __init__(self, description: DatasetDescription) -> None:
        self.description = description
        self.default_unit = description.scan.default_unit if description.scan else None
        self.point_labels: dict[CloudSource, dict[int, str]] = {}
        self._attributes: dict[str, AttributeTracker] = {}
        self._labelled_x: dict[str, Tensor] = {}

    def scan(self, sources: Sequence[CloudSource], is_held_out: bool) -> list[CloudSource]:
        """The usable sources. The others are added to the description's skipped files."""
        usable = []
        self.default_unit = self.default_unit or self._find_default_unit(sources)
        for source, file in zip(show_progress(sources), self.load(sources), strict=True):
            try:
                self._inspect_file(source, file)
                usable.append(source)
            except ValueError as error:
                reason = str(error).removeprefix(f"{file.path}: ")
                self.description.skipped.insert(0, SkippedFile(source.path, reason))
        return usable

    def load(self, sources: Sequence[CloudSource], is_held_out: bool = False) -> list[ScanFile]:
        description = self.description
        return [
            ScanFile(
                description.get_path(source.path),
                description.label_column,
                description.preprocessing.default_input_up,
                self.default_unit or 1.0,
                source.x_range,
                None if description.root else generate_scan(int(source.path)),
            )
            for source in sources
        ]

    def hold_out_strips(self, split: str, fraction: float) -> None:
        """Moves the labels of the easternmost ``fraction`` of each training file to ``split``."""
        splits = self.description.splits
        for index, source in enumerate(splits["train"]):
            low, high = source.x_range or (-math.inf, math.inf)
            x = self._labelled_x[source.path]
            cut = float(x[x < high].quantile(1 - fraction))
            if cut > x.min():
                splits["train"][index] = replace(source, x_range=(max(low, -MAX_COORDINATE), cut))
                splits[split].append(replace(source, x_range=(cut, min(high, MAX_COORDINATE))))
        if not splits[split]:
            raise ValueError(f"the labelled points of {self.description.name} are too few to hold some out")
        self.description.notices.append(f"The last {fraction:.0%} of each training file along x is held out")

    def list_training_labels(self) -> set[str]:
        sources = (replace(source, x_range=None) for source in self.description.splits["train"])
        return {name for source in sources for name in self.point_labels[source].values()}

    def complete_description(self, options: DataOptions) -> None:
        """Chooses the features, the sizes and the names of the labels."""
        description, card = self.description, options.card
        files = self.load(description.splits["train"])
        initial = card.scan if card else None
        dropout = initial.feature_dropout if initial else 0.0
        dropout = dropout if options.feature_dropout is None else options.feature_dropout
        if options.features is None and initial is None:
            description.preprocessing.features = self._choose_features(is_optional=dropout > 0)
        self._check_features(is_optional=dropout > 0)
        with set_backend("auto"):  # On the CPU, whichever backend trains.
            samples = sample_patches(files)
            voxel_size = options.voxel_size or derive_voxel_size(samples)
            if initial and not options.voxel_size and 0.5 <= voxel_size / initial.voxel_size <= 2:
                voxel_size = initial.voxel_size  # The model has learned the sizes of things in voxels.
            crop_size, scale = derive_crop(samples, voxel_size, options.crop_size)
        if initial and (voxel_size, crop_size) == (initial.voxel_size, initial.crop_size):
            scale = initial.scale
        description.scan = ScanConfig(voxel_size, crop_size, scale, self.default_unit or 1.0, dropout)
        description.preprocessing.num_points = crop_size
        if description.label_column is None and all(map(_has_asprs_classes, files)):
            names = {label: self._get_label_name(int(label)) for label in description.labels}
            description.label_names = {label: name for label, name in names.items() if name}

    def _find_default_unit(self, sources: Sequence[CloudSource]) -> float | None:
        """The unit of the first file that has one: the files beside it that do not probably share it."""
        for file in (file for file in self.load(sources) if file.is_las):
            try:
                if file.header.units:
                    return file.header.units[0]
            except ValueError:  # It is named when the files are read.
                continue
        return 1.0 if sources else None

    def _inspect_file(self, source: CloudSource, file: ScanFile) -> None:
        tracker, mapping = AttributeTracker(), self.description.label_mapping
        codes, coordinates = set(), []
        for chunk in file.read_chunks():
            tracker.update(chunk)
            distinct, inverse = chunk.y.unique(return_inverse=True)
            mapped = [mapping.map_code(code) for code in distinct.tolist()]
            x = chunk.pos[torch.tensor(mapped)[inverse] >= 0, 0]
            coordinates.append(x[:: len(x) // _NUM_SAMPLED_COORDINATES + 1].clone())
            codes |= set(mapped) - {-1}
        if not codes:
            raise ValueError("none of its points has a label that is not ignored; see also --label-column")
        self.point_labels[source] = {code: str(code) for code in codes}
        self._attributes[source.path], self._labelled_x[source.path] = tracker, torch.cat(coordinates)

    def _choose_features(self, is_optional: bool) -> list[str]:
        trackers, combine = self._attributes.values(), any if is_optional else all
        attributes = [
            name
            for name in select_attributes(FEATURES)
            if any(name in t.varying for t in trackers) and combine(name in t.nonzero for t in trackers)
        ]
        return [*attributes, "height"]

    def _check_features(self, is_optional: bool) -> None:
        features = self.description.preprocessing.features
        if "extent" in features:
            raise ValueError("the feature 'extent' is the size of an object, but the data are whole scans")
        for path, tracker in self._attributes.items():
            missing = [name for name in select_attributes(features) if name not in tracker.nonzero]
            if missing and not is_optional:
                raise ValueError(
                    f"{self.description.get_path(path)}: {describe_missing_feature(missing[0])}. "
                    "Change --features, or make the features optional with --feature-dropout"
                )

    def _get_label_name(self, code: int) -> str:
        merged = self.description.label_mapping.merged
        others = [name for name, target in merged.items() if target == code and name != str(code)]
        suffix = f" (with {', '.join(others)})" if others else ""
        return ASPRS_CLASS_NAMES[code] + suffix if code in ASPRS_CLASS_NAMES else ""


def _has_asprs_classes(file: ScanFile) -> bool:
    is_standard = file.is_las and not (file.header.has_label_dimension or find_label_file(file.path))
    return is_standard or file.cloud is not None
