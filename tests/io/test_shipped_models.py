import pytest
import torch
from torch.nn import functional as F
from torch_geometric.data import Data

from benchmarks.robustness import CORRUPTIONS
from pyg_dense.datasets import BuiltInShapes, load_splits
from pyg_dense.io import load_model
from pyg_dense.io.model_file import PRETRAINED
from pyg_dense.predict import predict
from pyg_dense.tasks import create_task
from pyg_dense.train import evaluate


def test_files_are_small():
    file_sizes = [file.stat().st_size for file in PRETRAINED.iterdir()]
    assert max(file_sizes) < 5_000_000 and sum(file_sizes) < 25_000_000


@pytest.mark.parametrize("name", sorted(file.stem for file in PRETRAINED.iterdir()))
def test_card_has_the_command_score_and_terms(name):
    model = load_model(name)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert {"command", create_task(model.card).main_metric, "terms"} <= set(model.card.notes)


@pytest.mark.parametrize("name", ["curvenet-modelnet40", "curvenet-robust"])
def test_classifier_recognizes_an_airplane(name):
    model, airplane = load_model(name), BuiltInShapes(size=1, num_points=1024)[0]
    assert model.card.labels[model(Data(pos=airplane.pos)).argmax()] == "airplane"


def test_classifiers_have_the_same_labels():
    assert load_model("curvenet-robust").card.labels == load_model("curvenet-modelnet40").card.labels


@pytest.mark.parametrize("corruption", ["Gaussian noise of 0.04", "160 points", "Rotated about the up axis"])
def test_robust_classifier_recognizes_a_corrupted_airplane(corruption):
    model, airplane = load_model("curvenet-robust"), BuiltInShapes(size=1, num_points=1024)[0]
    pos = CORRUPTIONS[corruption](airplane.pos)
    assert model.card.labels[predict(model, Data(pos=pos)).values.argmax()] == "airplane"


def test_normal_estimator_fits_a_sphere_in_any_units():
    expected = F.normalize(torch.randn(3000, 3))
    actual = predict(load_model("curvenet-normals"), Data(pos=250 * expected + 1000)).values
    assert 1 - F.cosine_similarity(actual, expected).abs().mean() < 0.02


@pytest.mark.slow
def test_normal_estimator_reproduces_its_score(real_data):
    model = load_model("curvenet-normals")
    report = evaluate(model, load_splits(real_data / "modelnet10_h5", "normals").test)
    assert report.metrics["normal_error"] == pytest.approx(model.card.notes["normal_error"], abs=1e-4)
