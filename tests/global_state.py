"""Fixtures that undo changes to process-wide state."""

import copy

import pytest
import torch_geometric.typing

from pyg_dense.nn.models import registry

PYG_FLAGS = ["WITH_KNN", "WITH_RADIUS", "WITH_FPS", "WITH_NEAREST"]


@pytest.fixture
def restore_pyg_flags(monkeypatch):
    for flag in PYG_FLAGS:
        monkeypatch.setattr(torch_geometric.typing, flag, getattr(torch_geometric.typing, flag))


@pytest.fixture
def restore_registry(monkeypatch):
    for name in ("_CLASSES", "_NETWORKS"):
        monkeypatch.setattr(registry, name, copy.deepcopy(getattr(registry, name)))
