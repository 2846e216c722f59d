"""The input features of a model, and their columns in ``x``."""

from collections.abc import Iterable
from typing import NamedTuple


class FeatureWidth(NamedTuple):
    """The number of columns in a file (0 if it is derived), in an object's ``x``, and in a scan's ``x``."""

    in_file: int
    of_object: int
    of_scan: int


# In the order of the columns. A scan has a further column for each attribute: 1 where it is present.
FEATURES = {
    "color": FeatureWidth(3, 3, 4),
    "normal": FeatureWidth(3, 3, 4),
    "intensity": FeatureWidth(1, 1, 2),
    "return_numbers": FeatureWidth(2, 3, 4),
    "height": FeatureWidth(0, 1, 10),
    "extent": FeatureWidth(0, 3, 0),
}


def sort_features(names: Iterable[str]) -> list[str]:
    """``names`` once each, in the order of the columns."""
    names = set(names)
    if unknown := sorted(names - set(FEATURES)):
        raise ValueError(f"there is no feature '{unknown[0]}'; choose from {', '.join(FEATURES)}, or none")
    return [name for name in FEATURES if name in names]


def select_attributes(names: Iterable[str]) -> list[str]:
    """Those of the features ``names`` that are read from a file."""
    return [name for name in names if FEATURES[name].in_file]


def get_feature_columns(names: Iterable[str], is_scan: bool) -> dict[str, slice]:
    columns, start = {}, 0
    for name in names:
        width = FEATURES[name].of_scan if is_scan else FEATURES[name].of_object
        columns[name], start = slice(start, start + width), start + width
    return columns
