"""The package's import graph, with the imports inside functions, follows the layout in docs/code.md."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import pyg_dense

LAYOUT = [
    "__main__",
    "cli",
    "diagnostics",
    "train",
    "predict",
    "plot",
    "datasets",
    "io",
    "tasks",
    "transforms",
    "nn",
    "ops",
    "config",
    "errors",
]


@pytest.fixture(scope="module")
def import_graph():
    """The modules that each module imports. The package root, which re-exports lazily, is at the top."""
    root = Path(pyg_dense.__file__).parent
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        source = path.read_text(encoding="utf-8")
        assert "import_module" not in source and "__import__" not in source, f"{module} hides an import"
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names} & paths.keys()
    return graph


def get_layout_index(module):
    return LAYOUT.index(module.split(".")[1]) if "." in module else -1


def test_imports_point_downwards(import_graph):
    upward_imports = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if get_layout_index(imported) < get_layout_index(module)
    ]
    assert upward_imports == []


def test_import_graph_is_acyclic(import_graph):
    assert len(list(TopologicalSorter(import_graph).static_order())) == len(import_graph)
