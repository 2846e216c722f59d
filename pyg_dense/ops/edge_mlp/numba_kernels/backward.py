"""The backward pass of ``ops.edge_mlp``. A *delta* is the gradient of the input of an activation."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyg_dense.ops.edge_mlp.constants import GRAM, MAX, MEAN, MOMENTS, PROJECT
from pyg_dense.ops.edge_mlp.numba_kernels.tiles import (
    Inputs,
    Problem,
    Tile,
    allocate_tile,
    compute_hidden,
    create_problem,
    get_edges,
    get_scale,
    list_edges,
    split_targets,
)
from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_products import (
    add_column_sums,
    apply_slope,
    multiply_matrices,
    multiply_rows,
    pack_matrices,
)
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    fma,
    full,
    load,
    load_scalar,
    reduce_sum,
    select_bits,
    store,
)
from pyg_dense.ops.kernel_utils.numba_threads import run_tasks, to_arrays


class _TaskGrads(NamedTuple):
    """The gradients that one task adds to. Row 0 of ``inputs.source`` belongs to ``first_source``."""

    inputs: Inputs
    first_source: int


def edge_backward(
    inputs: tuple[Tensor, ...],
    index: Tensor,
    reduce: int,
    slope: float,
    _: bool,
    grad: Tensor,
    argmax: Tensor,
    input_grads: list[Tensor],
) -> None:
    problem, grad_out = create_problem(inputs, index, reduce, slope, argmax), grad.detach().numpy()
    reduction_weights = (grad_out[1:] + grad_out[1:].T)[None] if reduce == GRAM else problem.inputs.projection
    args = (problem, pack_matrices(problem.inputs.weights), pack_matrices(reduction_weights), grad_out)
    totals = Inputs(*to_arrays(*input_grads))

    # Every task but the first sums into its own arrays, which are then added in order. So there is no race,
    # and each run gives the same bits.
    def run_task(begin: int, end: int) -> _TaskGrads:
        grads = _TaskGrads(totals, 0) if begin == 0 else _allocate_task_grads(problem, totals, begin, end)
        _run_backward(*args, grads, begin, end)
        return grads

    for grads, first_source in run_tasks(run_task, split_targets(problem))[1:]:
        totals.source[first_source : first_source + len(grads.source)] += grads.source
        totals.weights[:] += grads.weights
        totals.biases[:] += grads.biases
        totals.projection[:] += grads.projection


@jit_kernel
def _allocate_task_grads(problem: Problem, totals: Inputs, begin: int, end: int) -> _TaskGrads:
    num_sources, width = totals.source.shape
    first, last = num_sources, -1  # The range of the sources of these targets, which is a few clouds.
    for row in range(begin, end):
        for rank in range(problem.index.shape[1]):
            source = problem.index[row, rank]
            is_present = 0 <= source < num_sources
            first, last = min(first, source if is_present else first), max(last, source if is_present else -1)
    grads = Inputs(
        totals.target,
        np.zeros((max(last + 1 - first, 0), width), totals.source.dtype),
        np.zeros_like(totals.weights),
        np.zeros_like(totals.biases),
        np.zeros_like(totals.projection),
        totals.dilation_scale,
    )
    return _TaskGrads(grads, first)


@jit_kernel
def _run_backward(
    problem: Problem,
    packed_weights: Array,
    packed_reduction: Array,
    grad: Array,
    grads: _TaskGrads,
    begin: int,
    end: int,
) -> None:
    tile, reduce, slope, depth = allocate_tile(problem), problem.reduce, problem.slope, len(packed_weights)
    hidden, num_targets = tile.hidden, len(tile.ptr) - 1
    deltas = np.zeros((2, *hidden.shape[1:]), grad.dtype)  # That of layer d is deltas[d % 2].
    edge_grads = np.zeros((hidden.shape[1] if reduce == PROJECT else 0, grad.shape[1] + LANES), grad.dtype)
    last, last_delta = hidden[depth], deltas[depth % 2]
    # The forward pass saved all that these two reductions need of the last layer.
    recomputed_depth = depth - 1 if reduce == MAX or len(problem.sign_bits) else depth
    for first in range(begin, end, num_targets):
        stop = min(first + num_targets, end)
        for rank in range(0, problem.index.shape[1], tile.num_ranks):
            num_edges = list_edges(problem, first, stop, rank, tile)
            if recomputed_depth < 0:
                _scatter_max_grad(problem, grad, first, stop, tile, grads)
                continue
            compute_hidden(problem, first, stop, recomputed_depth, tile)
            if reduce == MEAN:
                _compute_mean_delta(problem, grad, first, stop, tile, last_delta)
            elif reduce == MAX:
                _backpropagate_max_layer(
                    problem, grad, first, stop, tile, deltas[(depth - 1) % 2], grads.inputs
                )
            elif reduce == MOMENTS:
                _compute_moments_delta(last, grad, num_edges, slope, last_delta)
            elif reduce == GRAM:
                multiply_rows(last_delta, last, num_edges, packed_reduction[0], grad[0], slope, last)
            else:
                _copy_to_edges(grad, first, stop, tile, edge_grads)
                multiply_matrices(grads.inputs.projection[rank], edge_grads, True, last, num_edges, True)
                multiply_rows(
                    last_delta, edge_grads, num_edges, packed_reduction[rank], tile.zeros, slope, last
                )
            for layer in range(depth - 1 - (reduce == MAX), -1, -1):
                delta, layer_input = deltas[(layer + 1) % 2], hidden[layer]
                add_column_sums(grads.inputs.biases[layer], delta, num_edges)
                multiply_matrices(grads.inputs.weights[layer], delta, True, layer_input, num_edges, True)
                multiply_rows(
                    deltas[layer % 2], delta, num_edges, packed_weights[layer], tile.zeros, slope, layer_input
                )
            _scatter_delta(problem.inputs, deltas[0], first, stop, tile, grads)


@jit_inline
def _compute_mean_delta(
    problem: Problem, grad: Array, begin: int, end: int, tile: Tile, delta: Array
) -> None:
    width, stride, sign_bits, slope = (
        grad.shape[1],
        delta.shape[1],
        problem.sign_bits,
        full(grad, problem.slope),
    )
    for row in range(begin, end):
        edges = get_edges(tile, row - begin)
        inverse_degree, position = full(grad, 1 / max(len(edges), 1)), row * sign_bits.shape[1]
        for column in range(0, width, LANES):
            value = load(grad, row * width + column) * inverse_degree
            for edge in edges:
                offset = edge * stride + column
                if len(sign_bits):
                    store(delta, offset, select_bits(load_scalar(sign_bits, position), value * slope, value))
                    position += 1
                else:
                    store(delta, offset, apply_slope(load(tile.hidden, offset), value, slope))


@jit_inline
def _compute_moments_delta(values: Array, grad: Array, num_edges: int, slope: float, delta: Array) -> None:
    width, stride = grad.shape[1], delta.shape[1]
    for column in range(0, width, LANES):
        grad_sum, grad_squares = load(grad, column), load(grad, width + column) * full(grad, 2)
        for edge in range(num_edges):
            value = load(values, edge * stride + column)
            store(
                delta,
                edge * stride + column,
                apply_slope(value, fma(value, grad_squares, grad_sum), full(grad, slope)),
            )


@jit_inline
def _copy_to_edges(grad: Array, begin: int, end: int, tile: Tile, out: Array) -> None:
    for row in range(begin, end):
        for edge in get_edges(tile, row - begin):
            for column in range(0, grad.shape[1], LANES):
                store(out, edge * out.shape[1] + column, load(grad, row * grad.shape[1] + column))


@jit_inline
def _get_max_delta(problem: Problem, grad: Array, offset: int, num_edges: int) -> tuple[int, float]:
    """For an element of ``out``, the position of its maximum among the target's edges, and its delta."""
    argmax, to_float = load_scalar(problem.argmax, offset), grad.dtype.type
    factor = to_float(argmax > 0) + to_float(argmax < 0) * to_float(problem.slope)
    # The position addresses memory, so it is clamped: `argmax` is an output that a hook can change.
    return min(max(int(abs(argmax)), 1), num_edges) - 1, load_scalar(grad, offset) * factor


