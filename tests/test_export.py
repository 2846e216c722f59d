"""Export on one cloud, run on another."""

import copy

import pytest
import torch
from small_models import MODELS, randomize_batch_norm

from pyg_dense.datasets import BuiltInShapes

# Exporting takes seconds for each model, so the default run has one.
PARAMS = [
    "drnet-segmenter",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("curvenet-classifier", "curvenet-segmenter", "drnet-classifier")
    ),
]


@pytest.fixture(scope="module", params=PARAMS)
def export_case(request):
    """A briefly trained model, its exported program, and clouds that neither has seen."""
    torch.manual_seed(0)
    model = randomize_batch_norm(MODELS[request.param]())
    pos = torch.stack([shape.pos for shape in BuiltInShapes(size=12, num_points=64)])
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        out = model(pos[:4])
        target = torch.arange(4) if out.dim() == 2 else (pos[:4, :, 2] > 0).long().flatten()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(out.flatten(0, -2), target).backward()
        optimizer.step()
    return model.eval(), torch.export.export(model, (pos[:2],)), pos[4:].split(2)


def test_exported_program_equals_eager(export_case):
    model, program, test_inputs = export_case
    assert not any("pyg_dense" in str(node.target) for node in program.graph.nodes)
    # In float32, rounding can swap two of DRNet's neighbours whose features are almost equally far.
    model, test_inputs = copy.deepcopy(model).double(), [pos.double() for pos in test_inputs]
    float64_program = torch.export.export(model, (torch.rand_like(test_inputs[0]),)).module()
    with torch.no_grad():
        for pos in test_inputs:
            torch.testing.assert_close(float64_program(pos), model(pos), atol=1e-9, rtol=1e-9)


@pytest.mark.slow
@torch.no_grad()
def test_onnx_runtime_equals_eager(export_case):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model, program, test_inputs = export_case
    converted = torch.onnx.export(program, verbose=False)
    actual, pos = torch.cat([converted(pos)[0] for pos in test_inputs]), torch.cat(test_inputs)
    # Where noise of float32's size swaps two neighbours in float64, either order is a correct result.
    float64_model = copy.deepcopy(model).double()
    outputs = torch.stack([float64_model(pos.double() + 5e-7 * torch.randn_like(pos)) for _ in range(32)])
    is_stable = (outputs.amax(0) - outputs.amin(0)).flatten(1).amax(1) < 5e-5
    assert is_stable.sum() >= 2
    torch.testing.assert_close(actual[is_stable], model(pos)[is_stable], atol=1e-4, rtol=1e-4)
