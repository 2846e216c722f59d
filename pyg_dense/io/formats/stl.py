"""STL through trimesh: three vertices for each triangle, unmerged."""

import io
import re
from pathlib import Path

import numpy as np

from pyg_dense.io.formats.cloud import Cloud
from pyg_dense.io.formats.errors import ContentError, check_exact_count

HEADER_BYTES = 84
TRIANGLE_BYTES = 50


def read_stl(path: Path) -> Cloud:
    from trimesh.exchange.stl import load_stl

    raw = path.read_bytes()
    # Binary files may start with "solid" too, but only they have zero bytes.
    if b"\0" in raw[: HEADER_BYTES + TRIANGLE_BYTES]:
        declared = int.from_bytes(raw[HEADER_BYTES - 4 : HEADER_BYTES], "little")
        check_exact_count(declared, max(len(raw) - HEADER_BYTES, 0) // TRIANGLE_BYTES, "triangles")
        raw = raw[: HEADER_BYTES + declared * TRIANGLE_BYTES]
    elif re.search(rb"(?i)endsolid.*\s*\Z", raw[-1000:]):
        raw = raw.decode("ascii", errors="ignore").encode()
    else:
        raise ContentError("truncated, or not an STL file: it is text that does not end with endsolid")

    loaded = load_stl(io.BytesIO(raw))
    solids = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
    if not solids:
        raise ContentError("contains no triangles")
    pos = np.concatenate([solid["vertices"] for solid in solids])
    cloud = Cloud(pos, face=np.arange(len(pos)).reshape(-1, 3).T)
    normals = [solid["face_normals"] for solid in solids]
    if all(np.any(normal) for normal in normals):  # Many writers leave them zero.
        cloud.normal = np.concatenate(normals).repeat(3, axis=0)
    return cloud
