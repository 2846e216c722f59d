"""Whole networks. Importing a network's module registers its models."""

from pyg_dense.nn.models import curvenet, curvenet_scan, drnet  # noqa: F401
from pyg_dense.nn.models.base import PointModel
from pyg_dense.nn.models.registry import (
    create_model,
    get_model_class,
    is_registered,
    list_networks,
    register_model,
)

__all__ = [
    "PointModel",
    "create_model",
    "get_model_class",
    "is_registered",
    "list_networks",
    "register_model",
]
