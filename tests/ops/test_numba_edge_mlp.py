"""The numba kernels of ``edge_mlp`` across tiles and tasks, and on NaN."""

import pytest
import torch

from pyg_dense.ops.edge_mlp import edge_mlp, reference
from pyg_dense.ops.edge_mlp.numba_kernels import backward, forward

REDUCTIONS = ["moments", "gram", "mean", "max", "project"]


def make_arguments(reduce, depth, k, num_targets, width=32):
    index = torch.rand(num_targets, 200).argsort()[:, :k].masked_fill(torch.rand(num_targets, k) < 0.2, -1)
    index[1] = -1
    layers = [(torch.randn(width, width) / width**0.5, torch.randn(width)) for _ in range(depth)]
    projection = torch.randn(k, 20, width) if reduce == "project" else None
    target, source = torch.randn(num_targets, width), torch.randn(200, width)
    return target, source, index, reduce, layers, torch.rand(num_targets), projection


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("depth", "k", "num_targets", "slope"),
    [(0, 1, 300, 0.2), (1, 150, 12, 0.0), (2, 5, 290, 0.2), (1, 4, 9, 1.0)],
)
def test_several_tiles_and_tasks(monkeypatch, reduce, depth, k, num_targets, slope):
    for module in (forward, backward):
        monkeypatch.setattr(module, "split_targets", lambda _: [(0, 1), (1, 2), (2, 5), (5, num_targets)])
    args = target, source, _, _, layers, scale, projection = make_arguments(reduce, depth, k, num_targets)
    leaves = [target, source, scale, *[tensor for layer in layers for tensor in layer], projection]
    leaves = [leaf.requires_grad_() for leaf in leaves if leaf is not None]
    results = []
    for function in (edge_mlp, reference.edge_mlp):
        out = function(*args, slope)
        grad = torch.arange(out.numel()).view_as(out).cos()
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("depth", [0, 1])
def test_nan_propagates_as_in_the_reference(reduce, depth):
    args = target, source, index, *_ = make_arguments(reduce, depth, 3, 8)
    index[2:5] = torch.tensor([[7, 8, 9], [8, 7, 9], [8, 9, 7]])  # The NaN is first, in the middle and last.
    source[7, 3] = target[6, 20] = torch.nan
    expected = reference.edge_mlp(*args, 0.2)
    assert expected.isnan().any()
    torch.testing.assert_close(edge_mlp(*args), expected, equal_nan=True, rtol=1e-4, atol=1e-4)
