"""kNN, with one program for each query unless k is small.

kNN reads its distances twice. The first pass finds a bound that a few more than k of them meet; the second
compacts those, and only they are sorted. Distances come from positions, from the tiles near the query, or
for wide features from a buffer of bounded size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.kernel_utils.triton_planes import (
    EXACT_OPTIONS,
    MAX_INDEX,
    MAX_KEY,
    MAX_WIDTH,
    TILE,
    compute_box_distances,
    compute_squared_distances,
    pack_key,
    sample_clouds,
    sort_spatially,
    store_neighbor,
    to_planes,
    to_tiles,
    unpack_distance,
)
from pyg_dense.ops.search import reference
from pyg_dense.ops.search.triton_kernels.ball_query import ball
from pyg_dense.ops.search.triton_kernels.feature_distances import compute_distances
from pyg_dense.ops.search.triton_kernels.small_k import is_small_k_faster, search_small_k

__all__ = ["ball", "knn"]

MAX_SLOTS = 512  # More candidates do not fit the registers.
TILED_FROM = 16384  # Points in a cloud, from which sorting it costs less than it saves.

_PLANES, _TILES, _BUFFER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SLOTS_PER_LANE = tl.constexpr(4)
_MAX_MARKS = tl.constexpr(32 * 32)  # A 32-bit word in each lane of a warp.
_FANOUT, _TOP_LEVEL = tl.constexpr(32), tl.constexpr(2)  # Of the tree of boxes, whose level 0 is the tiles.


def knn(
    x: Tensor, y: Tensor, sources: Clouds, queries: Clouds, k: int, self_first: bool
) -> tuple[Tensor, Tensor]:
    slots = max(triton.next_power_of_2(k + k // 4 + 1), 32)
    if slots > MAX_SLOTS:
        return reference.knn(x, y, sources, queries, k, self_first)
    index, distance = sources.ptr.new_empty(len(y), k), x.new_empty(len(y), k)

    def select(mode: tl.constexpr, rows: range, values: Tensor, *tiles: Tensor) -> None:
        _knn[(len(rows),)](
            values,
            *(tiles or (None,) * 4),
            y,
            sources.ptr,
            queries.batch,
            index.new_empty(len(rows), slots),
            index,
            distance,
            values.size(1),
            rows.start,
            k,
            int(self_first),
            mode.value,
            0 if mode is _BUFFER else x.size(1),
            slots,
            min(max(4 * slots, TILE.value), 1024),
            num_warps=max(slots // (32 * _SLOTS_PER_LANE.value), 1),
            maxnreg=255 if mode is _TILES else None,  # Its nested loops spill at the assembler's own limit.
            **EXACT_OPTIONS,
        )

    if x.size(1) > MAX_WIDTH:
        for rows, distances in compute_distances(x, y, sources, queries):
            select(_BUFFER, rows, distances)
    elif max(sources.sizes) >= TILED_FROM:
        select(_TILES, range(len(y)), *_build_tree(x, y, sources, queries))
    elif is_small_k_faster(y, sources, k):
        search_small_k(x, y, sources, queries, self_first, index, distance)
    else:
        select(_PLANES, range(len(y)), to_planes(x))
    return index, distance


def _build_tree(x: Tensor, y: Tensor, sources: Clouds, queries: Clouds) -> tuple[Tensor, ...]:
    """The tiles with their boxes ``[levels, 2, C, tiles]``, and each query's index among the sorted ``x``."""
    points, batch = (
        (x, sources.batch) if y is x else (torch.cat([x, y]), torch.cat([sources.batch, queries.batch]))
    )
    order = sort_spatially(points, batch, sample_clouds(x, sources))
    sorted_index = torch.empty_like(order).scatter_(0, order, (order < len(x)).cumsum(0) - 1)
    tiles = to_tiles(x, sources, sorted_index[: len(x)].argsort() if y is not x else order)
    levels = tiles.boxes.new_empty(_TOP_LEVEL.value + 1, *tiles.boxes.shape)
    levels[0] = boxes = tiles.boxes
    for level in levels[1:]:  # A box may span two clouds, which only makes it prune less.
        groups = pad(boxes, (0, -boxes.size(2) % _FANOUT.value), "replicate").unflatten(
            2, (-1, _FANOUT.value)
        )
        boxes = torch.stack([groups[0].amin(2), groups[1].amax(2)])
        level[..., : boxes.size(2)] = boxes
    return tiles.planes, tiles.rows, levels, tiles.ptr, sorted_index[-len(y) :].clone()


