"""Times training steps and inference."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from torch_geometric.data import Data

from pyg_dense.config.literals import TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.diagnostics.inputs import MODELS, create_batch
from pyg_dense.ops.numerics import supports_bf16
from pyg_dense.tasks import create_task
from pyg_dense.train.cuda_graph import CUDAGraphRunner
from pyg_dense.train.recipes import RECIPES
from pyg_dense.train.step import TrainingStep

Job = Callable[[], object]
Row = dict[str, object]


def measure_time(job: Job) -> float:
    """Milliseconds until the job's work has finished, on a GPU too."""
    start_time = time.perf_counter()
    job()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return 1000 * (time.perf_counter() - start_time)


def measure_median_times(jobs: dict[str, Job], seconds: float = 0.4, warm_up: int = 1) -> dict[str, float]:
    """The jobs run in turn, so that a change in the machine's load affects them all."""
    for job in list(jobs.values()) * warm_up:
        measure_time(job)
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for round_number in range(1, 4):
        for name, job in jobs.items():
            while len(times[name]) < round_number or sum(times[name]) < 1000 * seconds * round_number / 3:
                times[name].append(measure_time(job))
    return {name: statistics.median(values) for name, values in times.items()}


def create_model_jobs(
    model: torch.nn.Module, task: TaskName, batch: Data, bf16: bool, capture: bool
) -> dict[str, Job]:
    """The training loop's own step with SGD, and inference."""
    recipe, device = RECIPES["curvenet-classification"], batch.pos.device
    optimizer = recipe.build_optimizer(model.to(device))
    step = TrainingStep(model, optimizer, create_task(ModelCard(task)), recipe, bf16, capture)
    forward = CUDAGraphRunner(model, capture)

    def run_training_step() -> None:
        if not model.training:
            model.train()
        step(batch, 0.001)

    def run_inference() -> None:
        if model.training:
            model.eval()
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False):
            forward(batch)

    jobs: dict[str, Job] = {"Training": run_training_step} if len(batch.clouds) > 1 else {}
    return jobs | {"Inference": run_inference}


def benchmark_models(device: torch.device) -> Iterator[Row]:
    """Each model at its paper's cloud size, with the default settings for ``device``."""
    is_cuda, bf16 = device.type == "cuda", supports_bf16(device)
    batch_size = 32 if bf16 else 8 if is_cuda else 2
    for name, spec in MODELS.items():
        torch.manual_seed(0)
        batch = create_batch(spec.task, [spec.num_points] * batch_size, device)
        jobs = create_model_jobs(spec.build(), spec.task, batch, bf16, capture=True)
        row: Row = {"Model": name, "Clouds": f"{batch_size} × {spec.num_points:,}"}
        row["Precision"] = "bf16" if bf16 else "float32"
        for mode, job in jobs.items():
            row |= measure_median_times({f"{mode}, ms": job}, warm_up=3 if is_cuda else 1)
        yield row


def format_value(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(rows: Iterable[Row]) -> str:
    """A Markdown table."""
    rows = list(rows)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *[[format_value(row.get(name, "")) for name in columns] for row in rows],
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
