"""Panels: points stored 16 at a time, channel by channel, so that distances to them vectorize."""

from typing import Any

import numpy as np

from pyg_dense.ops.kernel_utils.numba_jit import Array, jit_inline, jit_kernel
from pyg_dense.ops.kernel_utils.numba_simd import (
    LANES,
    fma,
    full,
    load,
    load_scalar,
    prevent_unrolling,
    splat,
    store,
)

MAX_POSITION_WIDTH = 3  # Wider points are features.


@jit_kernel
def to_panels(points: Array) -> Array:
    """``[n, C]`` to ``[⌈n / 16⌉, C, 16]``. The padding is infinite."""
    panels = np.empty(((len(points) + LANES - 1) // LANES, points.shape[1], LANES), points.dtype)
    for slot in range(len(panels) * LANES):
        store_point(panels, slot, points, slot if slot < len(points) else -1)
    return panels


@jit_inline
def store_point(panels: Array, slot: int, points: Array, row: int) -> None:
    """Copies ``points[row]`` to ``slot``, or padding if ``row`` is -1."""
    width = points.shape[1]
    for channel in range(width):
        value = load_scalar(points, row * width + channel) if row >= 0 else points.dtype.type(np.inf)
        store(panels, (slot // LANES * width + channel) * LANES + slot % LANES, value)


@jit_inline
def compute_panel_distances(panels: Array, panel: int, points: Array, row: int) -> Any:
    """Squared distances from ``points[row]`` to one panel.

    Positions are rounded as in the reference, with no fused multiply-add, so that both have the same ties.
    """
    width = points.shape[1]
    first, query = panel * width * LANES, row * width
    if width == 3:
        dx = load(panels, first) - splat(points, query)
        dy = load(panels, first + LANES) - splat(points, query + 1)
        dz = load(panels, first + 2 * LANES) - splat(points, query + 2)
        return dx * dx + dy * dy + dz * dz
    total = full(panels, 0)
    for channel in range(width):
        delta = load(panels, first + channel * LANES) - splat(points, query + channel)
        total = total + delta * delta if width < 3 else fma(delta, delta, total)
    return total


@jit_inline
def fill_distances(panels: Array, begin: int, end: int, points: Array, rows: Array, out: Array) -> None:
    """Fills ``out[i]`` with the squared distances from ``points[rows[i]]`` to the panels ``begin:end``.

    They are sums of squared differences, which unlike a matrix product are exact far from the origin.
    """
    width, stride = points.shape[1], out.shape[1]
    if width == 3:
        for query in range(len(rows)):
            first = rows[query] * width
            x, y, z = splat(points, first), splat(points, first + 1), splat(points, first + 2)
            for panel in range(begin, end):
                offset = panel * 3 * LANES
                dx, dy = load(panels, offset) - x, load(panels, offset + LANES) - y
                dz = load(panels, offset + 2 * LANES) - z
                store(out, query * stride + (panel - begin) * LANES, dx * dx + dy * dy + dz * dz)
        return
    num_grouped = len(rows) - len(rows) % 4 if width > MAX_POSITION_WIDTH else 0
    for panel in range(begin, end):
        for query in range(0, num_grouped, 4):  # Four independent sums hide the latency of the FMA.
            q0, q1 = rows[query] * width, rows[query + 1] * width
            q2, q3 = rows[query + 2] * width, rows[query + 3] * width
            s0 = s1 = s2 = s3 = full(points, 0)
            channel, offset = 0, panel * width * LANES
            while channel < width:
                values = load(panels, offset)
                d0, d1 = values - splat(points, q0 + channel), values - splat(points, q1 + channel)
                s0, s1 = fma(d0, d0, s0), fma(d1, d1, s1)
                d2, d3 = values - splat(points, q2 + channel), values - splat(points, q3 + channel)
                s2, s3 = fma(d2, d2, s2), fma(d3, d3, s3)
                channel, offset = prevent_unrolling(channel + 1), offset + LANES
            offset = query * stride + (panel - begin) * LANES
            store(out, offset, s0)
            store(out, offset + stride, s1)
            store(out, offset + 2 * stride, s2)
            store(out, offset + 3 * stride, s3)
        for query in range(num_grouped, len(rows)):
            distances = compute_panel_distances(panels, panel, points, rows[query])
            store(out, query * stride + (panel - begin) * LANES, distances)
