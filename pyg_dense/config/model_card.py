"""What a model's inputs and outputs mean, as plain data."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from pyg_dense.config.labels import LabelMapping
from pyg_dense.config.literals import Axis, TaskName
from pyg_dense.config.scan import ScanConfig

Sampler = Literal["farthest", "random"]


@dataclass
class PreprocessingConfig:
    """How a raw cloud or mesh becomes a model's input. ``transforms.Preprocessing`` applies it.

    Attributes:
        num_points: The maximum number of points in the sample.
        sampler: How the sample is distributed, which a trained model is sensitive to.
        up: The up axis of the model's input.
        remove_outliers: Whether isolated far points are excluded from the sample and the scale.
        input_up: The up axis of the training files, if they were rotated to ``up``.
        features: The names in ``config.features.FEATURES`` of the columns of ``x``.
    """

    num_points: int = 1024
    sampler: Sampler = "farthest"
    up: Axis = "z"
    remove_outliers: bool = True
    input_up: Axis | None = None
    features: list[str] = field(default_factory=list)

    @property
    def default_input_up(self) -> Axis:
        """The up axis that an input file is assumed to have."""
        return self.input_up or self.up


@dataclass
class ModelCard:
    """What a model's inputs and outputs mean.

    Attributes:
        labels: The name of each output. Parts named by an integer are written to files as that integer.
        categories: For part segmentation, each category's name and the outputs that are its parts.
        restrict_parts: Whether a shape's prediction is restricted to the parts of its category.
        signed_normals: Whether the loss counts a normal's sign, and ``signed_normal_error`` is reported.
        notes: Free text, such as the data, the score and the terms of use.
        is_normal_error_signed: Whether ``normal_error`` counts the sign too, as in the stored metrics of
            format 1 models with ``signed_normals``.
        scan: Set if the model labels whole scans. ``preprocessing`` then gives only axes and features.
        label_mapping: The codes in the files that training and evaluation ignore or merge.
        label_names: What to display beside a label that is a code, such as ``{"2": "ground"}``.
    """

    task: TaskName | None
    labels: list[str] = field(default_factory=list)
    categories: dict[str, list[int]] = field(default_factory=dict)
    preprocessing: PreprocessingConfig = field(default_factory=PreprocessingConfig)
    restrict_parts: bool = False
    signed_normals: bool = True
    notes: dict[str, Any] = field(default_factory=dict)
    is_normal_error_signed: bool = False
    scan: ScanConfig | None = None
    label_mapping: LabelMapping = field(default_factory=LabelMapping)
    label_names: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Copied to the base class, so that a card made from a transform equals the one that is loaded.
        values = {item.name: getattr(self.preprocessing, item.name) for item in fields(PreprocessingConfig)}
        self.preprocessing = PreprocessingConfig(**values)

    def format_label(self, label: str) -> str:
        return f"{label} {self.label_names[label]}" if label in self.label_names else label

    def format_labels(self) -> list[str]:
        return [self.format_label(label) for label in self.labels]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "ModelCard":
        """The inverse of ``to_dict``. It also reads format 1 cards, which lack the later keys."""
        format1 = {"is_normal_error_signed": values["task"] == "normals" and values["signed_normals"]}
        return ModelCard(**{**format1, **values, **parse_nested_fields(values)})


def parse_nested_fields(values: dict[str, Any]) -> dict[str, Any]:
    """The dataclasses in the dict of a card, or of a data set's description."""
    return {
        "preprocessing": PreprocessingConfig(**values["preprocessing"]),
        "scan": ScanConfig(**values["scan"]) if values.get("scan") else None,
        "label_mapping": LabelMapping(**values.get("label_mapping", {})),
    }
