"""PyTorch's tools for modules, on whole models."""

import copy

import pytest
import torch
from layer_results import OpRecorder, build_layer, call_layer, disable_fusion, make_inputs
from small_models import LAYERS, MODELS, randomize_batch_norm
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.nn.aggr import Aggregation

from pyg_dense import Clouds, set_backend
from pyg_dense.io import save_model
from pyg_dense.nn import CurveConv, CurveNetClassifier, DRNetClassifier

model_names = pytest.mark.parametrize("name", ["curvenet-segmenter", "drnet-segmenter"])
CLOUDS = Clouds.from_sizes([40, 33])


def build_model(name, dtype=torch.float64):
    torch.manual_seed(0)
    return randomize_batch_norm(MODELS[name]()).to(dtype).eval(), torch.rand(73, 3, dtype=dtype)


def list_linears(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)]


def compute_loss(model, pos):
    if not model.has_auxiliary_loss:
        return model(pos, CLOUDS).square().mean()
    out, error = model(pos, CLOUDS, return_error=True)
    return out.square().mean() + error


@model_names
def test_pruned_model_reloads_and_trains(name):
    (pruned, pos), reloaded, plain = build_model(name), build_model(name)[0], build_model(name)[0]
    for linear, twin, target in zip(*map(list_linears, (pruned, plain, reloaded)), strict=True):
        mask = torch.rand_like(linear.weight) > 0.3
        prune.custom_from_mask(linear, "weight", mask)
        twin.weight.data *= mask
        prune.identity(target, "weight")
    reloaded.load_state_dict(pruned.state_dict())
    assert_close(reloaded(pos, CLOUDS), plain(pos, CLOUDS))

    optimizer, losses = torch.optim.SGD(reloaded.parameters(), 1e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(compute_loss(reloaded, pos))
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[0]


class LoRALinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + x @ self.down @ self.up


@model_names
def test_every_lora_adapter_gets_the_gradient_of_its_weight(name):
    plain, pos = build_model(name)
    adapted = copy.deepcopy(plain).requires_grad_(False)
    for linear in list_linears(adapted):
        linear.__class__ = LoRALinear
        linear.down = torch.nn.Parameter(torch.randn(linear.in_features, 2, dtype=pos.dtype))
        linear.up = torch.nn.Parameter(pos.new_zeros(2, linear.out_features))
    for model in (plain, adapted):
        torch.manual_seed(0)
        compute_loss(model.train(), pos).backward()
    for linear, adapter in zip(list_linears(plain), list_linears(adapted), strict=True):
        assert_close(adapter.up.grad, (linear.weight.grad @ adapter.down).t())


@model_names
@torch.no_grad()
def test_forward_hook_fires_on_every_submodule(name):
    model, pos = build_model(name)
    expected, called = compute_loss(model, pos), set()
    modules = {
        key: module for key, module in model.named_modules() if not isinstance(module, torch.nn.ModuleList)
    }
    for key, module in modules.items():
        module.register_forward_hook(lambda *_, key=key: called.add(key))
    assert_close(compute_loss(model, pos), expected)
    assert called == set(modules)


@pytest.mark.parametrize("name", ["curve-conv", "adpg-conv"])
def test_single_hook_or_a_global_hook_fires(name):
    layer, inputs, called = build_layer(name).eval(), make_inputs(), []
    modules = [module for module in layer.modules() if not isinstance(module, torch.nn.ModuleList)]
    for module in modules:
        with module.register_forward_pre_hook(lambda module, _: called.append(module)):
            call_layer(name, layer, *inputs)
    assert set(called) == set(modules) and any(isinstance(module, Aggregation) for module in called)
    called.clear()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        call_layer(name, layer, *inputs)
    assert set(called) == set(modules)


@model_names
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_dynamic_quantization_stays_near_the_model(name):
    model, pos = build_model(name, torch.float32)
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    expected = model(pos, CLOUDS)
    assert not list_linears(quantized)
    assert (quantized(pos, CLOUDS) - expected).norm() < 0.1 * expected.norm()


@model_names
def test_func_grad_matches_autograd(name):
    model, pos = build_model(name)
    parameters = dict(model.named_parameters())

    def call(parameters):
        return torch.func.functional_call(model, parameters, (pos, CLOUDS)).square().mean()

    expected = torch.autograd.grad(call(parameters), list(parameters.values()), materialize_grads=True)
    assert_close(tuple(torch.func.grad(call)(parameters).values()), expected)


def test_forward_mode_matches_propagate():
    (x, _, _, table), layer = make_inputs(), build_layer("error-minimizing").eval()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.randn_like(x))
        outputs = [each(dual, table.edge_index()) for each in (layer, disable_fusion(layer))]
        assert_close(*[torch.autograd.forward_ad.unpack_dual(out).tangent.clone() for out in outputs])


@pytest.mark.parametrize("model_class", [CurveNetClassifier, DRNetClassifier])
@torch.no_grad()
def test_flop_count_matches_the_torch_backend(model_class):
    """At the papers' widths: the formulas count the zero channels that pad a width to a multiple of 16."""
    model, counts = model_class(5).eval(), []
    for backend in ("numba", "torch"):
        with set_backend(backend), FlopCounterMode(display=False) as counter:
            model(torch.rand(128, 3))
        counts.append(counter.get_flop_counts()["Global"])
    assert counts[0][torch.ops.pyg_dense.edge_mlp] > 0
    assert sum(counts[0].values()) == pytest.approx(sum(counts[1].values()), rel=0.1)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("prepare", [copy.deepcopy, disable_fusion])
def test_no_scatter_accumulates_in_half_precision(name, prepare):
    x, pos, clouds, table = make_inputs(dtype=torch.float32)
    layer, x = prepare(build_layer(name, torch.bfloat16)), x.bfloat16().requires_grad_()
    with OpRecorder() as recorder:
        call_layer(name, layer, x, pos.requires_grad_(), clouds, table).sum().backward()
    for op, args, out in recorder.calls:
        is_accumulating_put = "index_put" in op.name() and len(args) > 3 and args[3]
        if is_accumulating_put or "scatter_add" in op.name() or "index_add" in op.name():
            # The ragged attention's only such op undoes its tiling, where no index repeats.
            is_permutation = "index_add" in op.name() and len(args[2].unique()) == len(args[2])
            assert out.dtype != torch.bfloat16 or is_permutation, op


@pytest.mark.parametrize("name", LAYERS)
def test_torch_backend_needs_no_float64(name):
    """MPS runs this backend, and has no float64."""
    x, pos, clouds, table = make_inputs(dtype=torch.float32)
    layer = build_layer(name, torch.float32)
    with set_backend("torch"), OpRecorder() as recorder:
        call_layer(name, layer, x.requires_grad_(), pos, clouds, table.edge_index().flip(1)).sum().backward()
    assert not [op for op, _, out in recorder.calls if getattr(out, "dtype", None) == torch.float64]


def test_message_hook_is_saved_only_if_it_keeps_the_outputs(tmp_path):
    model, path = MODELS["curvenet-classifier"](), tmp_path / "model.safetensors"
    layer = next(module for module in model.modules() if isinstance(module, CurveConv))
    layer.register_message_forward_hook(lambda *_: None)
    save_model(model, path)
    layer.register_message_forward_hook(lambda _, __, messages: 2 * messages)
    with pytest.raises(ValueError, match="a hook changes the outputs"):
        save_model(model, path)
