import json
from dataclasses import replace

import pytest
import sample_files
import torch
from typer.testing import CliRunner

from pyg_dense.cli import app
from pyg_dense.datasets import load_splits
from pyg_dense.io import read_cloud
from pyg_dense.train import evaluate
from pyg_dense.train.networks import adapt_model


def invoke(*args, status=0):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def train(data, out, *args):
    invoke("train", "--data", data, "--out", out, "--epochs=1", "--num-points=40", "--batch-size=4", *args)
    return out


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    return train(sample_files.modelnet(directory / "data", ("bolt", "nut")), directory / "run")


def test_evaluate_reproduces_the_run_score(classifier):
    assert {"history.png", "confusion.png", "curves.png", "log.csv"} <= {
        file.name for file in classifier.iterdir()
    }
    scores = json.loads(invoke("evaluate", classifier, "--json").stdout)
    assert scores["accuracy"] == json.loads((classifier / "metrics.json").read_text())["accuracy"]
    table = invoke("evaluate", classifier, "--votes=2", "--repeats=2").stdout
    assert "bolt" in table and "accuracy std" in table


def test_predict_continues_after_an_invalid_file(classifier, tmp_path):
    valid_file = classifier.parent / "data/nut/test/nut_0000.off"
    invalid_file = sample_files.write(tmp_path / "bad.ply", "")
    files = [invalid_file, tmp_path / "absent.xyz", valid_file]
    result = invoke(
        "predict", *files, "--model", classifier, "--json", "--plot", tmp_path / "a.png", status=1
    )
    record = json.loads(result.stdout)
    assert record["file"] == str(valid_file)
    assert record["label"] == max(record["scores"], key=record["scores"].get)
    assert [str(file) in line for file, line in zip(files, result.stderr.splitlines(), strict=False)] == [
        True
    ] * 2
    assert (tmp_path / "a.png").stat().st_size > 0


def test_trained_segmenter_labels_every_input_point(tmp_path):
    model = train(sample_files.scans(tmp_path / "data"), tmp_path / "run", "--network=drnet")
    scan = sample_files.scans(tmp_path / "new", 1, points=500) / "scan0.csv"
    for _ in range(2):
        invoke("predict", scan, "--model", model, "--out", tmp_path / "out", "--up=y")
    assert sorted(file.name for file in (tmp_path / "out").glob("*.ply")) == ["scan0-2.ply", "scan0.ply"]
    labelled = read_cloud(tmp_path / "out/scan0.ply")
    assert torch.equal(labelled.pos, read_cloud(scan).pos) and set(labelled.y.tolist()) <= {2, 6}
    assert (model / "dilations.png").exists()


def test_trained_normal_estimator_gives_unit_normals(classifier, tmp_path):
    model = train(classifier.parent / "data", tmp_path / "run", "--task=normals", "--network=drnet")
    invoke("predict", classifier.parent / "data/nut/test/nut_0000.off", "--model", model, "--out", tmp_path)
    normal = read_cloud(tmp_path / "nut_0000.ply").normal
    torch.testing.assert_close(normal.norm(dim=1), torch.ones(8).to(normal))


@pytest.mark.slow
def test_adapted_head_classifies_without_training():
    data = load_splits(None, num_points=1024)
    model = adapt_model("curvenet-modelnet40", replace(data, train=data.train[:18]))
    assert evaluate(model, data.test, data.card).metrics["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train", "--data=absent"], "no files in absent"),
        (["train", "--recipe=fast", "--num-points=8"], "no recipe 'fast'"),
        (["evaluate", "absent"], "no model file"),
        (["predict", "a.off", "--model=absent"], "no model file"),
    ],
)
def test_invalid_argument_gives_one_line(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (line,) = invoke(*args, status=1).stderr.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_default_model_classifies_real_meshes(real_data):
    files = sorted(real_data.glob("raw/ModelNet10/raw/*/test/*.off"))
    labels = [json.loads(line)["label"] for line in invoke("predict", *files, "--json").stdout.splitlines()]
    assert len(files) == 20
    assert sum(label == file.parts[-3] for label, file in zip(labels, files, strict=True)) >= 16
