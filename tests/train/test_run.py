# ruff: noqa: F811
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import sample_files
import torch
from small_models import MODELS, STAGES
from small_runs import data, skip_pictures, start_run, train  # noqa: F401

from pyg_dense.config.options import parse_model_args
from pyg_dense.io import load_model
from pyg_dense.nn import CurveNetClassifier, DRNetClassifier
from pyg_dense.predict.device import choose_device
from pyg_dense.tasks import create_task
from pyg_dense.train import RECIPES, Options, Run, evaluate
from pyg_dense.train.devices import create_fabric
from pyg_dense.train.evaluation import create_runner
from pyg_dense.train.packed import PackedClouds
from pyg_dense.train.run_directory import read_run_record
from pyg_dense.train.step import TrainingStep


def test_run_directory_holds_model_and_metrics(data, tmp_path, capsys):
    model, results = train(data, tmp_path, tensorboard=bool(pytest.importorskip("tensorboard")))
    assert json.loads((tmp_path / "metrics.json").read_text()) == results
    assert (results["epoch"], results["dataset"], results["num_training_clouds"]) == (2, data.name, 9)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    assert any((tmp_path / "tensorboard").glob("events*"))
    torch.testing.assert_close(load_model(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    test_split = start_run(data, None).load_data("classification").test
    assert evaluate(load_model(tmp_path), test_split).metrics["accuracy"] == results["accuracy"]
    output = capsys.readouterr()
    assert "\r" not in output.out + output.err and output.out.count("Epoch ") == 2


def test_validation_selects_the_epoch_with_one_runner(data, tmp_path, monkeypatch):
    runners = []

    def record_runner(model):
        runners.append(create_runner(model))
        return runners[-1]

    for module in ("run", "evaluation"):
        monkeypatch.setattr(f"pyg_dense.train.{module}.create_runner", record_runner)
    _, results = train(data, tmp_path, validation=0.3, epochs=4)
    scores = [row["validation_accuracy"] for row in torch.load(tmp_path / "checkpoint.pt")["history"]]
    assert results["selected_on"] == "validation" and scores[results["epoch"] - 1] == max(scores)
    assert results["num_training_clouds"] == 5 and len(runners) == 1


def test_divergence_keeps_the_last_finite_checkpoint(data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pyg_dense.train.Recipe.get_learning_rate", lambda _, epoch, __: 1e30 if epoch else 1e-3
    )
    with pytest.raises(FloatingPointError, match="checkpoint of epoch 1 is intact"):
        train(data, tmp_path)
    assert all(value.isfinite().all() for value in torch.load(tmp_path / "checkpoint.pt")["model"].values())


@pytest.mark.parametrize(
    ("option", "expected"), [(None, ("scale",)), ("none", ()), ("noise, mix", ("noise", "mix"))]
)
def test_augment_option_overrides_the_script(data, tmp_path, option, expected):
    run, batches = start_run(data, tmp_path, epochs=1, augment=option), []
    splits = run.load_data("classification")
    run.fit(MODELS["curvenet-classifier"](), splits, lambda batch: batches.append(batch) or batch, "adamw")
    assert read_run_record(tmp_path).recipe.augmentations == expected
    assert bool(batches) == (option is None)


def test_model_args_are_parsed_as_literals():
    texts = ["curves=none", "k=8", "a=false", "b=True", "c=null", "error-weights=[0,1.5]", "d=x=y"]
    expected = {"curves": "none", "k": 8, "a": False, "b": True, "c": None, "error_weights": [0, 1.5]}
    assert parse_model_args(texts) == expected | {"d": "x=y"}


def test_model_args_are_applied_and_restored(data, tmp_path):
    run = start_run(data, tmp_path, epochs=1, model_arg=["curves=none", "k=5"])
    splits = run.load_data("classification")
    with pytest.raises(ValueError, match=r"run\.build_model"):
        run.fit(MODELS["curvenet-classifier"](), splits)
    run.fit(run.build_model(CurveNetClassifier, 5, k=6, stages=STAGES), splits)
    resumed = Run(Options(out=tmp_path, resume=True))
    config = resumed.build_model(CurveNetClassifier, 5, k=6, stages=STAGES).config
    assert (config["curves"], config["k"], resumed.options.model_arg) == ("none", 5, ["curves=none", "k=5"])
    with pytest.raises(ValueError, match="--model-arg at"):
        Run(Options(out=tmp_path, resume=True, model_arg=["k=7"]))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("k", "key=value"),
        ("curves=none", "arguments are .*max_dilation"),
        ("k=many", "many"),
        ("back_projection=no", "true or false"),
    ],
)
def test_invalid_model_arg_is_refused(assignment, message):
    with pytest.raises(ValueError, match=message):
        start_run(None, None, model_arg=[assignment]).build_model(DRNetClassifier, 5)


