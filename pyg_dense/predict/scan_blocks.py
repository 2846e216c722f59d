"""A model's class probabilities on one block of a scan, blended from overlapping crops."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.scans.crops import ColumnIndex, collate_crops, partition_horizontally
from pyg_dense.datasets.scans.mosaic import Block
from pyg_dense.ops.clouds import Clouds
from pyg_dense.predict.model import require_finite_scores
from pyg_dense.transforms.features import UpdateFeatures

_CORE_FRACTION = 0.5  # A crop is a rectangle with this fraction of its voxels, and a margin around that.
_MIN_WEIGHT = 0.02
_VOXELS_PER_BATCH = {"cpu": 1 << 14, "cuda": 1 << 18}


def compute_block_probabilities(
    forward: Callable[[Data], Tensor], block: Block, card: ModelCard, layout: Clouds, votes: int = 1
) -> Tensor:
    """``[voxels, labels]`` on the CPU, with zeros where no crop reaches into the block's margin.

    A crop's weight falls from its core to its rim, where the points lack context. Each further vote sees the
    crops rotated about z. ``layout`` is on the model's device.
    """
    assert card.scan is not None
    crop_size, features = card.scan.crop_size, card.preprocessing.features
    pos, x = block.pos.numpy(), block.x.numpy()
    index, inside = ColumnIndex(pos), pos[block.is_inside.numpy()]
    indexed_pos = pos[index.order]
    cores = list(partition_horizontally(inside, math.ceil(_CORE_FRACTION * crop_size)))
    voxels_per_batch = _VOXELS_PER_BATCH.get(layout.ptr.device.type, _VOXELS_PER_BATCH["cpu"])
    batch_size, total = max(voxels_per_batch // crop_size, 1), torch.zeros(len(pos), len(card.labels))
    for start in range(0, len(cores), batch_size):
        crops, weights = [], []
        for core in (inside[rows] for rows in cores[start : start + batch_size]):
            rows = index.order[index.query(indexed_pos, core.min(0), core.max(0), crop_size)]
            crops.append(rows)
            weights.append(np.interp(np.arange(len(rows)), [len(core), len(rows)], [1, _MIN_WEIGHT]))
        batch = collate_crops([pos[r] for r in crops], [x[r] for r in crops], card.scan, features, layout)
        weight = torch.from_numpy(np.concatenate(weights)).float()[:, None]
        for vote in range(votes):
            if vote:
                batch = UpdateFeatures(features, is_scan=True)(_rotate_batch(batch, 2 * math.pi / votes))
            probabilities = forward(batch).float().softmax(1).cpu()
            total.index_add_(0, torch.from_numpy(np.concatenate(crops)), probabilities * weight)
    require_finite_scores(total)
    return total / total.sum(1, keepdim=True).clamp(min=1e-12)


def _rotate_batch(batch: Data, angle: float) -> Data:
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = batch.pos.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    for key in {"pos", "normal"} & set(batch.keys()):
        batch[key] = batch[key] @ rotation
    return batch
