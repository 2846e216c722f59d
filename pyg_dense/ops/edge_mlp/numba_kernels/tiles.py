"""A tile is the present edges of some consecutive targets, one edge in each row."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import PROJECT
from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_products import apply_slope, multiply_rows, pack_matrices
from pyg_dense.ops.kernel_utils.numba_simd import (
    BLOCK_ROWS,
    LANES,
    fma,
    full,
    load,
    load_scalar,
    splat,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import split_rows, to_arrays

_EDGES_PER_TILE = 128


class Inputs(NamedTuple):
    """The differentiable arguments of the op, or their gradients."""

    target: Array
    source: Array
    weights: Array
    biases: Array
    projection: Array
    dilation_scale: Array  # Empty if it is 1


class Problem(NamedTuple):
    inputs: Inputs
    packed_weights: Array  # Transposed
    index: Array  # type: ignore[assignment]
    reduce: int
    slope: float
    argmax: Array  # For a max, 1 + the position among the target's edges; negated unless the max is positive
    sign_bits: Array  # For a mean after a layer, [N, k · C / 16]: a bit for each term that is not positive


class Tile(NamedTuple):
    """A projection has weights for each rank, so its tiles hold one rank. Other tiles hold every rank."""

    num_ranks: int
    ptr: Array  # [targets + 1], the first edge of each target
    sources: Array  # [edges]
    hidden: Array  # [depth + 1, edges, stride], the output of each layer
    zeros: Array  # An absent bias


def create_problem(
    inputs: tuple[Tensor, ...], index: Tensor, reduce: int, slope: float, saved: Tensor
) -> Problem:
    arrays, state = Inputs(*to_arrays(*inputs)), saved.numpy()
    argmax = state if saved.is_floating_point() else np.empty((0, 0), arrays.target.dtype)
    sign_bits = np.empty((0, 0), np.int16) if saved.is_floating_point() else state
    packed_weights = pack_matrices(arrays.weights.swapaxes(1, 2))
    return Problem(arrays, packed_weights, index.numpy(), reduce, float(slope), argmax, sign_bits)


def split_targets(problem: Problem) -> list[tuple[int, int]]:
    inputs = problem.inputs
    operations_per_edge = 4 * inputs.target.shape[1] + (inputs.weights.size + inputs.projection[:1].size) // 4
    return split_rows(len(problem.index), problem.index.size * operations_per_edge)


@jit_kernel
def allocate_tile(problem: Problem) -> Tile:
    target, depth = problem.inputs.target, len(problem.inputs.weights)
    num_ranks = 1 if problem.reduce == PROJECT else problem.index.shape[1]
    num_targets = max(_EDGES_PER_TILE // num_ranks, 1)
    num_edges = num_targets * num_ranks + BLOCK_ROWS
    # With a large power of two as the stride, a column would map to few cache sets.
    stride = target.shape[1] + (LANES if target.shape[1] % 64 == 0 else 0)
    return Tile(
        num_ranks,
        np.empty(num_targets + 1, np.int64),
        np.empty(num_edges, np.int64),
        np.zeros((depth + 1, num_edges, stride), target.dtype),
        np.zeros(max(target.shape[1], problem.inputs.projection.shape[1]), target.dtype),
    )


@jit_inline
def list_edges(problem: Problem, begin: int, end: int, first_rank: int, tile: Tile) -> int:
    """Fills ``ptr`` and ``sources`` for the targets ``begin:end``, and returns the number of edges."""
    index, num_edges, num_sources = problem.index, 0, np.uint64(len(problem.inputs.source))
    for row in range(begin, end):
        store(tile.ptr, row - begin, num_edges)
        for rank in range(first_rank, first_rank + tile.num_ranks):
            source = load_scalar(index, row * index.shape[1] + rank)
            store(tile.sources, num_edges, source)
            num_edges += int(np.uint64(source) < num_sources)
    tile.ptr[end - begin] = num_edges
    return num_edges


@jit_inline
def get_edges(tile: Tile, position: int) -> range:
    """The edges of the tile's target at ``position``."""
    return range(load_scalar(tile.ptr, position), load_scalar(tile.ptr, position + 1))


@jit_inline
def get_scale(inputs: Inputs, row: int) -> Any:
    return splat(inputs.dilation_scale, row) if len(inputs.dilation_scale) else full(inputs.target, 1)


@jit_inline
def compute_hidden(problem: Problem, begin: int, end: int, depth: int, tile: Tile) -> None:
    """Fills ``hidden[: depth + 1]``."""
    inputs, hidden = problem.inputs, tile.hidden
    width, stride, slope = inputs.target.shape[1], hidden.shape[2], full(hidden, problem.slope)
    for row in range(begin, end):
        scale = get_scale(inputs, row)
        for column in range(0, width, LANES):
            target = load(inputs.target, row * width + column)
            for edge in get_edges(tile, row - begin):
                value = fma(
                    scale, load(inputs.source, load_scalar(tile.sources, edge) * width + column), target
                )
                store(hidden, edge * stride + column, apply_slope(value, value, slope))
    for layer in range(depth):
        weight, bias = problem.packed_weights[layer], inputs.biases[layer]
        multiply_rows(
            hidden[layer + 1],
            hidden[layer],
            tile.ptr[end - begin],
            weight,
            bias,
            problem.slope,
            hidden[0][:0],
        )
