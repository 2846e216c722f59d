"""Precision and tracing rules that every op follows."""

import torch
from torch import Tensor


def promote_to_float32(x: Tensor) -> Tensor:
    """``x`` in at least float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """``x[index]`` for a vector ``index``, with the gradient of repeated rows summed in at least float32."""
    if x.requires_grad and torch.is_grad_enabled():
        return promote_to_float32(x).index_select(0, index).to(x.dtype)
    return x.index_select(0, index)


def disable_autocast(x: Tensor) -> torch.autocast:
    """A context in which autocast is off for the device of ``x``."""
    return torch.autocast(x.device.type, enabled=False)


@torch.compiler.assume_constant_result
def supports_bf16(device: torch.device) -> bool:
    """Whether ``device`` is a GPU with bfloat16 instructions."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def is_bf16_autocast_enabled(x: Tensor) -> bool:
    """Whether a kernel's matrix products may round their operands to bfloat16, as autocast's own do."""
    is_enabled = x.is_cuda and torch.is_autocast_enabled("cuda")
    return is_enabled and torch.get_autocast_dtype("cuda") == torch.bfloat16 and supports_bf16(x.device)


def get_tie_tolerance(dtype: torch.dtype) -> float:
    """The relative gap under which two computed scores count as equal.

    A matrix product or a sum can round equal rows differently by their index in the batch. Without
    this tolerance, the other clouds of a batch would decide a cloud's ties.
    """
    return torch.finfo(dtype).eps ** 0.75


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Runs outside the trace, where torch 2.11 would also report ``torch.compile`` as an export."""
    return torch.compiler.is_exporting()


def can_read_values(x: Tensor) -> bool:
    """False under compile, export and CUDA graph capture, where the host cannot wait for ``x``."""
    if torch.compiler.is_compiling():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"'{name}' must be positive, but is {value}")
