"""The kernels of ``ops.curve_gate``."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    atomic_add_row,
    compute_block_size,
    load_block,
    load_row,
    store_block,
)

_TILE_SIZE = 2048


def apply_gate(*tensors: Tensor) -> None:
    _launch(_apply_gate, *tensors)


def apply_gate_backward(*tensors: Tensor) -> None:
    _launch(_apply_gate_backward, *tensors)


def _launch(kernel: Any, x: Tensor, *rest: Tensor) -> None:
    block = compute_block_size(x.size(1))
    rows = _TILE_SIZE // block
    kernel[(triton.cdiv(len(x), rows),)](x, *rest, *x.shape, rows, block, **LAUNCH_OPTIONS)


@triton.jit(do_not_specialize=["num_rows"])
def _apply_gate(
    x: tl.tensor,
    weight: tl.tensor,
    z: tl.tensor,
    logits: tl.tensor,
    num_rows: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    features = load_block(x, row, row < num_rows, col, C).to(tl.float32)
    logit = tl.sum(features * load_row(weight, 0, col, C)[None, :], 1)
    store_block(z, row, row < num_rows, col, features * tl.sigmoid(logit)[:, None], C)
    tl.store(logits + row, logit, mask=row < num_rows)


@triton.jit(do_not_specialize=["num_rows"])
def _apply_gate_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    num_rows: tl.int32,
    C: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    features = load_block(x, row, row < num_rows, col, C).to(tl.float32)
    grad_z, weights = load_block(grad, row, row < num_rows, col, C), load_row(weight, 0, col, C)[None, :]
    gate = tl.sigmoid(tl.sum(features * weights, 1))[:, None]
    grad_logit = tl.sum(grad_z * features, 1)[:, None] * gate * (1 - gate)
    store_block(grad_x, row, row < num_rows, col, grad_z * gate + grad_logit * weights, C)
    atomic_add_row(grad_weight, 0, col, tl.sum(grad_logit * features, 0), C)
