"""One label for each point of a whole scan, whose labels are far from balanced."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.tasks.segmentation import Segmentation


class ScanSegmentation(Segmentation):
    main_metric = "class_miou"

    def compute_loss(self, out: Tensor, batch: Data, smoothing: float) -> Tensor:
        return super().compute_loss(out, batch, smoothing) + compute_lovasz_loss(out.float(), batch.y)


def compute_lovasz_loss(logits: Tensor, target: Tensor) -> Tensor:
    """The Lovász-softmax loss (Berman et al. 2018): a surrogate of 1 − IoU, averaged over the present labels.

    Rows with a negative ``target`` have no effect. It never waits for the device.
    """
    is_target = (target == torch.arange(logits.size(1), device=target.device)[:, None]).float()
    errors = (is_target - logits.softmax(1).t()).abs() * (target >= 0)
    errors, order = errors.sort(dim=1, descending=True)
    is_target, counts = is_target.gather(1, order), is_target.sum(1, keepdim=True)
    jaccard_loss = 1 - (counts - is_target.cumsum(1)) / (counts + (1 - is_target).cumsum(1))
    losses = (errors * jaccard_loss.diff(dim=1, prepend=torch.zeros_like(counts))).sum(1)
    is_present = counts[:, 0] > 0
    return (losses * is_present).sum() / is_present.sum().clamp(min=1)
