"""Chooses the precision, and starts the processes of a run."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from pyg_dense.ops.numerics import supports_bf16
from pyg_dense.predict.device import choose_device

Result = TypeVar("Result")


def choose_precision(precision: str, device: torch.device) -> str:
    """``"32"`` or ``"bf16"``, for the option ``--precision``."""
    if precision == "auto":
        return "bf16" if supports_bf16(device) else "32"
    if precision == "bf16" and device.type == "cuda" and not supports_bf16(device):
        raise ValueError("the precision is bf16, which this GPU lacks: pass --precision 32")
    return precision


def create_fabric(device: str, devices: int) -> Fabric:
    """A ``Fabric``, not yet launched, with ``devices`` processes on this node or as many as torchrun has."""
    accelerator, num_nodes = choose_device(device), 1
    # Left to detect a cluster manager, Fabric takes a one-task Slurm job for a world of one process.
    environment: Callable[[], ClusterEnvironment] = LightningEnvironment
    num_tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # Set by srun, and not by sbatch.
    if "LOCAL_WORLD_SIZE" in os.environ:
        devices, environment = int(os.environ["LOCAL_WORLD_SIZE"]), TorchElasticEnvironment
        num_nodes = int(os.environ["WORLD_SIZE"]) // devices
    elif num_tasks > 1 and devices > 1:
        if os.environ.get("SLURM_NTASKS_PER_NODE") != str(devices):
            raise ValueError(
                f"srun started {num_tasks} tasks: with --devices {devices}, "
                f"give it --ntasks-per-node={devices}, or start one task"
            )
        num_nodes, environment = num_tasks // devices, SLURMEnvironment
    if accelerator == "cuda" and devices > torch.cuda.device_count():
        raise ValueError(f"--devices is {devices}, but there are {torch.cuda.device_count()} GPUs")
    if devices * num_nodes == 1:
        return Fabric(accelerator=accelerator, devices=1, plugins=LightningEnvironment())
    if accelerator == "mps":
        raise ValueError(f"--device mps supports one process, not {devices * num_nodes}")
    return Fabric(
        accelerator=accelerator, strategy="ddp", devices=devices, num_nodes=num_nodes, plugins=environment()
    )


def call_on_rank_zero(fabric: Fabric, function: Callable[[], Result]) -> Result:
    """Calls ``function`` in the first process, and gives all processes its result.

    If it raises, the others exit silently instead of waiting for the first in the next collective.
    """
    if not fabric.is_global_zero:
        has_succeeded, result = fabric.broadcast((False, None))
        if not has_succeeded:
            raise SystemExit(1)
        return result  # type: ignore[return-value]
    try:
        own_result = function()
    except Exception:
        fabric.broadcast((False, None))
        raise
    fabric.broadcast((True, own_result))
    return own_result
