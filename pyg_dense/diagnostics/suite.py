"""The list of checks for a device, and a description of the machine."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch

from pyg_dense.diagnostics.comparison import Comparison
from pyg_dense.diagnostics.inputs import MODELS
from pyg_dense.diagnostics.model_checks import check_captured_step, check_model
from pyg_dense.diagnostics.op_checks import OP_CHECKS, check_op
from pyg_dense.ops.backend import explain_backend
from pyg_dense.ops.numerics import supports_bf16

OP_SIZES = {"equal": [300] * 3, "ragged": [7, 450, 130]}
MODEL_SIZES = {"equal": [104] * 4, "ragged": [9, 150, 40, 70]}


class Check(NamedTuple):
    name: str
    layout: str
    precision: str
    run: Callable[[], Comparison]


def list_checks(device: torch.device) -> Iterator[Check]:
    precisions = {"float32": False} | ({"bf16": True} if supports_bf16(device) else {})
    for precision, bf16 in precisions.items():
        for name, op_check in OP_CHECKS.items():
            for layout, sizes in OP_SIZES.items():
                if op_check.has_bf16_variant or not bf16:
                    yield Check(name, layout, precision, partial(check_op, name, sizes, device, bf16))
        for name, spec in MODELS.items():
            for layout, sizes in MODEL_SIZES.items():
                yield Check(name, layout, precision, partial(check_model, spec, sizes, device, bf16))
    if device.type == "cuda":
        for name, spec in MODELS.items():
            for layout, sizes in MODEL_SIZES.items():
                run = partial(check_captured_step, spec, sizes, device, bf16)
                yield Check(f"Captured {name}", layout, precision, run)


def describe_environment(device: torch.device) -> dict[str, str]:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("pyg_dense", "torch-geometric", "triton", "numba"):
        versions += [f"{package} {found.version}" for found in metadata.distributions(name=package)][:1]
    description = f"{device.type}, {platform.machine()}, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        description = f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    backend, reason = explain_backend(device)
    return {"Versions": ", ".join(versions), "Device": description, "Backend": f"{backend} ({reason})"}
