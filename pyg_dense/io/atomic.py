"""Writing that leaves the old file or the new one, and never a part of either."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_PATTERN = ".*.partial"


def write_atomically(path: str | Path, payload: bytes) -> None:
    replace_files({Path(path): payload})


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes ``path`` if the block succeeds."""
    partial_path = _get_partial_path(path)
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def _get_partial_path(path: Path) -> Path:
    """It omits the target's name, which may already be as long as the file system allows."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


def replace_files(payloads: Mapping[Path, bytes | None]) -> None:
    """Writes each path, or deletes it if its payload is ``None``, in the order given.

    No path changes until all payloads are on disk, so a full disk leaves all the old files.
    """
    partial_paths = {path: _get_partial_path(path) for path in payloads}
    try:
        for path, payload in payloads.items():
            if payload is not None:
                with partial_paths[path].open("wb") as file:
                    file.write(payload)
                    file.flush()
                    os.fsync(file.fileno())
        for path, payload in payloads.items():
            if payload is None:
                path.unlink(missing_ok=True)
            else:
                partial_paths[path].replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        for partial_path in partial_paths.values():
            if partial_path.exists():
                partial_path.unlink()
