"""The kernels of ``ops.attention``. Each lane holds one query, so a softmax needs no sum across lanes."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_products import multiply_matrices
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    exp_nonpositive,
    fma,
    full,
    load,
    load_scalar,
    maximum,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, split_rows, to_arrays
from pyg_dense.ops.numerics import promote_to_float32

_TILE_SIZE = 3 * LANES  # Queries. A power of two would map a column to few cache sets.


class _Inputs(NamedTuple):
    query: Array
    key: Array
    value: Array
    mask: Array
    batch: Array


class _Tile(NamedTuple):
    """One cloud's present keys and values, and some of its queries. The widths are padded with zeros."""

    key_rows: Array
    keys: Array  # [n, C]
    values: Array  # [n, C]
    queries: Array  # [C, queries]
    probabilities: Array  # [n, queries]
    result: Array  # [C, queries]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    batch: Tensor,
    out: Tensor,
    logsumexp: Tensor,
) -> None:
    inputs, result = _create_inputs(query, key, value, mask, batch), promote_to_float32(out)
    run_tasks(_run_forward, [(inputs, result.numpy(), *rows) for rows in _split_queries(inputs)])
    out.copy_(result)
    logsumexp.zero_()  # The backward kernel recomputes the softmax.


def attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    batch: Tensor,
    _out: Tensor,
    _logsumexp: Tensor,
    grad: Tensor,
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
) -> None:
    inputs, result = _create_inputs(query, key, value, mask, batch), promote_to_float32(grad_query)
    args, ranges = (inputs, *to_arrays(promote_to_float32(grad), result)), _split_queries(inputs)
    # Tasks can share a cloud. Their sums are added in order, so each run gives the same bits.
    for (begin, _), sums in zip(
        ranges, run_tasks(_run_backward, [(*args, *rows) for rows in ranges]), strict=True
    ):
        for total, part in zip(to_arrays(grad_key, grad_value), sums, strict=True):
            total[inputs.batch[begin] :][: len(part)] += part
    grad_query.copy_(result)


def _create_inputs(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, batch: Tensor) -> _Inputs:
    floats = to_arrays(*map(promote_to_float32, (query, key, value)))
    return _Inputs._make(
        [*floats, np.ones(key.shape[:2], bool) if mask is None else mask.numpy(), batch.numpy()]
    )


def _split_queries(inputs: _Inputs) -> list[tuple[int, int]]:
    return split_rows(len(inputs.query), inputs.query.size * (inputs.key.shape[1] + LANES), _TILE_SIZE)


