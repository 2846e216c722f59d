"""A temporary ``eval()``."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def set_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Restores each submodule's own mode on exit, so that a frozen one stays in evaluation mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, is_training in modes:
            module.training = is_training
