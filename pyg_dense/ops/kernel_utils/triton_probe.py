"""The smallest use of Triton's whole tool chain: compiler, cache, launcher and driver."""

import torch
import triton


def launch_empty_kernel(device: torch.device) -> None:
    with torch.cuda.device(device):
        _do_nothing[(1,)]()


@triton.jit
def _do_nothing() -> None:
    pass
