"""The kernels of ``ops.attention``. A block of points visits the keys of each cloud that it touches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_blocks import (
    LAUNCH_OPTIONS,
    accumulate_product,
    atomic_add_block,
    compute_block_size,
    load_block,
    multiply_blocks,
    store_block,
)

_TILES = {16: (64, 32), 32: (32, 16), 64: (16, 16)}  # The points and keys that fit the registers, by width.
_MIN_SCORE = tl.constexpr(-3e38)  # Finite, so that a row with no key so far gives no NaN.


def attend(*tensors: Any) -> None:
    _launch(_attend, *tensors)


def attend_backward(*tensors: Any) -> None:
    _launch(_attend_backward, *tensors)


def _launch(kernel: Any, query: Tensor, key: Tensor, *rest: Tensor | None) -> None:
    (rows, width), bf16 = query.shape, query.dtype == torch.bfloat16
    block = compute_block_size(width)
    sizes = (rows, key.size(1), width, block, *_TILES[block])
    kernel[(triton.cdiv(rows, _TILES[block][0]),)](
        query, key, *rest, *sizes, bf16, num_warps=4, **LAUNCH_OPTIONS
    )


@triton.jit
def _load_rows(batch: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows, the cloud of each, and the range of those clouds."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = first + tl.arange(0, ROWS)
    row_cloud = tl.load(batch + row, mask=row < rows, other=-1)
    return row, row_cloud, (tl.load(batch + first), tl.max(row_cloud) + 1)


@triton.jit
def _load_slots(
    mask: tl.tensor, cloud: tl.tensor, first: tl.tensor, n: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """The rows of some keys of a cloud, and whether they are present."""
    slot = first + tl.arange(0, KEYS)
    key_mask = slot < n
    if mask is not None:
        key_mask &= tl.load(mask + cloud * n + slot, mask=key_mask, other=0) != 0
    return cloud * n + slot, key_mask


@triton.jit(do_not_specialize=["rows", "n"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    batch: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    rows: tl.int32,
    n: tl.int32,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    row, row_cloud, clouds = _load_rows(batch, rows, ROWS)
    col = tl.arange(0, BLOCK)
    query = load_block(queries, row, row < rows, col, C)
    running_max, total = tl.full((ROWS,), _MIN_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    for cloud in range(clouds[0], clouds[1]):
        for first in range(0, n, KEYS):
            slot, key_mask = _load_slots(mask, cloud, first, n, KEYS)
            score = multiply_blocks(query, tl.trans(load_block(keys, slot, key_mask, col, C)), BF16)
            score = tl.where((row_cloud == cloud)[:, None] & key_mask[None, :], score, -float("inf"))
            new_max = tl.maximum(running_max, tl.max(score, 1))
            weight, rescale = tl.exp(score - new_max[:, None]), tl.exp(running_max - new_max)
            weighted_sum = accumulate_product(
                weighted_sum * rescale[:, None], weight, load_block(values, slot, key_mask, col, C), BF16
            )
            running_max, total = new_max, total * rescale + tl.sum(weight, 1)
    total = tl.maximum(total, 1.0)
    store_block(out, row, row < rows, col, weighted_sum / total[:, None], C)
    tl.store(logsumexp + row, running_max + tl.log(total), mask=row < rows)


@triton.jit(do_not_specialize=["rows", "n"])
def _attend_backward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    batch: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    grads: tl.tensor,
    grad_queries: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    rows: tl.int32,
    n: tl.int32,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    row, row_cloud, clouds = _load_rows(batch, rows, ROWS)
    col = tl.arange(0, BLOCK)
    query = load_block(queries, row, row < rows, col, C)
    grad, row_logsumexp = (
        load_block(grads, row, row < rows, col, C),
        tl.load(logsumexp + row, mask=row < rows, other=0.0),
    )
    grad_dot_out = tl.sum(grad.to(tl.float32) * load_block(out, row, row < rows, col, C).to(tl.float32), 1)
    grad_query = tl.zeros((ROWS, BLOCK), tl.float32)
    for cloud in range(clouds[0], clouds[1]):
        for first in range(0, n, KEYS):
            slot, key_mask = _load_slots(mask, cloud, first, n, KEYS)
            key, value = load_block(keys, slot, key_mask, col, C), load_block(values, slot, key_mask, col, C)
            score = multiply_blocks(query, tl.trans(key), BF16) - row_logsumexp[:, None]
            weight = tl.exp(tl.where((row_cloud == cloud)[:, None] & key_mask[None, :], score, -float("inf")))
            grad_score = weight * (multiply_blocks(grad, tl.trans(value), BF16) - grad_dot_out[:, None])
            grad_query = accumulate_product(grad_query, grad_score, key, BF16)
            atomic_add_block(
                grad_keys, slot, key_mask[:, None], col, multiply_blocks(tl.trans(grad_score), query, BF16), C
            )
            atomic_add_block(
                grad_values, slot, key_mask[:, None], col, multiply_blocks(tl.trans(weight), grad, BF16), C
            )
    store_block(grad_queries, row, row < rows, col, grad_query, C)
