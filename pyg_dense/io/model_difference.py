"""Compares a model in memory with the one that its model file would rebuild."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyg_dense.nn.models.base import PointModel
from pyg_dense.nn.module_utils import is_unmodified

_PLAIN_TYPES = (bool, int, float, str, tuple, list, type(None))


def find_difference(model: PointModel, state: Mapping[str, Tensor], rebuilt: PointModel) -> str | None:
    """Describes the first way in which ``rebuilt``, after loading ``state``, would differ from ``model``."""
    return next(_find_structural_changes(model, state, rebuilt), None) or _find_hook_effect(
        model, state, rebuilt
    )


def draw_inputs(
    model: PointModel, batch_size: int, num_points: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Random dense inputs for ``model`` by name, ``pos`` first: points on ellipsoids in the unit ball."""
    directions = F.normalize(torch.randn(batch_size, num_points, 3, generator=generator), dim=2)
    inputs = {"pos": directions * (0.3 + 0.7 * torch.rand(batch_size, 1, 3, generator=generator))}
    if model.in_channels:
        inputs["x"] = torch.rand(batch_size, num_points, model.in_channels, generator=generator)
    if model.num_categories:
        inputs["category"] = torch.randint(model.num_categories, (batch_size,), generator=generator)
    return inputs


def _find_structural_changes(
    model: nn.Module, state: Mapping[str, Tensor], rebuilt: nn.Module
) -> Iterator[str]:
    modules, rebuilt_modules = (dict(m.named_modules(remove_duplicate=False)) for m in (model, rebuilt))
    for path in modules | rebuilt_modules:
        module, expected = modules.get(path), rebuilt_modules.get(path)
        if module is None or expected is None or type(module) is not type(expected):
            yield f"'{path}' is {_describe_type(module)}, not {_describe_type(expected)}"
        else:
            yield from _find_changed_attributes(module, expected, f"{path}." if path else "")
    shapes, expected_shapes = (
        {key: list(value.shape) for key, value in tensors.items()}
        for tensors in (state, rebuilt.state_dict())
    )
    for key in shapes | expected_shapes:
        if shapes.get(key) != expected_shapes.get(key):
            yield f"the shape of '{key}' is {shapes.get(key)}, not {expected_shapes.get(key)}"


def _find_changed_attributes(module: nn.Module, expected: nn.Module, prefix: str) -> Iterator[str]:
    for name, value in vars(module).items():
        if name.startswith("_") or not hasattr(expected, name) or _is_ignored(module, name):
            continue
        expected_value = getattr(expected, name)
        if callable(value) or callable(expected_value):
            if _get_function_name(value) != _get_function_name(expected_value):
                yield f"'{prefix}{name}' was replaced"
        elif isinstance(value, _PLAIN_TYPES) and _to_comparable(value) != _to_comparable(expected_value):
            yield f"'{prefix}{name}' is {value!r}, not {expected_value!r}"


@torch.no_grad()
def _find_hook_effect(model: PointModel, state: Mapping[str, Tensor], rebuilt: PointModel) -> str | None:
    """A file stores no hooks. Most only observe, so this compares the outputs on one cloud."""
    paths = [path for path, module in model.named_modules() if not is_unmodified(module, type(module))]
    if not paths:
        return None
    for path in paths:  # With a hook on the same modules, both models take the same unfused code path.
        rebuilt.get_submodule(path).register_forward_hook(lambda *_: None)
    parameter, modes = next(model.parameters()), {module: module.training for module in model.modules()}
    rebuilt.to(parameter).load_state_dict(state)
    inputs = draw_inputs(model, 1, 64, torch.Generator().manual_seed(0))
    inputs = {name: value.to(parameter.device) for name, value in inputs.items()}
    pos, outputs = inputs.pop("pos"), []
    try:
        for candidate in (model, rebuilt):
            with torch.random.fork_rng([parameter.device] if parameter.is_cuda else []):
                outputs.append(_collect_tensors(candidate.eval()(pos, **inputs)))
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    try:
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-5, equal_nan=True)
    except AssertionError:
        return f"a hook changes the outputs (there are hooks on {paths[:5]})"
    return None


def _collect_tensors(output: Any) -> list[Tensor]:
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in _collect_tensors(item)]
    return [output] if isinstance(output, Tensor) else []


def _is_ignored(module: nn.Module, name: str) -> bool:
    """Whether the attribute cannot change the outputs in evaluation mode."""
    return (
        name in ("training", "card")
        or (isinstance(module, nn.BatchNorm1d) and name == "momentum")
        or (isinstance(module, nn.Dropout) and name == "p")
    )


def _to_comparable(value: Any) -> Any:
    """JSON turns a tuple argument into a list, and tensors in a list cannot be compared with ``==``."""
    return repr(list(value)) if isinstance(value, tuple | list) else value


def _get_function_name(value: Any) -> str:
    return getattr(value, "__qualname__", type(value).__name__)


def _describe_type(module: nn.Module | None) -> str:
    return "absent" if module is None else f"a {type(module).__module__}.{type(module).__name__}"
