"""``in_channels=-1``: blocks whose widths come from the first input, or from a ``state_dict``."""

from typing import Any

import torch
from torch import nn

from pyg_dense.nn.linear_norm import SLOPE, LinearNorm


class _CopyableBuffer(nn.UninitializedBuffer):
    """torch's class has no ``__deepcopy__``, which PyG's ``to_hetero`` and weight averaging need."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CopyableBuffer":
        return _CopyableBuffer(device=self.data.device, dtype=self.data.dtype)  # type: ignore[call-arg]


def build_linear_norm(in_channels: int, out_channels: int, slope: float = SLOPE) -> LinearNorm:
    """A ``LinearNorm``, made of torch's lazy modules if a width is negative."""
    if min(in_channels, out_channels) >= 0:
        return LinearNorm(in_channels, out_channels, slope)
    block = LinearNorm(1, 1, slope)
    block.lin, block.norm = nn.LazyLinear(0, bias=False), nn.LazyBatchNorm1d()  # type: ignore[assignment]
    block.norm.running_mean, block.norm.running_var = _CopyableBuffer(), _CopyableBuffer()
    return block


@torch.no_grad()
def materialize(block: nn.Module, in_channels: int, out_channels: int) -> None:
    """Gives the lazy modules in ``block`` their widths. The call turns each into its plain class."""
    for module in block.modules():
        if isinstance(module, nn.LazyLinear):
            module.in_features, module.out_features, width = in_channels, out_channels, in_channels
        elif isinstance(module, nn.LazyBatchNorm1d):
            module.num_features = width = out_channels
        else:
            continue
        is_training, weight = module.training, module.weight
        module.eval()(torch.empty(0, width, dtype=weight.dtype, device=weight.device))
        module.train(is_training)
