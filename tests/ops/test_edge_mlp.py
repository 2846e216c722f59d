from importlib import import_module
from itertools import pairwise, product

import pytest
import torch
from markers import fused_backends_with_slow_interpreter
from torch.utils.flop_counter import FlopCounterMode

from pyg_dense import set_backend
from pyg_dense.ops.edge_mlp import EdgePasses, edge_mlp, reference

NARROW, WIDE = [(5,), (80,), (40, 9), (20, 30, 7)], [(68, 68, 68), (9, 100), (8, 20, 8, 8)]


REDUCTIONS = ["moments", "gram", "mean", "max", "project"]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_values_and_gradients(fused_backend, monkeypatch, reduce):
    assert_matches_reference(fused_backend, monkeypatch, reduce, (16, 16))


@fused_backends_with_slow_interpreter
@pytest.mark.parametrize(
    ("widths", "reduce"), [*product(NARROW, REDUCTIONS), *product(WIDE, ["gram", "mean", "max"])], ids=str
)
def test_other_widths_and_depths(fused_backend, monkeypatch, reduce, widths):
    assert_matches_reference(fused_backend, monkeypatch, reduce, widths)


def assert_matches_reference(fused_backend, monkeypatch, reduce, widths):
    if fused_backend[0] == "triton":  # So that a program takes several blocks.
        for module in ("narrow_forward", "narrow_backward", "wide"):
            monkeypatch.setattr(
                import_module(f"pyg_dense.ops.edge_mlp.triton_kernels.{module}"), "PROGRAMS", 2
            )
    index = torch.rand(75, 40).argsort()[:, :3].masked_fill(torch.rand(75, 3) < 0.3, -1)
    index[4] = -1
    shapes = [(75, widths[0]), (40, widths[0]), (75,), (3, 70, widths[-1])]
    shapes += [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]
    values = [torch.randn(shape) for shape in shapes]

    def compute_results(function, device, dtype):
        leaves = [value.to(device, dtype).requires_grad_() for value in map(torch.clone, values)]
        target, source, dilation_scale, projection, *rest = leaves
        layers, projection = (
            list(zip(rest[::2], rest[1::2], strict=True)),
            projection if reduce == "project" else None,
        )
        out = function(target, source, index.to(device), reduce, layers, dilation_scale, projection)
        out.backward(torch.arange(out.numel()).view_as(out).cos().to(out))
        return [out, *[leaf.grad for leaf in leaves if leaf.grad is not None]]

    expected = compute_results(reference.edge_mlp, "cpu", torch.float64)
    for actual, expected_value in zip(
        compute_results(edge_mlp, fused_backend[1], torch.float32), expected, strict=True
    ):
        assert (actual.cpu() - expected_value).abs().max() <= 2e-5 * expected_value.abs().max()


@pytest.mark.parametrize("reduce", ["mean", "gram"])
@pytest.mark.parametrize(
    ("width", "depth"),
    [(16, 1), *[pytest.param(width, 2, marks=pytest.mark.slow) for width in (64, 68, 128)]],
)
def test_bf16_products_approximate_float32(bf16_products, width, depth, reduce):
    target, source = torch.randn(2, 20, width, device=bf16_products, requires_grad=True)
    index, dilation_scale = (
        torch.randint(20, (20, 8), device=bf16_products),
        torch.ones(20, device=bf16_products),
    )
    weight = (torch.randn(width, width, device=bf16_products) / width**0.5).requires_grad_()
    args = (target, source, index, reduce, [(weight, weight[0])] * depth, dilation_scale, None)
    results = [
        (out, *torch.autograd.grad(out.square().sum(), (source, weight)))
        for out in (edge_mlp(*args), reference.edge_mlp(*args))
    ]
    for actual, expected_value in zip(*results, strict=True):
        assert 1e-5 * expected_value.norm() < (actual - expected_value).norm() < 0.05 * expected_value.norm()


@pytest.mark.parametrize("used_passes", [(0, 1, 2), (0,), (0, 2), (1,)], ids=str)
def test_passes_share_one_gradient(fused_backend, used_passes):
    """The second derivative, a repeated backward pass and an unused pass each take their own route."""
    shapes, device = [(9, 5), (7, 5), (6, 5), (6,)], fused_backend[1]
    target, source, *layer = leaves = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
    index = torch.rand(9, 7, device=device).argsort()[:, :3]

    def compute_grads():
        passes = EdgePasses(target, source)
        outputs = [passes.run_pass(index, *args) for args in [("gram",), ("max",), ("mean", [layer])]]
        loss = sum(outputs[number].square().mean() for number in used_passes)
        options = {"retain_graph": True, "materialize_grads": True}
        grads = [torch.autograd.grad(loss, leaves, **options) for _ in range(2)]
        (grad,) = torch.autograd.grad(loss, source, create_graph=True)
        return grads, torch.autograd.grad(loss + grad.square().mean(), leaves, **options)

    actual = compute_grads()
    with set_backend("torch"):
        torch.testing.assert_close(actual, compute_grads(), rtol=1e-4, atol=1e-4)


def test_entries_out_of_range_count_as_absent(fused_backend):
    target, source = torch.randn(2, 2, 16, device=fused_backend[1])
    index = torch.tensor([[0, 2], [1, 1 << 40]], device=fused_backend[1])
    torch.testing.assert_close(edge_mlp(target, source, index, "mean", slope=1.0), target + source)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nan_propagates_through_max(fused_backend, depth, requires_grad):
    target, source = torch.randn(2, 3, 16, device=fused_backend[1])
    source[0] = torch.nan
    index = torch.tensor([[0, 1, 2], [2, 1, 0], [1, -1, 2]], device=source.device)
    layers = [(torch.randn(16, 16).to(source), source.new_zeros(16))] * depth
    for backend in ("torch", fused_backend[0]):
        with set_backend(backend):
            out = edge_mlp(target, source.requires_grad_(requires_grad), index, "max", layers)
        assert out[:2].isnan().all() and out[2].isfinite().all(), backend


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_flop_formulas_match_the_reference(reduce):
    target, source, weight = torch.randn(3, 16, 16, requires_grad=True)
    projection = torch.randn(4, 32, 16, requires_grad=True) if reduce == "project" else None
    args, counts = (
        (target, source, torch.randint(16, (16, 4)), reduce, [(weight, weight[0])], None, projection),
        [],
    )
    for function in (edge_mlp, reference.edge_mlp):
        with FlopCounterMode(display=False) as counter:
            function(*args).sum().backward(retain_graph=True)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
