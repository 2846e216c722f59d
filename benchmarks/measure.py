"""The device, the peers and peak memory, for all tables."""

import importlib
import tracemalloc
from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch
from torch.profiler import ProfilerActivity, profile

from pyg_dense.diagnostics import inputs
from pyg_dense.diagnostics.timing import Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
BATCH_SIZE = 32 if ON_GPU else 8

sample_surfaces = partial(inputs.sample_surfaces, device=DEVICE)
create_batch = partial(inputs.create_batch, device=DEVICE)


def import_peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def format_sizes(sizes: Sequence[int]) -> str:
    return f"{len(sizes)} × {min(sizes):,}" + (f" to {max(sizes):,}" if min(sizes) < max(sizes) else "")


def measure_peak_bytes(job: Job, device: str = "cpu") -> int:
    """The most memory that ``job`` adds. On the CPU it is the sum of the peaks of torch and of NumPy."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        job()
        numpy_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return numpy_bytes + int(torch.tensor([0, *changes]).cumsum(0).max())
