"""Separates our refusals of bad input, which a command prints as one line, from bugs."""

import functools
import site
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import typer

_LAYER_PACKAGES = ("pyg_dense.nn", "pyg_dense.ops", "pyg_dense.transforms")


def is_refusal(error: BaseException) -> bool:
    """Whether ``error`` reports bad input or a lack of resources, so that its traceback would add nothing.

    That holds for a ``ValueError``, ``ImportError`` or ``FloatingPointError`` that this package raises, and
    for an ``OSError`` below it. An error in user code, or in a layer that it calls, is a bug in that code.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return True
    modules: list[str] = []  # Of the frames below the innermost frame of user code.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        modules = [] if _is_user_code(frame) else [*modules, frame.f_globals.get("__name__", "")]
    own_modules = [name for name in modules if name.startswith("pyg_dense.")]
    if not own_modules or own_modules[0].startswith(_LAYER_PACKAGES):
        return False
    is_raised_here = modules[-1] == own_modules[-1]
    return isinstance(error, OSError) or (
        is_raised_here and isinstance(error, ValueError | ImportError | FloatingPointError)
    )


def report_error(error: BaseException | str) -> None:
    print(f"Error: {' '.join(str(error).split())}", file=sys.stderr)


def report_refusals(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps ``command`` so that a refusal prints one line and exits with status 1."""

    @functools.wraps(command)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except Exception as error:
            if not is_refusal(error):
                raise
            report_error(error)
            raise typer.Exit(1) from error

    return wrapper


def _is_user_code(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_installed = frame.f_code.co_filename.startswith((*site.getsitepackages(), site.getusersitepackages()))
    return not (package == "pyg_dense" or package in sys.stdlib_module_names or is_installed)
