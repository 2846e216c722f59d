"""Contracts that every model satisfies."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from brute_force import make_batch_vector
from conftest import BACKENDS
from small_models import MODELS, STAGES, randomize_batch_norm
from torch_geometric.data import Batch, Data

from pyg_dense import nn, set_backend
from pyg_dense.io import load_model, save_model
from pyg_dense.ops.edge_mlp import has_kernel

parametrize_models = pytest.mark.parametrize("name", MODELS)


def create_eval_model(name, **options):
    return randomize_batch_norm(MODELS[name](**options)).double().eval()


def make_cloud(size):
    return torch.rand(size, 3, dtype=torch.float64)


def predict_per_cloud(name, model, clouds):
    sizes = [len(pos) for pos in clouds]
    with torch.no_grad():
        return model(torch.cat(clouds), make_batch_vector(sizes)).split(1 if "classifier" in name else sizes)


def compute_loss(model, *args, **kwargs):
    has_error = model.has_auxiliary_loss
    out, error = model(*args, return_error=True, **kwargs) if has_error else (model(*args, **kwargs), 0)
    return (out * torch.arange(out.numel()).view_as(out).cos().to(out)).sum() + error


@parametrize_models
@pytest.mark.parametrize("size", [1, 5, 37, 120])
def test_output_is_batch_independent(name, size):
    model, pos, others = (
        create_eval_model(name),
        make_cloud(size),
        [make_cloud(3), make_cloud(size), make_cloud(90)],
    )
    state = torch.get_rng_state()
    expected = predict_per_cloud(name, model, [pos])[0]
    for actual in (
        predict_per_cloud(name, model, [pos, *others])[0],
        predict_per_cloud(name, model, [*others, pos])[-1],
        predict_per_cloud(name, model, [others[1], pos])[1],
    ):
        torch.testing.assert_close(actual, expected, atol=1e-8, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@parametrize_models
@pytest.mark.parametrize("size", [2, 5, 37, 120])
def test_output_is_permutation_equivariant(name, size):
    model, pos = create_eval_model(name), make_cloud(size)
    unshuffled = predict_per_cloud(name, model, [pos])[0]
    for order in (torch.randperm(size), pos[:, 0].argsort(), torch.arange(size).flip(0)):
        expected = unshuffled if "classifier" in name else unshuffled[order]
        torch.testing.assert_close(
            predict_per_cloud(name, model, [pos[order]])[0], expected, atol=1e-8, rtol=0
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.CurveNetClassifier(4),
        lambda: nn.CurveNetSegmenter(4),
        lambda: nn.CurveNetNormalEstimator(width=0.5),
        lambda: nn.DRNetSegmenter(4),
    ],
)
def test_full_size_models_are_order_and_batch_independent(build):
    model, pos, order = (
        randomize_batch_norm(build()).double().eval(),
        make_cloud(1100) * 2 - 1,
        torch.randperm(1100),
    )
    name = type(model).__name__.lower()
    unshuffled, shuffled = (
        predict_per_cloud(name, model, [pos])[0],
        predict_per_cloud(name, model, [make_cloud(70), pos[order]])[1],
    )
    torch.testing.assert_close(
        shuffled, unshuffled if "classifier" in name else unshuffled[order], atol=1e-8, rtol=0
    )


@parametrize_models
def test_input_formats_are_equivalent(name):
    options = {"in_channels": 6} | ({"num_categories": 3} if "segmenter" in name else {})
    model, pos, x = create_eval_model(name, **options), make_cloud(80).view(2, 40, 3), torch.rand(2, 40, 6)
    extra = {"category": torch.tensor([2, 0])} if "segmenter" in name else {}
    data = Batch.from_data_list([Data(pos=pos[i], x=x[i], category=[2, 0][i]) for i in range(2)])
    expected = model(data)
    torch.testing.assert_close(model(data.pos, data.batch, x=data.x, **extra), expected)
    torch.testing.assert_close(model(pos, x=x, **extra).flatten(0, -2), expected)
    assert not torch.allclose(model(pos, x=x + 1, **extra).flatten(0, -2), expected)


@parametrize_models
def test_all_parameters_and_positions_get_gradients(name):
    model, pos = MODELS[name]().double(), make_cloud(150).requires_grad_()
    compute_loss(model, pos, make_batch_vector([50, 30, 70])).backward()
    assert [key for key, weight in model.named_parameters() if weight.grad is None] == []
    # A shift that a later BatchNorm removes has no true gradient; every scale and matrix has one.
    assert [k for k, w in model.named_parameters() if k.endswith("weight") and not w.grad.any()] == []
    assert pos.grad.isfinite().all() and pos.grad.any(1).all()


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(pair, marks=[pytest.mark.slow] if pair == ("triton", "cpu") else [], id="-".join(pair))
        for pair in BACKENDS
    ],
    indirect=True,
)
@parametrize_models
def test_backends_agree(backend, name):
    model, pos = create_eval_model(name), make_cloud(45)
    if backend[0] == "triton":
        model, pos = model.float(), pos.float()
    with torch.no_grad():
        actual = copy.deepcopy(model).to(backend[1])(
            pos.to(backend[1]), make_batch_vector([33, 12], backend[1])
        )
        with set_backend("torch"):
            torch.testing.assert_close(
                actual.cpu(), model(pos, make_batch_vector([33, 12])), atol=1e-4, rtol=1e-4
            )


@parametrize_models
def test_pickle_sync_batch_norm_and_reset_parameters(name):
    model, pos = create_eval_model(name), make_cloud(80).view(2, 40, 3)
    compute_loss(model.train(), pos)
    expected = model.eval()(pos)
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    for clone in (pickle.loads(pickle.dumps(model)), synced):
        torch.testing.assert_close(clone(pos), expected)
    before = copy.deepcopy(model.state_dict())
    model.reset_parameters()
    assert not any(torch.equal(value, before[key]) for key, value in model.named_parameters())


@parametrize_models
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_training_under_autocast(name, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = MODELS[name]().to(device)
    with torch.autocast(device, dtype):
        loss = compute_loss(
            model, torch.rand(70, 3, device=device), make_batch_vector([30, 4, 16, 20], device)
        )
    (loss / 100).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_minimal_model_compiles_as_one_graph():
    torch.compiler.reset()
    model = create_eval_model("curvenet-classifier", stages=[replace(STAGES[1], curve_length=1)])
    model.card, pos = load_model("curvenet-modelnet40").card, make_cloud(80).view(2, 40, 3)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(pos), model(pos))


@pytest.mark.slow
@parametrize_models
def test_dense_input_compiles_as_one_graph(name):
    torch.compiler.reset()
    model, pos = create_eval_model(name), make_cloud(80).view(2, 40, 3)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(pos), model(pos))
    assert torch.compile(model.train(), fullgraph=True, backend="eager")(pos).requires_grad


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("curvenet-classifier", {"curves": curves}) for curves in ("long", "none")],
        ("curvenet-classifier", {"walk": "random"}),
        ("curvenet-classifier", {"num_stages": 1}),
        ("curvenet-classifier", {"curve_stages": [3], "num_curves": 2, "curve_length": 4}),
        ("curvenet-classifier", {"k": 1, "stages": [replace(STAGES[0], num_curves=1, curve_length=1)]}),
        ("curvenet-segmenter", {"sampling": "index"}),
        ("curvenet-segmenter", {"relative_only": True}),
        *[("drnet-classifier", {"merge": m}) for m in ("equation4", "fr", "mr", "concat", "sum", "product")],
        ("drnet-segmenter", {"dilation": 1, "back_projection": False}),
        ("drnet-segmenter", {"dilation": "frozen", "k": 1}),
    ],
    ids=str,
)
def test_ablations_train_with_no_unused_weight(name, options):
    model = MODELS[name](**options)
    compute_loss(model, torch.rand(3, 30, 3)).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: nn.CurveNetClassifier(40), 2_140_672),
        (lambda: nn.CurveNetSegmenter(50, 16), 5_533_958),
        (nn.CurveNetNormalEstimator, 16_721_156),
        (lambda: nn.DRNetClassifier(40), 5_707_130),
        (lambda: nn.DRNetSegmenter(50, 16), 7_343_620),
    ],
)
def test_parameter_counts(build, count):
    assert sum(weight.numel() for weight in build().parameters()) == count


@parametrize_models
def test_forward_features_is_input_of_head(name):
    model, pos = create_eval_model(name), make_cloud(80).view(2, 40, 3)
    data = Batch.from_data_list([Data(pos=cloud) for cloud in pos])
    features = model.forward_features(data)
    assert features.shape == (2 if "classifier" in name else 80, model.out.in_features)
    torch.testing.assert_close(model.out(features), model(data))
    torch.testing.assert_close(model.out(model.forward_features(pos)), model(pos))


@pytest.mark.parametrize("name", ["curvenet-classifier", "curvenet-segmenter", "curvenet-normals"])
@pytest.mark.parametrize("relative_only", [True, False])
def test_relative_only_makes_model_translation_invariant(name, relative_only):
    model, pos = create_eval_model(name, relative_only=relative_only), make_cloud(50)
    assert torch.allclose(model(pos + torch.tensor([3, -5, 8])), model(pos), atol=1e-8) == relative_only


def test_curve_arguments_select_stages():
    model = create_eval_model("curvenet-classifier", num_stages=2, curve_stages=[2], curve_length=4)
    _, traces = model(make_cloud(50), return_curves=True)
    assert len(model.encoder.stages) == 2
    assert {name: trace.path.shape for name, trace in traces.items()} == {"enc21": (1, 4, 5)}
    for name, value in [("num_stages", 0), ("num_stages", 4), ("curve_stages", [4]), ("curve_stages", 1)]:
        with pytest.raises(ValueError, match=name):
            MODELS["curvenet-classifier"](**{name: value})


class Wrapper(torch.nn.Module):
    """A replacement that has none of the wrapped layer's attributes."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs)


