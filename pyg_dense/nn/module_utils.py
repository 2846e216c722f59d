"""Inspects and resets submodules, which users may have hooked, pruned, quantized or replaced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker
from torch_geometric.nn import MessagePassing


def is_unmodified(module: object, expected_type: type[nn.Module]) -> bool:
    """Whether calling ``module`` runs ``expected_type.forward`` and nothing else, so a kernel may replace it.

    Pruning registers a hook; parametrization, quantization and LoRA change the type.
    """
    if type(module) is not expected_type or "forward" in module.__dict__:
        return False
    assert isinstance(module, nn.Module)
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if isinstance(module, MessagePassing) and has_message_passing_hooks(module):
        return False
    return not (module._backward_hooks or module._backward_pre_hooks or _has_global_hooks())


def get_message_hooks(layer: MessagePassing) -> dict[int, Callable[..., Any]]:
    """The hooks that run after ``message``. ``torch.compile`` cannot trace the public method's handle."""
    return layer._message_forward_hooks


def has_message_passing_hooks(layer: MessagePassing) -> bool:
    """Whether ``layer`` has a hook on ``propagate``, ``message`` or ``aggregate``."""
    for hooks in (
        layer._propagate_forward_pre_hooks,
        layer._propagate_forward_hooks,
        layer._message_forward_pre_hooks,
        get_message_hooks(layer),
        layer._aggregate_forward_pre_hooks,
        layer._aggregate_forward_hooks,
    ):
        if len(hooks) > 0:
            return True
    return False


def _has_global_hooks() -> bool:
    for hooks in (
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    ):
        for hook in hooks.values():
            # FlopCounterMode's tracker must not change the computation that it measures.
            if not isinstance(getattr(hook, "__self__", None), ModuleTracker):
                return True
    return False


def get_parameter_dtype(module: nn.Module, default: torch.dtype) -> torch.dtype:
    """The dtype that ``module`` computes in. A quantized ``Linear`` has no parameter: ``default``."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return default


def reset_children(module: nn.Module) -> None:
    """Calls ``reset_parameters`` on the outermost submodules that have it."""
    for child in module.children():
        if hasattr(child, "reset_parameters"):
            child.reset_parameters()  # type: ignore[operator]
        else:
            reset_children(child)
