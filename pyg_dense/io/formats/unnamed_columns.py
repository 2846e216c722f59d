"""Assignment of unnamed columns to the attributes of a cloud, by their position and values."""

from collections.abc import Sequence

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn, is_integer_valued
from pyg_dense.io.formats.columns import convert_labels, is_numeric, require_numeric, resolve_label_column
from pyg_dense.io.formats.errors import ContentError, check_point_count

MAX_ATTRIBUTE_COLUMNS = 16
# Fewer integer coordinates than this can be sorted by coincidence.
MIN_SORTED_ROWS = 10
UNIT_COLOR_TOLERANCE = 0.05


def convert_unnamed_columns(
    columns: Sequence[np.ndarray] | np.ndarray, label_column: LabelColumn, *, is_pts: bool = False
) -> Cloud:
    """Take the first three columns as coordinates. With `is_pts`, an intensity may precede the colours."""
    indexed = list(enumerate(columns))
    labels = None
    if label_column is not None:
        _, column = indexed.pop(resolve_label_column(label_column, (), len(columns)))
        labels = convert_labels(column, label_column)
    if len(indexed) < 3:
        raise ContentError(f"requires three columns for x, y and z, but has {len(indexed)}")
    row_count = len(columns[0])
    check_point_count(row_count)
    transposed_error = ContentError(
        f"ambiguous: {row_count} rows of {len(columns)} values may have a point in each column; "
        "transpose them, or name the columns"
    )
    if len(columns) > max(row_count, MAX_ATTRIBUTE_COLUMNS):
        raise transposed_error

    cloud = Cloud(np.column_stack([require_numeric(column, i) for i, column in indexed[:3]]), y=labels)
    extras = [column for _, column in indexed[3:] if is_numeric(column)]
    cloud.normal, remaining = _extract_normals(extras)
    if is_pts and len(remaining) in (1, 4):
        cloud.intensity, *remaining = remaining
    cloud.color = _extract_color(remaining)

    # Columns that are neither normals nor colours leave room for another interpretation of the table.
    unassigned_count = len(extras) - 3 * (cloud.normal is not None) - 3 * (cloud.color is not None)
    if row_count == 3 and unassigned_count > 1:
        raise transposed_error
    if (
        row_count >= 3
        and len(extras) > 3 * (cloud.normal is not None)
        and _may_be_point_ids(cloud.pos[:, 0], [*cloud.pos.T[1:], extras[0]])
    ):
        raise ContentError(
            "ambiguous: the first column may be x or a point number; name the columns x, y and z"
        )
    return cloud


def _may_be_point_ids(first: np.ndarray, following: list[np.ndarray]) -> bool:
    """Whether the three `following` columns are at least as plausible as coordinates."""

    def is_monotonic(column: np.ndarray) -> bool:
        return bool(np.all(column[1:] > column[:-1]) or np.all(column[1:] < column[:-1]))

    if not is_integer_valued(first) or not np.any(first[1:] > first[:-1]) | np.any(first[1:] < first[:-1]):
        return False
    is_fractional = [not is_integer_valued(column) for column in following]
    if is_fractional[0]:  # An integer x beside a fractional y.
        return all(is_fractional) or len(np.unique(first)) == len(first)
    is_significant = len(first) >= MIN_SORTED_ROWS or is_fractional[2]
    return is_significant and is_monotonic(first) and not is_monotonic(following[0])


def _extract_normals(extras: list[np.ndarray]) -> tuple[np.ndarray | None, list[np.ndarray]]:
    """The first three adjacent columns of unit length, and the other columns."""
    for start in range(len(extras) - 2):
        vectors = np.column_stack(extras[start : start + 3]).astype(np.float64)
        lengths = np.linalg.norm(vectors, axis=1)
        nonzero = lengths[lengths > 0]  # Normal estimators write zeros or NaN where they fail.
        if len(nonzero) > len(lengths) / 2 and np.mean(np.abs(nonzero - 1) < 0.02) > 0.99:
            return vectors, extras[:start] + extras[start + 3 :]
    return None, extras


def _extract_color(extras: list[np.ndarray]) -> np.ndarray | None:
    def is_in_range(column: np.ndarray, low: float, high: float) -> bool:
        return bool(np.any(column >= low) and not np.any((column < low) | (column > high)))

    if len(extras) == 4 and np.all(extras[3] == 255):  # An opaque alpha channel.
        extras = extras[:3]
    if len(extras) == 3 and all(
        is_in_range(c, -UNIT_COLOR_TOLERANCE, 1 + UNIT_COLOR_TOLERANCE) for c in extras
    ):
        return np.nan_to_num(np.column_stack(extras)).clip(0, 1)
    is_byte = [is_integer_valued(column) and is_in_range(column, 0, 255) for column in extras]
    starts = [start for start in range(len(extras) - 2) if all(is_byte[start : start + 3])]
    if len(starts) != 1:
        return None
    return np.nan_to_num(np.column_stack(extras[starts[0] : starts[0] + 3])) / 255
