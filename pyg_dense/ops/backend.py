"""Selects the backend that runs an op. Each op imports that backend's kernels on first use."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from pyg_dense.config.literals import BackendName
from pyg_dense.ops.numerics import is_exporting, supports_bf16

MIN_COMPUTE_CAPABILITY = (7, 5)

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_INSTALL_COMMANDS = {
    "triton": "pip install triton",
    "torch_cluster": 'pip install --no-build-isolation ".[cluster]"',
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.block_backend: str | None = None


_thread_state = _ThreadState()
_process_choices: list["set_backend"] = []


class set_backend:
    """Selects the backend for the process or, as a ``with`` block, for the block's own thread.

    ``"auto"`` is Triton on CUDA, numba on the CPU, and plain torch wherever those cannot run.
    """

    def __init__(self, name: BackendName | str) -> None:
        if name not in get_args(BackendName):
            raise ValueError(f"unknown backend '{name}'; choose from {', '.join(get_args(BackendName))}")
        if name in _INSTALL_COMMANDS and importlib.util.find_spec(name) is None:
            raise ImportError(f"the {name} backend is not installed: {_INSTALL_COMMANDS[name]}")
        self.name, self._outer_backend = name, _thread_state.block_backend
        if self._outer_backend is None:
            _process_choices.append(self)
        else:  # A plain call inside a block lasts until that block ends.
            _thread_state.block_backend = name

    def __enter__(self) -> None:
        if self in _process_choices:  # The constructor cannot know that a block follows.
            _process_choices.remove(self)
        _thread_state.block_backend = self.name

    def __exit__(self, *exception: object) -> None:
        _thread_state.block_backend = self._outer_backend


def get_requested_backend() -> str:
    return _thread_state.block_backend or (_process_choices[-1].name if _process_choices else "auto")


def explain_backend(device: torch.device) -> tuple[str, str]:
    """The backend for ``device`` and the reason. Raises if a requested backend cannot run there."""
    requested = get_requested_backend()
    if requested == "auto":
        if device.type == "cpu":
            return "numba", "the default on the CPU"
        obstacle = _find_triton_obstacle(device)
        return ("triton", "the default on CUDA") if obstacle is None else ("torch", obstacle)
    obstacle = None
    if requested == "numba" and device.type != "cpu":
        obstacle = "it needs CPU tensors"
    elif requested == "triton" and not _INTERPRETED:
        obstacle = _find_triton_obstacle(device)
    if obstacle is not None:
        raise ValueError(
            f"the {requested} backend cannot run on {device.type} tensors: {obstacle}. "
            "The 'auto' backend runs everywhere"
        )
    return requested, "requested"


def select_search_backend(x: Tensor) -> str:
    """The backend for an op on ``x`` that has no gradient."""
    if is_exporting():
        return "torch"
    name, reason = explain_backend(x.device)
    if name == "torch" and reason != "requested":
        _warn_about_fallback(x.device.type, reason)
    # The Triton kernels order distances by their 32-bit patterns.
    return "torch" if name == "triton" and x.dtype == torch.float64 else name


def select_backend(x: Tensor) -> str:
    """The backend for a differentiable op on ``x``."""
    name = select_search_backend(x)
    if name != "triton":
        return name
    # The backward kernels add atomically, so their rounding varies between runs.
    must_repeat = torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()
    lacks_dtype = x.is_cuda and x.dtype == torch.bfloat16 and not supports_bf16(x.device)
    return "torch" if must_repeat or lacks_dtype else name


def has_fused_kernels(x: Tensor) -> bool:
    return select_backend(x) in ("numba", "triton")


def launch(kernel: Callable[..., Any], like: Tensor, *args: Any) -> Any:
    """Calls ``kernel(*args)`` on the device of ``like``."""
    with torch.cuda.device_of(like):  # Triton launches on the current device, whatever holds the tensors.
        return kernel(*args)


@torch.compiler.assume_constant_result
def _find_triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on ``device`` and what would be faster, or ``None``."""
    return _probe_triton(device)


@functools.cache
def _probe_triton(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return "the GPU kernels need an NVIDIA GPU; elsewhere, numba on the CPU may be faster"
    if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        return (
            f"this GPU has compute capability {capability[0]}.{capability[1]}, and the kernels need 7.5; "
            "a T4 or a later GPU would be faster"
        )
    if sys.platform == "win32":
        return "Triton does not support Windows; Linux or WSL would be faster"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; 'pip install triton' would be faster"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler; installing gcc, or naming a compiler in CC, would be faster"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton finds no Python.h; installing Python's headers (python3-dev) would be faster"
    try:
        from pyg_dense.ops.kernel_utils.triton_probe import launch_empty_kernel

        launch_empty_kernel(device)
    except Exception as error:  # Triton passes on whatever its compiler, cache or driver raises.
        return f"Triton cannot launch a kernel ({error!r}); a working installation would be faster"
    return None


@torch.compiler.assume_constant_result
def _warn_about_fallback(device_type: str, reason: str) -> None:
    _warn_once(f"pyg_dense uses plain torch on {device_type}, whose search takes quadratic time: {reason}.")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