def test_unavailable_device_is_refused(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="--device mps"):
        choose_device("mps")
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert choose_device("mps") == "mps"
    with pytest.raises(ValueError, match="one process"):
        create_fabric("mps", 2)


@pytest.mark.parametrize(
    ("variables", "devices", "world_size", "is_external"),
    [
        ({"NTASKS": 1}, 4, 4, False),
        ({"NTASKS": 1, "STEP_NUM_TASKS": 1}, 4, 4, False),
        ({"NTASKS": 4, "NTASKS_PER_NODE": 4}, 4, 4, False),
        ({"NTASKS": 8, "STEP_NUM_TASKS": 8, "NTASKS_PER_NODE": 4, "NNODES": 2}, 4, 8, True),
    ],
)
def test_world_size_under_slurm(monkeypatch, variables, devices, world_size, is_external):
    for name, value in ({"JOB_NAME": "train", "PROCID": 0, "LOCALID": 0, "NODEID": 0} | variables).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    fabric = create_fabric("cpu", devices)
    assert fabric.world_size == world_size
    assert fabric.strategy.cluster_environment.creates_processes_externally == is_external


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "one-task Slurm job"])
def test_two_processes_evaluate_as_one(tmp_path, launcher):
    for split, num_clouds in (("train", 8), ("test", 71)):  # Three evaluation batches, the last one short.
        sample_files.hdf5(tmp_path / f"data/{split}.h5", num_clouds, points=256, classes=5)
    code = """
import torch
from small_models import MODELS
from pyg_dense.train import script

def main(run):
    assert run.fabric.world_size == 2
    data = run.load_data("classification")
    for name in ("curvenet-segmenter", "drnet-classifier"):  # A user's own loop, without the error term.
        model = torch.nn.parallel.DistributedDataParallel(MODELS[name]())
        for _ in range(2):
            model(torch.rand(2, 30, 3)).sum().backward()
    run.fit(MODELS["curvenet-classifier"](), data)

script(main)
"""
    command = [sample_files.write(tmp_path / "main.py", code), "--data", tmp_path / "data"]
    command += ["--out", tmp_path / "run", "--epochs=1", "--batch-size=4", "--votes=2", "--device=cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if launcher == "torchrun":
        options = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        command = ["-m", "torch.distributed.run", *options, "--rdzv-endpoint=127.0.0.1:0", *command]
    else:
        command.append("--devices=2")
        environment |= {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    subprocess.run([sys.executable, *command], env=environment, check=True, timeout=400)
    results = json.loads((tmp_path / "run/metrics.json").read_text())
    test_split = start_run(tmp_path / "data", None).load_data("classification").test
    assert results["clouds"] == 71
    assert evaluate(load_model(tmp_path / "run"), test_split).metrics.items() <= results.items()
    assert evaluate(load_model(tmp_path / "run"), test_split, votes=2).metrics == results["voted"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["curvenet-classifier", "drnet-classifier"])
def test_captured_step_equals_eager_step(data, tmp_path, name):
    splits, states = Run(Options(data, tmp_path)).load_data("classification"), []
    batch = PackedClouds(splits.train, splits.card, torch.device("cuda")).batch(torch.arange(8))
    recipe = replace(RECIPES["curvenet-classification"], max_grad_norm=None)
    for capture in (False, True):
        torch.manual_seed(0)
        model = MODELS[name](sampling="index", dropout=0.0).cuda()
        step = TrainingStep(
            model, recipe.build_optimizer(model), create_task(splits.card), recipe, capture=capture
        )
        for index in range(12):
            step(batch, 1e-6 * index, 0.5 if index < 6 else 0.1)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-2)
