"""The epochs of a run: steps, validation, and a callback after each."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor, nn
from torch_geometric.data import Data
from tqdm import tqdm

from pyg_dense.io.model_file import find_non_finite
from pyg_dense.tasks import Report
from pyg_dense.train.packed import PackedClouds
from pyg_dense.train.recipes import Recipe
from pyg_dense.train.scan_crops import ScanCrops
from pyg_dense.train.step import TrainingStep

_LOSS_READ_INTERVAL = 25  # In steps. Reading the loss stalls a GPU.


def draw_batches(num_clouds: int, recipe: Recipe, world_size: int) -> list[Tensor]:
    """Shuffled batches of indices that give every process the two clouds that a BatchNorm needs."""
    if min(num_clouds, recipe.batch_size) < 2 * world_size:
        raise ValueError(
            f"BatchNorm needs 2 clouds per process: the number of training clouds ({num_clouds}) and "
            f"--batch-size ({recipe.batch_size}) must be at least {2 * world_size}"
        )
    *batches, last = torch.randperm(num_clouds).split(recipe.batch_size)
    is_short = len(last) < (recipe.batch_size if recipe.drop_last else 2 * world_size)
    return batches if batches and is_short else [*batches, last]


def find_frozen_modules(model: nn.Module) -> list[nn.Module]:
    """The modules in evaluation mode that are, or lie within, one whose parameters are all frozen."""
    frozen: list[nn.Module] = []
    for module in model.modules():
        flags = [parameter.requires_grad for parameter in module.parameters()]
        if flags and not any(flags):
            frozen += [submodule for submodule in module.modules() if not submodule.training]
    return frozen


@dataclass
class TrainingLoop:
    """Trains ``step.model``. ``validate`` scores it after each epoch, if there is a validation split."""

    fabric: Fabric
    step: TrainingStep
    train_clouds: PackedClouds | ScanCrops
    augment: Callable[[Data], Data]
    validate: Callable[[], Report] | None
    seed: int
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None  # The epoch, score and weights with the best validation score.

    def __post_init__(self) -> None:
        self.model = self.step.model
        self.frozen_modules = find_frozen_modules(self.model)

    @property
    def selected_epoch(self) -> int:
        """The epoch, from 1, whose weights the run keeps and reports."""
        return len(self.history) if self.best is None else self.best["epoch"]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.step.optimizer.state_dict(),
            "history": self.history,
            "best": self.best,
        }

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self.model.load_state_dict(checkpoint["model"])
        self.step.optimizer.load_state_dict(checkpoint["optimizer"])
        self.history, self.best = checkpoint["history"], checkpoint["best"]

    def train_epochs(self, on_epoch_end: Callable[[], None]) -> None:
        """Trains the remaining epochs, and leaves the model at ``selected_epoch``, in evaluation mode."""
        epochs = self.step.recipe.epochs
        for epoch in range(len(self.history), epochs):
            start_time = time.perf_counter()
            values = self._train_epoch(epoch)
            self._broadcast_buffers()
            self._require_finite(find_non_finite(self.model.state_dict()) is None, epoch)
            values |= self._validate_epoch(epoch)
            self.history.append({"epoch": epoch + 1, **values, "seconds": time.perf_counter() - start_time})
            self.fabric.log_dict({"epoch": epoch + 1, **values}, epoch + 1)
            text = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in values.items())
            self.fabric.print(f"Epoch {epoch + 1}/{epochs}: {text}", flush=True)
            on_epoch_end()
        if self.best is not None:
            self.model.load_state_dict(self.best["model"])
        self.model.eval()

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        recipe, rank, world_size = self.step.recipe, self.fabric.global_rank, self.fabric.world_size
        # Seeded by the epoch alone, a resumed run draws the same numbers as an uninterrupted one.
        order_seed, *rank_seeds = (
            np.random.SeedSequence([self.seed, epoch]).generate_state(1 + world_size).tolist()
        )
        torch.manual_seed(order_seed)
        batches = draw_batches(len(self.train_clouds), recipe, world_size)
        torch.manual_seed(rank_seeds[rank])
        self.model.train()
        for module in self.frozen_modules:
            module.training = False
        loss_sum = torch.zeros((), device=self.fabric.device)
        # With disable=None, tqdm draws only on a terminal, so a log file gets one line for each epoch.
        title, disable = f"Epoch {epoch + 1}/{recipe.epochs}", True if rank > 0 else None
        with tqdm(batches, title, leave=False, disable=disable) as progress:
            for step_count, indices in enumerate(progress, 1):
                batch = self.augment(self.train_clouds.batch(indices[rank::world_size]))
                learning_rate = recipe.get_learning_rate(epoch, (step_count - 0.5) / len(batches))
                loss_sum += self.step(batch, learning_rate, recipe.get_norm_momentum(epoch))
                if loss_sum.is_cpu or step_count % _LOSS_READ_INTERVAL == 0 or step_count == len(batches):
                    loss = float(self.fabric.all_reduce(loss_sum.clone())) / step_count  # type: ignore[arg-type]
                    self._require_finite(math.isfinite(loss), epoch)
                    progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
        return {"loss": loss, "learning_rate": learning_rate}

    def _require_finite(self, is_finite: bool, epoch: int) -> None:
        if not is_finite:
            status = f"the checkpoint of epoch {epoch} is intact" if epoch else "no checkpoint was written"
            raise FloatingPointError(
                f"the loss or the weights stopped being finite in epoch {epoch + 1}; {status}. "
                "Try a lower --learning-rate"
            )

    def _broadcast_buffers(self) -> None:
        """Each process has its own norm statistics; all evaluate with those of rank 0, which are saved."""
        if self.fabric.world_size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)

    def _validate_epoch(self, epoch: int) -> dict[str, float]:
        if self.validate is None:
            return {}
        task = self.step.task
        value = self.validate().metrics[task.main_metric]
        score = value if task.higher_is_better else -value
        if self.best is None or score >= self.best["score"]:
            self.best = {"epoch": epoch + 1, "score": score, "model": copy.deepcopy(self.model.state_dict())}
        return {f"validation_{task.main_metric}": value}
