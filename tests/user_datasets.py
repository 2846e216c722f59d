"""Small data sets as users lay them out, and a way to train and evaluate on them in-process."""

import json

import h5py
import numpy as np
import torch
from sample_files import table, write
from typer.testing import CliRunner

from pyg_dense import nn
from pyg_dense.cli import app
from pyg_dense.io import save_model
from pyg_dense.train import Options, Run


def draw_box(seed, size=(1, 1, 1), num_points=40):
    return np.random.default_rng(seed).random((num_points, 3)) * size


def write_classes(directory, classes=("flat", "tall"), count=5, suffix=".xyz", seed=0):
    """Boxes whose z extent grows with the index of their class."""
    for label, name in enumerate(classes):
        for index in range(count):
            pos = draw_box([seed, label, index], (1, 1, 0.2 + 3 * label))
            write(directory / name / f"{index}{suffix}", table(pos))
    return directory


def write_labelled(path, pos, labels):
    return write(path, "x,y,z,label\n" + table(np.c_[pos, labels], ","))


def write_tiles(directory, count=5, num_points=200, seed=0):
    """Survey coordinates, labelled 2 in the lower half and 6 in the upper."""
    for index in range(count):
        pos = draw_box([seed, index], num_points=num_points)
        write_labelled(
            directory / f"{index}.csv", pos + np.array([5e5, 4e6, 0]), np.where(pos[:, 2] > 0.5, 6, 2)
        )
    return directory


def write_hdf5(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def draw_spheres(seed, count, num_points=40):
    """``[count, num_points, 3]``, unit vectors: clouds in the unit ball that are their own normals."""
    pos = np.random.default_rng(seed).normal(size=(count, num_points, 3))
    return (pos / np.linalg.norm(pos, axis=2, keepdims=True)).astype(np.float32)


def create_model(task, num_outputs):
    options = {"k": 4, "stages": [nn.Stage(16, blocks=1), nn.Stage(16, 8, 0.6, blocks=1)]}
    if task == "normals":
        return nn.CurveNetNormalEstimator(width=1, **options)
    return (nn.CurveNetClassifier if task == "classification" else nn.CurveNetSegmenter)(
        num_outputs, **options
    )


def save_untrained_model(path, card):
    """Its norms have seen data, so that its output varies between points and clouds."""
    model = create_model(card.task, len(card.labels))
    with torch.no_grad():
        for _ in range(25):
            model(torch.rand(4, 24, 3) * 1.2 - 0.6)
    save_model(model, path, card)
    return path


def train_run(data, out, task=None, **options):
    """Returns the content of ``metrics.json``."""
    run = Run(
        Options(data, out, **{"epochs": 1, "batch_size": 4, "num_points": 24, "device": "cpu"} | options)
    )
    splits = run.load_data(task)
    return run.fit(create_model(splits.card.task, splits.num_classes), splits)


def invoke(*arguments, exit_code=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def invoke_json(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)
