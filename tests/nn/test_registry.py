import pytest
import torch
from global_state import restore_registry  # noqa: F401
from small_models import CURVENET, DRNET, MODELS

from pyg_dense import nn
from pyg_dense.io import load_model, save_model
from pyg_dense.nn.models import get_model_class, is_registered

DATA_ARGS = {"num_classes": 7, "num_categories": 0, "in_channels": 0}


@pytest.mark.parametrize(("network", "model_args"), [("curvenet", CURVENET), ("drnet", DRNET)])
@pytest.mark.parametrize(
    ("task", "shape"), [("classification", (1, 7)), ("segmentation", (30, 7)), ("normals", (30, 3))]
)
def test_create_model_builds_each_task(network, model_args, task, shape):
    model = nn.create_model(network, task, DATA_ARGS, **model_args).eval()
    assert model(torch.rand(30, 3)).shape == shape
    assert (model.network, model.has_auxiliary_loss) == (network, network == "drnet")
    assert get_model_class(type(model).__name__) is type(model)
    assert list(model.compute_plot_inputs(torch.rand(30, 3))) == [
        "dilations" if network == "drnet" else "curves"
    ]


def test_innermost_registration_sets_task():
    assert (nn.DRNetSegmenter.task, nn.DRNetEncoder.task) == ("segmentation", None)


@pytest.mark.parametrize(
    ("network", "task", "model_args", "message"),
    [
        ("pointnet", "classification", {}, "curvenet, drnet"),
        ("drnet", "detection", {}, "not for 'detection'"),
        ("drnet", "classification", {"curves": "none"}, "'curves'.*its arguments are num_classes"),
        ("drnet", "classification", {"k": "many"}, "'k' must be int, not 'many'"),
        ("drnet", "classification", {"k": 2.5}, "'k' must be int"),
        ("drnet", "classification", {"back_projection": "no"}, "'back_projection' must be bool"),
        ("curvenet", "classification", {"stages": [{"width": 3}]}, "'stages'.*width"),
    ],
)
def test_invalid_arguments_raise(network, task, model_args, message):
    with pytest.raises(ValueError, match=message):
        nn.create_model(network, task, DATA_ARGS, **model_args)


@pytest.mark.usefixtures("restore_registry")
def test_register_new_network():
    for _ in range(2):  # As when a notebook cell runs again.

        @nn.register_model("linear", "segmentation")
        class LinearSegmenter(nn.PointModel):
            def __init__(self, num_classes):
                super().__init__()
                self.out = torch.nn.Linear(3, num_classes)

            def forward(self, pos):
                return self.out(2 * pos)

    model = nn.create_model("linear", "segmentation", DATA_ARGS)
    assert type(model) is LinearSegmenter and model.config == {"num_classes": 7}
    assert nn.list_networks() == ["curvenet", "drnet", "linear"]
    assert model.forward_features(torch.ones(1, 3)).tolist() == [[2, 2, 2]]


@pytest.mark.usefixtures("restore_registry")
def test_subclass_does_not_replace_registered_model():
    class Variant(nn.DRNetClassifier):
        def forward(self, data):
            return super().forward(data)

    assert not is_registered(Variant) and not Variant(5).has_auxiliary_loss
    with pytest.raises(ValueError, match="already registered"):
        nn.register_model("drnet", "classification")(Variant)
    assert is_registered(nn.register_model()(Variant))
    assert type(nn.create_model("drnet", "classification", DATA_ARGS)) is type(MODELS["drnet-classifier"]())


@pytest.mark.usefixtures("restore_registry")
def test_subclass_with_variadic_arguments_is_saved(tmp_path):
    @nn.register_model()
    class ScaledClassifier(nn.CurveNetClassifier):
        def __init__(self, *args, scale=1.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

        def forward(self, data):
            return self.scale * super().forward(data)

    model, pos = ScaledClassifier(5, scale=2.0, **CURVENET).eval(), torch.rand(30, 3)
    save_model(model, tmp_path / "model.safetensors")
    assert torch.equal(load_model(tmp_path / "model.safetensors")(pos), model(pos))