@jit_inline
def _pad_size(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@jit_kernel
def _allocate_tile(inputs: _Inputs) -> _Tile:
    num_keys, width, dtype = _pad_size(inputs.key.shape[1]), inputs.key.shape[2], inputs.key.dtype
    return _Tile(
        np.empty(num_keys, np.int64),
        np.zeros((num_keys, _pad_size(width)), dtype),
        np.zeros((num_keys, _pad_size(width)), dtype),
        np.zeros((width, _TILE_SIZE), dtype),
        np.zeros((num_keys, _TILE_SIZE), dtype),
        np.zeros((_pad_size(width), _TILE_SIZE), dtype),
    )


@jit_inline
def _load_cloud(inputs: _Inputs, begin: int, end: int, tile: _Tile) -> tuple[int, int]:
    """Loads the keys of query ``begin``. Returns their number, and the cloud's end, at most ``end``."""
    cloud, num_keys, cloud_end = inputs.batch[begin], 0, begin
    for row in range(inputs.key.shape[1]):
        if inputs.mask[cloud, row]:
            tile.key_rows[num_keys] = row
            for channel in range(inputs.key.shape[2]):
                tile.keys[num_keys, channel] = inputs.key[cloud, row, channel]
                tile.values[num_keys, channel] = inputs.value[cloud, row, channel]
            num_keys += 1
    while cloud_end < end and inputs.batch[cloud_end] == cloud:
        cloud_end += 1
    return num_keys, cloud_end


@jit_inline
def _load_transposed(rows: Array, columns: Array) -> None:
    for channel in range(rows.shape[1]):
        for row in range(len(rows)):
            store(columns, channel * _TILE_SIZE + row, load_scalar(rows, row * rows.shape[1] + channel))


@jit_inline
def _store_transposed(columns: Array, rows: Array) -> None:
    for channel in range(rows.shape[1]):
        for row in range(len(rows)):
            store(rows, row * rows.shape[1] + channel, load_scalar(columns, channel * _TILE_SIZE + row))


@jit_inline
def _compute_probabilities(queries: Array, num_keys: int, tile: _Tile) -> None:
    scores = tile.probabilities
    _load_transposed(queries, tile.queries)
    multiply_matrices(scores[:num_keys], tile.keys, False, tile.queries, len(tile.queries), False)
    for column in range(0, _TILE_SIZE, LANES):
        offsets = range(column, num_keys * _TILE_SIZE, _TILE_SIZE)
        max_score, total = full(scores, -np.inf), full(scores, 0)
        for offset in offsets:
            max_score = maximum(max_score, load(scores, offset))
        for offset in offsets:
            weight = exp_nonpositive(load(scores, offset) - max_score)
            store(scores, offset, weight)
            total = total + weight
        inverse_total = full(scores, 1) / total
        for offset in offsets:
            store(scores, offset, load(scores, offset) * inverse_total)


@jit_kernel
def _run_forward(inputs: _Inputs, out: Array, begin: int, end: int) -> None:
    tile = _allocate_tile(inputs)
    while begin < end:
        num_keys, cloud_end = _load_cloud(inputs, begin, end, tile)
        for first in range(begin, cloud_end, _TILE_SIZE):
            stop = min(first + _TILE_SIZE, cloud_end)
            _compute_probabilities(inputs.query[first:stop], num_keys, tile)
            multiply_matrices(
                tile.result[: out.shape[1]], tile.values, True, tile.probabilities, num_keys, False
            )
            _store_transposed(tile.result, out[first:stop])
        begin = cloud_end


@jit_inline
def _compute_score_grads(probabilities: Array, grads: Array, num_keys: int) -> None:
    """Replaces ``grads``, the gradients of the probabilities, by those of the scores."""
    for column in range(0, _TILE_SIZE, LANES):
        offsets, expected = range(column, num_keys * _TILE_SIZE, _TILE_SIZE), full(grads, 0)
        for offset in offsets:
            expected = fma(load(probabilities, offset), load(grads, offset), expected)
        for offset in offsets:
            store(grads, offset, load(probabilities, offset) * (load(grads, offset) - expected))


@jit_inline
def _add_key_grads(total: Array, weights: Array, rows: Array, padded_rows: Array) -> None:
    """``total += weights @ rows``."""
    for row in range(len(rows)):
        for channel in range(rows.shape[1]):
            padded_rows[row, channel] = rows[row, channel]
    multiply_matrices(total, weights, False, padded_rows, len(rows), True)


@jit_kernel
def _run_backward(inputs: _Inputs, grad: Array, grad_query: Array, begin: int, end: int) -> Array:
    """Fills ``grad_query[begin:end]``. Returns the gradients of the keys and values of those rows' clouds."""
    tile, first_cloud, width = _allocate_tile(inputs), inputs.batch[begin], grad.shape[1]
    sums = np.zeros((2, inputs.batch[end - 1] + 1 - first_cloud, *inputs.key.shape[1:]), grad.dtype)
    grad_scores, grad_columns = np.zeros_like(tile.probabilities), np.zeros_like(tile.queries)
    padded_rows = np.zeros((_TILE_SIZE, tile.keys.shape[1]), grad.dtype)
    while begin < end:
        num_keys, cloud_end = _load_cloud(inputs, begin, end, tile)
        grad_keys, grad_values = np.zeros_like(tile.keys)[:num_keys], np.zeros_like(tile.keys)[:num_keys]
        for first in range(begin, cloud_end, _TILE_SIZE):
            stop = min(first + _TILE_SIZE, cloud_end)
            _compute_probabilities(inputs.query[first:stop], num_keys, tile)
            _load_transposed(grad[first:stop], grad_columns)
            multiply_matrices(grad_scores[:num_keys], tile.values, False, grad_columns, width, False)
            _compute_score_grads(tile.probabilities, grad_scores, num_keys)
            multiply_matrices(tile.result[:width], tile.keys, True, grad_scores, num_keys, False)
            _store_transposed(tile.result, grad_query[first:stop])
            _add_key_grads(grad_keys, grad_scores, inputs.query[first:stop], padded_rows)
            _add_key_grads(grad_values, tile.probabilities, grad[first:stop], padded_rows)
        cloud = inputs.batch[begin] - first_cloud
        for position in range(num_keys):
            for channel in range(width):
                sums[0, cloud, tile.key_rows[position], channel] = grad_keys[position, channel]
                sums[1, cloud, tile.key_rows[position], channel] = grad_values[position, channel]
        begin = cloud_end
    return sums
