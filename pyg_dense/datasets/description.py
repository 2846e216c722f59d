"""What a data set is, as plain data that a run directory stores."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pyg_dense.config.labels import LabelMapping
from pyg_dense.config.literals import Axis, Published, TaskName
from pyg_dense.config.model_card import ModelCard, PreprocessingConfig, parse_nested_fields
from pyg_dense.config.scan import ScanConfig

Layout = Literal[
    "built-in", "modelnet", "modelnet-resampled", "shapenet", "hdf5-release", "hdf5", "files", "scans"
]

_MAX_LISTED = 20


@dataclass(frozen=True)
class DataOptions:
    """What the caller asks of a data set. ``load_splits`` describes the fields.

    Attributes:
        card: That of the model to fine-tune or, with ``is_evaluation``, to evaluate.
        is_evaluation: Nothing will be trained on, so data without a held-out split are all held out.
    """

    task: TaskName | None = None
    num_points: int | None = None
    published: Published | None = None
    variant: str | None = None
    label_column: int | str | None = None
    up: Axis | None = None
    card: ModelCard | None = None
    validation_fraction: float = 0.0
    exclude: Sequence[str | Path] = ()
    is_evaluation: bool = False
    scans: bool | None = None
    features: Sequence[str] | None = None
    label_mapping: LabelMapping = field(default_factory=LabelMapping)
    voxel_size: float | None = None
    crop_size: int | None = None
    feature_dropout: float | None = None


@dataclass(frozen=True)
class CloudSource:
    """One cloud: a ``path`` relative to the root, its class or category, and its row in an HDF5 file.

    ``x_range`` is the strip of a scan whose labels belong to the source's split.
    """

    path: str
    group: str | None = None
    row: int | None = None
    x_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.x_range is not None:  # JSON gives a list, which is not hashable.
            object.__setattr__(self, "x_range", tuple(self.x_range))

    def __str__(self) -> str:
        return self.path if self.row is None else f"{self.path}[{self.row}]"


@dataclass(frozen=True)
class SkippedFile:
    path: str
    reason: str


@dataclass
class DatasetDescription:
    """Everything that was inferred about a data set, so that no later use has to infer it again.

    Attributes:
        root: The absolute directory, or ``None`` for the built-in shapes.
        splits: The clouds to ``"train"`` on, those that choose the epoch (``"validation"``), and those that
            are reported (``"test"``).
        held_out: What the reported clouds are: the data's ``"test"`` split, or a ``"validation"`` split.
        layout_up: The up axis that the layout implies, if any.
        ignored_labels: Labels in the files whose points count as unlabelled.
        needs_normalization: Whether the clouds of an HDF5 release have yet to be scaled to the unit ball.
        fingerprints: The size of each file that is read and, except for published shapes, its hash.
    """

    name: str
    root: str | None
    layout: Layout
    task: TaskName
    splits: dict[str, list[CloudSource]]
    labels: list[str] = field(default_factory=list)
    categories: dict[str, list[int]] = field(default_factory=dict)
    preprocessing: PreprocessingConfig = field(default_factory=PreprocessingConfig)
    held_out: str = "test"
    layout_up: Axis | None = None
    signed_normals: bool = False
    restrict_parts: bool = False
    variant: str | None = None
    label_column: int | str | None = None
    ignored_labels: list[str] = field(default_factory=list)
    needs_normalization: bool = False
    skipped: list[SkippedFile] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)
    scan: ScanConfig | None = None
    label_mapping: LabelMapping = field(default_factory=LabelMapping)
    label_names: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "DatasetDescription":
        try:
            nested = {
                "splits": {
                    split: [CloudSource(**source) for source in sources]
                    for split, sources in values["splits"].items()
                },
                "skipped": [SkippedFile(**file) for file in values["skipped"]],
            }
            return DatasetDescription(**{**values, **nested, **parse_nested_fields(values)})
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"the stored description of the data set is damaged ({error!r})") from error

    def get_path(self, relative_path: str = "") -> Path:
        return Path(self.root or "", relative_path)

    def get_sources(self) -> list[CloudSource]:
        return [source for sources in self.splits.values() for source in sources]

    def move_to(self, root: str | Path | None) -> "DatasetDescription":
        """The description of the same files under ``root``, or this one if that is ``None``."""
        return self if root is None else replace(self, root=str(Path(root).expanduser().resolve()))

    def create_card(self) -> ModelCard:
        return ModelCard(
            self.task,
            list(self.labels),
            dict(self.categories),
            self.preprocessing,
            self.restrict_parts,
            self.signed_normals,
            scan=self.scan,
            label_mapping=self.label_mapping,
            label_names=dict(self.label_names),
        )

    def find_changes(self, root: str | Path | None = None) -> list[str]:
        """A line for each described file that is missing or modified. Added files are never used."""
        changes, directory = [], self.move_to(root).get_path()
        for name, fingerprint in self.fingerprints.items():
            if not (directory / name).is_file():
                changes.append(f"{name} is missing")
            elif compute_fingerprint(directory / name, with_hash=":" in fingerprint) != fingerprint:
                changes.append(f"{name} has changed")
        return changes

    def find_trained_copies(self, training: "DatasetDescription") -> list[str]:
        """The held-out files that have the content of a file in the training split of ``training``."""
        hashes = {training.fingerprints.get(source.path, "") for source in training.splits["train"]}
        if training is self:  # The rows of one HDF5 file may be in different splits.
            paths = [
                source.path
                for source in self.splits["validation"] + self.splits["test"]
                if source.row is None and source.x_range is None
            ]
        else:
            paths = list(dict.fromkeys(source.path for source in self.splits["test"]))
        return [
            path for path in paths if ":" in (value := self.fingerprints.get(path, "")) and value in hashes
        ]

    def require_unchanged(self, root: str | Path | None = None) -> None:
        directory = self.move_to(root).get_path()
        if not directory.is_dir():
            raise FileNotFoundError(f"the run's data set {directory} is missing; give its new path as --data")
        if changes := self.find_changes(root):
            raise ValueError(
                f"the data set in {directory} is not as the run found it: {join_names(changes, 5)}. "
                "Restore the files, or start a new run"
            )

    def format_summary(self) -> str:
        preprocessing, counts = self.preprocessing, {split: len(s) for split, s in self.splits.items()}
        axis = f"{preprocessing.default_input_up} up"
        axis += f", rotated to the model's {preprocessing.up}" if preprocessing.input_up else ""
        clouds = [f"{counts['train']} training"]
        clouds += [f"{counts['validation']} validation to choose the epoch"] * bool(counts["validation"])
        clouds += [f"{counts['test']} {self.held_out} to report"]
        lines = [f"Data set {self.name} (layout: {self.layout}): {self.task}, {axis}"]
        lines += [f"Labels ({len(self.labels)}): {join_names(self.create_card().format_labels())}"] * bool(
            self.labels
        )
        if ignored := self.label_mapping.ignored:
            lines.append(f"Ignored labels: {join_names(map(str, ignored))}")
        if scan := self.scan:
            lines.append(f"Whole scans (--objects overrides that): {', '.join(clouds)}")
            lines.append(
                f"Voxels of {scan.voxel_size:g}, in crops of {scan.crop_size} (radius {scan.scale:g})"
            )
        else:
            lines.append(f"Clouds of up to {preprocessing.num_points} points: {', '.join(clouds)}")
            if (self.layout, self.task) == ("files", "segmentation"):
                lines.append("Each file is one object (--scans overrides that)")
        lines += [f"Features: {', '.join(preprocessing.features)}"] * bool(preprocessing.features)
        lines += [f"Skipped files: {len(self.skipped)}"] * bool(self.skipped)
        return "\n  ".join(lines + self.notices)

    def format_skipped(self) -> list[str]:
        """The lines to print: the first files, and the number of the others."""
        lines = [f"Skipped {line}" for line in self.list_skipped()]
        remaining = len(lines) - _MAX_LISTED
        return lines[:_MAX_LISTED] + [f"Skipped {remaining} more files"] * (remaining > 0)

    def list_skipped(self) -> list[str]:
        return [f"{self.get_path(file.path)}: {file.reason}" for file in self.skipped]


def compute_fingerprint(path: Path, with_hash: bool) -> str:
    if not with_hash:
        return str(path.stat().st_size)
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def join_names(names: Iterable[str], max_count: int = _MAX_LISTED) -> str:
    names = list(names)
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count} more" * (len(names) > max_count)


def group_by_split(pairs: Iterable[tuple[str, CloudSource]]) -> dict[str, list[CloudSource]]:
    splits: dict[str, list[CloudSource]] = {"train": [], "validation": [], "test": []}
    for split, source in pairs:
        splits[split].append(source)
    return splits
