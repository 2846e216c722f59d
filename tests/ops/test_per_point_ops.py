"""The Triton kernels that make one pass over the points, against their references."""

import pytest
import torch

from pyg_dense import Clouds, set_backend
from pyg_dense.ops.curve_gate import apply_gate
from pyg_dense.ops.curve_pooling import pool_curves
from pyg_dense.ops.edge_terms import compute_edge_terms
from pyg_dense.ops.sample import sample_farthest_points
from pyg_dense.ops.weighted_gather import gather_weighted


def assert_matches_reference(function, leaves):
    """Compares the values, the gradients and the second derivatives."""

    def compute_results():
        out = function()
        loss = (out.sin() * torch.arange(out.size(1), device=out.device).cos()).sum()
        grads = torch.autograd.grad(loss, leaves, retain_graph=True)
        differentiable_grads = torch.autograd.grad(loss, leaves, create_graph=True)
        return out, grads, torch.autograd.grad(sum(g.square().mean() for g in differentiable_grads), leaves)

    actual = compute_results()
    with set_backend("torch"):
        torch.testing.assert_close(actual, compute_results(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("num_rows", "in_width", "width"), [(1, 3, 1), (150, 9, 21), (20, 15, 16)])
@pytest.mark.parametrize("has_features", [False, True])
def test_edge_terms(triton_device, monkeypatch, num_rows, in_width, width, has_features):
    monkeypatch.setattr("pyg_dense.ops.edge_terms.triton_kernels.PROGRAMS", 4)
    target, source = torch.randn(2, num_rows, in_width, device=triton_device) / 4
    shapes = [(width, in_width), (width,), *[(num_rows, width)] * has_features]
    weight, bias, *x = leaves = [
        torch.randn(shape, device=triton_device, requires_grad=True) for shape in shapes
    ]
    assert_matches_reference(
        lambda: torch.cat(compute_edge_terms(target, source, weight, bias, *x, *x), 1), leaves
    )


@pytest.mark.parametrize(("num_rows", "k", "width"), [(1, 1, 1), (37, 3, 150)])
def test_weighted_gather(triton_device, num_rows, k, width):
    x = torch.randn(9, width, device=triton_device, requires_grad=True)
    index, weight = (
        torch.randint(9, (num_rows, k)).to(triton_device),
        torch.rand(num_rows, k).to(triton_device),
    )
    # The concatenation makes the gradient a strided view.
    assert_matches_reference(lambda: torch.cat([gather_weighted(x, index, weight), weight], 1), [x])


@pytest.mark.parametrize(("num_rows", "width"), [(1, 1), (150, 21)])
def test_curve_gate(triton_device, num_rows, width):
    x, weight = (torch.randn(rows, width, device=triton_device, requires_grad=True) for rows in (num_rows, 1))
    assert_matches_reference(lambda: apply_gate(x, weight)[0], [x, weight])
    torch.testing.assert_close(apply_gate(x, weight)[1], x @ weight[0])


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (3, 11, 3, 40), (2, 2, 35, 5)], ids=str)
@pytest.mark.parametrize("is_masked", [False, True])
def test_curve_pooling(triton_device, shape, is_masked):
    features = torch.randn(shape, device=triton_device, requires_grad=True)
    weight = (torch.randn(1, shape[3], device=triton_device) / shape[3] ** 0.5).requires_grad_()
    mask = torch.rand(shape[:2], device=triton_device) < 0.7 if is_masked else None
    if is_masked:
        mask[0] = False
    assert_matches_reference(
        lambda: torch.cat(pool_curves(features, weight, mask), 1).flatten(1), [features, weight]
    )


@pytest.mark.parametrize("has_ties", [False, True])
def test_outermost_point(triton_device, has_ties):
    clouds = Clouds.from_sizes([2, 0, 1, 2500, 64], triton_device)
    pos = torch.randn(clouds.num_points, 3, device=triton_device)
    pos = pos.sign() if has_ties else pos + 1000
    actual = sample_farthest_points(pos, clouds, clouds.clamp_sizes(1), "outermost")
    with set_backend("torch"):
        assert torch.equal(actual, sample_farthest_points(pos, clouds, clouds.clamp_sizes(1), "outermost"))
