"""Point cloud and mesh files."""

from pyg_dense.io.formats.errors import CloudFileError
from pyg_dense.io.formats.read import CLOUD_SUFFIXES, read_cloud, read_labels
from pyg_dense.io.formats.write import write_ply

__all__ = ["CLOUD_SUFFIXES", "CloudFileError", "read_cloud", "read_labels", "write_ply"]
