import pytest
import safetensors.torch
import torch
from golden import DATA
from small_models import MODELS, randomize_batch_norm

from pyg_dense import nn
from pyg_dense.datasets import load_splits
from pyg_dense.io import ModelCard, import_checkpoint, load_model, save_model
from pyg_dense.train import evaluate
from pyg_dense.transforms import Preprocessing


@pytest.mark.parametrize("name", MODELS)
def test_save_and_load_round_trip(tmp_path, name):
    model, pos = randomize_batch_norm(MODELS[name](k=5)).eval(), torch.rand(40, 3)
    card = ModelCard("segmentation", ["é", "b"], {"A": [0, 1]}, Preprocessing(7, "random", "y"))
    save_model(model, tmp_path / "model", card)
    loaded = load_model(tmp_path / "model")
    assert loaded.card == card and not loaded.training
    assert torch.equal(loaded(pos), model(pos))


def test_invalid_file_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match=r"shipped models are: .*curvenet-modelnet40"):
        load_model(path)
    save_model(MODELS["curvenet-classifier"](), path)
    original = path.read_bytes()
    for content, message in [
        (original[:-9], "damaged"),
        (original[:-900_000] + bytes(512) + original[-900_000 + 512 :], "damaged.*checksum"),
        (original.replace(b"geometric", b"Geometric"), "damaged.*checksum"),
        (original.replace(b'"format_version":"2"', b'"format_version":"9"'), "format version 9"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not a pyg_dense model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_model(path)


def test_non_finite_weights_are_refused(tmp_path):
    path = DATA / "format1/model.safetensors"
    state = safetensors.torch.load_file(path)
    state["out.bias"][0] = torch.nan
    with safetensors.safe_open(path, "pt") as file:
        safetensors.torch.save_file(state, tmp_path / "model", file.metadata())
    with pytest.raises(ValueError, match=r"damaged: 'out\.bias' is not finite"):
        load_model(tmp_path / "model")
    model = load_model(path)
    model.out.weight.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"'out\.weight' is not finite in torch\.float16"):
        save_model(model, tmp_path / "model", half=True)


def test_long_file_name(tmp_path):
    path = tmp_path / ("m" * 240 + ".safetensors")
    save_model(MODELS["curvenet-classifier"](), path)
    assert list(tmp_path.iterdir()) == [path] and load_model(path).card.task == "classification"


def test_replaced_head_is_saved_without_the_old_labels(tmp_path):
    model, pos = MODELS["curvenet-classifier"]().eval(), torch.rand(40, 3) / 2
    model.card, model.out = ModelCard("classification", list("abcde")), torch.nn.Linear(512, 3)
    model.fc.register_forward_hook(lambda *_: None)  # A hook that only observes changes no output.
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert loaded.card.labels == ["0", "1", "2"]
    torch.testing.assert_close(loaded(pos), model(pos))


def find_pool(model):
    return next(module for module in model.modules() if isinstance(module, nn.BallMaxPool))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda model: setattr(find_pool(model), "radius", 5.0), r"radius' is 5\.0, not 0\.6"),
        (lambda model: setattr(model.fc.norm, "eps", 0.1), r"'fc\.norm\.eps' is 0\.1"),
        (lambda model: setattr(model, "dropout", torch.nn.Tanh()), "'dropout' is a .*Tanh"),
        (lambda model: setattr(model, "out", torch.nn.Linear(512, 5, bias=False)), r"'out\.bias'"),
        (lambda model: setattr(model.fc, "forward", lambda x: x[:, :512]), r"'fc\.forward' was replaced"),
        (lambda model: model.fc.register_forward_hook(lambda _, __, out: -out), "hook changes the outputs"),
    ],
)
def test_change_that_a_file_would_lose_is_refused(tmp_path, modify, message):
    model = MODELS["curvenet-classifier"]()
    modify(model)
    with pytest.raises(ValueError, match=message):
        save_model(model, tmp_path / "model")
    assert model.training and not list(tmp_path.iterdir())


def test_checkpoint_with_pickled_objects_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "model.t7")
    with pytest.raises(ValueError, match=r"model\.t7"):
        import_checkpoint(tmp_path / "model.t7")


@pytest.mark.slow
def test_authors_checkpoint_matches_their_score(real_data):
    model = import_checkpoint(real_data / "checkpoints/curvenet_modelnet40.t7")
    splits = load_splits(real_data / "modelnet40_h5")
    num_correct = round(evaluate(model, splits.test, splits.card).metrics["accuracy"] * len(splits.test))
    assert abs(num_correct - 2244) <= 5