def wrap_outermost_layers(module):
    for name, child in list(module.named_children()):
        is_layer = type(child).__name__ in nn.__all__ or isinstance(child, torch.nn.Linear)
        if not is_layer or isinstance(child, nn.PointModel | nn.MultiResolution):
            wrap_outermost_layers(child)
        if is_layer:
            setattr(module, name, Wrapper(child))


@pytest.mark.parametrize("name", ["curvenet-segmenter", "drnet-segmenter"])
def test_any_layer_can_be_replaced(name):
    model, pos = create_eval_model(name), make_cloud(60)
    expected = compute_loss(model, pos)
    wrap_outermost_layers(model)
    torch.testing.assert_close(compute_loss(model, pos), expected)


def test_block_with_larger_k_searches_its_own_graph():
    model, pos = create_eval_model("curvenet-classifier"), make_cloud(60)
    blocks = model.encoder.stages[0].blocks
    blocks[1] = nn.CurveConv(16, 16, k=12, num_curves=0).double().eval()
    actual = model(pos)
    blocks[1] = Wrapper(blocks[1])
    torch.testing.assert_close(actual, model(pos))


def test_trained_model_rejects_unnormalized_cloud():
    model, pos = load_model("curvenet-modelnet40"), torch.randn(2, 40, 3)
    assert model(pos).shape == (2, 40)
    raw = pos * torch.tensor([1, 20]).view(2, 1, 1)
    for call in (model, model.forward_features, lambda pos: model(Data(pos=pos[1]))):
        with pytest.raises(ValueError, match=r"extends .* radius 1\. Call .*predict"):
            call(raw)
    with pytest.raises(ValueError, match="NaN or infinity"):
        model(raw / 0)
    assert model.train()(raw).shape == (2, 40)


