"""Data sets: what a directory holds is described once, and loaded from that description."""

from pyg_dense.datasets.builtin import BUILT_IN, BuiltInShapes
from pyg_dense.datasets.description import DatasetDescription
from pyg_dense.datasets.detection import load_splits
from pyg_dense.datasets.format1 import load_format1_splits
from pyg_dense.datasets.hdf5.arrays import HDF5Clouds
from pyg_dense.datasets.loading import load_described_splits
from pyg_dense.datasets.modelnet import ModelNet
from pyg_dense.datasets.scanobjectnn import ScanObjectNN
from pyg_dense.datasets.scans.synthetic import generate_scan, write_synthetic_scans
from pyg_dense.datasets.shapenet import ShapeNet
from pyg_dense.datasets.splits import Splits

__all__ = [
    "BUILT_IN",
    "BuiltInShapes",
    "DatasetDescription",
    "HDF5Clouds",
    "ModelNet",
    "ScanObjectNN",
    "ShapeNet",
    "Splits",
    "generate_scan",
    "load_described_splits",
    "load_format1_splits",
    "load_splits",
    "write_synthetic_scans",
]
