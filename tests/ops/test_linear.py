"""The kernels for a linear map and its norm in bfloat16, against torch's own modules in float32."""

import copy

import pytest
import torch
from layer_results import OpRecorder
from small_models import randomize_batch_norm
from torch.nn.functional import leaky_relu

from pyg_dense import Clouds
from pyg_dense.nn.linear_norm import LinearNorm, call_with_context
from pyg_dense.ops.linear import apply_linear_and_sum


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 0.02 * expected.norm()


def call_modules(block, x, residual=0):
    return leaky_relu(block.norm(block.lin(x)) + residual, 0.2)


@pytest.mark.parametrize(("num_rows", "in_width", "width"), [(5, 3, 1), (70, 150, 40)])
@pytest.mark.parametrize("has_extras", [False, True])
@torch.no_grad()
def test_inference(bf16_products, num_rows, in_width, width, has_extras):
    block = randomize_batch_norm(LinearNorm(in_width, width, bias=has_extras)).eval().to(bf16_products)
    x, residual = (torch.randn(num_rows, size, device=bf16_products) for size in (in_width, width))
    actual = block.forward_fused(x, residual if has_extras else None, 0.2)
    assert actual.dtype == (torch.float32 if has_extras else torch.bfloat16)
    assert_near(actual, call_modules(block, x, residual * has_extras))


@pytest.mark.parametrize("context_first", [False, True])
@pytest.mark.parametrize("uses_cublas", [False, True])
@torch.no_grad()
def test_inference_with_context(bf16_products, monkeypatch, context_first, uses_cublas):
    monkeypatch.setattr("pyg_dense.ops.linear._is_cublas_faster", lambda *_: uses_cublas)
    block = randomize_batch_norm(LinearNorm(20 + 7, 9, bias=True)).eval().to(bf16_products)
    clouds = Clouds.from_sizes([100, 0, 3, 40], bf16_products)
    x, context = (torch.randn(shape, device=bf16_products) for shape in [(143, 20), (4, 7)])
    actual = call_with_context(block, x, context, clouds, context_first)
    assert actual.dtype == torch.bfloat16
    parts = [context[clouds.batch], x] if context_first else [x, context[clouds.batch]]
    assert_near(actual, call_modules(block, torch.cat(parts, 1)))


@pytest.mark.parametrize(("num_rows", "in_width", "width"), [(1, 1, 1), (40, 300, 20), (300, 70, 80)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_products_and_sums(bf16_products, monkeypatch, num_rows, in_width, width, has_bias):
    monkeypatch.setattr("pyg_dense.ops.linear.MAX_PARTIAL_SUMS", 2)
    lin = torch.nn.Linear(in_width, width, has_bias).to(bf16_products)
    x = torch.randn(num_rows, in_width, device=bf16_products, requires_grad=True)
    leaves, grad = [x, *lin.parameters()], torch.randn(num_rows, width, device=bf16_products)

    def compute_results(y):
        grads = torch.autograd.grad(y, leaves, grad.to(y), retain_graph=True)
        grad_x, *_ = torch.autograd.grad(y, leaves, grad.to(y), create_graph=True)
        return y, *grads, *torch.autograd.grad(grad_x.square().sum(), lin.weight)

    y, sums = apply_linear_and_sum(x, lin.weight, lin.bias)
    for actual, expected in zip(compute_results(y), compute_results(lin(x)), strict=True):
        assert_near(actual, expected)
    expected_sums = torch.stack([y.float().sum(0), y.float().square().sum(0)])
    torch.testing.assert_close(sums.sum(0), expected_sums, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True])
def test_block_compiles_to_one_graph(bf16_products, is_training):
    block = LinearNorm(4, 16, bias=True).train(is_training).to(bf16_products)
    x, results = torch.randn(9, 4, device=bf16_products), []
    for module in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        with torch.set_grad_enabled(is_training):
            out = module(x)
        results.append(
            [out, *(torch.autograd.grad(out.square().sum(), block.lin.weight) if is_training else ())]
        )
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(*results)


def test_training_block(bf16_products):
    block = randomize_batch_norm(LinearNorm(20, 24)).train().to(bf16_products)
    x, reference_block = torch.randn(300, 20, device=bf16_products) + 1, copy.deepcopy(block)
    with OpRecorder() as recorder:
        actual = block(x)
    assert "pyg_dense::linear" in recorder.get_names()
    assert_near(actual, call_modules(reference_block, x))
    for buffer, expected in zip(block.buffers(), reference_block.buffers(), strict=True):
        assert_near(buffer.float(), expected.float())
