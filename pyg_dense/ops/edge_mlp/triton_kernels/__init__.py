"""Chooses among the kernels for ``ops.edge_mlp``."""

from typing import Any

from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import GRAM, MAX, MEAN, is_narrow
from pyg_dense.ops.edge_mlp.triton_kernels.max_backward import max_backward
from pyg_dense.ops.edge_mlp.triton_kernels.narrow_backward import narrow_backward
from pyg_dense.ops.edge_mlp.triton_kernels.narrow_forward import narrow_forward
from pyg_dense.ops.edge_mlp.triton_kernels.wide import wide_backward, wide_forward


def edge_forward(
    inputs: tuple[Tensor, ...], index: Tensor, reduce: int, slope: float, bf16: bool, *out: Any
) -> None:
    launch = wide_forward if _is_wide(inputs, reduce, bf16) else narrow_forward
    launch(inputs, index, reduce, slope, bf16, *out)


def edge_backward(
    inputs: tuple[Tensor, ...], index: Tensor, reduce: int, slope: float, bf16: bool, *rest: Any
) -> None:
    if reduce == MAX and len(inputs[2]) == 0:
        max_backward(inputs, index, slope, *rest)
    else:
        launch = wide_backward if _is_wide(inputs, reduce, bf16) else narrow_backward
        launch(inputs, index, reduce, slope, bf16, *rest)


def _is_wide(inputs: tuple[Tensor, ...], reduce: int, bf16: bool) -> bool:
    depth, _, width = inputs[2].shape
    # A Gram matrix takes the registers of one more layer.
    return reduce in (GRAM, MEAN, MAX) and not is_narrow(width, depth + (reduce == GRAM), bf16)
