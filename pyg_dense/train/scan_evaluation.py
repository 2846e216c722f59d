"""Scores a model on every labelled point of whole scans, with the labels that ``predict`` gives them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_dense.datasets.labels import encode_codes
from pyg_dense.datasets.scans.files import ScanFile
from pyg_dense.datasets.scans.mosaic import get_field
from pyg_dense.predict.scan import ScanPredictor
from pyg_dense.tasks import Report, Task

_NUM_PREVIEWS = 3


def evaluate_scans(
    model: nn.Module,
    scans: Sequence[ScanFile | Data],
    task: Task,
    votes: int,
    forward: Callable[[Data], Tensor],
) -> Report:
    """A ``Data`` is a raw cloud, as ``read_cloud`` gives it. Processes divide the files."""
    card, num_labels = task.card, task.num_outputs
    files = [
        scan if isinstance(scan, ScanFile) else ScanFile.from_card(Path(f"cloud {index}"), card, cloud=scan)
        for index, scan in enumerate(scans)
    ]
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    predictor = ScanPredictor(model, card, files, votes, forward, True, rank, world_size)
    confusions = []
    previews: list[tuple[str, Tensor, Tensor, Tensor]] = []
    with predictor.create_progress_bar("Evaluating", rank == 0):
        for file in predictor.files:
            result, counts = predictor.predict_file(file), torch.zeros(num_labels**2, dtype=torch.long)
            for records in result.read_records():
                target = encode_codes(get_field(records, "y"), card)
                bins = (target * num_labels + get_field(records, "label"))[target >= 0]
                counts += bins.bincount(minlength=num_labels**2)
            confusions.append(counts.view(num_labels, num_labels))
            if len(previews) < _NUM_PREVIEWS:
                pos, label, codes = result.get_preview()
                previews.append((file.path.name, pos, encode_codes(codes, card), label))
    if world_size > 1:
        gathered: list[Any] = [None] * world_size
        dist.all_gather_object(gathered, confusions)
        confusions = [confusion for process in gathered for confusion in process]
    if not any(confusion.any() for confusion in confusions):
        raise ValueError("no point of the held-out scans has a label that is not ignored")
    confusion = torch.stack(confusions)
    report = task.create_report(
        {
            "intersection": confusion.diagonal(dim1=1, dim2=2),
            "target": confusion.sum(2),
            "prediction": confusion.sum(1),
        }
    )
    report.confusion = confusion.sum(0)
    report.panels = [(f"Truth: {name}", pos, target) for name, pos, target, _ in previews]
    report.panels += [(f"Prediction: {name}", pos, label) for name, pos, _, label in previews]
    return report
