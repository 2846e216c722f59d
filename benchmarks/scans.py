"""The measurements of docs/scans.md: ``python -m benchmarks.scans --help``."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import laspy
import numpy as np
import typer

from benchmarks.street_scans import write_street_scans

app = typer.Typer(add_completion=False)
app.command("street")(write_street_scans)


@app.command("trees")
def score_trees(directory: Path, ignore_label: Annotated[list[int] | None, typer.Option()] = None) -> None:
    """Trains boosted trees on DIRECTORY/train/*.laz, and scores them on DIRECTORY/test."""
    from sklearn.metrics import jaccard_score

    from benchmarks.boosted_trees import fit_trees, load_points

    trees = fit_trees(*load_points(directory / "train", ignore_label or []))
    start, cpu_start = time.perf_counter(), time.process_time()
    x, y = load_points(directory / "test", ignore_label or [])
    prediction = trees.predict(x)
    print_rates(len(y), time.perf_counter() - start, time.process_time() - cpu_start)
    iou = jaccard_score(y, prediction, labels=np.unique(y), average=None)
    print(f"accuracy {np.mean(prediction == y):.3f}, class mIoU {iou.mean():.3f}: {iou.round(2)}")


@app.command("object-trees")
def score_object_trees(directory: Path) -> None:
    """Trains boosted trees on DIRECTORY/train/CLASS/*, and scores them on DIRECTORY/test."""
    from benchmarks.boosted_trees import fit_trees, load_objects

    trees = fit_trees(*load_objects(directory / "train"))
    print(f"accuracy {trees.score(*load_objects(directory / 'test')):.3f}")


@app.command("thin")
def write_thinned_copies(source: Path, directory: Path) -> None:
    """Copies SOURCE/*/*.laz with coordinates only, and a density that falls away from each tile's center."""
    generator = np.random.default_rng(0)
    for path in sorted(source.glob("*/*.laz")):
        las = laspy.read(path)
        distance = np.linalg.norm(las.xyz[:, :2] - las.xyz[:, :2].mean(0), axis=1)
        las.points = las.points[generator.random(len(distance)) * distance**2 < 10**2]
        for name in ("intensity", "return_number", "number_of_returns"):
            las[name] = np.zeros(len(las.points), np.uint8)
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        las.write(directory / path.relative_to(source))


@app.command("repeat")
def write_repeated_tile(tile: Path, path: Path, num_points: int) -> None:
    """Writes a square of copies of TILE with at least NUM_POINTS points."""
    las = laspy.read(tile)
    count = -(-num_points // len(las))
    steps = np.ptp(las.X) + 1, np.ptp(las.Y) + 1
    with laspy.open(path, "w", header=copy.deepcopy(las.header)) as writer:
        for index in range(count):
            points = las.points.copy()
            for name, step, position in zip("XY", steps, divmod(index, round(count**0.5)), strict=True):
                points[name] += step * position
            writer.write_points(points)


@app.command("predict")
def measure_prediction(path: Path, model: str = "curvenet-aerial") -> None:
    """Times the whole command `pyg-dense predict PATH` on the CPU, with its start-up."""
    with tempfile.TemporaryDirectory() as directory, laspy.open(path) as reader:
        command = ["predict", path, "--model", model, "--out", directory, "--device", "cpu"]
        start, process = time.perf_counter(), subprocess.Popen([sys.executable, "-m", "pyg_dense", *command])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise typer.Exit(1)
        print_rates(reader.header.point_count, time.perf_counter() - start, usage.ru_utime + usage.ru_stime)
    print(f"peak memory {usage.ru_maxrss / 2**20:.2f} GiB")


def print_rates(num_points: int, seconds: float, cpu_seconds: float) -> None:
    print(f"{num_points:,} points in {seconds:.1f} s ({num_points / seconds:,.0f} a second)", end=", ")
    print(f"{cpu_seconds:.1f} s of CPU time ({num_points / cpu_seconds:,.0f} a second)")


if __name__ == "__main__":
    app()