@triton.jit
def _load_distances(
    source: tl.tuple, col: tl.tensor, valid: tl.tensor, MODE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    values, _, stride, point, _, _ = source
    if MODE == _BUFFER:
        distance = tl.load(values + col, mask=valid, other=0.0)
    else:
        distance = compute_squared_distances(values, stride, col, valid, point, C)
    return distance


@triton.jit
def _load_keys(
    source: tl.tuple, col: tl.tensor, valid: tl.tensor, MODE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The sort keys of the slots ``col``: by distance, then by row, with the query itself first."""
    _, rows, _, _, _, self_index = source
    row = tl.load(rows + col, mask=valid, other=0) if MODE == _TILES else col
    return pack_key(tl.where(row == self_index, -1.0, _load_distances(source, col, valid, MODE, C)), row)


@triton.jit
def _compute_bound(
    source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    k: tl.tensor,
    MODE: tl.constexpr,
    C: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """A distance that at least k points meet: the minima of interleaved groups are distinct points."""
    minima = tl.full((GROUPS,), float("inf"), tl.float32)
    for first in range(begin, end, GROUPS):
        col = first + tl.arange(0, GROUPS)
        valid = col < source[4]
        minima = tl.minimum(
            minima, tl.where(valid, _load_distances(source, col, valid, MODE, C), float("inf"))
        )
    # Integer reductions have their own instruction.
    max_bits = tl.max(tl.where(minima < float("inf"), minima, 0.0).to(tl.int32, bitcast=True))
    low, high = tl.zeros((), tl.float32), tl.maximum(max_bits, 0).to(tl.float32, bitcast=True)
    num_below, steps = tl.sum((minima <= high).to(tl.int32)), tl.zeros((), tl.int32)
    while (num_below > k + k // 16) & (steps < 16):
        middle = low + (high - low) * 0.4
        count = tl.sum((minima <= middle).to(tl.int32))
        low, high = tl.where(count < k, middle, low), tl.where(count < k, high, middle)
        num_below, steps = tl.where(count < k, num_below, count), steps + 1
    return tl.where(num_below < k, float("inf"), high)


@triton.jit
def _compact(
    source: tl.tuple,
    begin: tl.tensor,
    size: tl.tensor,
    bound: tl.tensor,
    scratch: tl.tensor,
    num_kept: tl.tensor,
    MODE: tl.constexpr,
    C: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """Appends the keys that meet ``bound`` while ``scratch`` has free slots, and counts them all.

    Few of the ``size`` keys from ``begin`` do, so each lane marks them in a word, then computes those again.
    """
    LANES: tl.constexpr = max(SLOTS // _SLOTS_PER_LANE, 32)
    lane, count = tl.arange(0, LANES), source[4]
    marks, per_lane = tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.int32)
    num_steps = (size + LANES - 1) // LANES
    for step in tl.range(num_steps, loop_unroll_factor=8):
        col = begin + lane + step * LANES
        keep = (col < count) & (_load_keys(source, col, col < count, MODE, C) <= bound)
        marks, per_lane = 2 * marks + keep.to(tl.uint32), per_lane + keep.to(tl.int32)
    slot, last_col = num_kept + tl.cumsum(per_lane, 0) - per_lane, begin + lane + (num_steps - 1) * LANES
    for number in range(tl.max(per_lane)):
        remaining, valid = marks & (marks - 1), (number < per_lane) & (slot + number < SLOTS)
        lowest_bit = ((marks ^ remaining).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        key = _load_keys(source, last_col - lowest_bit * LANES, valid, MODE, C)
        tl.store(scratch + slot + number, key, mask=valid)
        marks = remaining
    return num_kept + tl.sum(per_lane)


@triton.jit
def _compact_subtree(
    source: tl.tuple,
    tree: tl.tuple,
    first_box: tl.tensor,
    bound: tl.tensor,
    scratch: tl.tensor,
    num_kept: tl.tensor,
    LEVEL: tl.constexpr,
    C: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """``_compact`` on the tiles within ``bound``, below ``_FANOUT`` boxes of one level."""
    boxes, stride, first_tile, last_tile, point = tree
    box = first_box + tl.arange(0, _FANOUT)
    in_cloud = (box >= first_tile // _FANOUT**LEVEL) & (box <= last_tile // _FANOUT**LEVEL)
    distance = compute_box_distances(boxes + LEVEL * 2 * C * stride, stride, box, in_cloud, point, C)
    pending = tl.where(in_cloud & (distance <= tl.maximum(unpack_distance(bound), 0.0)), box, MAX_INDEX)
    child = tl.min(pending)
    while child < MAX_INDEX:
        if LEVEL == 0:
            num_kept = _compact(
                source, (child - first_tile) * TILE, TILE, bound, scratch, num_kept, _TILES, C, SLOTS
            )
        else:
            num_kept = _compact_subtree(
                source, tree, child * _FANOUT, bound, scratch, num_kept, LEVEL - 1, C, SLOTS
            )
        child = tl.min(tl.where(pending > child, pending, MAX_INDEX))
    return num_kept


@triton.jit(do_not_specialize=["stride", "begin", "k", "self_first"])
def _knn(
    values: tl.tensor,
    rows: tl.tensor,
    boxes: tl.tensor,
    ptr_tiles: tl.tensor,
    sorted_index: tl.tensor,
    y: tl.tensor,
    ptr_x: tl.tensor,
    batch_y: tl.tensor,
    scratch: tl.tensor,
    index: tl.tensor,
    distance: tl.tensor,
    stride: tl.int64,
    begin: tl.int64,
    k: tl.int32,
    self_first: tl.int32,
    MODE: tl.constexpr,
    C: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    query_index = tl.program_id(0).to(tl.int64)
    query = begin + query_index
    cloud, point = tl.load(batch_y + query), y + query * C
    offset = tl.load(ptr_x + cloud)
    count = (tl.load(ptr_x + cloud + 1) - offset).to(tl.int32)
    self_index = tl.where(self_first > 0, query - offset, -1).to(tl.int32)
    scratch += query_index * SLOTS
    if MODE == _TILES:
        first_tile = tl.load(ptr_tiles + cloud).to(tl.int32)
        last_tile, first_slot = first_tile + tl.cdiv(count, TILE) - 1, first_tile.to(tl.int64) * TILE
        source = (values + first_slot, rows + first_slot, stride, point, count, self_index)
        tree = (boxes, stride // TILE, first_tile, last_tile, point)
        # The slots around the query hold most of its neighbours, and any slots give a true bound.
        window: tl.constexpr = 2 * GROUPS
        middle = (tl.load(sorted_index + query) - offset).to(tl.int32)
        start = tl.maximum(tl.minimum(middle - GROUPS, count - window), 0)
        limit = _compute_bound(source, start, start + window, k, MODE, C, GROUPS)
    else:
        source = (
            values + (query_index * stride if MODE == _BUFFER else offset),
            values,
            stride,
            point,
            count,
            self_index,
        )
        limit = _compute_bound(source, 0, count, k, MODE, C, GROUPS)

    bound, rank = pack_key(limit, tl.full((), MAX_INDEX, tl.int32)), tl.arange(0, SLOTS)
    keys, num_kept = tl.zeros((SLOTS,), tl.int64), tl.full((), SLOTS + 1, tl.int32)
    while num_kept > SLOTS:  # If they did not all fit, the k-th of those that did is a tighter bound.
        num_kept = tl.zeros((), tl.int32)
        if MODE == _TILES:
            span: tl.constexpr = _FANOUT**_TOP_LEVEL
            for first in range(first_tile // span, last_tile // span + 1, _FANOUT):
                num_kept = _compact_subtree(
                    source, tree, first, bound, scratch, num_kept, _TOP_LEVEL, C, SLOTS
                )
        else:
            for first in range(0, count, _MAX_MARKS):
                size = tl.minimum(count - first, _MAX_MARKS)
                num_kept = _compact(source, first, size, bound, scratch, num_kept, MODE, C, SLOTS)
        tl.debug_barrier()
        keys = tl.sort(tl.load(scratch + rank, mask=rank < num_kept, other=MAX_KEY))
        bound = tl.sum(tl.where(rank == k - 1, keys, 0))
        tl.debug_barrier()
    store_neighbor(index, distance, query * k + rank, keys, offset, rank < num_kept, rank < k)
