"""Files with one label for each point: text, NPY, or SemanticKITTI's binary LABEL."""

import codecs
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.arrays import load_array
from pyg_dense.io.formats.columns import convert_labels
from pyg_dense.io.formats.errors import ContentError
from pyg_dense.io.formats.text import decode_content_lines, parse_columns

KITTI_LABEL = np.dtype([("semantic", "<u2"), ("instance", "<u2")])


def read_label_array(path: Path) -> np.ndarray:
    raw, suffix = path.read_bytes(), path.suffix.lower()
    if suffix == ".npy":
        array = load_array(raw)
        columns = list(array.T) if array.ndim == 2 else [array]
    elif suffix == ".label" and b"\0" in raw and not raw.startswith((codecs.BOM_LE, codecs.BOM_BE)):
        if len(raw) % KITTI_LABEL.itemsize:
            raise ContentError(f"truncated: {len(raw):,} bytes is not a multiple of {KITTI_LABEL.itemsize}")
        columns = [np.frombuffer(raw, KITTI_LABEL)["semantic"]]
    else:
        rows = decode_content_lines(raw)
        columns = parse_columns(rows, ",") if rows else []
    if len(columns) != 1 or columns[0].ndim != 1 or len(columns[0]) == 0:
        raise ContentError("requires exactly one column of labels, one integer for each point")
    return convert_labels(columns[0], 0)
