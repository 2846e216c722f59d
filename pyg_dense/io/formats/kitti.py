"""KITTI's BIN scans and SemanticKITTI's LABEL files, which are arrays without a header."""

from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn, is_integer_valued
from pyg_dense.io.formats.columns import convert_named_columns
from pyg_dense.io.formats.errors import ContentError, wrap_read_errors
from pyg_dense.io.formats.labels import read_label_array

FIELDS = ("x", "y", "z", "intensity")
RECORD_BYTES = 16
MAX_RANGE_METERS = 1e5
# Nonzero values below this are the bytes of another type, such as integers or float64.
MIN_MAGNITUDE = 1e-30


def read_kitti(path: Path, label_column: LabelColumn) -> Cloud:
    raw = path.read_bytes()
    message = "not a KITTI scan (float32 x, y, z, intensity)"
    if len(raw) % RECORD_BYTES:
        raise ContentError(f"truncated, or {message}: {len(raw):,} bytes is not a multiple of {RECORD_BYTES}")
    records = np.frombuffer(raw, "<f4").reshape(-1, len(FIELDS))
    # With no header, only the values reveal another record layout, such as nuScenes' five fields.
    magnitudes, intensity = np.abs(records), records[:, 3]
    if np.any((magnitudes > MAX_RANGE_METERS) | ((magnitudes > 0) & (magnitudes < MIN_MAGNITUDE))):
        raise ContentError(f"{message}: its values are outside the range of a sensor")
    if np.any(intensity < 0) or (np.any(intensity > 1) and not is_integer_valued(intensity)):
        raise ContentError(f"{message}: the fourth values are neither in 0..1 nor non-negative integers")

    columns = dict(zip(FIELDS, records.T, strict=True))
    candidates = (path.with_suffix(".label"), path.absolute().parent.parent / "labels" / f"{path.stem}.label")
    if label_path := next(filter(Path.is_file, candidates), None):
        with wrap_read_errors(label_path):
            columns["label"] = read_label_array(label_path)
            if len(columns["label"]) != len(records):
                raise ContentError(f"has {len(columns['label']):,} labels for {len(records):,} points")
    return convert_named_columns(list(columns), list(columns.values()), label_column)
