"""Procedural shapes with classes, parts and normals, so that everything runs with no download."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
import trimesh
from torch import Tensor
from torch_geometric.data import Data, Dataset

from pyg_dense.config.literals import TaskName
from pyg_dense.datasets.description import CloudSource, DatasetDescription, group_by_split
from pyg_dense.datasets.raw_files import create_protocol
from pyg_dense.ops.backend import set_backend
from pyg_dense.tasks import TASKS

BUILT_IN = "built-in shapes"
NUM_POINTS = 256

_SPLIT_SIZES = {"train": 144, "test": 48}

UniformSampler = Callable[[float, float], float]
Vector3 = tuple[float, float, float]


class Component(NamedTuple):
    part: str
    solid: str
    size: Vector3
    center: Vector3


def _create_legs(uniform: UniformSampler, width: float, depth: float, height: float) -> Iterator[Component]:
    thickness, solid = uniform(0.06, 0.14), "box" if uniform(0, 1) < 0.5 else "cylinder"
    for x in (-0.42, 0.42):
        for y in (-0.42, 0.42):
            yield Component("leg", solid, (thickness, thickness, height), (x * width, y * depth, -height / 2))


def _create_chair(uniform: UniformSampler) -> Iterator[Component]:
    width, depth, back = uniform(0.8, 1.3), uniform(0.8, 1.2), uniform(0.5, 1.3)
    yield Component("seat", "box", (width, depth, uniform(0.06, 0.2)), (0, 0, 0))
    yield Component("back", "box", (width, uniform(0.06, 0.16), back), (0, depth / 2, back / 2))
    yield from _create_legs(uniform, width, depth, uniform(0.6, 1.1))


def _create_table(uniform: UniformSampler) -> Iterator[Component]:
    width, depth = uniform(0.9, 1.8), uniform(0.8, 1.2)
    yield Component("top", "box", (width, depth, uniform(0.05, 0.2)), (0, 0, 0))
    yield from _create_legs(uniform, width, depth, uniform(0.6, 1.2))


def _create_lamp(uniform: UniformSampler) -> Iterator[Component]:
    base, pole, shade, height = uniform(0.4, 0.8), uniform(0.08, 0.16), uniform(0.5, 1.0), uniform(0.9, 1.6)
    yield Component("base", "cylinder", (base, base, uniform(0.05, 0.2)), (0, 0, 0))
    yield Component("pole", "cylinder", (pole, pole, height), (0, 0, height / 2))
    yield Component(
        "shade",
        "cone" if uniform(0, 1) < 0.6 else "sphere",
        (shade, shade, uniform(0.4, 0.7)),
        (0, 0, height + 0.2),
    )


def _create_airplane(uniform: UniformSampler) -> Iterator[Component]:
    length, diameter, fin = uniform(1.6, 2.4), uniform(0.22, 0.42), uniform(0.3, 0.5)
    yield Component("body", "sphere", (length, diameter, diameter), (0, 0, 0))
    yield Component("wing", "box", (uniform(0.25, 0.5), uniform(1.4, 2.4), 0.04), (uniform(-0.1, 0.3), 0, 0))
    yield Component("tail", "box", (0.25, 0.04, fin), (-0.42 * length, 0, fin / 2))
    yield Component("tail", "box", (0.2, uniform(0.5, 0.9), 0.04), (-0.42 * length, 0, 0))


def _create_rocket(uniform: UniformSampler) -> Iterator[Component]:
    diameter, height, nose, span, fin = (
        uniform(0.3, 0.55),
        uniform(1.1, 1.9),
        uniform(0.4, 0.9),
        uniform(0.9, 1.3),
        uniform(0.3, 0.5),
    )
    yield Component("body", "cylinder", (diameter, diameter, height), (0, 0, height / 2))
    yield Component("nose", "cone", (diameter, diameter, nose), (0, 0, height + nose / 2))
    yield Component("fin", "box", (span, 0.04, fin), (0, 0, fin / 2))
    yield Component("fin", "box", (0.04, span, fin), (0, 0, fin / 2))


def _create_stool(uniform: UniformSampler) -> Iterator[Component]:
    width = uniform(0.8, 1.3)
    yield Component("seat", "cylinder", (width, width, uniform(0.08, 0.25)), (0, 0, 0))
    yield from _create_legs(uniform, 0.75 * width, 0.75 * width, uniform(0.6, 1.3))


_GENERATORS = {
    "airplane": _create_airplane,
    "chair": _create_chair,
    "lamp": _create_lamp,
    "rocket": _create_rocket,
    "stool": _create_stool,
    "table": _create_table,
}
CLASSES = list(_GENERATORS)
PART_NAMES = list(
    dict.fromkeys(f"{name} {p.part}" for name, generate in _GENERATORS.items() for p in generate(min))
)
CATEGORIES = {name: [i for i, part in enumerate(PART_NAMES) if part.startswith(name)] for name in CLASSES}


class BuiltInShapes(Dataset):
    """``size`` fixed shapes of six classes, with random proportions and headings, in the unit ball, z up.

    Each item has ``pos`` and ``normal``. ``y`` is its class, or with ``parts`` its points' parts, and the
    class is then ``category``.
    """

    def __init__(
        self,
        train: bool = True,
        size: int = 144,
        num_points: int = NUM_POINTS,
        parts: bool = False,
        transform: Callable | None = None,
    ) -> None:
        super().__init__(transform=transform)
        self.parts, self.preprocessing = parts, create_protocol(num_points)
        uniform = random.Random(int(train)).uniform
        with set_backend("auto"):
            self.shapes = [
                self.preprocessing(_create_mesh(CLASSES[i % len(CLASSES)], uniform)) for i in range(size)
            ]

    def len(self) -> int:
        return len(self.shapes)

    def get(self, idx: int) -> Data:
        shape, label = self.shapes[idx], torch.tensor([idx % len(CLASSES)])
        targets = {"y": shape.y, "category": label} if self.parts else {"y": label}
        return Data(pos=shape.pos, normal=shape.normal, **targets)


def describe_shapes(task: TaskName) -> DatasetDescription:
    splits = group_by_split(
        (split, CloudSource(split, CLASSES[row % len(CLASSES)], row))
        for split, size in _SPLIT_SIZES.items()
        for row in range(size)
    )
    labels, categories = (PART_NAMES, CATEGORIES) if TASKS[task].is_per_point else (CLASSES, {})
    return DatasetDescription(
        BUILT_IN, None, "built-in", task, splits, labels, categories, layout_up="z", signed_normals=True
    )


def load_shapes(description: DatasetDescription, sources: Sequence[CloudSource]) -> list[Data]:
    num_points, has_parts = description.preprocessing.num_points, bool(description.categories)
    shapes = {
        split: BuiltInShapes(split == "train", _SPLIT_SIZES[split], num_points, has_parts)
        for split in {source.path for source in sources}
    }
    return [shapes[source.path][source.row] for source in sources]


def _create_mesh(name: str, uniform: UniformSampler) -> Data:
    vertices, faces = [], []
    parts: list[int] = []
    for component in _GENERATORS[name](uniform):
        corners, triangles = _create_solid(component.solid)
        faces.append(triangles + len(parts))
        vertices.append(corners * torch.tensor(component.size) + torch.tensor(component.center))
        parts += [PART_NAMES.index(f"{name} {component.part}")] * len(corners)
    cos, sin = math.cos(angle := uniform(-0.8, 0.8)), math.sin(angle)
    heading = torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return Data(pos=torch.cat(vertices) @ heading, face=torch.cat(faces).t(), y=torch.tensor(parts))


@cache
def _create_solid(name: str) -> tuple[Tensor, Tensor]:
    """A closed mesh that fills the unit cube around the origin."""
    creation = trimesh.creation
    solids = {
        "box": creation.box,
        "sphere": lambda: creation.icosphere(2, 0.5),
        "cylinder": lambda: creation.cylinder(0.5, 1),
        "cone": lambda: creation.cone(0.5, 1),
    }
    mesh = solids[name]()  # type: ignore[operator]
    return torch.tensor(mesh.vertices - mesh.bounds.mean(0), dtype=torch.float32), torch.tensor(mesh.faces)
