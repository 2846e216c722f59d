"""For MLPs of any width and depth: all edges of a few targets go through as one tile of ``EDGES`` rows.

Each program passes a layer's output to the next through its own few slots of ``[EDGES, C]`` in a scratch
buffer, which it reuses for every tile. Whoever writes slots ends with a barrier.
"""

import triton
import triton.language as tl

from pyg_dense.ops.edge_mlp.constants import TRITON_WIDE_RANKS
from pyg_dense.ops.kernel_utils.triton_blocks import (
    accumulate_product,
    apply_leaky_relu,
    atomic_add_block,
    atomic_add_row,
    load_block,
    load_row,
)

EDGES = tl.constexpr(TRITON_WIDE_RANKS)


@triton.jit
def load_edges(graph: tl.tuple, first: tl.tensor, RANKS: tl.constexpr) -> tl.tuple:
    """Each edge's target, its source, whether it is present, and its dilation_scale."""
    index, dilation_scale, num_targets, num_sources, k, num_scales = graph
    row, rank = (first + tl.arange(0, EDGES) // RANKS).to(tl.int64), tl.arange(0, EDGES) % RANKS
    j = tl.load(index + row * k + rank, mask=(row < num_targets) & (rank < k), other=-1)
    return (
        row,
        j,
        (j >= 0) & (j < num_sources),
        tl.load(dilation_scale + row, mask=row < num_scales, other=1.0),
    )


@triton.jit
def group_by_target(tile: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (EDGES // RANKS, RANKS, tile.shape[1]))


@triton.jit
def load_slot(scratch: tl.tensor, slot: tl.tensor, col: tl.tensor, C: tl.tensor) -> tl.tensor:
    row = slot * EDGES + tl.arange(0, EDGES)[:, None]
    return tl.load(scratch + row * C + col[None, :], mask=(col < C)[None, :], other=0.0).to(tl.float32)


@triton.jit
def store_slot(scratch: tl.tensor, slot: tl.tensor, col: tl.tensor, value: tl.tensor, C: tl.tensor) -> None:
    row = slot * EDGES + tl.arange(0, EDGES)[:, None]
    tl.store(scratch + row * C + col[None, :], value, mask=(col < C)[None, :])


@triton.jit
def multiply_tile(
    scratch: tl.tensor,
    slot: tl.tensor,
    matrix: tl.tensor,
    col: tl.tensor,
    C: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BF16: tl.constexpr,
) -> tl.tensor:
    """The columns ``col`` of a slot times a ``[C, C]`` matrix."""
    total = tl.zeros((EDGES, col.shape[0]), tl.float32)
    for first in range(0, C, col.shape[0]):
        inner_col = first + tl.arange(0, col.shape[0])
        if TRANSPOSED:
            block = tl.trans(load_block(matrix, col, col < C, inner_col, C))
        else:
            block = load_block(matrix, inner_col, inner_col < C, col, C)
        total = accumulate_product(total, load_slot(scratch, slot, inner_col, C), block, BF16)
    return total


@triton.jit
def evaluate_tile(
    scratch: tl.tensor, mlp: tl.tuple, edges: tl.tuple, C: tl.tensor, TILE: tl.constexpr, BF16: tl.constexpr
) -> None:
    """Writes each layer's output to the slot of its number, with zeros for absent edges."""
    target, source, weights, biases, depth, slope = mlp
    row, j, mask, scale = edges
    tl.debug_barrier()  # The previous tile may still be read.
    for col_start in range(0, C, TILE):
        col = col_start + tl.arange(0, TILE)
        y = load_block(target, row, mask, col, C) + scale[:, None] * load_block(source, j, mask, col, C)
        store_slot(scratch, 0, col, apply_leaky_relu(y, y, slope), C)
    tl.debug_barrier()
    for layer in range(depth):
        for col_start in range(0, C, TILE):
            col = col_start + tl.arange(0, TILE)
            y = multiply_tile(scratch, layer, weights + layer * C * C, col, C, True, BF16)
            y += load_row(biases, layer, col, C)[None, :]
            store_slot(
                scratch, layer + 1, col, tl.where(mask[:, None], apply_leaky_relu(y, y, slope), 0.0), C
            )
        tl.debug_barrier()


@triton.jit
def accumulate_sums(
    sums: tl.tuple,
    scratch: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    C: tl.tensor,
    TILE: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    """Adds the column sums of slot ``a`` to ``sums[0]``, and ``aᵀ b`` to ``sums[1]``."""
    CHUNK_SIZE: tl.constexpr = EDGES if BF16 else 32  # Exact products take four times the registers.
    for row_start in range(0, C, TILE):
        row = row_start + tl.arange(0, TILE)
        atomic_add_row(sums[0], 0, row, tl.sum(load_slot(scratch, a, row, C), 0), C)
        for col_start in range(0, C, TILE):
            col, block = col_start + tl.arange(0, TILE), tl.zeros((TILE, TILE), tl.float32)
            for first in range(0, EDGES, CHUNK_SIZE):
                edge = first + tl.arange(0, CHUNK_SIZE)
                block_a = load_block(scratch, a * EDGES + edge, edge < EDGES, row, C)
                source_block = load_block(scratch, b * EDGES + edge, edge < EDGES, col, C)
                block = accumulate_product(block, tl.trans(block_a), source_block, BF16)
            atomic_add_block(sums[1], row, (row < C)[:, None], col, block, C)
