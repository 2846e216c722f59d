"""Compares whole models with the ``"torch"`` backend, and a captured training step with an eager one."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

from pyg_dense.config.model_card import ModelCard
from pyg_dense.diagnostics.comparison import (
    Comparison,
    Difference,
    Result,
    compute_errors,
    run_forward_backward,
)
from pyg_dense.diagnostics.inputs import ModelSpec, create_batch
from pyg_dense.ops.backend import set_backend
from pyg_dense.tasks import create_task
from pyg_dense.train.recipes import RECIPES
from pyg_dense.train.step import TrainingStep

# Rounding changes a few maxima and steps, so whole models agree less closely than their ops.
_OUTPUT_TOLERANCE, _GRAD_TOLERANCE = 0.02, 0.1
_NUM_CAPTURED_STEPS = 5


class _SharedSearch(TorchFunctionMode):
    """Gives every run of a model the neighbours that its first run found.

    Otherwise rounding swaps a few in feature space, and each of DRNet's layers multiplies the swaps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Any] = []

    def __enter__(self) -> Any:
        self.call_count = 0
        return super().__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.ops.pyg_dense.knn.default:
            return result
        if self.call_count == len(self.results):
            self.results.append(result)
        self.call_count += 1
        return self.results[self.call_count - 1]


def check_model(
    spec: ModelSpec, sizes: Sequence[int], device: torch.device, bf16: bool = False
) -> Comparison:
    """Compares the outputs in training and in evaluation, and the gradient of each parameter.

    In bfloat16, the tolerances grow by twice what that precision costs the reference itself.
    """
    torch.manual_seed(0)
    initial_model, batch = spec.build(), create_batch(spec.task, sizes, device)
    options = {"return_error": True} if initial_model.has_auxiliary_loss else {}
    for module in initial_model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        elif isinstance(module, nn.BatchNorm1d):
            module.momentum = 1  # Evaluation then uses statistics of the data.
            module.eps = 0.1  # A norm over a few similar rows would amplify rounding errors.
            nn.init.uniform_(module.weight, 0.5, 1)
            nn.init.normal_(module.bias, 0.2, 0.1)

    shared_search = _SharedSearch()

    def run_model(bf16: bool) -> Result:
        model = copy.deepcopy(initial_model).to(device)
        with shared_search:
            training = run_forward_backward(
                lambda: model(batch, **options), list(model.parameters()), bf16, device
            )
            evaluation = run_forward_backward(lambda: model.eval()(batch), [], bf16, device)
        return Result(training.outputs + evaluation.outputs, training.grads)

    actual = run_model(bf16)
    with set_backend("torch"):
        expected = run_model(False)
        output_noise, grad_noise = _compare_results(run_model(True), expected) if bf16 else (0.0, 0.0)
    output_error, grad_error = _compare_results(actual, expected)
    return Comparison(
        Difference(output_error, _OUTPUT_TOLERANCE + 2 * output_noise),
        Difference(grad_error, _GRAD_TOLERANCE + 2 * grad_noise),
    )


def _compare_results(actual: Result, expected: Result) -> tuple[float, float]:
    """The largest error of an output, and the 90th percentile of the errors of the parameters' gradients."""
    # A bias in front of a norm has no true gradient, only rounding noise.
    floor = 1e-3 * float(torch.stack([grad.norm() for grad in expected.grads]).median())
    grad_errors = compute_errors(actual.grads, expected.grads, floor)
    return float(compute_errors(actual.outputs, expected.outputs).max()), float(grad_errors.quantile(0.9))


def check_captured_step(
    spec: ModelSpec, sizes: Sequence[int], device: torch.device, bf16: bool = False
) -> Comparison:
    """Compares the losses of a few steps on changing batches and rates, and the total update."""
    recipe = replace(RECIPES["curvenet-classification"], weight_decay=0)

    def run_steps(capture: bool) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        model = spec.build().to(device)
        batches = [create_batch(spec.task, sizes, device) for _ in range(_NUM_CAPTURED_STEPS)]
        step = TrainingStep(
            model, recipe.build_optimizer(model), create_task(ModelCard(spec.task)), recipe, bf16, capture
        )
        initial = parameters_to_vector(model.parameters()).detach()
        # Only the last step moves the weights, or the two runs would diverge by their rounding.
        losses = [step(batch, 0.1 * (batch is batches[-1])) for batch in batches]
        return torch.stack(losses).cpu(), (parameters_to_vector(model.parameters()).detach() - initial).cpu()

    loss_error, update_error = compute_errors(run_steps(True), run_steps(False)).tolist()
    return Comparison(Difference(loss_error, 1e-3), Difference(update_error, 0.05 if bf16 else 0.01))
