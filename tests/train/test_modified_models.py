# ruff: noqa: F811
"""``Run.fit`` on users' variants of our models."""

import copy

import pytest
import torch
from small_models import CURVENET, MODELS
from small_runs import data, skip_pictures, start_run, train  # noqa: F401
from torch.nn.utils import prune

from pyg_dense import nn
from pyg_dense.io import load_model
from pyg_dense.train.networks import is_capturable


class ScaledClassifier(nn.CurveNetClassifier):
    def forward(self, data):
        return 2 * super().forward(data)


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = MODELS["drnet-classifier"]()

    def forward(self, data):
        return self.inner(data)


class AuxiliaryLossModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.offset = MODELS["curvenet-classifier"](), torch.nn.Parameter(torch.zeros(()))

    def forward(self, data):
        return self.inner(data), (self.offset - 10).square()


def create_with_changed_radius():
    model = MODELS["curvenet-classifier"]()
    next(module for module in model.modules() if isinstance(module, nn.BallMaxPool)).radius *= 2
    return model


@pytest.mark.parametrize(
    ("create_model", "reason"),
    [
        (lambda: ScaledClassifier(5, **CURVENET), "ScaledClassifier"),
        (Wrapper, "Wrapper"),
        (create_with_changed_radius, "radius"),
    ],
)
def test_model_without_a_model_file_trains_and_resumes(data, tmp_path, capsys, create_model, reason):
    train(data, tmp_path, create_model, epochs=1, recipe="paper")
    assert reason in capsys.readouterr().err and not (tmp_path / "model.safetensors").exists()
    model, results = train(data, tmp_path, create_model, resume=True)
    assert results["epoch"] == 2
    torch.testing.assert_close(torch.load(tmp_path / "checkpoint.pt")["model"], model.state_dict())


def test_auxiliary_loss_is_minimized(data, tmp_path):
    model, _ = train(data, tmp_path, AuxiliaryLossModel, epochs=1)
    assert model.offset > 0 and torch.load(tmp_path / "checkpoint.pt")["history"][0]["loss"] > 90


def test_replaced_head_gives_a_loadable_file(data, tmp_path):
    model, pos = nn.CurveNetClassifier(40, **CURVENET), torch.rand(40, 3) / 2
    model.out = torch.nn.Linear(512, 5)
    train(data, tmp_path, lambda: model, epochs=1)
    assert torch.equal(load_model(tmp_path)(pos), model(pos))


def test_frozen_submodule_stays_in_evaluation_mode(data, tmp_path):
    model = MODELS["curvenet-classifier"]().eval()
    model.encoder.requires_grad_(False)
    expected = copy.deepcopy(model)
    train(data, tmp_path, lambda: model, validation=0.3)
    torch.testing.assert_close(model.encoder.state_dict(), expected.encoder.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model.fc.norm.running_mean, expected.fc.norm.running_mean)


def test_pruned_model_trains_and_saves(data, tmp_path):
    model, pos = MODELS["curvenet-classifier"](), torch.rand(40, 3) / 2
    weights = [(module, "weight") for module in model.modules() if isinstance(module, torch.nn.Linear)]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=0.3)
    train(data, tmp_path, lambda: model, validation=0.3)
    loaded = load_model(tmp_path)
    assert torch.equal(loaded.fc.lin.weight != 0, model.fc.lin.weight_mask.bool())
    torch.testing.assert_close(loaded(pos), model(pos), atol=1e-4, rtol=1e-4)


def test_only_unmodified_models_are_captured():
    assert all(is_capturable(create_model()) for create_model in MODELS.values())
    hooked = MODELS["curvenet-classifier"]()
    hooked.fc.register_forward_hook(lambda *_: None)
    assert not any(map(is_capturable, (hooked, Wrapper(), ScaledClassifier(5, **CURVENET))))
