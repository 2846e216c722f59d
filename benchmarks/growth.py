"""How time and memory grow from 10,000 to 100,000 points in one cloud, in inference."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import (
    DEVICE,
    ON_GPU,
    measure_peak_bytes,
    sample_surfaces,
)
from pyg_dense import nn
from pyg_dense.diagnostics.timing import (
    Row,
    measure_median_times,
    measure_time,
)


@torch.no_grad()
def measure_growth_row(
    name: str, function: Callable[[Tensor], object], width: int = 3, is_slow: bool = False
) -> Row:
    jobs = {f"{count:,}": partial(function, sample_surfaces([count], width)) for count in (10_000, 100_000)}
    function(sample_surfaces([12_000], width))  # Loads the kernels.
    times = {name: measure_time(job) for name, job in jobs.items()} if is_slow else measure_median_times(jobs)
    small, large = (measure_peak_bytes(job, DEVICE) for job in jobs.values())
    growth = {"Time growth": times["100,000"] / times["10,000"], "Memory growth": large / small}
    return {"Function": name} | times | growth | {"MiB at 100,000": large / 2**20}


def measure_growth() -> Iterator[Row]:
    yield measure_growth_row("knn_graph, k = 16", lambda pos: nn.knn_graph(pos, 16))
    yield measure_growth_row("knn_graph, 64-D, k = 100", lambda x: nn.knn_graph(x, 100), 64)
    yield measure_growth_row("radius_graph", lambda pos: nn.radius_graph(pos, 5 / len(pos) ** 0.5))
    yield measure_growth_row("fps, ratio = 0.25", lambda pos: nn.fps(pos, ratio=0.25))
    yield measure_growth_row("knn_interpolate", lambda pos: nn.knn_interpolate(pos[::4], pos[::4], pos))
    for model in (nn.CurveNetClassifier(40), nn.CurveNetSegmenter(50)):
        yield measure_growth_row(type(model).__name__, model.to(DEVICE).eval())
    yield measure_growth_row("DRNetSegmenter", nn.DRNetSegmenter(50).to(DEVICE).eval(), 3, not ON_GPU)
