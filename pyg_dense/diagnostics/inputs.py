"""Synthetic inputs, and the five models of the papers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.config.literals import TaskName
from pyg_dense.nn.models import create_model
from pyg_dense.nn.models.base import PointModel
from pyg_dense.ops.clouds import Clouds
from pyg_dense.tasks import TASKS


class ModelSpec(NamedTuple):
    network: str
    task: TaskName
    num_points: int  # As in the papers

    def build(self, **model_args: object) -> PointModel:
        return create_model(self.network, self.task, {"num_classes": NUM_CLASSES}, **model_args)


NUM_CLASSES = 40
MODELS = {
    "CurveNetClassifier": ModelSpec("curvenet", "classification", 1024),
    "CurveNetSegmenter": ModelSpec("curvenet", "segmentation", 2048),
    "CurveNetNormalEstimator": ModelSpec("curvenet", "normals", 1024),
    "DRNetClassifier": ModelSpec("drnet", "classification", 1024),
    "DRNetSegmenter": ModelSpec("drnet", "segmentation", 2048),
}


def sample_surfaces(sizes: Sequence[int], width: int = 3, device: torch.device | str = "cpu") -> Tensor:
    """Points on a bumpy ellipsoid for each cloud, or features that are a smooth function of such points."""
    direction = torch.nn.functional.normalize(torch.randn(sum(sizes), 3))
    axes = torch.empty(len(sizes), 3).uniform_(0.4, 1).repeat_interleave(torch.tensor(sizes), 0)
    pos = axes * direction * (0.8 + 0.2 * (5 * direction).sin().prod(1, keepdim=True))
    return (pos if width == 3 else (pos @ torch.randn(3, width) * 2).sin()).to(device)


def get_ragged_sizes(num_clouds: int, num_points: int) -> list[int]:
    """Sizes from half to one and a half times ``num_points``, with the same total."""
    return (torch.linspace(0.5, 1.5, num_clouds) * num_points).round().long().tolist()


def create_batch(task: TaskName, sizes: Sequence[int], device: torch.device | str) -> Data:
    """A batch with random targets for ``task``."""
    clouds, pos = Clouds.from_sizes(sizes, device), sample_surfaces(sizes, device=device)
    y = torch.randint(NUM_CLASSES, (len(pos) if TASKS[task].is_per_point else len(sizes),)).to(device)
    return Data(pos=pos, y=y, normal=pos, batch=clouds.batch, clouds=clouds)
