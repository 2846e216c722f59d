"""Folded norms against torch's own BatchNorm."""

import copy

import pytest
import torch
from small_models import randomize_batch_norm
from torch.nn.functional import linear

from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.ops.norm import Moments


def build_linear_and_norm(in_channels, device, bias=False, momentum=0.1):
    block = randomize_batch_norm(LinearNorm(in_channels, 3, bias=bias))
    block.norm.momentum = momentum
    return copy.deepcopy(block).to(device), block.double()


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False)


@pytest.mark.parametrize("width", [5, 600])
@pytest.mark.parametrize("bias", [False, True])
def test_fold_with_running_statistics(fused_backend, width, bias):
    (block, float64_block), x = build_linear_and_norm(width, fused_backend[1], bias), torch.randn(9, width)
    with torch.no_grad():
        assert_near(
            linear(x.to(fused_backend[1]), *block.eval().fold_norm()),
            float64_block.eval().norm(float64_block.lin(x.double())),
        )


@pytest.mark.parametrize(("width", "shift"), [(5, None), (70, 3.0)])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_fold_with_batch_statistics(fused_backend, width, shift, momentum):
    (block, float64_block), x = (
        build_linear_and_norm(width, fused_backend[1], momentum=momentum),
        torch.randn(30, width) + (shift or 0.5),
    )

    def call_folded(module, rows):
        pivot = None if shift is None else torch.full_like(rows[0], shift)
        centred = rows - (shift or 0)
        sums = torch.cat([centred.sum(0, keepdim=True), centred.t() @ centred])
        return linear(rows, *module.fold_norm(Moments(sums, len(rows), pivot)))

    def compute_results(module, function):
        rows = x.to(module.lin.weight, copy=True).requires_grad_()
        out = function(module, rows)
        out.backward(torch.arange(out.numel()).view_as(out).cos().to(out))
        return [out, rows.grad, *[weight.grad for weight in module.parameters()], *module.buffers()]

    assert_near(
        compute_results(block, call_folded),
        compute_results(float64_block, lambda module, rows: module.norm(module.lin(rows))),
    )


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_are_updated_per_batch(fused_backend, momentum):
    block, float64_block = build_linear_and_norm(1, fused_backend[1], momentum=momentum)
    batches = torch.randn(4, 9, 3).double() + 100
    block.update_running_stats(
        torch.stack([batches.pow(power).sum(1) for power in range(3)], 2).to(fused_backend[1])
    )
    for batch in batches:
        float64_block.norm(batch)
    assert_near(block.state_dict(), float64_block.state_dict())


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_keep_running_statistics(fused_backend, rows):
    block, before = build_linear_and_norm(1, fused_backend[1])
    block.update_running_stats(torch.full((1, 3, 3), rows, dtype=torch.float64, device=fused_backend[1]))
    assert_near(
        [block.norm.running_mean, block.norm.running_var], [before.norm.running_mean, before.norm.running_var]
    )
