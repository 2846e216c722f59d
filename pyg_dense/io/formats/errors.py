"""File size limits, count checks, and the one-line error for an unreadable file."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_FILE_BYTES = 2**30
MAX_POINTS = 50_000_000
MAX_STREAMED_POINTS = 1_000_000_000
PADDING_BYTES = b"\0\r\n\t \x1a"


class CloudFileError(ValueError):
    """A file cannot be read. The message is one line with the path and the cause."""


class ContentError(Exception):
    """A parser's error, without the path; `wrap_read_errors` adds it."""


@contextmanager
def wrap_read_errors(path: Path, is_streamed: bool = False) -> Iterator[None]:
    """Validate the type and size of `path`, and convert any exception in the block to `CloudFileError`."""
    try:
        _check_file(path, is_streamed)
        yield
    except Exception as error:  # The format libraries raise almost any type on corrupt input.
        raise CloudFileError(" ".join(f"{path}: {_describe_error(path, error)}".splitlines())) from error


def check_point_count(count: int, limit: int | None = None) -> None:
    limit = limit or MAX_POINTS
    if count <= 0:
        raise ContentError("contains no points")
    if count > limit:
        raise ContentError(f"declares {count:,} points, which exceeds the limit of {limit:,}")


def check_decompressed_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ContentError(f"decompresses to {byte_count:,} bytes; the size limit is {MAX_FILE_BYTES:,}")


def check_not_truncated(declared: int, actual: int, unit: str) -> None:
    if actual < declared:
        raise ContentError(f"truncated: the header declares {declared:,} {unit}, but the file has {actual:,}")


def check_exact_count(declared: int, actual: int, unit: str) -> None:
    check_not_truncated(declared, actual, unit)
    if actual > declared:
        raise ContentError(f"the header declares only {declared:,} {unit}, but the file has {actual:,}")


def check_body_size(declared_bytes: int, body: bytes) -> None:
    """Require that `body` has `declared_bytes` bytes, followed by nothing but padding."""
    if len(body) < declared_bytes or body[declared_bytes:].strip(PADDING_BYTES):
        check_exact_count(declared_bytes, len(body), "bytes of data")


def quote_excerpt(text: str) -> str:
    return repr(text.strip()[:60])


def _check_file(path: Path, is_streamed: bool) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ContentError("is a directory, not a file" if path.is_dir() else "is not a regular file")
    if status.st_size == 0:
        raise ContentError("the file is empty")
    if status.st_size > MAX_FILE_BYTES and not is_streamed:
        raise ContentError(f"{status.st_size:,} bytes exceeds the size limit of {MAX_FILE_BYTES:,}")


def _describe_error(path: Path, error: Exception) -> str:
    format_name = path.suffix[1:].upper()
    if isinstance(error, ContentError | CloudFileError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if isinstance(error, MemoryError):
        return "does not fit in memory"
    if isinstance(error, ImportError):
        return f'reading {format_name} requires {error.name or error}: pip install ".[formats]"'
    return f"damaged, or not in {format_name} format ({type(error).__name__}: {str(error)[:160]})"
