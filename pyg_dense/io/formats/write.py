"""Writing binary PLY."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyg_dense.io.atomic import write_atomically

PLY_TYPES = {"<f8": "double", "<f4": "float", "u1": "uchar", "<i4": "int"}


def write_ply(
    path: str | Path,
    pos: Tensor,
    *,
    color: Tensor | None = None,
    normal: Tensor | None = None,
    label: Tensor | None = None,
    face: Tensor | None = None,
) -> None:
    """Write a binary PLY file atomically. `read_cloud` returns `pos`, `label` (as `y`) and `face` exactly.

    Args:
        path: The file to write or replace.
        pos: Coordinates [N, 3], stored as doubles.
        color: Colours [N, 3], as floats in 0..1 or integers in 0..255, stored as bytes.
        normal: Normals [N, 3].
        label: Integers [N] that fit in 32 bits, stored as the properties `label` and `scalar_label`.
        face: Triangles [3, F].
    """
    point_count = len(pos)
    groups: list[tuple[tuple[str, ...], str, np.ndarray]] = [
        (("x", "y", "z"), "<f8", _convert_array("pos", pos, (point_count, 3)))
    ]
    if normal is not None:
        groups.append((("nx", "ny", "nz"), "<f4", _convert_array("normal", normal, (point_count, 3))))
    if color is not None:
        levels = (color.double() * 255).round() if color.is_floating_point() else color
        groups.append(
            (("red", "green", "blue"), "u1", _convert_integers("color", levels, (point_count, 3), 0, 255))
        )
    if label is not None:
        labels = _convert_integers("label", label, (point_count,), -(2**31), 2**31 - 1)
        # CloudCompare loads a property by default only if its name starts with "scalar_".
        groups.append((("label", "scalar_label"), "<i4", np.column_stack([labels, labels])))

    fields = [(name, dtype) for names, dtype, _ in groups for name in names]
    body = np.rec.fromarrays([column for *_, values in groups for column in values.T], dtype=fields).tobytes()
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {point_count}"]
    header += [f"property {PLY_TYPES[dtype]} {name}" for name, dtype in fields]
    if face is not None:
        triangles = np.empty(face.shape[-1], [("length", "u1"), ("indices", "<i4", 3)])
        triangles["length"] = 3
        triangles["indices"] = _convert_integers("face", face, (3, len(triangles)), 0, point_count - 1).T
        header += [f"element face {len(triangles)}", "property list uchar int vertex_indices"]
        body += triangles.tobytes()
    write_atomically(path, "\n".join([*header, "end_header\n"]).encode() + body)


def _convert_array(name: str, values: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(values.shape)}")
    return values.detach().cpu().to(torch.float64).numpy()


def _convert_integers(name: str, values: Tensor, shape: tuple[int, ...], low: int, high: int) -> np.ndarray:
    array = _convert_array(name, values, shape)
    if not np.all((array >= low) & (array <= high) & (array == np.round(array))):
        raise ValueError(f"{name} has values that cannot be stored as integers from {low} to {high}")
    return array
