"""Binary glTF through trimesh: every mesh and point primitive of the scene, in world coordinates."""

import io
import json
import struct
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from pyg_dense.io.formats.cloud import Cloud, concatenate_clouds
from pyg_dense.io.formats.errors import ContentError, check_not_truncated, check_point_count
from pyg_dense.io.formats.faces import validate_vertex_indices

# The signature, the file size, and the size of the JSON chunk.
PREFIX = struct.Struct("<4s4xII4x")
# trimesh ignores these, and would return zeros or omit instances.
UNSUPPORTED_EXTENSIONS = ("draco_mesh_compression", "meshopt_compression", "mesh_gpu_instancing")


def read_glb(path: Path) -> Cloud:
    from trimesh.exchange.gltf import load_glb
    from trimesh.scene.transforms import SceneGraph

    raw = path.read_bytes()
    _check_supported(raw)
    scene = load_glb(io.BytesIO(raw), skip_materials=True)
    graph = SceneGraph(base_frame=scene["base_frame"])
    for edge in scene["graph"]:
        graph.update(**edge)
    primitives = {
        name: value for name, value in scene["geometry"].items() if "entities" not in value
    }  # No lines.
    instances = [(name, node) for name in primitives for node in graph.geometry_nodes.get(name, ())]
    check_point_count(sum(len(primitives[name]["vertices"]) for name, _ in instances))
    buffer_users = Counter(id(primitive["vertices"]) for primitive in primitives.values())
    return concatenate_clouds(
        [
            _convert_primitive(
                primitives[name], graph[node][0], buffer_users[id(primitives[name]["vertices"])] > 1
            )
            for name, node in instances
        ]
    )


def _check_supported(raw: bytes) -> None:
    signature, file_size, json_size = PREFIX.unpack(raw[: PREFIX.size].ljust(PREFIX.size, b"\0"))
    if signature != b"glTF":
        raise ContentError("not a GLB file: it does not start with glTF")
    check_not_truncated(file_size, len(raw), "bytes")
    document = json.loads(raw[PREFIX.size : PREFIX.size + json_size])
    for extension in document.get("extensionsUsed", []) + document.get("extensionsRequired", []):
        if extension.endswith(UNSUPPORTED_EXTENSIONS):
            raise ContentError(f"the glTF extension {extension} is not supported; export without it")
    for mesh in document.get("meshes", []):
        for primitive in mesh["primitives"]:
            accessor = document["accessors"][primitive["attributes"]["POSITION"]]
            if "sparse" in accessor or "bufferView" not in accessor:
                raise ContentError("sparse position accessors are not supported; export without them")


def _convert_primitive(primitive: dict[str, Any], transform: np.ndarray, shares_vertices: bool) -> Cloud:
    linear, vertices = transform[:3, :3], primitive["vertices"]
    rows, face = np.arange(len(vertices)), None
    if "faces" in primitive:
        face = validate_vertex_indices(primitive["faces"].T, len(vertices))
        if shares_vertices:  # Otherwise each primitive would repeat the vertices of the others.
            rows = np.unique(face)
            face = np.searchsorted(rows, face)
        if np.linalg.det(linear) < 0:  # A reflection reverses the orientation.
            face = face[::-1]
    cloud = Cloud(vertices[rows] @ linear.T + transform[:3, 3], face=face)
    if (normal := primitive.get("vertex_normals")) is not None:
        normal = normal[rows] @ np.linalg.pinv(linear)
        cloud.normal = normal / np.linalg.norm(normal, axis=1, keepdims=True).clip(min=1e-12)
    if (color := primitive.get("vertex_colors")) is not None:
        maximum = 1 if color.dtype.kind == "f" else np.iinfo(color.dtype).max
        cloud.color = np.clip(color[rows, :3] / maximum, 0, 1)
    return cloud
