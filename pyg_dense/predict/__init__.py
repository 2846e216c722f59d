"""Applies a trained model to raw clouds, meshes and files."""

from pyg_dense.predict.cloud import Prediction, predict

__all__ = ["Prediction", "predict"]
