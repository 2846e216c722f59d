import pytest
import torch
from markers import fused_backends_with_slow_interpreter

from pyg_dense import Clouds, set_backend
from pyg_dense.ops.attention import attend


def attend_densely(query, key, value, mask, clouds):
    score = torch.einsum("nc,nsc->ns", query, clouds.broadcast_to_points(key))
    key_mask = torch.ones_like(score, dtype=torch.bool) if mask is None else clouds.broadcast_to_points(mask)
    weight = score.masked_fill(~key_mask, -1e300).softmax(1) * key_mask
    return torch.einsum("ns,nsc->nc", weight, clouds.broadcast_to_points(value))


def compute_errors(sizes, num_keys, width, masked, device, dtype):
    """The errors of the result and the three gradients, each relative to its largest entry."""
    values = [torch.randn(sum(sizes), width), *torch.randn(2, len(sizes), num_keys, width)]
    mask = torch.rand(len(sizes), num_keys) < 0.6 if masked else None
    if masked:
        mask[0, : num_keys - 1], mask[-1] = False, False  # At most the last key, and no key at all.

    def compute_results(function, device, precision):
        leaves = [
            value.to(dtype).to(device, precision).requires_grad_() for value in map(torch.clone, values)
        ]
        out = function(*leaves, None if mask is None else mask.to(device), Clouds.from_sizes(sizes, device))
        return out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).view_as(out).cos().to(out))

    pairs = zip(
        compute_results(attend, device, dtype),
        compute_results(attend_densely, "cpu", torch.float64),
        strict=True,
    )
    return [
        float((actual.cpu() - expected).detach().abs().max() / expected.detach().abs().max())
        for actual, expected in pairs
    ]


@pytest.mark.parametrize("sizes", [(50, 50, 50), (3, 0, 150, 1, 9)], ids=str)
@pytest.mark.parametrize(("num_keys", "width", "masked"), [(5, 8, False), (70, 17, True), (33, 70, True)])
@fused_backends_with_slow_interpreter
def test_values_and_gradients(fused_backend, sizes, num_keys, width, masked):
    assert all(
        error < 2e-5
        for error in compute_errors(sizes, num_keys, width, masked, fused_backend[1], torch.float32)
    )


@pytest.mark.parametrize("sizes", [(50, 50, 50), (3, 0, 150, 1, 9)], ids=str)
def test_reference_matches_dense_attention(sizes):
    with set_backend("torch"):
        assert all(error < 1e-12 for error in compute_errors(sizes, 7, 8, True, "cpu", torch.float64))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.005)])
def test_half_precision(bf16_products, dtype, tolerance):
    assert all(error < tolerance for error in compute_errors((30, 50, 9), 40, 16, True, bf16_products, dtype))
