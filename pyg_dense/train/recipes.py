"""Training recipes as data."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch


@dataclass(frozen=True)
class Recipe:
    """How to optimise.

    Attributes:
        schedule: ``"cosine"`` falls to ``final_learning_rate`` and ``"steps"`` drops tenfold after 70% and
            90% of the epochs; ``"halving"`` halves the rate and the BatchNorm momentum every 21 epochs. Those
            change once an epoch. ``"warm_cosine"`` rises over the first 3% of the steps and changes at each.
        label_smoothing: The fraction of the target that the wrong classes divide between them.
        max_grad_norm: The largest total norm of the gradients.
        augmentations: Names from ``transforms.augmentation.AUGMENTATIONS``.
        restrict_parts: Whether predictions are confined to the parts of the shape's category.
    """

    optimizer: Literal["sgd", "adam", "adamw"]
    learning_rate: float
    schedule: Literal["cosine", "steps", "halving", "warm_cosine"]
    final_learning_rate: float = 0.0
    weight_decay: float = 0.0
    epochs: int = 200
    batch_size: int = 32
    drop_last: bool = True
    label_smoothing: float = 0.0
    max_grad_norm: float | None = None
    augmentations: tuple[str, ...] = ("scale",)
    restrict_parts: bool = False

    def get_learning_rate(self, epoch: int, epoch_fraction: float) -> float:
        """The learning rate in ``epoch``, from 0, at the middle of a step."""
        if self.schedule == "halving":
            return max(self.learning_rate * 0.5 ** (epoch // 21), self.final_learning_rate)
        if self.schedule == "steps":
            return self.learning_rate * 0.1 ** sum(10 * epoch >= tenths * self.epochs for tenths in (7, 9))
        is_warm = self.schedule == "warm_cosine"
        progress = (epoch + epoch_fraction * is_warm) / self.epochs
        rate = (
            self.final_learning_rate
            + (self.learning_rate - self.final_learning_rate) * (1 + math.cos(math.pi * progress)) / 2
        )
        return rate * min(progress / 0.03, 1) if is_warm else rate

    def get_norm_momentum(self, epoch: int) -> float | None:
        """``None`` leaves the model's own."""
        return min(max(0.9 * 0.5 ** ((epoch - 1) // 21), 0.01), 0.9) if self.schedule == "halving" else None

    def build_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.optimizer == "sgd":
            return torch.optim.SGD(
                parameters, self.learning_rate, momentum=0.9, weight_decay=self.weight_decay, fused=True
            )
        optimizer_class = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        return optimizer_class(parameters, self.learning_rate, weight_decay=self.weight_decay, fused=True)


_CURVENET = Recipe("sgd", 0.1, "cosine", 0.001, 1e-4, label_smoothing=0.2, max_grad_norm=1.0)
_ADAMW = Recipe("adamw", 0.002, "warm_cosine", 1e-5, 0.05, label_smoothing=0.2, max_grad_norm=1.0)

RECIPES = {
    "adamw": _ADAMW,
    "mixed": replace(_ADAMW, augmentations=("mix", "scale")),
    "robust": replace(
        _ADAMW, augmentations=("partial", "stretch", "rotate", "noise", "outliers", "normalize")
    ),
    "normals": replace(_ADAMW, learning_rate=0.01, batch_size=8, augmentations=("stretch", "orient")),
    "finetune": replace(_ADAMW, learning_rate=0.0005, epochs=30, batch_size=16),
    "curvenet-classification": _CURVENET,
    "curvenet-segmentation": replace(_CURVENET, learning_rate=0.05, schedule="steps"),
    "curvenet-normals": replace(_CURVENET, learning_rate=0.05, augmentations=()),
    "drnet-classification": Recipe("sgd", 0.1, "cosine", 0.001, 1e-4, epochs=300),
    "drnet-segmentation": Recipe("adam", 0.001, "halving", 1e-5, drop_last=False, restrict_parts=True),
}


def find_recipe(name: str, network: str, task: str) -> Recipe:
    """The recipe called ``name``, where ``"paper"`` stands for that of the network and the task."""
    key = f"{network}-{task}" if name == "paper" else name
    if key not in RECIPES:
        raise ValueError(f"there is no recipe '{key}'; choose from paper, {', '.join(RECIPES)}")
    return RECIPES[key]
