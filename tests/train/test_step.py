"""The parts of a captured step that can run without a GPU."""

import contextlib
import gc
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from small_models import MODELS
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Data

from pyg_dense import Clouds
from pyg_dense.config.model_card import ModelCard
from pyg_dense.diagnostics.inputs import create_batch
from pyg_dense.tasks import create_task
from pyg_dense.train import RECIPES, cuda_graph
from pyg_dense.train.step import TrainingStep


def make_batch(sizes):
    clouds = Clouds.from_sizes(sizes)
    return Data(pos=torch.rand(clouds.num_points, 3), y=torch.arange(len(sizes)), clouds=clouds)


@pytest.mark.parametrize("recipe_name", ["adamw", "curvenet-classification"])
def test_rate_on_the_device_gives_the_same_update(monkeypatch, recipe_name):
    recipe, states = RECIPES[recipe_name], []
    for is_capturing in (False, True):
        monkeypatch.setattr("pyg_dense.train.step.can_read_values", lambda _, value=is_capturing: not value)
        torch.manual_seed(0)
        model = MODELS["curvenet-classifier"]()
        step = TrainingStep(
            model, recipe.build_optimizer(model), create_task(ModelCard("classification")), recipe
        )
        for learning_rate in (0.0, 2**-7):
            step(make_batch([30, 20]), learning_rate)
        states.append((model.state_dict(), step.optimizer.state_dict()["param_groups"]))
    torch.testing.assert_close(states[0][0], states[1][0])
    assert states[0][1] == states[1][1]


def test_graphs_are_kept_by_shape_and_destroyed_together(monkeypatch):
    graphs = weakref.WeakSet()

    class FakeGraph:
        def __init__(self):
            graphs.add(self)
            self.pool, self.replay = Mock(), Mock()

    def enter_context(*_, **__):
        return contextlib.nullcontext()

    cuda = Mock(CUDAGraph=FakeGraph, graph=enter_context, stream=enter_context, device_of=enter_context)
    monkeypatch.setattr(cuda_graph, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(cuda_graph, "_get_capture_stream", Mock())
    monkeypatch.setattr(cuda_graph, "has_fused_kernels", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    training, evaluation = cuda_graph.CUDAGraphRunner(len), cuda_graph.CUDAGraphRunner(len)
    for _ in range(5):
        training(make_batch([4, 4]))
        training(make_batch([4, 3]))
        evaluation(make_batch([4]))
    training(make_batch([9]))
    assert [graph.replay.call_count for graph in graphs] == [3, 3, 3]
    del evaluation
    gc.collect()
    assert len(graphs) == 3
    del training
    gc.collect()
    assert len(graphs) == 0


class RefuseHostAccess(TorchFunctionMode):
    """Fails on the calls that would wait for a GPU or copy to it, which a CUDA graph cannot capture."""

    FORBIDDEN = (
        "item",
        "tolist",
        "cpu",
        "nonzero",
        "unique",
        "bincount",
        "tensor",
        "new_tensor",
        "__bool__",
        "__int__",
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in self.FORBIDDEN, name
        if name in ("__getitem__", "__setitem__"):
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                assert not isinstance(index, list) and getattr(index, "dtype", None) != torch.bool
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("sizes", [[30, 30], [40, 3, 25]], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_repeated_step_needs_no_host_access(monkeypatch, name, sizes):
    model, recipe = MODELS[name](), RECIPES["adamw"]
    step = TrainingStep(model, recipe.build_optimizer(model), create_task(ModelCard(model.task)), recipe)
    batch = create_batch(model.task, sizes, "cpu")
    batch.y %= 5
    step(batch, 0.001)  # The warm-up.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("pyg_dense") and "can_read_values" in vars(module):
            monkeypatch.setattr(module, "can_read_values", lambda _: False)
    with RefuseHostAccess():
        loss, out = step(batch, 0.001), model.eval()(batch)
    assert loss.isfinite() and out.isfinite().all()
