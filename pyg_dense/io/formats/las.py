"""LAS and LAZ through laspy."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn
from pyg_dense.io.formats.columns import convert_named_columns
from pyg_dense.io.formats.errors import (
    MAX_POINTS,
    MAX_STREAMED_POINTS,
    PADDING_BYTES,
    ContentError,
    check_exact_count,
    check_not_truncated,
    check_point_count,
)

# Read in chunks, so that a false count in a compressed file fails before memory is allocated for it.
POINTS_PER_READ = 1_000_000
# The signature, the offset of the points, and the number of variable-length records before them.
PREFIX = struct.Struct("<4s92xII")
RECORD_HEADER_BYTES = 54
EXTENDED_RECORD_HEADER_BYTES = 60
FIRST_LAYERED_POINT_FORMAT = 6
LAS_SUFFIXES = (".las", ".laz")


def read_las(path: Path, label_column: LabelColumn) -> Cloud:
    with open_las(path, MAX_POINTS) as reader:
        names = _get_column_names(reader.header)
        chunks = [
            [np.array(chunk[name]) for name in names] for chunk in reader.chunk_iterator(POINTS_PER_READ)
        ]
    columns = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
    return convert_named_columns(names, columns, label_column)


def read_las_chunks(path: Path, label_column: LabelColumn) -> Iterator[Cloud]:
    """The points in file order, `POINTS_PER_READ` at a time."""
    with open_las(path, MAX_STREAMED_POINTS) as reader:
        names = _get_column_names(reader.header)
        for chunk in reader.chunk_iterator(POINTS_PER_READ):
            yield convert_named_columns(names, [np.array(chunk[name]) for name in names], label_column)


@contextmanager
def open_las(path: Path, max_points: int, read_evlrs: bool = False) -> Iterator[Any]:
    """A `laspy.LasReader`, after checking the header's counts against the file."""
    import laspy
    import lazrs

    with path.open("rb") as file:
        raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _check_prefix(raw)
    with laspy.open(path, read_evlrs=False) as reader:
        header = reader.header
        try:
            if header.are_points_compressed:
                _check_compressed_count(path, raw, header, max_points)
            else:
                _check_uncompressed_count(raw, header)
            check_point_count(header.point_count, max_points)
            if read_evlrs:
                _check_extended_records(raw, header)
                reader.read_evlrs()
            yield reader
        except lazrs.LazrsError as error:
            raise ContentError(
                f"truncated or damaged: the header declares {header.point_count:,} points, "
                f"but they cannot be decompressed ({error})"
            ) from error


def _get_column_names(header: Any) -> list[str]:
    # The upper-case X, Y and Z are the stored integers; the lower-case ones are scaled, in float64.
    return [name.lower() if name in ("X", "Y", "Z") else name for name in header.point_format.dimension_names]


def _check_extended_records(raw: mmap.mmap, header: Any) -> None:
    """laspy allocates what each record declares, for as many records as the header declares."""
    offset = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        offset += EXTENDED_RECORD_HEADER_BYTES + int.from_bytes(raw[offset + 20 : offset + 28], "little")
        check_not_truncated(offset, len(raw), "bytes")


def _check_prefix(raw: mmap.mmap) -> None:
    """laspy reads as many records as the header declares, even past the end of the file."""
    signature, points_offset, record_count = PREFIX.unpack(raw[: PREFIX.size].ljust(PREFIX.size, b"\0"))
    if signature != b"LASF":
        raise ContentError("not a LAS or LAZ file: it does not start with LASF")
    declared = max(PREFIX.size, points_offset, record_count * RECORD_HEADER_BYTES)
    check_not_truncated(declared, len(raw), "bytes before the points")


def _check_uncompressed_count(raw: mmap.mmap, header: Any) -> None:
    start, record_bytes = header.offset_to_point_data, header.point_format.size
    section_offsets = (header.start_of_first_evlr, header.start_of_waveform_data_packet_record, len(raw))
    end = min(offset for offset in section_offsets if offset >= start)
    actual = (end - start) // record_bytes
    if actual < header.point_count or raw[start + header.point_count * record_bytes : end].strip(
        PADDING_BYTES
    ):
        check_exact_count(header.point_count, actual, "points")


def _check_compressed_count(path: Path, raw: mmap.mmap, header: Any, max_points: int) -> None:
    """Compare the declared point count with the chunks, since laspy stops at that count."""
    import lazrs

    start = header.offset_to_point_data
    table_offset = int.from_bytes(raw[start : start + 8], "little", signed=True)
    if table_offset == -1:  # A streaming writer stores the offset at the end.
        table_offset = int.from_bytes(raw[-8:], "little", signed=True)
    check_not_truncated(table_offset + 8, len(raw), "bytes")
    # lazrs allocates for as many chunks as the table declares, and aborts the process if it cannot.
    if int.from_bytes(raw[table_offset + 4 : table_offset + 8], "little") > max(table_offset - start, 0):
        raise ContentError("damaged: the chunk table declares more chunks than fit in the file")

    record = header.vlrs.get("LasZipVlr")[0].record_data
    parameters = lazrs.LazVlr(record)
    with path.open("rb") as file:
        file.seek(start)
        chunk_table = lazrs.read_chunk_table(file, parameters)
    record_bytes, offset, chunks = header.point_format.size, start + 8, []
    for capacity, byte_count in chunk_table:
        if capacity and byte_count > record_bytes:  # A chunk starts with one uncompressed point.
            chunks.append((capacity, memoryview(raw)[offset : offset + byte_count]))
        offset += byte_count
    # lazrs panics on these, with an exception that is not an `Exception`.
    if parameters.item_size() != record_bytes or offset > len(raw):
        raise ContentError("damaged: the compression record or the chunk table does not match the points")
    if not chunks:
        return
    last_capacity, last_chunk = chunks[-1]
    preceding_count = sum(capacity for capacity, _ in chunks[:-1])
    remaining_count = header.point_count - preceding_count
    if header.point_format.id >= FIRST_LAYERED_POINT_FORMAT:  # These chunks store their point count.
        last_count = int.from_bytes(last_chunk[record_bytes : record_bytes + 4], "little")
        check_exact_count(header.point_count, preceding_count + last_count, "points")
        return
    check_not_truncated(header.point_count, preceding_count + last_capacity, "points")
    if remaining_count > 0:
        check_point_count(header.point_count, max_points)
        try:  # Decoding all points of a chunk consumes all of its bytes, so this must fail.
            output, shortened = bytearray(remaining_count * record_bytes), bytes(last_chunk[:-1])
            lazrs.decompress_points_with_chunk_table(
                shortened, record, output, [(remaining_count, len(shortened))]
            )
        except lazrs.LazrsError:
            return
    raise ContentError(f"the header declares only {header.point_count:,} points, but the file has more")