def test_model_trained_by_other_code_accepts_any_scale(tmp_path):
    model, pos = MODELS["curvenet-classifier"]().eval(), torch.randn(40, 3) * 100
    save_model(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(tmp_path / "model.safetensors")(pos), model(pos))


def test_curve_paths_follow_knn_edges():
    _, traces = create_eval_model("curvenet-classifier")(make_cloud(50), return_curves=True)
    assert list(traces) == ["enc11", "enc12", "enc21"]
    for path, pos in traces.values():
        edges = set(map(tuple, nn.knn_graph(pos, 6).t().tolist()))
        assert (
            set(zip(path[..., 1:].flatten().tolist(), path[..., :-1].flatten().tolist(), strict=True))
            <= edges
        )


@parametrize_models
def test_invalid_input_raises(name):
    model, pos = MODELS[name]().eval(), torch.rand(20, 3)
    with pytest.raises(ValueError, match="cloud 1 is empty"):
        model(pos, make_batch_vector([10, 0, 10]))
    with pytest.raises(ValueError, match="cloud 0 is empty"):
        model(pos[:0])
    with pytest.raises(ValueError, match="cloud 1 has NaN or infinity in row 13"):
        model(pos.index_fill(0, torch.tensor(13), torch.inf), make_batch_vector([10, 10]))
    with pytest.raises(ValueError, match=r"shape \[N, 3\]"):
        model(pos.t())
    with pytest.raises(ValueError, match="in_channels=0"):
        model(pos, x=pos)
    if "normals" not in name:
        with pytest.raises(ValueError, match="at least two clouds"):
            model.train()(pos)


@pytest.mark.parametrize(
    ("category", "message"), [(None, "give 'category'"), (3, "from 0 to 2"), ([0, 1], "2 entries")]
)
def test_invalid_category_raises(category, message):
    with pytest.raises(ValueError, match=message):
        create_eval_model("curvenet-segmenter", num_categories=3)(make_cloud(20), category=category)


@pytest.mark.parametrize(
    "family", ["CurveNetClassifier", "CurveNetSegmenter", "CurveNetNormalEstimator", "DRNetSegmenter"]
)
def test_triton_has_kernels_for_every_block_at_full_size(triton_device, family):
    model = getattr(nn, family)(*[] if "Normal" in family else [5])
    convs = [conv for conv in model.modules() if isinstance(conv, nn.CurveConv | nn.ErrorMinimizingConv)]
    x, unfused = torch.empty(0, device=triton_device), []
    for conv in convs:
        width, projects = (
            max(layer.lin.out_features for layer in conv.mlp),
            getattr(conv, "back", None) is not None,
        )
        if not has_kernel(x, width, len(conv.mlp) - 1, conv.k, projects):
            unfused.append(conv)
    assert convs and not unfused
