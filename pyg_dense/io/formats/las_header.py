"""What a LAS header says about the points: their bounds, their units and the names of their classes."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyg_dense.io.formats.columns import LABEL, match_names
from pyg_dense.io.formats.errors import MAX_STREAMED_POINTS, ContentError, wrap_read_errors
from pyg_dense.io.formats.las import open_las

ASPRS_CLASS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}

_MODEL_TYPE_KEY, _PROJECTED_MODEL_TYPE = 1024, 1
_LINEAR_UNITS_KEY, _VERTICAL_CRS_KEY, _VERTICAL_UNITS_KEY = 3076, 4096, 4099
REPROJECTION_HINT = "reproject the file to a projected coordinate system, such as UTM"


class LasHeader(NamedTuple):
    """``bounds`` is ``[2, 3]``. ``units`` has the meters in one unit of x, y and z, if the file says.

    With ``has_label_dimension``, ``read_cloud`` takes the labels from an extra dimension, not the classes.
    """

    num_points: int
    bounds: np.ndarray
    units: tuple[float, float, float] | None
    has_label_dimension: bool = False


def read_las_header(path: Path) -> LasHeader:
    """Raises `CloudFileError` if the coordinates are in degrees or geocentric."""
    with wrap_read_errors(path, is_streamed=True), open_las(path, MAX_STREAMED_POINTS, True) as reader:
        header = reader.header
        names = list(header.point_format.extra_dimension_names)
        has_label_dimension = any(match_names(names, pattern) for pattern in LABEL[:2])
        bounds = np.nan_to_num([header.mins, header.maxs], posinf=0, neginf=0)
        return LasHeader(header.point_count, bounds, _read_units(header), has_label_dimension)


def read_las_point_count(path: Path) -> int:
    with wrap_read_errors(path, is_streamed=True), open_las(path, MAX_STREAMED_POINTS) as reader:
        return reader.header.point_count


def _read_units(header: Any) -> tuple[float, float, float] | None:
    import pyproj

    # laspy reads only EPSG codes from GeoTIFF keys, and neither user-defined nor vertical units.
    directories = header.vlrs.get("GeoKeyDirectoryVlr")
    keys = {key.id: key.value_offset for directory in directories for key in directory.geo_keys}
    horizontal, vertical = (_list_units().get(keys.get(k)) for k in (_LINEAR_UNITS_KEY, _VERTICAL_UNITS_KEY))
    try:
        crs = header.parse_crs()
    except pyproj.exceptions.CRSError:  # Writers store placeholders, such as '', for an unknown system.
        crs = None
    if crs is not None and (crs.is_geographic or crs.is_geocentric):
        if keys.get(_MODEL_TYPE_KEY) != _PROJECTED_MODEL_TYPE:  # Else it is the base of a user's projection.
            crs_description = "in degrees" if crs.is_geographic else "geocentric, with no up axis"
            raise ContentError(f"its coordinates are {crs_description} ({crs.name}): {REPROJECTION_HINT}")
    elif crs is not None:
        for axis in crs.axis_info:
            if axis.direction == "up":
                vertical = vertical or axis.unit_conversion_factor
            else:
                horizontal = horizontal or axis.unit_conversion_factor
    if vertical is None and str(keys.get(_VERTICAL_CRS_KEY)) in _list_vertical_systems():
        vertical = pyproj.CRS.from_epsg(keys[_VERTICAL_CRS_KEY]).axis_info[0].unit_conversion_factor
    horizontal = horizontal or vertical
    return None if horizontal is None else (horizontal, horizontal, vertical or horizontal)


@functools.cache
def _list_units() -> dict[int | None, float]:
    """The meters in each EPSG unit of length."""
    from pyproj.database import get_units_map

    return {int(unit.code): unit.conv_factor for unit in get_units_map("EPSG", "linear").values()}


@functools.cache
def _list_vertical_systems() -> frozenset[str]:
    from pyproj.database import get_codes

    return frozenset(get_codes("EPSG", "VERTICAL_CRS"))
