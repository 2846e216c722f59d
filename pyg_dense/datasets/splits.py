"""What the training loop needs to know of any data set."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.config.features import FEATURES
from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.description import DatasetDescription
from pyg_dense.transforms.scan_features import count_scan_channels


@dataclass(frozen=True, eq=False)
class OriginalCloud:
    """Every point that has a target, of a held-out cloud that the model sees only a sample of.

    A ``Data`` holds it as ``original``, beside ``sample_pos``: its own points in the frame of this ``pos``.
    """

    pos: Tensor
    target: Tensor


@dataclass
class Splits:
    """Clouds to train on, clouds to report on, and what their labels mean.

    Each ``Data`` has ``pos``, and for its task ``y`` ``[1]``, ``y`` ``[N]`` with an optional ``category``,
    or ``normal``. A negative ``y`` or a zero ``normal`` is left out of the loss and the score. Every other
    attribute is passed to the model. If ``card.scan`` is set, the items are ``ScanFile`` objects instead.

    Attributes:
        held_out: What ``test`` is: the data's ``"test"`` split, or a ``"validation"`` split.
        skipped: One line for each file that was left out.
        validation: The clouds that choose the epoch, if any.
        description: What the splits were loaded from, unless they were assembled by hand.
    """

    name: str
    train: Sequence[Data]
    test: Sequence[Data]
    card: ModelCard
    held_out: str = "test"
    skipped: list[str] = field(default_factory=list)
    validation: Sequence[Data] | None = None
    description: DatasetDescription | None = None

    @property
    def num_classes(self) -> int:
        return len(self.card.labels)

    @property
    def num_features(self) -> int:
        """The width of ``x`` for the card's features."""
        features = self.card.preprocessing.features
        return (
            count_scan_channels(features) if self.card.scan else sum(FEATURES[f].of_object for f in features)
        )

    @property
    def num_categories(self) -> int:
        return len(self.card.categories)


def split_train_validation(
    clouds: Sequence[Data], fraction: float, seed: int = 0
) -> tuple[list[Data], list[Data]]:
    """The training clouds, and a seeded ``fraction`` of each class or category."""
    items = list(clouds)
    labels = (item.get("category", item.y) for item in items)
    groups = [int(y) if y is not None and torch.as_tensor(y).numel() == 1 else None for y in labels]
    held_out = select_held_out(groups, fraction, seed=seed)
    return [item for i, item in enumerate(items) if i not in held_out], [items[i] for i in sorted(held_out)]


def select_held_out(
    groups: Sequence[Hashable],
    fraction: float,
    labels: Sequence[Collection[str]] | None = None,
    seed: int = 0,
) -> set[int]:
    """The indices of a seeded ``fraction`` of each group. A group's only cloud is never selected.

    Given each cloud's point ``labels``, the last cloud with a label is not selected either, if possible.
    """
    members = defaultdict(list)
    for index in torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed)).tolist():
        members[groups[index]].append(index)
    cloud_counts = Counter(label for cloud_labels in labels or () for label in cloud_labels)
    held_out: set[int] = set()
    for indices in members.values():
        size = len(held_out) + min(max(round(fraction * len(indices)), 1), len(indices) - 1)
        for index in indices:
            cloud_labels = labels[index] if labels else ()
            if len(held_out) < size and all(cloud_counts[label] > 1 for label in cloud_labels):
                held_out.add(index)
                cloud_counts.subtract(cloud_labels)
    if not held_out and not labels:
        raise ValueError(f"{len(groups)} clouds are too few to hold some out: a class needs at least two")
    return held_out or select_held_out(groups, fraction, None, seed)
