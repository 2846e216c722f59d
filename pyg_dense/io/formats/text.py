"""Conversion of text lines to arrays of numbers, for every text format."""

import csv
import json
import re

import numpy as np

from pyg_dense.io.formats.errors import ContentError, quote_excerpt
from pyg_dense.io.formats.faces import RaggedArray

# How the Microsoft C runtime and spreadsheets print non-finite values.
NAN_SPELLING = re.compile(r"nan\(\w*\)|NAN\(\w*\)|1[.,]#(?:QNAN|SNAN|IND)\d*|#N/A")
INFINITY_SPELLING = re.compile(r"1[.,]#INF\d*")
MISSING_VALUE = r"na|n/a|<na>|null|none"
MISSING_CELL = re.compile(rf"(?im)^[^\S\n]*(?:{MISSING_VALUE})?[^\S\n]*$")


def decode_text(raw: bytes) -> str:
    """Decode `raw`, with every non-finite value spelled as Python parses it."""
    # Only titles and names can be outside ASCII, so a replaced character changes no number.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    if "#" in text or "(" in text:  # Much faster than the substitutions.
        text = INFINITY_SPELLING.sub("inf", NAN_SPELLING.sub("nan", text))
    return text


def decode_content_lines(raw: bytes) -> list[str]:
    """The lines of `raw`, without `#` comments and blank lines."""
    return list(filter(str.strip, re.sub(r"#[^\r\n]*", "", decode_text(raw).rstrip("\x1a")).splitlines()))


def split_header(raw: bytes, last_line: str) -> tuple[list[list[str]], bytes]:
    """The words of each line up to the one that matches the pattern `last_line`, and the bytes after it."""
    # The first line determines the line ending, because a binary body can start with a line feed.
    uses_carriage_return = re.match(rb"[^\r\n]*\r+[^\r\n]", raw)
    newline = rb"\r" if uses_carriage_return else rb"\r*\n"
    end = re.search(rb"[\r\n][ \t]*%b[ \t]*%b" % (last_line.encode(), newline), raw)
    if end is None:
        raise ContentError(f"truncated, or not in this format: the header has no {last_line.split()[0]} line")
    return [line.split() for line in decode_content_lines(raw[: end.end()])], raw[end.end() :]


def split_cells(row: str, separator: str | None) -> list[str]:
    """A `separator` of None is any run of whitespace."""
    if separator is None:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', row)]
    cells = next(csv.reader([row], delimiter=separator, skipinitialspace=separator != " "))
    return [cell.strip() for cell in cells]


def parse_matrix(rows: list[str]) -> np.ndarray:
    """Parse equally long rows of whitespace-separated numbers as float64."""
    try:
        return np.loadtxt(rows, ndmin=2, comments=None)
    except ValueError:
        _check_row_lengths(rows, None)
        raise


def parse_ragged_rows(rows: list[str]) -> RaggedArray:
    """Parse rows of whitespace-separated numbers as float64."""
    try:
        matrix = np.loadtxt(rows, ndmin=2, comments=None)
    except ValueError:  # Rows of different lengths need the slower tokenizer.
        lengths = np.array([len(row.split()) for row in rows])
        return RaggedArray(np.array(" ".join(rows).split(), dtype=np.float64), lengths)
    return RaggedArray(matrix.ravel(), np.full(len(matrix), matrix.shape[1]))


def parse_columns(rows: list[str], separator: str | None) -> list[np.ndarray]:
    """Parse numeric columns as float64 with NaN for missing cells, and others as object arrays of strings."""

    def load_columns(dtype: type) -> np.ndarray:
        return np.loadtxt(rows, dtype, delimiter=separator, quotechar='"', comments=None, ndmin=2).T

    try:
        return list(load_columns(float))
    except ValueError:
        pass  # Decimal commas, words or missing cells: convert column by column, which is slower.
    try:
        cells = load_columns(object)
    except ValueError:
        _check_row_lengths(rows, separator)
        raise
    texts = ["\n".join(column) for column in cells]
    columns = [_convert_column(text, column) for text, column in zip(texts, cells, strict=True)]
    _check_one_decimal_mark([t for t, c in zip(texts, columns, strict=True) if c.dtype != object])
    return columns


def is_numeric_cell(cell: object) -> bool:
    """Whether `parse_columns` converts `cell` to a number or to NaN."""
    try:
        float(_normalize_numbers(str(cell)))
    except ValueError:
        return False
    return True


def _normalize_numbers(text: str) -> str:
    return MISSING_CELL.sub("nan", text.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace('"', ""))


def _convert_column(text: str, cells: np.ndarray) -> np.ndarray:
    if not text.strip():  # Entirely empty columns result from repeated or trailing separators.
        return cells
    try:
        return np.array(_normalize_numbers(text).split("\n"), dtype=np.float64).reshape(cells.shape)
    except ValueError:
        return cells


def _check_one_decimal_mark(numeric_columns: list[str]) -> None:
    text = "\n".join(numeric_columns)
    if "," in text and "." in text:
        comma, point = (next(cell for cell in text.split() if mark in cell) for mark in ",.")
        raise ContentError(
            f"ambiguous: in {quote_excerpt(comma)} and {quote_excerpt(point)}, either mark may group "
            "thousands; save the numbers with one decimal mark and no grouping"
        )


def _check_row_lengths(rows: list[str], separator: str | None) -> None:
    expected = len(split_cells(rows[0], separator))
    for row_number, row in enumerate(rows, start=1):
        if (actual := len(split_cells(row, separator))) != expected:
            raise ContentError(
                f"truncated or uneven: data row {row_number}, {quote_excerpt(row)}, has {actual} values, "
                f"but the first has {expected}"
            )
