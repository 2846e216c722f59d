"""E57 through pye57: every scan, transformed by its pose."""

from pathlib import Path
from typing import Any

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, LabelColumn, concatenate_clouds
from pyg_dense.io.formats.columns import convert_named_columns
from pyg_dense.io.formats.errors import ContentError, check_not_truncated, check_point_count

CARTESIAN_FIELDS = ("cartesianX", "cartesianY", "cartesianZ")
SPHERICAL_FIELDS = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")


def read_e57(path: Path, label_column: LabelColumn) -> Cloud:
    from pye57 import E57

    with path.open("rb") as file:
        prefix = file.read(24)
    if not prefix.startswith(b"ASTM-E57"):
        raise ContentError("not an E57 file: it does not start with ASTM-E57")
    check_not_truncated(int.from_bytes(prefix[16:], "little"), path.stat().st_size, "bytes")
    with E57(str(path)) as e57:
        headers = [e57.get_header(index) for index in range(e57.scan_count)]
        check_point_count(sum(header.point_count for header in headers))
        scans = [_read_scan(e57, header, label_column) for header in headers if header.point_count]
    return concatenate_clouds(scans)


def _read_scan(e57: Any, header: Any, label_column: LabelColumn) -> Cloud:
    from pye57.utils import convert_spherical_to_cartesian

    fields = _read_fields(e57, header)
    if CARTESIAN_FIELDS[0] in fields:
        pos = np.column_stack([fields.pop(name) for name in CARTESIAN_FIELDS])
        invalid_state = fields.get("cartesianInvalidState")
    else:
        pos = convert_spherical_to_cartesian(np.column_stack([fields.pop(name) for name in SPHERICAL_FIELDS]))
        invalid_state = fields.get("sphericalInvalidState")
    if invalid_state is not None:
        pos[invalid_state != 0] = np.nan
    if "returnIndex" in fields and "returnCount" in fields:
        fields |= {"return_number": fields["returnIndex"] + 1, "number_of_returns": fields["returnCount"]}
    cloud = convert_named_columns([*"xyz", *fields], [*pos.T, *fields.values()], label_column)
    rotation = header.rotation_matrix  # The identity if the scan has no pose.
    cloud.pos = cloud.pos @ rotation.T + header.translation
    cloud.normal = None if cloud.normal is None else cloud.normal @ rotation.T
    return cloud


def _read_fields(e57: Any, header: Any) -> dict[str, np.ndarray]:
    """Unlike `E57.read_scan`, keep invalid points, 16-bit colours and extension fields."""
    from pye57 import libe57

    prototype = libe57.StructureNode(header.points.prototype())
    numeric_types = (libe57.FloatNode, libe57.IntegerNode, libe57.ScaledIntegerNode)
    fields, buffers = {}, libe57.VectorSourceDestBuffer()
    for name in header.point_fields:
        if isinstance(prototype[name], numeric_types):
            fields[name] = np.empty(header.point_count)
            buffers.append(
                libe57.SourceDestBuffer(e57.image_file, name, fields[name], header.point_count, True, True)
            )
    reader = header.points.reader(buffers)
    try:
        check_not_truncated(header.point_count, reader.read(), "points")
    finally:
        reader.close()
    # Without the namespace of an extension, as in "nor:normalX".
    return {name.rpartition(":")[2]: values for name, values in fields.items()}
