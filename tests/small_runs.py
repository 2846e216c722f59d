"""Training runs at a size that tests can afford."""

import pytest
import sample_files
from small_models import MODELS

from pyg_dense.train import Options, Run


def write_dataset(directory):
    for split, num_clouds in (("train", 9), ("test", 5)):
        sample_files.hdf5(directory / f"{split}.h5", num_clouds, classes=5)
    return directory


def start_run(data, out, **options):
    return Run(Options(data, out, **{"epochs": 2, "batch_size": 4, "device": "cpu"} | options))


def train(data, out, create_model=MODELS["curvenet-classifier"], **options):
    """Returns the trained model and the content of ``metrics.json``."""
    run = start_run(data, out, **options)
    splits = run.load_data("classification")
    model = create_model()
    return model, run.fit(model, splits)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clouds"))


@pytest.fixture(autouse=True)
def skip_pictures(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr("pyg_dense.train.run.plot_run", lambda *_: [])
    monkeypatch.setattr("pyg_dense.plot.plot_history", lambda *_: None)
    monkeypatch.setattr("pyg_dense.train.run_directory.RunDirectory.write_picture", lambda *_: None)
