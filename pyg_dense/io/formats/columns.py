"""Assignment of named columns to the attributes of a cloud."""

import re
from collections.abc import Sequence

import numpy as np

from pyg_dense.io.formats.cloud import (
    MISSING_LABEL,
    Cloud,
    LabelColumn,
    get_integer_mask,
    is_integer_valued,
    normalize_color,
)
from pyg_dense.io.formats.errors import ContentError, check_point_count, quote_excerpt
from pyg_dense.io.formats.text import is_numeric_cell

UNITS = re.compile(r"\s*[(\[][^)\]]*[)\]]")
INTEGER = re.compile(r"\s*-?\d+([.,]0*)?\s*")


def _build_axis_patterns(letter: str, index: int, *survey_names: str) -> tuple[str, ...]:
    affix = "(pos|position|point|coord|coordinate|utm)"
    return (letter, f"{affix}{letter}|{letter}{affix}|{letter}(m|mm|cm|ft)|points{index}", *survey_names)


# For each column of an attribute, the patterns of its normalized name in order of preference.
AXES = (
    _build_axis_patterns("x", 0, "east(ing)?", "lon(g|gitude)?", "e"),
    _build_axis_patterns("y", 1, "north(ing)?", "lat(itude)?", "n"),
    _build_axis_patterns("z", 2, "elev(ation)?", "alt(itude)?", "height", "h"),
)
NORMALS = tuple((f"n(ormal)?{letter}|normals{index}",) for index, letter in enumerate("xyz"))
COLORS = tuple((f"(diffuse|color)?{name}", f"{name[0]}f?") for name in ("red", "green", "blue"))
INTENSITY = (("(scalar)?intensity", "(scalar)?(remission|reflectance|reflectivity)"),)
RETURN_NUMBERS = (("(scalar)?returnnum(ber)?",), ("(scalar)?num(ber)?(of)?returns",))
WITHHELD = (("(scalar)?withheld(flag)?",),)
LABEL = tuple(
    f"(scalar)?({name})(id)?"
    for name in (
        *("labels?", "class", "classification", "part", "seg", "segment", "segmentation", "category"),
        "(sem|semantic|seg|part|class)labels?|semantics?",
    )
)


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", UNITS.sub("", name).lower())


def match_names(names: Sequence[str], pattern: str) -> list[int]:
    return [index for index, name in enumerate(names) if re.fullmatch(pattern, normalize_name(name))]


def find_columns(names: Sequence[str], attribute: Sequence[Sequence[str]]) -> list[int]:
    """The indices of those columns of `attribute` that are present."""
    matches = ([i for pattern in patterns for i in match_names(names, pattern)] for patterns in attribute)
    return [indices[0] for indices in matches if indices]


def convert_named_columns(
    names: Sequence[str], columns: Sequence[np.ndarray], label_column: LabelColumn
) -> Cloud:
    def stack_columns(attribute: Sequence[Sequence[str]], ignore_text: bool = False) -> np.ndarray | None:
        indices = find_columns(names, attribute)
        if len(indices) < len(attribute) or (
            ignore_text and not all(is_numeric(columns[i]) for i in indices)
        ):
            return None
        for index in indices:
            if len(match_names(names, normalize_name(names[index]))) > 1:
                raise ContentError(f"ambiguous: two columns are named {quote_excerpt(names[index])}")
        return np.column_stack([require_numeric(columns[index], names[index]) for index in indices])

    pos = stack_columns(AXES)
    if pos is None:
        raise ContentError(f"no x, y and z among the columns {quote_excerpt(' '.join(names))}")
    check_point_count(len(pos))
    cloud = Cloud(pos, normal=stack_columns(NORMALS))
    if (color := stack_columns(COLORS)) is not None:
        cloud.color = normalize_color(color)
    if (intensity := stack_columns(INTENSITY, ignore_text=True)) is not None:
        cloud.intensity = intensity[:, 0]
    if (return_numbers := stack_columns(RETURN_NUMBERS, ignore_text=True)) is not None:
        cloud.return_numbers = np.nan_to_num(return_numbers)
    cloud.y = select_labels(names, columns, label_column)
    if (flags := stack_columns(WITHHELD, ignore_text=True)) is not None and (flags > 0).any():
        cloud.withheld = flags[:, 0] > 0
        cloud.y = None if cloud.y is None else np.where(cloud.withheld, MISSING_LABEL, cloud.y)
    return cloud


def select_labels(
    names: Sequence[str], columns: Sequence[np.ndarray], label_column: LabelColumn
) -> np.ndarray | None:
    """Convert `label_column` or, if that is None, the column with the preferred label name."""
    if label_column is not None:
        return convert_labels(columns[resolve_label_column(label_column, names, len(columns))], label_column)
    for pattern in LABEL:
        # A "class" column of words or probabilities is no reason to reject the points.
        indices = [index for index in match_names(names, pattern) if _is_mostly_integer(columns[index])]
        if not indices:
            continue
        labels = convert_labels(columns[indices[0]], names[indices[0]])
        for index in indices[1:]:
            if not np.array_equal(labels, convert_labels(columns[index], names[index])):
                raise ContentError(
                    f"ambiguous: the columns {names[indices[0]]!r} and {names[index]!r} have different "
                    "labels; select one as 'label_column'"
                )
        return labels
    return None


def convert_labels(column: np.ndarray, name: int | str) -> np.ndarray:
    """Convert to int64, with `MISSING_LABEL` for NaN."""
    if not is_integer_valued(require_numeric(column, name)):
        row = np.argmin(get_integer_mask(column) | np.isnan(column))
        raise ContentError(
            f"data row {row + 1}, column {name!r}: the label {column[row]:g} is not an integer"
        )
    return np.nan_to_num(column, nan=MISSING_LABEL).astype(np.int64)


def resolve_label_column(label_column: int | str, names: Sequence[str], column_count: int) -> int:
    if isinstance(label_column, int):
        if not -column_count <= label_column < column_count:
            raise ContentError(f"has {column_count} columns, so no label column {label_column}")
        return label_column
    key = normalize_name(label_column)
    indices = find_columns(names, [[key, f"scalar{key}"]])
    if not indices:
        available = ", ".join(names) or "unnamed, so pass an index"
        raise ContentError(f"has no label column {label_column!r}; its columns are {available}")
    return indices[0]


def is_numeric(column: np.ndarray) -> bool:
    return column.dtype.kind in "fiub" and column.ndim == 1


def require_numeric(column: np.ndarray, name: int | str) -> np.ndarray:
    if is_numeric(column):
        return column
    for row_number, cell in enumerate(column, start=1):
        if not is_numeric_cell(cell):
            location = f"data row {row_number}, column {name!r}"
            raise ContentError(f"{location}: {quote_excerpt(str(cell))} is not a plain number")
    raise ContentError(f"column {name!r} contains no numbers")


def _is_mostly_integer(column: np.ndarray) -> bool:
    if not is_numeric(column):
        return column.dtype == object and 2 * len(list(filter(INTEGER.fullmatch, column))) >= len(column)
    return is_integer_valued(column) or get_integer_mask(column[~np.isnan(column)]).mean() >= 0.5
