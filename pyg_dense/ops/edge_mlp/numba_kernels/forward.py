"""The forward pass of ``ops.edge_mlp``."""

import numpy as np
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import GRAM, MAX, MEAN, MOMENTS, PROJECT
from pyg_dense.ops.edge_mlp.numba_kernels.tiles import (
    Problem,
    Tile,
    allocate_tile,
    compute_hidden,
    create_problem,
    get_edges,
    list_edges,
    split_targets,
)
from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_products import (
    add_column_sums,
    add_gram_matrix,
    flush_partial_sums,
    multiply_rows,
    pack_matrices,
)
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    fma,
    full,
    load,
    mask_less_equal,
    maximum,
    select_less,
    select_nan,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks

_TILES_PER_PARTIAL_SUM = 8  # Partial sums are then added in float64, since float32 would lose digits.


def edge_forward(
    inputs: tuple[Tensor, ...], index: Tensor, reduce: int, slope: float, _: bool, out: Tensor, argmax: Tensor
) -> None:
    problem, result = create_problem(inputs, index, reduce, slope, argmax), out.numpy()
    projection = pack_matrices(problem.inputs.projection.swapaxes(1, 2))
    sums = run_tasks(_run_forward, [(problem, projection, result, *rows) for rows in split_targets(problem)])
    if reduce in (MOMENTS, GRAM):
        result[:] = sum(sums)


@jit_kernel
def _run_forward(problem: Problem, packed_projection: Array, out: Array, begin: int, end: int) -> Array:
    """Fills ``out[begin:end]``; or for a reduction over all edges, returns the sums over those targets."""
    tile, reduce, depth = allocate_tile(problem), problem.reduce, len(problem.inputs.weights)
    last, num_targets = tile.hidden[depth], len(tile.ptr) - 1
    projected = np.empty((len(last) if reduce == PROJECT else 0, out.shape[1]), out.dtype)
    partial_sums = np.zeros((len(out) if reduce in (MOMENTS, GRAM) else 0, out.shape[1]), out.dtype)
    sums = np.zeros(partial_sums.shape)
    for tile_index, first in enumerate(range(begin, end, num_targets)):
        stop = min(first + num_targets, end)
        for rank in range(0, problem.index.shape[1], tile.num_ranks):
            num_edges = list_edges(problem, first, stop, rank, tile)
            compute_hidden(problem, first, stop, depth, tile)
            if reduce == MEAN:
                _reduce_mean(last, first, stop, tile, out, problem.sign_bits)
            elif reduce == MAX:
                _reduce_max(last, first, stop, tile, out, problem.argmax)
            elif reduce == MOMENTS:
                _add_moments(last, stop - first, tile, partial_sums)
            elif reduce == GRAM:
                add_column_sums(partial_sums[0], last, num_edges)
                add_gram_matrix(partial_sums[1:], last, num_edges)
            else:
                multiply_rows(projected, last, num_edges, packed_projection[rank], tile.zeros, 1.0, last[:0])
                _add_to_targets(projected, first, stop, tile, out, rank == 0)
        if (tile_index + 1) % _TILES_PER_PARTIAL_SUM == 0 or stop == end:
            flush_partial_sums(partial_sums, sums)
    for row in range(len(sums) - 1 if reduce == GRAM else 0):
        for column in range(row):
            sums[1 + row, column] = sums[1 + column, row]
    return sums


@jit_inline
def _reduce_mean(values: Array, begin: int, end: int, tile: Tile, out: Array, sign_bits: Array) -> None:
    width, stride, zero = out.shape[1], values.shape[1], full(out, 0)
    for row in range(begin, end):
        edges = get_edges(tile, row - begin)
        inverse_degree, position = full(out, 1 / max(len(edges), 1)), row * sign_bits.shape[1]
        for column in range(0, width, LANES):
            total = zero
            for edge in edges:
                value = load(values, edge * stride + column)
                total = total + value
                if len(sign_bits):  # They spare the backward pass the product of the last layer.
                    store(sign_bits, position, mask_less_equal(value, zero))
                    position += 1
            store(out, row * width + column, total * inverse_degree)


@jit_inline
def _reduce_max(values: Array, begin: int, end: int, tile: Tile, out: Array, argmax: Array) -> None:
    width, stride, zero, one = out.shape[1], values.shape[1], full(out, 0), full(out, 1)
    for row in range(begin, end):
        edges = get_edges(tile, row - begin)
        for column in range(0, width, LANES):
            best = load(values, edges.start * stride + column) if len(edges) else zero
            position = best_position = one
            nans = best
            for edge in range(edges.start + 1, edges.stop):
                value, position = load(values, edge * stride + column), position + one
                best_position = select_less(best, value, position, best_position)
                best, nans = maximum(best, value), select_nan(value, nans)
            store(out, row * width + column, select_nan(nans, best))
            store(argmax, row * width + column, select_less(zero, best, best_position, zero - best_position))


@jit_inline
def _add_moments(values: Array, num_targets: int, tile: Tile, sums: Array) -> None:
    width, stride = sums.shape[1], values.shape[1]
    for position in range(num_targets):
        for column in range(0, width, LANES):
            total = squares = full(sums, 0)
            for edge in get_edges(tile, position):
                value = load(values, edge * stride + column)
                total, squares = total + value, fma(value, value, squares)
            store(sums, column, load(sums, column) + total)
            store(sums, width + column, load(sums, width + column) + squares)


@jit_inline
def _add_to_targets(values: Array, begin: int, end: int, tile: Tile, out: Array, is_first: bool) -> None:
    width = out.shape[1]
    if is_first:
        out[begin:end] = 0
    for row in range(begin, end):
        for edge in get_edges(tile, row - begin):
            for column in range(0, width, LANES):
                offset = row * width + column
                store(out, offset, load(out, offset) + load(values, edge * width + column))
