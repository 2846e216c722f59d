"""XYZ, TXT, CSV, PTS and ASC: delimited text tables with an optional header."""

import re
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn, is_integer_valued
from pyg_dense.io.formats.columns import AXES, convert_named_columns, find_columns
from pyg_dense.io.formats.errors import ContentError, quote_excerpt
from pyg_dense.io.formats.table_lines import (
    TableLines,
    classify_lines,
    count_numbers,
    split_names,
    split_words,
)
from pyg_dense.io.formats.text import decode_text, parse_columns, split_cells
from pyg_dense.io.formats.unnamed_columns import convert_unnamed_columns

SAMPLE_ROWS = 5
MIN_DECIMAL_ROWS = 10
FRACTION = re.compile(r"\d\.\d|\d,\d+[\s;|]")
_DAY, _YEAR, _GAP = r"[0-3]?\d", r"(19|20)\d\d", r'[\s,;|"]+'
DATE = re.compile(
    rf'[\s"]*({_DAY}{_GAP}{_DAY}{_GAP}{_YEAR}|{_YEAR}{_GAP}{_DAY}{_GAP}{_DAY}|(?=.*\b0\d)(\d\d{_GAP}){{2}}\d\d)'
    rf'({_GAP}\d\d?)*[\s,;|"]*'
)


def read_table(path: Path, label_column: LabelColumn) -> Cloud:
    table = classify_lines(decode_text(path.read_bytes()))
    separator = _detect_separator(table)
    columns = parse_columns(table.rows, separator)
    if table.header and (names := _align_names(table.header, columns)):
        cloud = convert_named_columns(names, columns[: len(names)], label_column)
        for index in np.flatnonzero(np.isnan(cloud.pos).all(1)):
            if count_numbers(split_words(table.rows[index])) == 0:
                raise ContentError(
                    f"ambiguous: {quote_excerpt(table.rows[index])} may be a note or a point without "
                    "coordinates; delete the row, or write its coordinates as nan"
                )
        return cloud

    first_cells = split_cells(table.rows[0], separator)
    if first_cells[0] == "" and _is_default_header(first_cells[1:]) and len(table.rows) > 1:
        # pandas leaves the name of its index column empty.
        columns = parse_columns(table.rows[1:], separator)[1:]
    elif (
        _is_default_header(first_cells)
        or _starts_with_date(table.rows)
        or _starts_with_numbering(table.rows, first_cells)
    ):
        raise ContentError(
            f"ambiguous: the first row, {quote_excerpt(table.rows[0])}, may be a point, a date or column "
            "numbers; delete it if it is not a point, or else add a header with x, y and z"
        )
    columns = [column for column in columns if not _is_empty(column)]
    _check_title_is_not_header(table.last_title, len(columns))
    if separator == ",":
        _check_commas_are_separators(table.rows, columns)
    is_pts = path.suffix.lower() == ".pts"
    cloud = convert_unnamed_columns(columns, label_column, is_pts=is_pts)
    if table.declared_count is None:  # Other tables use the suffix too, with any fourth column.
        cloud.intensity = None
    return cloud


def _detect_separator(table: TableLines) -> str | None:
    """The separator that yields the most numbers; None is any run of whitespace."""
    row = table.rows[0]
    # Tabs may only align columns. A header with as many tabs shows that each one ends a cell.
    if row.count("\t") == table.header.count("\t") >= 2:
        return "\t"
    tab_cells = [cell.split() for cell in row.split("\t") if cell.strip()]
    if len(tab_cells) >= 3 and any(len(words) > 1 for words in tab_cells[:3]):
        return "\t"  # Splitting at the spaces would turn "1 234,5" into two numbers.

    def score_separator(separator: str | None) -> tuple[int, int]:
        cells = [cell for line in table.rows[:SAMPLE_ROWS] for cell in split_cells(line, separator) if cell]
        return count_numbers(cells), -len(cells)

    separator = max((None, ";", "|", ","), key=score_separator)
    if separator is None:
        # Empty cells: all rows have equally many tabs or spaces, and some row has no repeated one.
        for mark in "\t ":
            mark_count = row.count(mark)
            if mark_count >= 2 and all(other.count(mark) == mark_count for other in table.rows):
                word_counts = {len(other.split()) for other in table.rows}
                if len(word_counts) > 1 and max(word_counts) == mark_count + 1:
                    return mark
    return separator


def _is_empty(column: np.ndarray) -> bool:
    return column.dtype == object and not "".join(column).strip()


def _is_default_header(cells: list[str]) -> bool:
    """Whether `cells` are pandas' default column names 0, 1, 2, ..., optionally followed by words."""
    count = count_numbers(cells)
    return count >= 3 and cells[:count] == [str(index) for index in range(count)]


def _starts_with_date(rows: list[str]) -> bool:
    return len(rows) > 1 and bool(DATE.fullmatch(rows[0])) and not any(map(DATE.fullmatch, rows[1:]))


def _starts_with_numbering(rows: list[str], first_cells: list[str]) -> bool:
    """Whether distinct unsigned integers, such as column numbers or a time, lie above rows of decimals."""
    is_numbering = all(map(str.isdecimal, first_cells)) and len(set(first_cells)) == len(first_cells)
    return is_numbering and len(rows) > MIN_DECIMAL_ROWS and all(map(FRACTION.search, rows[1:]))


def _align_names(header: str, columns: list[np.ndarray]) -> list[str]:
    """One name for each column up to the last non-empty one, or no names if `header` is only a title."""
    names = split_names(header)
    width = max(index for index, column in enumerate(columns) if not _is_empty(column)) + 1
    if len(names) == len(columns) or (len(names) >= width and not any(names[width:])):
        return names[:width]
    if len(nonempty_names := [name for name in names if name]) == len(columns):
        return nonempty_names
    x, y, z = find_columns(names, AXES)
    if len(names) > width and (y, z) == (x + 1, x + 2) and (x == 0 or width == 3):
        return []  # A title such as "x y z in metres" agrees with the order of a table without a header.
    raise ContentError(
        f"ambiguous: the header {quote_excerpt(header)} names {len(nonempty_names)} columns, but rows have "
        f"{width}; name each column, and separate numbers that have decimal commas by semicolons"
    )


def _check_title_is_not_header(title: str, column_count: int) -> None:
    names = [name for name in split_names(title) if name] if title else []
    if len(names) == column_count and (column_count > 3 or find_columns(names, AXES)):
        raise ContentError(
            f"ambiguous: {quote_excerpt(title)} may be a header, but does not name x, y and z; "
            "name those columns, or start the line with # if it is a title"
        )


def _check_commas_are_separators(rows: list[str], columns: list[np.ndarray]) -> None:
    if len(columns) < 6 or any("." in row for row in rows):
        return
    if all(is_integer_valued(column) and column.min() >= 0 for column in columns[1:6:2]):
        raise ContentError(
            f"ambiguous: the commas in {quote_excerpt(rows[0])} may be decimal marks or separators; "
            "add a header that names each column, or separate by semicolons"
        )
