"""The fused norm kernels against torch's own modules."""

import copy

import pytest
import torch
from small_models import randomize_batch_norm
from torch.nn.functional import leaky_relu

from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.ops import norm_activation


@pytest.mark.parametrize(("num_rows", "width"), [(2, 1), (300, 70), (37, 16)])
@pytest.mark.parametrize(("slope", "has_residual"), [(0.2, True), (0.0, False)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_norm_matches_torch(triton_device, monkeypatch, num_rows, width, slope, has_residual, create_graph):
    monkeypatch.setattr("pyg_dense.ops.norm_activation.triton_kernels.MAX_PROGRAMS", 4)
    initial_norm, values = randomize_batch_norm(LinearNorm(1, width)).norm, torch.randn(3, num_rows, width)

    def compute_results(function, device, dtype):
        norm = copy.deepcopy(initial_norm).to(device, dtype).train()
        y, residual, grad = (value.to(device, dtype).clone().requires_grad_() for value in values)
        out = function(y + 30, norm, residual if has_residual else None, slope)
        inputs = [y, norm.weight, norm.bias, *[residual] * has_residual]
        grads = torch.autograd.grad(out, inputs, grad, create_graph=create_graph)
        second_grads = torch.autograd.grad(grads[0].square().sum(), y) if create_graph else ()
        return [out, *grads, *second_grads, *norm.buffers()]

    def call_torch(y, norm, residual, slope):
        return leaky_relu(norm(y) + (0 if residual is None else residual), slope)

    actual = compute_results(norm_activation.apply_norm, triton_device, torch.float32)
    expected = compute_results(call_torch, "cpu", torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False)


def test_block_compiles_to_one_graph(triton_device):
    block, x = LinearNorm(4, 16).to(triton_device), torch.randn(9, 4, device=triton_device)
    results = []
    for module in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        out = module(x)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(block.parameters()))])
    torch.testing.assert_close(*results)
    assert block.norm.num_batches_tracked == 2
