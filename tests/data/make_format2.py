"""Writes ``format2/``, a small run directory with its data set. Run it from the repository's root.

The committed sample stands for what users have stored, so do not regenerate it once format 2 is released.
"""

import shutil
from pathlib import Path

import numpy as np

from pyg_dense.nn import CurveNetNormalEstimator, Stage
from pyg_dense.train import Options, Run

DIRECTORY = Path("tests/data/format2")


def write_clouds(directory):
    """Ellipsoids with their normals."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 4), ("val", 2), ("test", 2)):
        (directory / split).mkdir(parents=True)
        for index in range(count):
            direction, radii = generator.normal(size=(40, 3)), generator.uniform(0.5, 1, 3)
            direction /= np.linalg.norm(direction, axis=1, keepdims=True)
            normal = direction / radii / np.linalg.norm(direction / radii, axis=1, keepdims=True)
            np.savez(directory / split / f"{index}.npz", pos=direction * radii, normal=normal)


def main():
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    write_clouds(DIRECTORY / "clouds")
    run = Run(Options(DIRECTORY / "clouds", DIRECTORY, 1, 32, 2, "adamw", device="cpu", model_arg=["k=4"]))
    data = run.load_data("normals")
    stages = [Stage(4, num_curves=2, curve_length=2, blocks=1)]
    run.fit(run.build_model(CurveNetNormalEstimator, width=1, stages=stages), data)
    for path in [*DIRECTORY.glob("*.png"), *DIRECTORY.glob(".lock")]:
        path.unlink()
    for path in DIRECTORY.glob("*.json"):  # A relative path to the data is valid in any checkout.
        path.write_text(path.read_text().replace(f"{Path.cwd().resolve()}/", ""))


if __name__ == "__main__":
    main()
