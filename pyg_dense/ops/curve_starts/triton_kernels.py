"""The kernel of ``ops.curve_starts``: a program bisects for its cloud's cut, then keeps what reaches it."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_dense.ops.kernel_utils.triton_planes import EXACT_OPTIONS

_BLOCK = tl.constexpr(2048)


def curve_starts(logit: Tensor, ptr: Tensor, tolerance: float, rows: Tensor) -> None:
    _select_starts[(len(rows),)](logit, ptr, rows, rows.size(1), tolerance, **EXACT_OPTIONS)


@triton.jit
def _flip_sign_bits(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer of the same order, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _count_above(logit: tl.tensor, size: tl.tensor, limit: tl.tensor) -> tl.tensor:
    above = tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, size, _BLOCK):
        row = first + tl.arange(0, _BLOCK)
        above += (tl.load(logit + row, mask=row < size, other=-float("inf")) > limit).to(tl.int32)
    return tl.sum(above)


@triton.jit
def _find_least_above(logit: tl.tensor, size: tl.tensor, limit: tl.tensor) -> tl.tensor:
    least = tl.full((_BLOCK,), float("inf"), tl.float32)
    for first in range(0, size, _BLOCK):
        row = first + tl.arange(0, _BLOCK)
        value = tl.load(logit + row, mask=row < size, other=-float("inf"))
        least = tl.minimum(least, tl.where(value > limit, value, float("inf")))
    return tl.min(least)


@triton.jit(do_not_specialize=["count"])
def _select_starts(
    logit: tl.tensor, ptr: tl.tensor, rows: tl.tensor, count: tl.int32, tolerance: tl.float32
) -> None:
    offset = tl.load(ptr + tl.program_id(0))
    size = (tl.load(ptr + tl.program_id(0) + 1) - offset).to(tl.int32)
    logit, rows = logit + offset, rows + tl.program_id(0) * count
    # The cut is the least float, infinities included, that fewer than `count` values exceed.
    low, high = tl.full((), -0x7F800001, tl.int64), tl.full((), 0x7F800000, tl.int64)
    while low < high:
        middle = (low + high) >> 1
        limit = _flip_sign_bits(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        num_above = _count_above(logit, size, limit)
        low, high = tl.where(num_above < count, low, middle + 1), tl.where(num_above < count, middle, high)
        if num_above == count:  # Without ties, this comes after about half of the 32 steps.
            high = _flip_sign_bits(_find_least_above(logit, size, limit).to(tl.int32, bitcast=True)).to(
                tl.int64
            )
            low = high
    threshold = _flip_sign_bits(high.to(tl.int32)).to(tl.float32, bitcast=True)
    margin = tolerance * (1 + tl.abs(threshold))
    num_ties, num_kept = count - _count_above(logit, size, threshold + margin), tl.zeros((), tl.int32)
    for first in range(0, size, _BLOCK):
        row = first + tl.arange(0, _BLOCK)
        value = tl.load(logit + row, mask=row < size, other=0.0)
        above = (row < size) & (value > threshold + margin)
        # Written with "<", so that NaN ties and every slot gets a row.
        tied = tl.where((row >= size) | above | (value < threshold - margin), 0, 1)
        keep = tl.where(above, 1, tl.where(tl.cumsum(tied, 0) <= num_ties, tied, 0))
        tl.store(rows + num_kept - 1 + tl.cumsum(keep, 0), offset + row, mask=keep > 0)
        num_ties, num_kept = num_ties - tl.sum(tied), num_kept + tl.sum(keep)
    for first in range(num_kept, count, _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        tl.store(rows + slot, 0, mask=slot < count)
