"""The choices that both the command line and the library name."""

from typing import Literal

Axis = Literal["x", "y", "z"]
BackendName = Literal["auto", "triton", "numba", "torch", "torch_cluster"]
DeviceName = Literal["auto", "cpu", "cuda", "mps"]
Published = Literal["ModelNet40", "ModelNet10", "ShapeNet", "ScanObjectNN"]
TaskName = Literal["classification", "segmentation", "normals"]
