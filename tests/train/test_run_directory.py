# ruff: noqa: F811
"""No failure, mistake or second process loses a run's work."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from small_models import MODELS
from small_runs import data, read_files, skip_pictures, start_run, train  # noqa: F401

from pyg_dense.io import load_model
from pyg_dense.train import RECIPES, Options, Run
from pyg_dense.train.run_directory import read_run_record


@pytest.fixture
def finished(data, tmp_path):
    train(data, tmp_path / "run", epochs=1, votes=2)
    return tmp_path / "run"


def fill_disk_after(patch, write_count):
    remaining = iter(range(write_count))

    def fsync(_):
        if next(remaining, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize(
    ("write_count", "name", "options"),
    [
        (3, "curvenet-classifier", {}),
        pytest.param(6, "drnet-classifier", {"recipe": "drnet-segmentation"}, marks=pytest.mark.slow),
        (6, "curvenet-classifier", {"validation": 0.3}),
        pytest.param(9, "curvenet-classifier", {}, marks=pytest.mark.slow),
    ],
)
def test_resume_after_full_disk_gives_the_same_weights(
    data, tmp_path, monkeypatch, write_count, name, options
):
    expected, _ = train(data, tmp_path / "whole", MODELS[name], **options)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*interrupted"):
        fill_disk_after(patch, write_count)
        train(data, tmp_path / "interrupted", MODELS[name], **options)
    assert not list((tmp_path / "interrupted").glob(".*.partial"))
    resumed, _ = train(data, tmp_path / "interrupted", MODELS[name], resume=True, **options)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_existing_run_needs_overwrite_or_the_same_settings(data, finished):
    with pytest.raises(FileExistsError, match="--resume"):
        train(data, finished)
    with pytest.raises(ValueError, match="--batch-size at 4, not 6"):
        train(data, finished, resume=True, batch_size=6)
    assert train(data, finished, resume=True, epochs=2)[1]["epoch"] == 2
    assert train(data, finished, overwrite=True, epochs=1)[1]["epoch"] == 1


def test_resume_of_finished_run_keeps_its_results(data, finished):
    expected = read_files(finished)
    assert "voted" in train(data, finished, resume=True, epochs=None)[1]
    assert read_files(finished)["metrics.json"] == expected["metrics.json"]


def test_resume_uses_the_stored_recipe_and_precision(data, tmp_path, monkeypatch):
    train(data, tmp_path, epochs=1, recipe="adamw", precision="bf16")
    expected = replace(RECIPES["adamw"], epochs=2, batch_size=4)
    monkeypatch.setitem(RECIPES, "adamw", RECIPES["drnet-classification"])
    train(data, tmp_path, resume=True)
    record = read_run_record(tmp_path)
    assert (record.recipe, record.precision) == (expected, "bf16")
    assert torch.load(tmp_path / "checkpoint.pt")["history"][1]["learning_rate"] < expected.learning_rate


def test_resume_without_a_run_or_checkpoint_is_refused(data, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out in (tmp_path / "mistyped", None):
        with pytest.raises(FileNotFoundError, match="no run to resume"):
            train(data, out, resume=True)
    (finished / "checkpoint.pt").unlink()
    expected = read_files(finished)
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.pt is missing"):
        train(data, finished, resume=True)
    assert read_files(finished) == expected and list(tmp_path.iterdir()) == [finished]


def test_resume_with_other_labels_is_refused(data, finished):
    run = start_run(data, finished, resume=True)
    splits = run.load_data("classification")
    with pytest.raises(ValueError, match=r"labels.*'e'"):
        run.fit(
            MODELS["curvenet-classifier"](), replace(splits, card=replace(splits.card, labels=list("abcde")))
        )


def test_overwrite_keeps_the_old_run_until_the_first_epoch_is_written(data, finished, monkeypatch):
    expected = read_files(finished)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pyg_dense.train.step.TrainingStep.__call__", interrupt)
        train(data, finished, overwrite=True, seed=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        fill_disk_after(patch, 3)
        train(data, finished, overwrite=True, seed=1)
    assert read_files(finished) == expected


def test_concurrent_run_with_the_same_out_is_refused(data, tmp_path):
    first, second = start_run(data, tmp_path, epochs=1), start_run(data, tmp_path, seed=1)
    splits, model = first.load_data("classification"), MODELS["curvenet-classifier"]()

    def start_second(batch):
        with pytest.raises(FileExistsError, match="in use by another run"):
            second.fit(MODELS["curvenet-classifier"](), splits)
        return batch

    first.fit(model, splits, start_second)
    with pytest.raises(FileExistsError, match="already holds a run"):
        second.fit(model, splits)
    assert read_run_record(tmp_path).settings["seed"] == 0


def test_concurrent_runs_without_out_get_separate_directories(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [start_run(data, None, epochs=1, seed=seed) for seed in range(2)]
    splits = runs[0].load_data("classification")
    for run in runs:
        run.fit(MODELS["curvenet-classifier"](), splits)
    assert [read_run_record(f"runs/{name}").settings["seed"] for name in ("run", "run-2")] == [0, 1]
    shutil.rmtree("runs/run")
    assert Run(Options(resume=True)).directory.path == Path("runs/run-2")


def test_damaged_checkpoint_is_refused(data, finished):
    path = finished / "checkpoint.pt"
    content = path.read_bytes()
    checkpoint = torch.load(path)
    checkpoint["model"]["out.bias"][0] = torch.nan
    torch.save(checkpoint, path)
    zeroed = [content[:start] + bytes(4096) + content[start + 4096 :] for start in (0, len(content) // 2)]
    for damaged in (path.read_bytes(), *zeroed, content[:-100], b""):
        path.write_bytes(damaged)
        expected = read_files(finished)
        with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
            train(data, finished, resume=True)
        assert read_files(finished) == expected


def test_resume_replaces_a_damaged_model_file(data, finished):
    expected = load_model(finished).state_dict()
    (finished / "model.safetensors").write_bytes(b"")
    train(data, finished, resume=True, epochs=None)
    torch.testing.assert_close(load_model(finished).state_dict(), expected, rtol=0, atol=0)


def test_damaged_record_is_refused(finished):
    record = json.loads((finished / "run.json").read_text())
    changes = [{"settings": []}, {"settings": {"epochs": "x"}}, {"recipe": None}, {"format_version": None}]
    changes += [{"recipe": record["recipe"] | {key: "x"}} for key in ("optimizer", "learning_rate")]
    changes += [{"precision": 7}]
    contents = [
        b"",
        b"\xff\xfe\x00",
        b"[1]",
        b"{}",
        *(json.dumps(record | change).encode() for change in changes),
    ]
    for content in contents:
        (finished / "run.json").write_bytes(content)
        with pytest.raises(ValueError, match=r"run\.json is .*damaged"):
            Run(Options(out=finished, resume=True))
    (finished / "run.json").write_text(json.dumps(record | {"format_version": 9}))
    with pytest.raises(ValueError, match="format version 9: upgrade"):
        read_run_record(finished)
