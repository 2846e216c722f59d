from dataclasses import replace

import pytest
import torch
from small_models import MODELS
from torch.nn import functional as F

from pyg_dense.datasets import load_splits
from pyg_dense.io import load_model, save_model
from pyg_dense.nn.principal_axis import PrincipalAxisHead
from pyg_dense.train.networks import adapt_model, create_network


def create_identity_head():
    head = PrincipalAxisHead(9).double()
    head.load_state_dict({"lin.weight": torch.eye(9), "lin.bias": torch.zeros(9)})
    return head


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_output_is_the_first_left_singular_vector(scale):
    left, right = torch.linalg.qr(torch.randn(2, 4, 25, 3, 3, dtype=torch.float64)).Q
    matrix = scale * left * torch.tensor([1, 0.8, 0.3]) @ right
    cosine = F.cosine_similarity(create_identity_head()(matrix.flatten(-2)), left[..., 0], dim=-1)
    torch.testing.assert_close(cosine.abs(), torch.ones_like(cosine))


@pytest.mark.parametrize("matrix", [torch.zeros(3, 3), torch.eye(3)])
def test_equal_eigenvalues_give_finite_gradients(matrix):
    x = matrix.double().view(1, 9).requires_grad_()
    out = create_identity_head()(x)
    out.sum().backward()
    assert out.isfinite().all()
    assert x.grad.isfinite().all()


def test_unsigned_estimator_survives_a_model_file(tmp_path):
    model, pos = MODELS["curvenet-normals"](signed=False).eval(), torch.rand(2, 40, 3)
    save_model(model, tmp_path / "model.safetensors")
    actual = load_model(tmp_path / "model.safetensors")(pos)
    assert actual.shape == (2, 40, 3)
    torch.testing.assert_close(actual, model(pos))


@pytest.mark.parametrize("is_model_signed", [False, True])
@pytest.mark.parametrize("is_data_signed", [False, True])
def test_head_follows_the_data_unless_a_linear_one_is_trained(tmp_path, is_model_signed, is_data_signed):
    data = load_splits(None, "normals", 16)
    data.card = replace(data.card, signed_normals=is_data_signed)
    assert create_network("curvenet", data, width=0.125).config["signed"] == is_data_signed

    trained = MODELS["curvenet-normals"](signed=is_model_signed)
    save_model(trained, tmp_path / "model.safetensors")
    adapted = adapt_model(str(tmp_path), data)
    assert adapted.config["signed"] == (is_model_signed or is_data_signed)
    if adapted.config["signed"] == is_model_signed:
        torch.testing.assert_close(adapted.state_dict(), trained.state_dict())
