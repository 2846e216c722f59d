"""Training steps and inference of whole models and single layers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks.measure import (
    BATCH_SIZE,
    DEVICE,
    ON_GPU,
    create_batch,
    format_sizes,
    import_peer,
    measure_peak_bytes,
    sample_surfaces,
)
from pyg_dense import Clouds, Neighbors, nn, set_backend
from pyg_dense.diagnostics.inputs import MODELS, get_ragged_sizes
from pyg_dense.diagnostics.timing import Job, Row, create_model_jobs, measure_median_times


class Entry(NamedTuple):
    model: torch.nn.Module
    sizes: list[int]
    bf16: bool = False
    capture: bool = False


class DenseInput(torch.nn.Module):
    """Gives a peer its ``[B, N, 3]``."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Data) -> Tensor:
        return self.model(batch.pos.view(len(batch.clouds), -1, 3))


def measure_training_bytes(model: torch.nn.Module, batch: Data, bf16: bool) -> int:
    """Of one eager step, since a replayed graph allocates nothing."""

    def run_step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, bf16):
            out = model.train()(batch)
        out.sum().backward()

    return measure_peak_bytes(run_step, DEVICE)


def measure_entries(entries: dict[str, Entry], task: str) -> Iterator[Row]:
    jobs = {
        name: create_model_jobs(entry.model, task, create_batch(task, entry.sizes), entry.bf16, entry.capture)
        for name, entry in entries.items()
    }
    times = {}
    for mode in ("Training", "Inference"):
        mode_jobs = {name: model_jobs[mode] for name, model_jobs in jobs.items() if mode in model_jobs}
        times[mode] = measure_median_times(mode_jobs, 0.2 if ON_GPU else 3, warm_up=3 if ON_GPU else 1)
    for name, entry in entries.items():
        row = {"Model": name, "Clouds": format_sizes(entry.sizes)}
        row |= {mode: times[mode].get(name, "") for mode in times}
        if "Training" in jobs[name]:
            batch = create_batch(task, entry.sizes)
            row["Training GiB"] = measure_training_bytes(entry.model, batch, entry.bf16) / 2**30
        yield row


def measure_models() -> Iterator[Row]:
    learning3d = import_peer("learning3d.models")
    for name, spec in MODELS.items():
        has_peer = name == "CurveNetClassifier"
        sizes = [spec.num_points] * (BATCH_SIZE if ON_GPU or has_peer else 2)
        entries = {name: Entry(spec.build(), sizes, ON_GPU, ON_GPU)}
        if ON_GPU or has_peer:
            ragged_sizes = get_ragged_sizes(len(sizes), spec.num_points)
            entries[f"{name}, ragged"] = Entry(
                spec.build(), ragged_sizes, ON_GPU
            )  # Such shapes do not recur.
            entries[f"{name}, one cloud"] = Entry(spec.build(), sizes[:1], ON_GPU, ON_GPU)
        if ON_GPU:
            entries[f"{name}, float32, eager"] = Entry(spec.build(), sizes)
        if learning3d and has_peer:
            entries["learning3d's CurveNet"] = Entry(DenseInput(learning3d.CurveNet()), sizes)
        yield from measure_entries(entries, spec.task)


def create_layer_job(
    call_layer: Callable[[Tensor, Tensor, Tensor], Tensor], sizes: list[int], backend: str
) -> Job:
    x, pos = sample_surfaces(sizes, 64).requires_grad_(), sample_surfaces(sizes)
    batch = Clouds.from_sizes(sizes, DEVICE).batch

    def run_step() -> None:
        with set_backend(backend):
            call_layer(x, pos, batch).sum().backward()

    return run_step


def measure_layers() -> Iterator[Row]:
    """Layers that search their own graph."""
    curve_conv, adpg_conv = nn.CurveConv(64, 128).to(DEVICE), nn.ADPGConv(64, 64).to(DEVICE)
    pool, sizes = nn.BallMaxPool(256, 0.1), [1024] * BATCH_SIZE
    for name, call_layer in {
        "CurveConv": curve_conv,
        "ADPGConv": lambda x, _, batch: torch.add(*adpg_conv(x, batch, return_error=True)),
        "BallMaxPool": lambda x, pos, batch: pool(x, pos, batch)[0],
    }.items():
        jobs = {
            format_sizes(sizes): create_layer_job(call_layer, sizes, "auto"),
            "Ragged": create_layer_job(call_layer, get_ragged_sizes(BATCH_SIZE, 1024), "auto"),
            "Plain torch backend": create_layer_job(call_layer, sizes, "torch"),
        }
        yield {"Forward and backward": name} | measure_median_times(jobs)


def measure_graph_types() -> Iterator[Row]:
    """Layers on a given kNN graph, in three forms."""
    sizes = [1024] * BATCH_SIZE
    x, pos = sample_surfaces(sizes, 64).requires_grad_(), sample_surfaces(sizes)
    edge_index = nn.knn_graph(pos, 20, Clouds.from_sizes(sizes, DEVICE).batch, loop=True)
    hub = torch.stack([torch.arange(3000), torch.zeros(3000, dtype=torch.long)]).to(DEVICE)
    graphs = {
        "Table": Neighbors.from_edge_index(edge_index, len(pos)),
        "edge_index": edge_index,
        "Shuffled, with a hub": torch.cat([edge_index, hub], 1)[:, torch.randperm(edge_index.size(1) + 3000)],
    }
    lpfa, error_conv = nn.LPFAConv(64).to(DEVICE), nn.ErrorMinimizingConv(64, 64).to(DEVICE)
    for name, call_layer in {
        "LPFAConv": lambda graph: lpfa(x, pos, graph),
        "ErrorMinimizingConv": lambda graph: error_conv(x, graph),
        "ErrorMinimizingConv, with its error": lambda graph: torch.add(*error_conv(x, graph, True)),
    }.items():
        jobs = {label: lambda f=call_layer, g=graph: f(g).sum().backward() for label, graph in graphs.items()}
        yield {"Forward and backward": name} | measure_median_times(jobs, 1)
