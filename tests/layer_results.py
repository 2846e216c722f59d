"""Builds the small layers and their inputs, and collects everything that a call computes."""

import copy

import torch
from small_models import LAYERS, WIDTH, K, randomize_batch_norm
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import MessagePassing

from pyg_dense import Clouds, set_backend
from pyg_dense.ops.search import search_self_knn


def build_layer(name, dtype=torch.float64):
    return randomize_batch_norm(LAYERS[name][0]()).to(dtype)


def call_layer(name, layer, *inputs):
    return LAYERS[name][1](layer, *inputs)


def make_inputs(sizes=(9, 2, 14), dtype=torch.float64):
    """``x``, ``pos``, the layout and a kNN table."""
    x, pos = torch.randn(sum(sizes), WIDTH).to(dtype), torch.rand(sum(sizes), 3).to(dtype)
    clouds = Clouds.from_sizes(sizes)
    with set_backend("numba"):
        return x, pos, clouds, search_self_knn(pos, clouds, K)


def make_hub_graph(num_nodes, hub_degree=60):
    """Shuffled edges with duplicates, two hubs, and the isolated node 0."""
    target = torch.cat(
        [torch.arange(1, num_nodes).repeat(3), torch.tensor([2, num_nodes - 1]).repeat(hub_degree)]
    )
    return torch.stack([torch.randint_like(target, num_nodes), target])[:, torch.randperm(len(target))]


def disable_fusion(module):
    """A copy in which every layer goes through ``propagate``."""
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, MessagePassing):
            layer.register_message_forward_hook(lambda *_: None)
    return module


def compute_results(name, layer, x, pos, clouds, graph, device="cpu"):
    """The output, all gradients and the buffers, of a copy of the layer."""
    layer = copy.deepcopy(layer).to(device)
    x, pos = (tensor.to(device).clone().requires_grad_() for tensor in (x, pos))
    torch.manual_seed(0)
    out = call_layer(name, layer, x, pos, clouds.to(device), graph.to(device))
    out.backward(torch.arange(out.numel()).view_as(out).cos().to(out))
    gradients = {key: value.grad for key, value in [("x", x), ("pos", pos), *layer.named_parameters()]}
    results = {"out": out} | gradients | dict(layer.named_buffers())
    return {key: value.cpu() for key, value in results.items() if value is not None}


class OpRecorder(TorchDispatchMode):
    """Records each dispatched op with its arguments and its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.calls.append((op, args, out))
        return out

    def get_names(self):
        return {op.name() for op, _, _ in self.calls}
