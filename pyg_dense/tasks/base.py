"""The interface of a task. The defaults are those of tasks whose targets are labels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data

from pyg_dense.config.literals import TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.nn import knn_interpolate
from pyg_dense.ops.numerics import promote_to_float32

Statistics = dict[str, Tensor]  # One row for each cloud, so that batches join by concatenation.


class ClassScore(NamedTuple):
    num_clouds: int
    score: float


class LabelScore(NamedTuple):
    """One label over all labelled points. A ratio whose denominator is zero is 0."""

    num_points: int
    iou: float
    precision: float
    recall: float


@dataclass
class Report:
    """``metrics`` are fractions, except for angles. ``confusion`` is indexed ``[target, prediction]``.

    For whole scans, ``panels`` holds the arguments of ``plot.plot_scans`` for the first few.
    """

    metrics: dict[str, float]
    per_class: dict[str, ClassScore] = field(default_factory=dict)
    confusion: Tensor | None = None
    per_label: dict[str, LabelScore] = field(default_factory=dict)
    panels: list[tuple[str, Tensor, Tensor]] = field(default_factory=list, repr=False, compare=False)


class Task(ABC):
    """Interprets a model's output by its card.

    Attributes:
        target_key: The attribute of a ``Data`` that holds the target.
        is_per_point: Whether there is a target for each point, or one for each cloud.
        has_labels: Whether targets are indices into ``card.labels``, or direction vectors.
        missing_value: The target or prediction of a point that has none.
        default_num_points: The papers' sample size.
    """

    name: ClassVar[TaskName]
    target_key: ClassVar[str] = "y"
    is_per_point: ClassVar[bool] = True
    has_labels: ClassVar[bool] = True
    missing_value: ClassVar[int] = -1
    default_num_points: ClassVar[int] = 1024
    higher_is_better: ClassVar[bool] = True
    main_metric: str

    def __init__(self, card: ModelCard) -> None:
        self.card = card

    @property
    def num_outputs(self) -> int:
        return len(self.card.labels)

    @staticmethod
    def get_target_mask(target: Tensor) -> Tensor:
        """The rows that count in the loss and the metrics."""
        return target >= 0

    def check_votes(self, votes: int) -> None:
        if votes < 1:
            raise ValueError(f"'votes' must be at least 1, not {votes}")

    def compute_loss(self, out: Tensor, batch: Data, smoothing: float) -> Tensor:
        """The mean over the rows that have a target, or 0 if none has. It never waits for the device."""
        num_classes = out.size(1)  # torch's smoothing also assigns a fraction to the target class.
        label_smoothing = smoothing * num_classes / max(num_classes - 1, 1)
        if batch.y.is_floating_point():  # Class probabilities, from an augmentation that mixes clouds.
            return F.cross_entropy(out.float(), batch.y, label_smoothing=label_smoothing)
        total = F.cross_entropy(
            out.float(),
            batch.y.clamp(min=-1),
            ignore_index=-1,
            reduction="sum",
            label_smoothing=label_smoothing,
        )
        return total / self.get_target_mask(batch.y).sum().clamp(min=1)

    def compute_scores(self, out: Tensor, batch: Data) -> Tensor:
        """The values that votes sum, in at least float32."""
        return promote_to_float32(out).softmax(1)

    def compute_prediction(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def interpolate_prediction(self, scores: Tensor, sample_pos: Tensor, pos: Tensor) -> Tensor:
        """The prediction at ``pos``, from the ``scores`` at ``sample_pos`` of the same cloud."""
        return self.compute_prediction(knn_interpolate(scores, sample_pos, pos))

    @abstractmethod
    def compute_statistics(self, prediction: Tensor, batch: Data) -> Statistics:
        """What ``create_report`` needs of a batch that has ``clouds`` and the target."""

    @abstractmethod
    def create_report(self, statistics: Statistics) -> Report:
        """The metrics of a whole split, from statistics on the CPU."""


def average_by_group(values: Tensor, groups: Tensor, names: list[str]) -> dict[str, ClassScore]:
    return {
        names[group]: ClassScore(int((groups == group).sum()), float(values[groups == group].mean()))
        for group in groups.unique().tolist()
    }


def average_over_classes(per_class: dict[str, ClassScore]) -> float:
    return sum(entry.score for entry in per_class.values()) / len(per_class)
