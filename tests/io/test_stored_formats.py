"""What users stored with a release must open in every later one."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from golden import DATA
from small_runs import skip_pictures  # noqa: F401
from typer.testing import CliRunner

from pyg_dense.cli import app
from pyg_dense.io import load_model
from pyg_dense.train import RECIPES, Options, Recipe, Run
from pyg_dense.train.run_directory import read_run_record

ADAMW = Recipe("adamw", 0.002, "warm_cosine", 1e-5, 0.05, 2, 8, True, 0.2, 1.0, ("scale",), False)


def invoke(*args):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def changed_defaults(monkeypatch):
    for name, recipe in RECIPES.items():
        monkeypatch.setitem(RECIPES, name, replace(recipe, learning_rate=1.0, augmentations=("noise",)))
    monkeypatch.setattr("pyg_dense.train.recipe_options.DEFAULT_RECIPE", "drnet-classification")
    monkeypatch.setattr("pyg_dense.train.recipe_options._BUILT_IN_OVERRIDES", {"batch_size": 3})


@pytest.mark.parametrize(("sample", "batch_size"), [("format1", 8), ("format2", 2)])
def test_run_evaluates_and_resumes_with_its_settings(
    tmp_path, monkeypatch, changed_defaults, sample, batch_size
):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(DATA / sample, tmp_path / "tests/data" / sample)
    expected = json.loads((directory / "metrics.json").read_text())["normal_error"]
    assert json.loads(invoke("evaluate", directory, "--json"))["normal_error"] == pytest.approx(
        expected, abs=2e-3
    )
    for epochs in (2, 3):  # The second time, the migrated run is resumed.
        invoke("train", "--out", directory, "--resume", "--epochs", epochs, "--device=cpu")
        record = read_run_record(directory)
        assert record.format_version == 2 and record.precision == "32"
        assert record.recipe == replace(ADAMW, epochs=epochs, batch_size=batch_size)
        assert len(torch.load(directory / "checkpoint.pt")["history"]) == epochs
    assert load_model(directory).config == load_model(DATA / sample).config


def test_format1_run_resumes_from_a_script(tmp_path, changed_defaults):
    directory = shutil.copytree(DATA / "format1", tmp_path / "run")
    model, run = load_model(directory), Run(Options(out=directory, resume=True, epochs=2, device="cpu"))
    assert run.fit(model, run.load_data("normals"))["epoch"] == 2
    assert read_run_record(directory).recipe == ADAMW


def test_format1_votes_are_read_from_the_metrics(tmp_path):
    directory = shutil.copytree(DATA / "format1", tmp_path / "run")
    (directory / "metrics.json").write_text(json.dumps({"votes": 10}))
    assert Run(Options(out=directory, resume=True)).options.votes == 10
