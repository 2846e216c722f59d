"""The result type of every parser, and the value conversions that they share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyg_dense.io.formats.errors import ContentError

LabelColumn = int | str | None
MISSING_LABEL = -1
# Filters and colour space conversions overshoot a colour range by a fraction of it.
COLOR_OVERSHOOT = 0.25


@dataclass
class Cloud:
    """The attributes of `read_cloud`'s result, as NumPy arrays."""

    pos: np.ndarray
    normal: np.ndarray | None = None
    color: np.ndarray | None = None
    face: np.ndarray | None = None
    y: np.ndarray | None = None
    intensity: np.ndarray | None = None
    return_numbers: np.ndarray | None = None
    withheld: np.ndarray | None = None


def concatenate_clouds(clouds: Sequence[Cloud]) -> Cloud:
    """Keep the faces of all `clouds`, and the per-point attributes that all of them have."""
    if not clouds:
        raise ContentError("contains no points")
    offsets = np.cumsum([0, *(len(cloud.pos) for cloud in clouds[:-1])])
    faces = [
        cloud.face + start for cloud, start in zip(clouds, offsets, strict=True) if cloud.face is not None
    ]
    parts = {key: [vars(cloud)[key] for cloud in clouds] for key in vars(clouds[0]) if key != "face"}
    shared = {key: np.concatenate(part) for key, part in parts.items() if all(a is not None for a in part)}
    return Cloud(**shared, face=np.hstack(faces) if faces else None)


def normalize_color(color: np.ndarray) -> np.ndarray:
    """Scale and clip to 0..1. The values give the range, since many 16-bit fields store 8-bit colours."""
    color = np.nan_to_num(color)
    nonzero = color[color != 0]
    # Quantiles, so that a few outliers cannot select a range in which all other colours are black.
    low, high = np.quantile(nonzero, [0.01, 0.99], method="nearest") if nonzero.size else (0, 0)
    ranges = (1, 255, 65535) if color.dtype.kind == "f" else (255, 65535)
    maximum = next((limit for limit in ranges if high <= limit * (1 + COLOR_OVERSHOOT)), None)
    if maximum is None or low < -maximum * COLOR_OVERSHOOT:
        raise ContentError(f"colours from {low:g} to {high:g} fit none of 0..1, 0..255, 0..65535")
    return np.clip(color / maximum, 0, 1)


def get_integer_mask(values: np.ndarray) -> np.ndarray:
    # Above 2**53 a float does not identify one integer. The bound also excludes NaN and infinity.
    return (np.abs(values) <= np.float64(2**53)) & (values == np.round(values))


def is_integer_valued(values: np.ndarray) -> bool:
    """Whether every value is an integer or missing (NaN)."""
    if values.dtype.kind == "f":
        return bool(np.all(get_integer_mask(values) | np.isnan(values)))
    return values.dtype.kind in "iub"
