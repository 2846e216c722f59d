"""What a user waits for besides the steps: imports, compiling, transforms, data sets and the loop."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trimesh
from torch_geometric.data import Data

from benchmarks.measure import (
    BATCH_SIZE,
    DEVICE,
    ON_GPU,
    create_batch,
    sample_surfaces,
)
from pyg_dense import nn, transforms
from pyg_dense.datasets import ModelNet, Splits
from pyg_dense.diagnostics.timing import (
    Row,
    create_model_jobs,
    measure_median_times,
    measure_time,
)
from pyg_dense.io import ModelCard
from pyg_dense.train import Options, Run

FIRST_STEP = f"""
import torch
from pyg_dense.nn import CurveNetClassifier
CurveNetClassifier(40).to("{DEVICE}")(torch.rand(2, 1024, 3, device="{DEVICE}")).sum().backward()
"""


def measure_process(*args: str, **environment: str) -> float:
    command = [sys.executable, *args]
    return measure_time(
        partial(subprocess.run, command, env=os.environ | environment, check=True, capture_output=True)
    )


def measure_epoch_and_steps(directory: Path) -> tuple[float, float]:
    steps = 300 if ON_GPU else 12
    clouds = [Data(pos=sample_surfaces([1024]).cpu(), y=number % 2) for number in range(BATCH_SIZE * steps)]
    run = Run(Options(out=directory, epochs=2, batch_size=BATCH_SIZE, recipe="paper"))
    run.fit(
        nn.CurveNetClassifier(2),
        Splits("spheres", clouds, clouds[:2], ModelCard("classification", ["a", "b"])),
    )
    jobs = create_model_jobs(
        nn.CurveNetClassifier(40),
        "classification",
        create_batch("classification", [1024] * BATCH_SIZE),
        ON_GPU,
        ON_GPU,
    )
    step_time = measure_median_times({"step": jobs["Training"]}, 4, warm_up=6)["step"]
    return 1000 * run.directory.read_checkpoint()["history"][1]["seconds"], steps * step_time


def measure_cases(directory: Path) -> Iterator[tuple[str, float]]:
    for module in ("torch_geometric.nn", "pyg_dense.nn"):
        yield (
            f"A process that imports {module}",
            min(measure_process("-c", f"import {module}") for _ in range(2)),
        )
    yield "pyg-dense --help", measure_process("-m", "pyg_dense", "--help")
    for state in ("cold", "warm"):
        caches = {"NUMBA_CACHE_DIR": str(directory / "numba"), "TRITON_CACHE_DIR": str(directory / "triton")}
        yield (
            f"A process up to its first training step, {state} cache",
            measure_process("-c", FIRST_STEP, **caches),
        )

    mesh = trimesh.creation.icosphere(5)
    (directory / "raw/ball/train").mkdir(parents=True)
    for number in range(20):
        mesh.export(directory / f"raw/ball/train/ball_{number}.off")
    ModelNet(directory, num_points=1000)  # Loads the kernels, which differ for much smaller clouds.
    yield "Processing 20 ModelNet meshes of 20,480 faces", measure_time(lambda: ModelNet(directory))
    yield (
        "pyg-dense predict, one such mesh",
        measure_process("-m", "pyg_dense", "predict", str(directory / "raw/ball/train/ball_0.off")),
    )

    batch = create_batch("classification", [2048] * 32)
    selected = [transforms.RandomScaleShift(), transforms.NormalizeUnitBall(), transforms.RandomPoints(1024)]
    selected += [transforms.FarthestPoints(1024), transforms.KNNGraph(20)]
    yield from measure_median_times(
        {f"{type(transform).__name__}, 32 × 2,048": partial(transform, batch) for transform in selected}
    ).items()
    yield from zip(
        ["An epoch of the training loop", "Its steps alone"],
        measure_epoch_and_steps(directory / "run"),
        strict=True,
    )


def measure_interfaces() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for name, milliseconds in measure_cases(Path(directory)):
            yield {"What": name, "Time": milliseconds}
