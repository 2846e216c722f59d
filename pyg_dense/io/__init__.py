"""Cloud files and model files."""

from pyg_dense.io.authors import import_checkpoint
from pyg_dense.io.formats import CLOUD_SUFFIXES, CloudFileError, read_cloud, read_labels, write_ply
from pyg_dense.io.model_file import ModelCard, load_model, save_model

__all__ = [
    "CLOUD_SUFFIXES",
    "CloudFileError",
    "ModelCard",
    "import_checkpoint",
    "load_model",
    "read_cloud",
    "read_labels",
    "save_model",
    "write_ply",
]
