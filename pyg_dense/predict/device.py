"""The option ``--device``, which prediction and training share."""

import torch


def choose_device(device: str) -> str:
    """The device type for the option ``--device``, where ``"auto"`` is CUDA if available, else the CPU."""
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"--device {device} was given, but torch finds no such GPU")
    return device
