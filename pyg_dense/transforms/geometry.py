"""Transforms of positions. Normals, in ``normal`` or the attributes that ``normal_keys`` names, follow."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.config.literals import Axis
from pyg_dense.nn.conv.lpfa_conv import GEOMETRY_CHANNELS, compute_edge_geometry
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import promote_to_float32
from pyg_dense.transforms.storage import append_features, drop_attributes, get_graph_keys

_MAX_COORDINATE = 1e15  # Squared distances stay finite in float32.


def get_axis_index(up: str) -> int:
    if up not in ("x", "y", "z"):
        raise ValueError(f"the up axis must be 'x', 'y' or 'z', not {up!r}")
    return "xyz".index(up)


def convert_up_axis(vectors: Tensor, up: Axis, target_up: Axis) -> Tensor:
    """``vectors`` after the 90° rotation that takes the axis ``up`` to ``target_up``. Swap them to invert."""
    source, target = get_axis_index(up), get_axis_index(target_up)
    rotated = vectors.clone()
    if source != target:
        rotated[:, target], rotated[:, source] = vectors[:, source], -vectors[:, target]
    return rotated


def convert_cloud_up_axis(cloud: Data, up: Axis, target_up: Axis) -> Data:
    """A shallow copy of ``cloud`` with ``convert_up_axis`` applied to ``pos`` and ``normal``."""
    cloud = copy.copy(cloud)
    for key in ("pos", "normal"):
        if key in cloud and up != target_up:
            cloud[key] = convert_up_axis(cloud[key], up, target_up)
    return cloud


def center_positions(pos: Tensor, reference: Tensor | None = None) -> Tensor:
    """One cloud in float32, with the median of ``reference`` (default: ``pos``) at 0 and its extent near 1.

    The kernels need float32, and survey coordinates lose their digits if they are cast before centering.
    """
    if len(pos) == 0:
        return pos.float()
    reference = promote_to_float32(pos if reference is None else reference)
    origin = reference.median(0).values
    extent = float((reference - origin).abs().amax(1).median())
    scale = 2.0 ** math.frexp(extent)[1]  # A power of two divides exactly, so ties stay ties.
    return ((pos - origin) / scale).clamp(-_MAX_COORDINATE, _MAX_COORDINATE).float()


@dataclass(eq=False)
class NormalizeUnitBall(BaseTransform):
    """Centres each cloud on its mean, and scales its farthest point to distance 1.

    The result is cast to ``dtype`` only afterwards, so float64 survey coordinates lose nothing.
    """

    dtype: torch.dtype | None = None

    def forward(self, data: Data) -> Data:
        clouds, pos = Clouds.from_data(data), promote_to_float32(data.pos)
        pos = pos - pos[clouds.broadcast_to_points(clouds.ptr[:-1])]
        pos = pos - clouds.broadcast_to_points(clouds.mean(pos))
        for length in (
            lambda p: p.abs().amax(1),
            lambda p: p.norm(dim=1),
        ):  # Squares could overflow at first.
            radius = clouds.max(length(pos))
            pos = pos / clouds.broadcast_to_points(radius.masked_fill(radius == 0, 1))[:, None]
        return _set_positions(data, pos.to(self.dtype or pos.dtype))


@dataclass(eq=False)
class RandomScaleShift(BaseTransform):
    """Scales each axis of each cloud by a factor in ``scale``, then shifts the cloud by up to ``shift``.

    Uneven scaling changes the nearest neighbors, so a stored graph is dropped.
    """

    scale: tuple[float, float] = (2 / 3, 3 / 2)
    shift: float = 0.2
    normal_keys: tuple[str, ...] = ("normal",)

    def __post_init__(self) -> None:
        if not 0 < self.scale[0] <= self.scale[1] or self.shift < 0:
            raise ValueError("'scale' must be a positive (low, high), and 'shift' must not be negative")

    def forward(self, data: Data) -> Data:
        clouds, pos = Clouds.from_data(data), promote_to_float32(data.pos)
        scale = clouds.broadcast_to_points(pos.new_empty(len(clouds), pos.size(1)).uniform_(*self.scale))
        shift = clouds.broadcast_to_points(
            pos.new_empty(len(clouds), pos.size(1)).uniform_(-self.shift, self.shift)
        )
        for key in self.normal_keys:
            if key in data:
                data[key] = normalize(data[key] / scale.to(data[key]), dim=1)
        if self.scale[0] != self.scale[1]:
            drop_attributes(data, get_graph_keys(data))
        return _set_positions(data, pos * scale + shift)


@dataclass(eq=False)
class RandomRotation(BaseTransform):
    """Rotates each cloud about the ``up`` axis by up to ``degrees`` either way."""

    up: Axis = "z"
    degrees: float = 180.0
    normal_keys: tuple[str, ...] = ("normal",)

    def __post_init__(self) -> None:
        get_axis_index(self.up)

    def forward(self, data: Data) -> Data:
        clouds, pos, limit = (
            Clouds.from_data(data),
            promote_to_float32(data.pos),
            math.radians(abs(self.degrees)),
        )
        angle = clouds.broadcast_to_points(pos.new_empty(len(clouds)).uniform_(-limit, limit))
        cos, sin, up = angle.cos(), angle.sin(), get_axis_index(self.up)

        def rotate_vectors(vectors: Tensor) -> Tensor:
            height, a, b = vectors.roll(-up, 1).unbind(1)
            return torch.stack([height, cos * a - sin * b, sin * a + cos * b], 1).roll(up, 1).to(vectors)

        for key in self.normal_keys:
            if key in data:
                data[key] = rotate_vectors(data[key])
        return _set_positions(data, rotate_vectors(pos))


@dataclass(eq=False)
class RandomMirror(BaseTransform):
    """Mirrors half of the clouds in a vertical plane. Unlike PyG's ``RandomFlip``, it mirrors normals too."""

    up: Axis = "z"
    normal_keys: tuple[str, ...] = ("normal",)

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        sign = data.pos.new_ones(len(clouds), 3)
        sign[:, (get_axis_index(self.up) + 1) % 3] = 2 * torch.randint_like(clouds.counts, 2) - 1
        sign = clouds.broadcast_to_points(sign)
        for key in self.normal_keys:
            if key in data:
                data[key] = data[key] * sign.to(data[key])
        return _set_positions(data, data.pos * sign)


@dataclass(eq=False)
class AddHeight(BaseTransform):
    """Appends to ``x`` each point's height above the lowest point of its cloud."""

    up: Axis = "z"

    def __post_init__(self) -> None:
        get_axis_index(self.up)

    def forward(self, data: Data) -> Data:
        clouds, elevation = Clouds.from_data(data), data.pos[:, get_axis_index(self.up), None]
        height = elevation + clouds.broadcast_to_points(clouds.max(-elevation))
        return append_features(data, height, clouds)


def _set_positions(data: Data, pos: Tensor) -> Data:
    """Sets the positions, and recomputes the edge attributes if they are ``EdgeGeometry``'s."""
    stored = data.edge_attr
    has_geometry_shape = (
        stored is not None and data.edge_index is not None and stored.shape[1:] == (GEOMETRY_CHANNELS,)
    )
    if has_geometry_shape and torch.equal(stored, compute_edge_geometry(data.pos, data.edge_index)):
        data.edge_attr = compute_edge_geometry(pos, data.edge_index)
    data.pos = pos
    return data
