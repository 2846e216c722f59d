"""Products of small matrices that are in cache.

A result has a multiple of 16 columns and of ``BLOCK_ROWS`` rows. The rows of an operand may be padded.
"""

from typing import Any

import numpy as np

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline
from pyg_dense.ops.kernel_utils.numba_simd import (
    BLOCK_ROWS,
    LANES,
    add_outer_product,
    full,
    load,
    repeat_rows,
    select_positive,
    store,
)


def pack_matrices(matrices: Array) -> Array:
    """``[D, K, N]`` to ``[D, N / 16, K, 16]``, so that a product reads each block of columns contiguously."""
    count, num_rows, num_columns = matrices.shape
    return np.ascontiguousarray(matrices.reshape(count, num_rows, num_columns // LANES, LANES).swapaxes(1, 2))


@jit_inline
def apply_slope(gate: Any, value: Any, slope: Any) -> Any:
    """LeakyReLU if ``gate`` is ``value``; its gradient if ``gate`` is its output and ``value`` a gradient."""
    return select_positive(gate, value, value * slope)


@jit_inline
def _multiply_block(
    a: Array,
    a_offset: int,
    row_stride: int,
    term_stride: int,
    b: Array,
    b_offset: int,
    b_stride: int,
    count: int,
    block: Any,
) -> Any:
    """Adds ``count`` outer products to ``block``."""
    b_end = b_offset + count * b_stride
    while b_offset < b_end:  # With a constant step, LLVM would unroll this loop and spill the sums.
        block = add_outer_product(a, a_offset, row_stride, load(b, b_offset), block)
        a_offset, b_offset = a_offset + term_stride, b_offset + b_stride
    return block


@jit_inline
def multiply_rows(
    out: Array, a: Array, num_rows: int, packed: Array, bias: Array, slope: float, gates: Array
) -> None:
    """``out = apply_slope(gates, a @ b + bias, slope)``, where empty ``gates`` stand for the sum itself.

    ``packed`` is ``b`` from ``pack_matrices``. ``num_rows`` is rounded up to a multiple of ``BLOCK_ROWS``.
    """
    num_panels, num_terms, lanes = packed.shape
    a_stride, stride, slopes = a.shape[1], out.shape[1], full(a, slope)
    for panel in range(num_panels):
        initial = repeat_rows(load(bias, panel * LANES))
        for first in range(0, num_rows, BLOCK_ROWS):
            block = _multiply_block(
                a,
                first * a_stride,
                a_stride,
                np.int64(1),
                packed,
                panel * num_terms * LANES,
                lanes,
                num_terms,
                initial,
            )
            for row in range(BLOCK_ROWS):
                offset, value = (first + row) * stride + panel * LANES, block[row]
                store(out, offset, apply_slope(load(gates, offset) if len(gates) else value, value, slopes))


@jit_inline
def _multiply_panel(
    out: Array,
    num_rows: int,
    column: int,
    a: Array,
    is_transposed: bool,
    b: Array,
    num_terms: int,
    is_added: bool,
) -> None:
    row_stride, term_stride = (1, a.shape[1]) if is_transposed else (a.shape[1], 1)
    zeros = repeat_rows(full(out, 0))
    for first in range(0, num_rows, BLOCK_ROWS):
        block = _multiply_block(
            a, first * row_stride, row_stride, term_stride, b, column, b.shape[1], num_terms, zeros
        )
        for row in range(BLOCK_ROWS):
            offset = (first + row) * out.shape[1] + column
            store(out, offset, load(out, offset) + block[row] if is_added else block[row])


@jit_inline
def multiply_matrices(
    out: Array, a: Array, is_transposed: bool, b: Array, num_terms: int, is_added: bool
) -> None:
    """Sets or adds to ``out``: the first ``num_terms`` terms of ``a @ b``, or of ``a.T @ b``."""
    for column in range(0, out.shape[1], LANES):
        _multiply_panel(out, len(out), column, a, is_transposed, b, num_terms, is_added)


@jit_inline
def add_gram_matrix(out: Array, a: Array, num_rows: int) -> None:
    """Adds the upper triangle of ``a[:num_rows].T @ a[:num_rows]`` to ``out``, in whole blocks."""
    for column in range(0, out.shape[1], LANES):
        _multiply_panel(out, column + LANES, column, a, True, a, num_rows, True)


@jit_inline
def add_column_sums(out: Array, values: Array, num_rows: int) -> None:
    """``out += values[:num_rows].sum(0)``."""
    stride = values.shape[1]
    for column in range(0, len(out), LANES):
        even = odd = full(out, 0)
        for row in range(0, num_rows - 1, 2):
            even = even + load(values, row * stride + column)
            odd = odd + load(values, (row + 1) * stride + column)
        if num_rows % 2:
            even = even + load(values, (num_rows - 1) * stride + column)
        store(out, column, load(out, column) + (even + odd))


@jit_inline
def flush_partial_sums(partial_sums: Array, sums: Array) -> None:
    """Adds a matrix of ``partial_sums`` to the float64 ``sums``, and zeroes it."""
    for row in range(len(sums)):
        for column in range(sums.shape[1]):
            sums[row, column] += partial_sums[row, column]
            partial_sums[row, column] = 0
