"""The numba kernels of ``norm_activation`` against torch's own modules."""

import copy

import pytest
import torch
from torch.nn.functional import leaky_relu

from pyg_dense.ops import norm_activation
from pyg_dense.ops.norm_activation import numba_kernels


@pytest.fixture(autouse=True)
def use_kernels_on_small_inputs(monkeypatch):
    monkeypatch.setattr(norm_activation, "NUMBA_MIN_ELEMENTS", 1)
    monkeypatch.setattr(numba_kernels, "split_rows", lambda num_rows, _: [(0, 1), (1, num_rows)])


@pytest.mark.parametrize(("num_rows", "width", "mean"), [(3, 16, 0), (300, 48, 30)])
@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "slope", "tolerance"),
    [
        (torch.float32, None, 0.0, 2e-5),
        (torch.float32, torch.float32, 0.2, 2e-5),
        (torch.bfloat16, None, 0.2, 2**-8),
        (torch.bfloat16, torch.float32, 0.2, 2**-8),
    ],
    ids=str,
)
def test_norm_matches_torch(num_rows, width, mean, dtype, residual_dtype, slope, tolerance):
    norm = torch.nn.BatchNorm1d(width)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    y, grad = (torch.randn(num_rows, width) + mean).to(dtype), torch.randn(num_rows, width).to(dtype)
    inputs = [y] if residual_dtype is None else [y, torch.randn_like(y, dtype=residual_dtype)]
    assert norm_activation.has_norm_kernel(y, norm, inputs[-1])

    def compute_results(function, norm, inputs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        out = function(leaves[0], norm, leaves[1] if len(leaves) > 1 else None, slope)
        return [out, *torch.autograd.grad(out, [*leaves, *norm.parameters()], grad.to(out)), *norm.buffers()]

    def call_torch(y, norm, residual, slope):
        return leaky_relu(norm(y) + (0 if residual is None else residual), slope)

    references = compute_results(call_torch, copy.deepcopy(norm).double(), [x.double() for x in inputs])
    for actual, expected in zip(
        compute_results(norm_activation.apply_norm, norm, inputs), references, strict=True
    ):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_propagates_to_its_channel(dtype):
    y = torch.randn(5, 16, dtype=dtype)
    y[2, 3] = torch.nan
    out = norm_activation.apply_norm(y, torch.nn.BatchNorm1d(16), None, 0.2)
    assert torch.equal(out.isnan(), (torch.arange(16) == 3).expand(5, -1))


def test_unsupported_inputs_have_no_kernel():
    y, norm = torch.randn(5, 16), torch.nn.BatchNorm1d(16)
    for unsupported in (y.double(), y.half(), y[None], y.repeat(1, 2)):
        assert not norm_activation.has_norm_kernel(unsupported, norm, None)
    assert not norm_activation.has_norm_kernel(y, norm, y[:1])
    assert not norm_activation.has_norm_kernel(y[:, :9], torch.nn.BatchNorm1d(9), None)
    assert not norm_activation.has_norm_kernel(y, norm.eval(), None)
