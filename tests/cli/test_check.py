import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from typer.testing import CliRunner

from pyg_dense.cli import app
from pyg_dense.diagnostics import suite, timing
from pyg_dense.diagnostics.inputs import MODELS, ModelSpec
from pyg_dense.diagnostics.model_checks import check_captured_step
from pyg_dense.diagnostics.op_checks import OP_CHECKS, check_op


class ScaleResults(TorchDispatchMode):
    """Makes the results of our ops, or of the one called ``name``, 5% too large."""

    def __init__(self, name=None):
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace != "pyg_dense" or self.name not in (None, op.name().partition("::")[2]):
            return result
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.is_write and isinstance(value, list):  # Gradients that the op adds to in place.
                torch._foreach_mul_(value, 1.05)
        return tree_map_only(
            torch.Tensor, lambda x: (x * 1.05).to(x.dtype) if x.is_floating_point() else x, result
        )


@pytest.fixture
def small_suite(monkeypatch):
    monkeypatch.setattr(suite, "MODELS", {})
    monkeypatch.setattr(suite, "OP_SIZES", {"ragged": [7, 40]})
    monkeypatch.setattr(timing, "MODELS", {"CurveNetClassifier": ModelSpec("curvenet", "classification", 32)})


@pytest.mark.slow
def test_this_machine_passes():
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 0, result.output
    assert all(name in result.output for name in [*MODELS, *OP_CHECKS])


def test_report_has_the_environment_and_the_times(small_suite):
    result = CliRunner().invoke(app, ["check", "--benchmark", "--device=cpu"])
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__}" in result.output and "Backend: numba" in result.output
    assert "| CurveNetClassifier | 2 × 32 | float32 |" in result.output


@pytest.mark.parametrize(
    "name", [None, "knn", "edge_mlp_backward", "walk_backward", "attend_backward", "norm_activation_backward"]
)
def test_results_that_are_off_by_five_percent_fail(small_suite, name):
    with ScaleResults(name):
        result = CliRunner().invoke(app, ["check", "--device=cpu"])
    assert result.exit_code == 1 and "FAILED" in result.output


@pytest.mark.slow
@pytest.mark.parametrize("name", OP_CHECKS)
def test_triton_ops_agree(triton_device, name):
    comparison = check_op(name, [3, 14], triton_device)
    assert comparison.is_acceptable, comparison


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["CurveNetClassifier", "DRNetClassifier"])
def test_captured_step_equals_eager_step(name):
    comparison = check_captured_step(MODELS[name], [60, 130, 90], torch.device("cuda"))
    assert comparison.is_acceptable, comparison
