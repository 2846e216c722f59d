"""Writing a copy of a LAS or LAZ file with new classes."""

import copy
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pyg_dense.io.atomic import open_atomically
from pyg_dense.io.formats.errors import MAX_STREAMED_POINTS
from pyg_dense.io.formats.las import FIRST_LAYERED_POINT_FORMAT, POINTS_PER_READ, open_las

CONFIDENCE = "confidence"
ORIGINAL_CLASSIFICATION = "original_classification"
PREDICTED_LABEL = "predicted_label"

_UNCLASSIFIED = 1


def write_las_copy(
    source: Path, path: Path, codes: Sequence[int], labels: np.ndarray, confidence: np.ndarray
) -> list[int]:
    """Copies ``source`` to ``path`` in chunks, with each point's class set to ``codes[label]``.

    A negative label gives the class 1, unless the point is withheld: then its class stays. Returns the
    ``codes`` that the point format cannot store. They become 1 too, and ``PREDICTED_LABEL`` holds all codes.
    """
    import laspy

    with open_las(source, MAX_STREAMED_POINTS, read_evlrs=True) as reader:
        max_code = 255 if reader.header.point_format.id >= FIRST_LAYERED_POINT_FORMAT else 31
        large_codes = [code for code in codes if not 0 <= code <= max_code]
        dimensions = {CONFIDENCE: "f4", ORIGINAL_CLASSIFICATION: "u1"}
        header = _copy_header(reader.header, dimensions | ({PREDICTED_LABEL: "i8"} if large_codes else {}))
        table, is_compressed = np.array([*codes, -1]), path.suffix.lower() == ".laz"
        with (
            _open_staging_file(path) as file,
            laspy.LasWriter(file, header, is_compressed, closefd=False, encoding_errors="ignore") as writer,
        ):
            for number, chunk in enumerate(reader.chunk_iterator(POINTS_PER_READ)):
                rows = slice(number * POINTS_PER_READ, (number + 1) * POINTS_PER_READ)
                points = laspy.PackedPointRecord.zeros(len(chunk), header.point_format)
                for name in set(chunk.array.dtype.names) - {*dimensions, PREDICTED_LABEL}:
                    points.array[name] = chunk.array[name]
                original, predicted = np.array(chunk.classification), table[labels[rows]]
                classes = np.where((predicted >= 0) & (predicted <= max_code), predicted, _UNCLASSIFIED)
                points["classification"] = np.where(np.array(chunk.withheld), original, classes).astype("u1")
                points[ORIGINAL_CLASSIFICATION], points[CONFIDENCE] = original, confidence[rows]
                if large_codes:
                    points[PREDICTED_LABEL] = predicted
                writer.write_points(points)
            writer.header.mins, writer.header.maxs = header.mins, header.maxs  # laspy has recomputed them.
            if records := _drop_copc_records(reader.header.evlrs or []):
                writer.write_evlrs(laspy.vlrs.vlrlist.VLRList(records))
    return large_codes


def _copy_header(source: Any, dimensions: dict[str, str]) -> Any:
    import laspy

    header = copy.copy(source)
    header.evlrs = None
    header = copy.deepcopy(header)
    header.vlrs = _drop_copc_records(header.vlrs)
    existing = set(header.point_format.extra_dimension_names)
    header.remove_extra_dims(existing & {*dimensions, PREDICTED_LABEL})
    header.add_extra_dims([laspy.ExtraBytesParams(name, dtype) for name, dtype in dimensions.items()])
    return header


def _drop_copc_records(records: Iterable[Any]) -> list[Any]:
    """A COPC index holds byte offsets, which are false once the points are rewritten."""
    return [record for record in records if record.user_id != "copc"]


@contextmanager
def _open_staging_file(path: Path) -> Iterator[BinaryIO]:
    """An unnamed file, which the system deletes if the process is killed. It is then copied to ``path``."""
    with tempfile.TemporaryFile(dir=path.parent) as staging:
        yield staging
        staging.seek(0)
        with open_atomically(path) as file:
            shutil.copyfileobj(staging, file)