@jit_inline
def _scatter_max_grad(
    problem: Problem, grad: Array, begin: int, end: int, tile: Tile, grads: _TaskGrads
) -> None:
    """With no layer, the gradient of each maximum goes to one element of ``source``."""
    inputs, width, has_scale = problem.inputs, grad.shape[1], len(problem.inputs.dilation_scale) > 0
    for row in range(begin, end):
        edges = get_edges(tile, row - begin)
        scale, grad_scale = (
            inputs.dilation_scale[row] if has_scale else grad.dtype.type(1),
            grad.dtype.type(0),
        )
        for column in range(width if len(edges) else 0):
            position, delta = _get_max_delta(problem, grad, row * width + column, len(edges))
            source = load_scalar(tile.sources, edges.start + position)
            offset, target_offset = (source - grads.first_source) * width + column, row * width + column
            store(grads.inputs.target, target_offset, load_scalar(grads.inputs.target, target_offset) + delta)
            store(grads.inputs.source, offset, load_scalar(grads.inputs.source, offset) + scale * delta)
            if has_scale:
                grad_scale += delta * load_scalar(inputs.source, source * width + column)
        if has_scale:
            grads.inputs.dilation_scale[row] += grad_scale


@jit_inline
def _backpropagate_max_layer(
    problem: Problem, grad: Array, begin: int, end: int, tile: Tile, delta: Array, grads: Inputs
) -> None:
    """The last layer below a max, whose delta has one nonzero edge for each target and channel.

    Adds to the gradients of the layer's parameters, and fills ``delta`` for the layer before it.
    """
    width, stride, layer = grad.shape[1], delta.shape[1], len(grads.weights) - 1
    layer_input, weight, grad_weight = tile.hidden[layer], problem.inputs.weights[layer], grads.weights[layer]
    num_edges, slope = tile.ptr[end - begin], full(grad, problem.slope)
    for offset in range(0, num_edges * stride, LANES):
        store(delta, offset, full(grad, 0))
    for channel in range(width):
        for row in range(begin, end):
            edges = get_edges(tile, row - begin)
            if len(edges) == 0:
                continue
            position, value = _get_max_delta(problem, grad, row * width + channel, len(edges))
            grads.biases[layer, channel] += value
            values = full(grad, value)
            for column in range(0, width, LANES):
                offset, weight_offset = (edges.start + position) * stride + column, channel * width + column
                store(delta, offset, fma(values, load(weight, weight_offset), load(delta, offset)))
                total = fma(values, load(layer_input, offset), load(grad_weight, weight_offset))
                store(grad_weight, weight_offset, total)
    for offset in range(0, num_edges * stride, LANES):
        store(delta, offset, apply_slope(load(layer_input, offset), load(delta, offset), slope))


@jit_inline
def _scatter_delta(inputs: Inputs, delta: Array, begin: int, end: int, tile: Tile, grads: _TaskGrads) -> None:
    """Adds the first layer's delta to the gradients of ``target``, ``source`` and ``dilation_scale``."""
    width, stride, has_scale = inputs.target.shape[1], delta.shape[1], len(inputs.dilation_scale) > 0
    grad_target, grad_source = grads.inputs.target, grads.inputs.source
    for row in range(begin, end):
        scale, grad_scale = get_scale(inputs, row), full(delta, 0)
        for column in range(0, width, LANES):
            total, products = load(grad_target, row * width + column), full(delta, 0)
            for edge in get_edges(tile, row - begin):
                value = load(delta, edge * stride + column)
                source_offset = load_scalar(tile.sources, edge) * width + column
                offset = source_offset - grads.first_source * width
                total = total + value
                store(grad_source, offset, fma(scale, value, load(grad_source, offset)))
                if has_scale:
                    products = fma(value, load(inputs.source, source_offset), products)
            store(grad_target, row * width + column, total)
            grad_scale = grad_scale + products
        if has_scale:
            grads.inputs.dilation_scale[row] += reduce_sum(grad_scale)
