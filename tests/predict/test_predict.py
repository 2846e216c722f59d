import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from sample_files import table, write
from torch_geometric.data import Data
from user_datasets import draw_box, invoke, invoke_json, save_untrained_model, write_tiles

from pyg_dense.datasets import BuiltInShapes, load_splits
from pyg_dense.io import ModelCard, load_model, read_cloud, write_ply
from pyg_dense.predict import predict
from pyg_dense.transforms import Preprocessing


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    card = ModelCard("segmentation", ["2", "6"], preprocessing=Preprocessing(24))
    return save_untrained_model(tmp_path_factory.mktemp("model") / "model.safetensors", card)


def test_shipped_classifier_ignores_a_stray_point():
    model, pos = load_model("curvenet-modelnet40"), BuiltInShapes(size=2, num_points=1024)[1].pos
    clean, with_stray = (predict(model, Data(pos=p)) for p in (pos, torch.cat([pos, 4 * torch.eye(3)[:1]])))
    assert torch.equal(clean.values, with_stray.values) and torch.equal(clean.sample, with_stray.sample)


def test_outliers_get_a_label_and_withheld_or_nan_points_do_not(segmenter):
    cloud = Data(pos=torch.rand(100, 3).double(), withheld=torch.arange(100) == 2)
    cloud.pos[0], cloud.pos[1] = 50, torch.nan
    values, sample = predict(load_model(segmenter), cloud)
    assert (values < 0).nonzero().flatten().tolist() == [1, 2] and sample.max() < 1
    assert not (sample == cloud.pos[2]).all(1).any()


def test_searches_get_float32_positions(segmenter):
    dtypes = set()

    class RecordDtypes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if str(function).startswith(("pyg_dense.fps", "pyg_dense.knn")):
                dtypes.add(args[0].dtype)
            return function(*args, **kwargs or {})

    model = load_model(segmenter)
    with RecordDtypes():
        predict(model, Data(pos=torch.rand(100, 3).double() + 5e6))
    assert dtypes == {torch.float32}


def test_directory_input_is_mirrored_and_outputs_are_not_replaced(segmenter, tmp_path):
    for name in ("a", "b"):
        write_tiles(tmp_path / "in" / name, 1)
    out = tmp_path / "in/out"
    for _ in range(2):
        invoke("predict", tmp_path / "in", "--model", segmenter, "--out", out)
    names = sorted(path.relative_to(out).as_posix() for path in out.rglob("*.ply"))
    assert names == ["a/0-2.ply", "a/0.ply", "b/0-2.ply", "b/0.ply"]
    labelled = read_cloud(out / "a/0.ply")
    assert torch.equal(labelled.pos, read_cloud(tmp_path / "in/a/0.csv").pos)
    assert set(labelled.y.tolist()) <= {2, 6}


@pytest.mark.parametrize("suffix", [".ply", ".csv", ".xyz", ".npy", ".npz", ".pcd"])
def test_out_with_a_cloud_suffix_is_the_output_file(segmenter, tmp_path, suffix):
    if suffix == ".pcd":
        pytest.importorskip("pypcd4")
    source, out = write_tiles(tmp_path, 1) / "0.csv", tmp_path / f"new/labelled{suffix}"
    assert invoke_json("predict", source, "--model", segmenter, "--out", out)["output"] == str(out)
    cloud, labelled = read_cloud(source), read_cloud(out)
    assert torch.equal(labelled.pos, cloud.pos)
    assert torch.equal(labelled.y, 2 + 4 * predict(load_model(segmenter), cloud).values)


@pytest.mark.parametrize(
    ("inputs", "out", "message"),
    [
        (["0.csv"], "0.csv", "replaces no file"),
        (["."], "a.ply", "2 inputs"),
        (["0.csv"], "a.stl", "written as"),
    ],
)
def test_invalid_out_file_is_refused(segmenter, tmp_path, monkeypatch, inputs, out, message):
    monkeypatch.chdir(write_tiles(tmp_path, 2))
    assert message in invoke("predict", *inputs, "--model", segmenter, "--out", out, exit_code=1).stderr
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("out", ["predictions", "."])
def test_predictions_are_not_data_until_they_are_moved(segmenter, tmp_path, monkeypatch, out):
    monkeypatch.chdir(write_tiles(tmp_path))
    invoke("predict", "0.csv", "--model", segmenter, "--out", out)
    splits = load_splits(".")
    assert len(splits.train) + len(splits.test) == 5 and "predict" in splits.skipped[0]
    (tmp_path / out / "0.ply").rename(tmp_path / "corrected.ply")
    splits = load_splits(".")
    assert len(splits.train) + len(splits.test) == 6


def test_output_keeps_the_colors_and_the_plot_has_a_legend(segmenter, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    write_ply(source := tmp_path / f"{'n' * 250}.ply", torch.rand(50, 3), color=torch.rand(50, 3))
    record = invoke_json(
        "predict", source, "--model", segmenter, "--out", tmp_path, "--plot", tmp_path / "a.png"
    )
    assert torch.equal(read_cloud(record["output"]).color, read_cloud(source).color)
    legend = {text.get_text() for text in figures[0].legends[0].get_texts()}
    assert legend == {label for label, fraction in record["scores"].items() if fraction}


def test_normals_are_rotated_back_to_the_input_axis(tmp_path):
    model = load_model(
        save_untrained_model(tmp_path / "model", ModelCard("normals", preprocessing=Preprocessing(24)))
    )
    pos, rotation = torch.rand(60, 3), torch.tensor([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])  # z up to y up
    expected = predict(model, Data(pos=pos)).values @ rotation
    torch.testing.assert_close(predict(model, Data(pos=pos @ rotation), up="y").values, expected)


def test_bad_file_does_not_stop_the_others(segmenter, tmp_path):
    files = [write(tmp_path / "nan.xyz", table(np.full((5, 3), np.nan))), tmp_path / "absent.xyz"]
    valid_file = write(tmp_path / "good.xyz", table(draw_box(0)))
    result = invoke(
        "predict", *files, valid_file, "--model", segmenter, "--out", tmp_path, "--json", exit_code=1
    )
    assert json.loads(result.stdout)["file"] == str(valid_file)
    assert all(str(file) in line for file, line in zip(files, result.stderr.splitlines(), strict=True))


@pytest.mark.slow
def test_predict_imports_nothing_from_train():
    code = "import sys, pyg_dense.predict.files; assert 'pyg_dense.train' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
