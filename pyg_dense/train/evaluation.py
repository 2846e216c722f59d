"""Evaluation, with optional voting, on one process or several."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch_geometric.data import Data
from tqdm import tqdm

from pyg_dense.config.model_card import ModelCard
from pyg_dense.nn.evaluation_mode import set_evaluation_mode
from pyg_dense.nn.models.base import PointModel
from pyg_dense.ops.clouds import Clouds
from pyg_dense.predict.cloud import interpolate_in_chunks
from pyg_dense.predict.model import get_card, get_main_output, require_finite_scores
from pyg_dense.tasks import Report, Statistics, Task, create_task
from pyg_dense.train.cuda_graph import CUDAGraphRunner
from pyg_dense.train.networks import is_capturable
from pyg_dense.train.packed import PackedClouds
from pyg_dense.train.scan_evaluation import evaluate_scans
from pyg_dense.transforms import RandomScaleShift, UpdateFeatures

_POINTS_PER_BATCH = {"cpu": 1 << 13, "cuda": 1 << 16}


def create_runner(model: nn.Module) -> CUDAGraphRunner[Tensor]:
    """The forward pass for ``evaluate``. Reusing it for one model keeps its CUDA graph between calls."""
    return CUDAGraphRunner(lambda batch: get_main_output(model(batch)), enabled=is_capturable(model))


@torch.no_grad()
def evaluate(
    model: nn.Module,
    clouds: Sequence[Data] | PackedClouds,
    card: ModelCard | None = None,
    votes: int = 1,
    seed: int = 0,
    runner: CUDAGraphRunner[Tensor] | None = None,
) -> Report:
    """The task's metrics, without autocast, by ``card`` or else the model's own.

    A cloud that has an ``original`` is scored on all its points, with the values that ``predict`` gives them.
    The first vote sees each cloud unchanged, and each further vote a random scaling of it. Processes divide
    whole batches, each with its own seed, so the result does not depend on their number.
    """
    task, device = create_task(card or get_card(model)), next(model.parameters()).device
    task.check_votes(votes)
    forward = runner or create_runner(model)
    if task.card.scan and not isinstance(clouds, PackedClouds):
        return evaluate_scans(model, clouds, task, votes, forward)
    packed = clouds if isinstance(clouds, PackedClouds) else PackedClouds(clouds, task.card, device)
    points_per_batch = _POINTS_PER_BATCH.get(device.type, _POINTS_PER_BATCH["cpu"])
    batches = torch.arange(len(packed)).split(max(points_per_batch // max(packed.clouds.sizes), 1))
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    rescale = RandomScaleShift(getattr(model, "vote_scale_range", PointModel.vote_scale_range), 0)
    update_features = UpdateFeatures(task.card.preprocessing.features, task.card.preprocessing.up)
    results: dict[int, Statistics] = {}
    batch_indices = range(rank, len(batches), world_size)
    with set_evaluation_mode(model), torch.random.fork_rng([device] if device.type == "cuda" else []):
        # With disable=None, tqdm draws only on a terminal.
        for batch_index in tqdm(batch_indices, "Evaluating", leave=False, delay=1, disable=rank > 0 or None):
            torch.manual_seed(seed * len(batches) + batch_index)
            batch = packed.batch(batches[batch_index])
            scores = task.compute_scores(forward(batch), batch)
            for _ in range(votes - 1):
                scores += task.compute_scores(forward(update_features(rescale(batch))), batch)
            require_finite_scores(scores)
            results[batch_index] = _compute_statistics(task, scores, batch, packed, batches[batch_index])
    if world_size > 1:
        gathered: list[Any] = [None] * world_size
        dist.all_gather_object(gathered, results)
        results = {index: result for process in gathered for index, result in process.items()}
    return task.create_report(_concatenate([results[index] for index in range(len(batches))]))


def pack_held_out(
    clouds: Sequence[Data], card: ModelCard, device: torch.device
) -> Sequence[Data] | PackedClouds:
    """``clouds`` in the form in which to evaluate them repeatedly. Scans stay in their files."""
    return clouds if card.scan else PackedClouds(clouds, card, device)


def average_reports(reports: Sequence[Report]) -> Report:
    """The mean of repeated evaluations, with each metric's standard deviation as ``<metric>_std``."""
    first = reports[0]
    if len(reports) == 1:
        return first
    metrics: dict[str, float] = {}
    for name in first.metrics:
        values = [report.metrics[name] for report in reports]
        metrics |= {name: statistics.mean(values), f"{name}_std": statistics.stdev(values)}
    return replace(
        first,
        metrics=metrics,
        per_class=_average_scores([report.per_class for report in reports]),
        per_label=_average_scores([report.per_label for report in reports]),
    )


def format_metrics(report: Report) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in report.metrics.items())


def _compute_statistics(
    task: Task, scores: Tensor, batch: Data, packed: PackedClouds, indices: Tensor
) -> Statistics:
    if not (task.is_per_point and any(packed.originals[index] for index in indices.tolist())):
        return _concatenate([task.compute_statistics(task.compute_prediction(scores), batch)])
    results, sizes = [], batch.clouds.sizes
    samples = zip(
        indices.tolist(), scores.split(sizes), batch[task.target_key].cpu().split(sizes), strict=True
    )
    for row, (index, cloud_scores, target) in enumerate(samples):
        original, sample_pos = packed.originals[index], packed.sample_positions[index]
        if original is None or sample_pos is None:
            prediction = task.compute_prediction(cloud_scores).cpu()
        else:
            prediction = interpolate_in_chunks(task, cloud_scores, sample_pos, original.pos)
            target = original.target
        cloud = Data(**{task.target_key: target}, clouds=Clouds.from_sizes([len(target)]))
        if task.card.categories:
            cloud.category = batch.category[row : row + 1].cpu()
        results.append(task.compute_statistics(prediction, cloud))
    return _concatenate(results)


def _concatenate(results: list[Statistics]) -> Statistics:
    return {key: torch.cat([result[key].cpu() for result in results]) for key in results[0]}


def _average_scores(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each field of the named tuples. It keeps the counts integers, since they are equal."""
    return {
        name: entry._make(map(statistics.mean, zip(*(t[name] for t in tables if name in t), strict=True)))
        for name, entry in tables[0].items()
    }
