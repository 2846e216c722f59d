import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sample_files
import torch
from small_runs import read_files, skip_pictures  # noqa: F401
from typer.testing import CliRunner

from pyg_dense.cli import app
from pyg_dense.io import load_model

SMALL_MODEL = ["--model-arg=k=6", '--model-arg=stages=[{"channels": 16, "num_curves": 4, "blocks": 1}]']


def invoke(*args, status=0):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def train(data, out, *args, status=0):
    options = ["--data", data, "--out", out, "--epochs=1", "--num-points=40", "--batch-size=4"]
    return invoke("train", *options, *args, status=status)


def read_metrics(out):
    return json.loads((out / "metrics.json").read_text())


@pytest.fixture
def classes(tmp_path):
    return sample_files.modelnet(tmp_path / "data", ("bolt", "nut"))


@pytest.fixture
def finished(classes, tmp_path):
    train(classes, tmp_path / "run", *SMALL_MODEL)
    return tmp_path / "run"


def test_help_does_not_import_torch():
    code = "import sys; from pyg_dense.cli import app; app(['train', '--help'], standalone_mode=False); "
    code += "sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0 and b"--model-arg" in result.stdout.replace(b"\x1b", b"")


def test_resume_needs_only_the_directory_and_ignores_added_files(classes, finished):
    shutil.copy(classes / "nut/train/nut_0000.off", classes / "nut/train/added.off")
    assert "Resuming after epoch 1" in invoke("train", "--out", finished, "--resume", "--epochs=2").stdout
    assert read_metrics(finished)["num_training_clouds"] == 6 and load_model(finished).config["k"] == 6


def test_resume_after_a_class_is_renamed_is_refused(classes, finished):
    expected = read_files(finished)
    (classes / "bolt").rename(classes / "screw")
    (line,) = invoke("train", "--out", finished, "--resume", "--epochs=2", status=1).stderr.splitlines()
    assert "bolt" in line and read_files(finished) == expected


def test_resume_after_the_data_moved(classes, finished, tmp_path):
    invoke("train", "--out", finished, "--resume", "--data", classes.rename(tmp_path / "moved"))
    invoke("train", "--out", finished, "--resume", "--epochs=2")
    assert json.loads(invoke("evaluate", finished, "--json").stdout)["clouds"] == 4


@pytest.mark.parametrize(
    ("splits", "reported", "selected_on"),
    [(("val", "test"), "test", "validation"), (("val",), "validation", "last epoch")],
)
def test_validation_directory_is_not_trained_on(tmp_path, splits, reported, selected_on):
    data = sample_files.modelnet(tmp_path / "data", "ab", [("train", 3), *((split, 2) for split in splits)])
    train(data, tmp_path / "run", *SMALL_MODEL)
    metrics = read_metrics(tmp_path / "run")
    assert (metrics["split"], metrics["selected_on"]) == (reported, selected_on)
    assert (metrics["num_training_clouds"], metrics["clouds"]) == (6, 4)


def test_init_keeps_the_encoder_and_its_up_axis(finished, tmp_path):
    data, out, initial = (
        sample_files.modelnet(tmp_path / "other", "abc"),
        tmp_path / "tuned",
        load_model(finished),
    )
    train(data, out, "--init", finished, "--learning-rate=0.00001", "--up=y", "--model-arg=dropout=0.1")
    shutil.rmtree(finished)  # A resumed run no longer needs the initial model.
    invoke("train", "--out", out, "--resume", "--epochs=2")
    tuned = load_model(out)
    assert tuned.card.labels == list("abc") and tuned.config["dropout"] == 0.1
    assert (tuned.card.preprocessing.up, tuned.card.preprocessing.input_up) == ("z", "y")
    torch.testing.assert_close(tuned.fc.lin.weight, initial.fc.lin.weight, atol=1e-3, rtol=0)


def test_init_from_the_output_directory_survives_a_failure(classes, finished):
    expected = read_files(finished)
    train(classes, finished, "--init", finished, status=1)
    train(
        classes,
        finished,
        "--init",
        finished,
        "--overwrite",
        "--learning-rate=1e30",
        "--batch-size=2",
        status=1,
    )
    assert read_files(finished) == expected


def test_evaluate_without_a_readable_record(classes, finished):
    (finished / "run.json").write_text("[")
    (line,) = invoke("evaluate", finished, status=1).stderr.splitlines()
    assert "run.json" in line
    (finished / "run.json").unlink()
    assert "--data" in invoke("evaluate", finished, status=1).stderr
    assert "accuracy" in invoke("evaluate", finished, "--data", classes).stdout


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--network=pointnet", "curvenet, drnet"),
        ("--model-arg=merge=sum", "its arguments are"),
        ("--model-arg=curves=short", "'curves' must be"),
        ("--augment=flip", "no augmentation 'flip'"),
    ],
)
def test_invalid_option_gives_one_line(classes, tmp_path, option, message):
    (line,) = train(classes, tmp_path / "run", option, status=1).stderr.splitlines()
    assert message in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("statement", "expected_error"),
    [
        ("int('x')", ValueError),
        ("Path('absent').read_text()", FileNotFoundError),
        ("import absent_module", ImportError),
        ("run.fit(Buggy(), run.load_data('classification'))", ValueError),
        ("LPFAConv(8, 8)(torch.rand(4, 5), torch.rand(4, 3), torch.zeros(2, 0).long())", ValueError),
        ("run.load_data('normals')", SystemExit),
    ],
)
def test_only_a_refusal_loses_its_traceback(tmp_path, monkeypatch, statement, expected_error):
    code = f"""
from pathlib import Path
import torch
from pyg_dense.nn import LPFAConv
from pyg_dense.train import script

class Buggy(torch.nn.BatchNorm1d):
    def __init__(self):
        super().__init__(3)

    def forward(self, data):
        return super().forward(data.pos[0])

def main(run):
    {statement}

script(main)
"""
    for split in ("train", "test"):
        sample_files.hdf5(tmp_path / f"data/{split}.h5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py", "--data=data"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.
    with pytest.raises(expected_error) as caught:
        runpy.run_path(str(sample_files.write(tmp_path / "main.py", code)), run_name="__main__")
    assert expected_error is not SystemExit or caught.value.code == 1
