"""The records of one PLY element, in text or binary encoding."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyg_dense.io.formats.cloud import get_integer_mask
from pyg_dense.io.formats.errors import ContentError, check_not_truncated, quote_excerpt
from pyg_dense.io.formats.faces import RaggedArray, gather_ranges
from pyg_dense.io.formats.text import parse_ragged_rows

PropertyValues = dict[str, np.ndarray | RaggedArray]


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None = None  # Only for a list.


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def min_bytes(self) -> int:
        """The binary size if all lists are empty."""
        dtypes = (p.dtype if p.length_dtype is None else p.length_dtype for p in self.properties)
        return self.count * sum(dtype.itemsize for dtype in dtypes)


def parse_text_element(element: Element, rows: list[str]) -> PropertyValues:
    numbers = parse_ragged_rows(rows)
    cursor = numbers.offsets
    row_ends = cursor + numbers.lengths

    def check_rows(is_valid: np.ndarray, problem: str) -> None:
        if not is_valid.all():
            index = int(is_valid.argmin())
            raise ContentError(f"{element.name} row {index + 1}, {quote_excerpt(rows[index])}, {problem}")

    too_short = "is truncated: it has fewer values than the header declares"
    values: PropertyValues = {}
    for prop in element.properties:
        check_rows(cursor < row_ends, too_short)
        column, cursor = numbers.values[cursor], cursor + 1
        if prop.length_dtype is None:
            values[prop.name] = column
        else:
            check_rows(get_integer_mask(column) & (column >= 0), "has an invalid list length")
            check_rows(cursor + column <= row_ends, too_short)
            lengths = column.astype(np.int64)
            values[prop.name], cursor = gather_ranges(numbers.values, cursor, lengths), cursor + lengths
    check_rows(cursor == row_ends, "has more values than the header declares")

    # Floats stay float64: writers print survey coordinates in full, yet declare them float.
    for prop in element.properties:
        if isinstance(scalars := values[prop.name], np.ndarray) and prop.dtype.kind in "iu":
            limits, is_missing = np.iinfo(prop.dtype), np.isnan(scalars)
            is_valid = (scalars == np.round(scalars)) & (scalars >= limits.min) & (scalars <= limits.max)
            check_rows(
                is_valid | is_missing, f"has a value of {prop.name!r} that is not a valid {prop.dtype}"
            )
            values[prop.name] = scalars if is_missing.any() else scalars.astype(prop.dtype)
    return values


def parse_binary_element(element: Element, data: memoryview) -> tuple[PropertyValues, int]:
    """The values of `element`, which starts `data`, and its size in bytes."""
    list_names = [prop.name for prop in element.properties if prop.length_dtype is not None]
    runs: list[np.ndarray] = []
    offset, remaining, window = 0, element.count, element.count
    while remaining and element.properties:
        # Read the next record's layout, and with it all following records that have the same list lengths.
        dtype = _build_record_dtype(element.properties, data[offset:])
        record_count = min(remaining, window, (len(data) - offset) // dtype.itemsize)
        if record_count == 0:
            check_not_truncated(element.count, element.count - remaining, f"{element.name} records")
        records = np.frombuffer(data, dtype, record_count, offset)
        for name in list_names:
            lengths = records[f"{name} length"]
            records = records[: np.argmax(lengths != lengths[0]) or None]
        runs.append(records)
        # A short window after a short run keeps the work linear when the lengths alternate.
        offset, remaining, window = offset + records.nbytes, remaining - len(records), 2 * len(records) + 8

    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([run[name].ravel() for run in runs])

    values: PropertyValues = {prop.name: concatenate_field(prop.name) for prop in element.properties}
    for name in list_names:
        values[name] = RaggedArray(
            np.asarray(values[name]), concatenate_field(f"{name} length").astype(np.int64)
        )
    return values, offset


def _build_record_dtype(properties: list[Property], data: memoryview) -> np.dtype:
    """The dtype of the record that starts `data`."""
    fields: list[tuple] = []
    offset = 0
    for name, dtype, length_dtype in properties:
        if length_dtype is None:
            fields.append((name, dtype))
            offset += dtype.itemsize
        else:
            is_present = offset + length_dtype.itemsize <= len(data)
            length = int(np.frombuffer(data, length_dtype, 1, offset)[0]) if is_present else 0
            fields += [(f"{name} length", length_dtype), (name, dtype, (length,))]
            offset += length_dtype.itemsize + length * dtype.itemsize
    return np.dtype(fields)
