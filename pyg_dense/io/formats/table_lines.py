"""Classification of the lines of a text table: titles, header, count lines, comments and data rows."""

import re
from dataclasses import dataclass, field

from pyg_dense.io.formats.columns import AXES, UNITS, find_columns
from pyg_dense.io.formats.errors import ContentError, check_exact_count, quote_excerpt
from pyg_dense.io.formats.text import MISSING_VALUE, split_cells

# Spreadsheet errors (#DIV/0!, #NAME?) start with # too, but are cells of data rows.
HASH_MARK = r"#(?![A-Z/0]+[!?])"
COMMENT = re.compile(rf"\s*({HASH_MARK}|//|%)")
# A # starts a cell in a numbered name, in a hexadecimal colour, and between two separators.
HASH_CELL = r"#\d|#[0-9a-fA-F]{6}\b|(?<=[,;|])#[\w-]+[,;|]"
TRAILING_COMMENT = re.compile(rf"\s*((?!{HASH_CELL}){HASH_MARK}|(?<=\s)//)")
DECIMAL = re.compile(r"\d[.,]\d")
POINT_NAME = re.compile(r"#([\w-]+|[^\W\d]\S*)")
SUMMARY = re.compile(r"\W*(grand )?(totals?|sum|mean|average)\b", re.IGNORECASE)
NUMBER = re.compile(
    rf"[-+\N{{MINUS SIGN}}]?([.,]?\d([\d.,]*\d)?\.?(e[-+]?\d+)?|nan|inf)|{MISSING_VALUE}", re.IGNORECASE
)
EMPTY_ROW_CHARACTERS = ' \t,;|"\x1a\N{NO-BREAK SPACE}'
MAX_PREAMBLE_LINES = 1000


@dataclass
class TableLines:
    rows: list[str] = field(default_factory=list)
    header: str = ""  # The line that names x, y and z, if any.
    last_title: str = ""
    declared_count: int | None = None


def classify_lines(text: str) -> TableLines:
    lines = [line for line in text.splitlines() if line.strip(EMPTY_ROW_CHARACTERS)]
    if "#" in text or "//" in text:
        lines = [_strip_trailing_comment(line) if "#" in line or "//" in line else line for line in lines]
    last_row = next((line for line in reversed(lines) if not COMMENT.match(line)), "")
    last_words = split_words(last_row)

    def is_comment(line: str) -> bool:
        if not COMMENT.match(line):
            return False
        name, *words = split_words(line)
        if not POINT_NAME.fullmatch(name) or count_numbers(words) < 3:
            return True
        # "#1 0.5 2 3" is a named point if no unmarked row exists, and may be one if those rows are alike.
        if count_numbers(last_words) < 2:
            return False
        if len(last_words) > 3 and abs(count_numbers(last_words) - count_numbers(words)) <= 1:
            raise ContentError(
                f"ambiguous: {quote_excerpt(line)} may be a comment or a named point; "
                "rename the point, or put a space after # if it is a comment"
            )
        return True

    table = TableLines()
    for index, line in enumerate(lines[:MAX_PREAMBLE_LINES]):
        if "\0" in line:
            raise ContentError("contains binary data, not a text table")
        if re.match(r"(?i)\s*ncols\s+\d+", line):
            raise ContentError("is an Esri ASCII raster, not a table of points; export it as XYZ")
        # Below a header, "5,," is a row with empty cells.
        is_padded_row = table.header and len(split_names(line)) >= 3
        if not is_padded_row and (count := _parse_count_line(line)) is not None:
            table.declared_count = count
        elif len(find_columns(split_names(line), AXES)) == 3:
            table.header = line
        elif is_comment(line):
            continue
        elif _is_data_row(line, last_row, below_header=bool(table.header)):
            table.rows = [row for row in lines[index:] if not is_comment(row)]
            break
        else:
            table.last_title = line
    if not table.rows:
        raise ContentError("contains no rows of x, y and z numbers")
    if table.declared_count is not None:
        table.rows = _remove_count_lines(table.rows, table.declared_count)
    if SUMMARY.match(table.rows[-1]):
        raise ContentError(
            f"ambiguous: the last row, {quote_excerpt(table.rows[-1])}, may be a summary; delete or rename it"
        )
    return table


def split_words(line: str) -> list[str]:
    """Split at every possible separator, for use before the actual one is known."""
    return re.split(r'[\s,;|"]+', line.strip(EMPTY_ROW_CHARACTERS))


def split_names(line: str) -> list[str]:
    line = UNITS.sub("", re.sub(r"^\s*[#/%]+\s*", "", line))
    line = re.sub(r"^\w+:\s| # .*", "", line)  # As in "Columns: x y z # metres".
    return split_cells(line, next((mark for mark in ";\t|," if mark in line), None))


def count_numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def _strip_trailing_comment(line: str) -> str:
    for match in TRAILING_COMMENT.finditer(line):
        data = line[: match.start()]
        if data.count('"') % 2 == 0 and count_numbers(split_words(data)) >= 2:
            return data
    return line


def _is_data_row(line: str, last_row: str, below_header: bool) -> bool:
    """A malformed first row must count as data too, or it would be skipped as a title."""
    words = [word.strip("()-") for word in split_words(line)]
    number_count = count_numbers(words)
    if below_header:  # Only a row of units is skipped; a name followed by empty cells is not.
        return number_count > 0 or (len(words) == 1 and len(split_names(line)) > 3)
    if re.fullmatch(r"\d+\.\d+", words[0]):
        return True
    if number_count <= len(words) / 2:
        return False
    # A word and integers, as in "Scan 12 2024", are a title above rows of decimals.
    is_title = not NUMBER.fullmatch(words[0]) and not DECIMAL.search(line) and DECIMAL.search(last_row)
    return not is_title


def _parse_count_line(line: str) -> int | None:
    # A line with a separator before its number is a row whose first cells are empty.
    digits = line.rstrip(EMPTY_ROW_CHARACTERS).lstrip(' \t"')
    return int(digits) if digits.isdecimal() else None


def _remove_count_lines(rows: list[str], count: int) -> list[str]:
    """Validate `count`. A PTS file of several scans has a count line above each."""
    data_rows: list[str] = []
    start = 0
    while start + count < len(rows) and (next_count := _parse_count_line(rows[start + count])) is not None:
        data_rows += rows[start : start + count]
        start, count = start + count + 1, next_count
    check_exact_count(count, len(rows) - start, "rows in its count line")
    return data_rows + rows[start:]
