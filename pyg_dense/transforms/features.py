"""Builds ``x`` from a cloud's attributes, and keeps it true under augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.config.features import get_feature_columns, sort_features
from pyg_dense.config.literals import Axis
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import promote_to_float32
from pyg_dense.transforms.geometry import AddHeight, convert_up_axis
from pyg_dense.transforms.storage import append_features, set_attribute


def encode_attribute(name: str, values: Tensor) -> Tensor:
    """The columns of ``x`` for one cloud's attribute, in float32 and with a magnitude of about 1."""
    values = values.float().reshape(len(values), -1).nan_to_num(0, 0, 0)
    if name == "color":
        return 4 * values - 2
    if name == "normal":
        return F.normalize(values, dim=1)
    if name == "intensity":  # Relative to the median, since each sensor and format has its own scale.
        magnitudes = values[values != 0].abs()
        return 2 * (values / (magnitudes.median() if len(magnitudes) else 1)).asinh() - 1.75
    number, count = values.unbind(1)
    return torch.stack([(number <= 1).float(), (number >= count).float(), count.clamp(1, 5).log()], 1)


def describe_missing_feature(name: str) -> str:
    return f"it has no {name.replace('_', ' ')}, which the model needs as its feature '{name}'"


@dataclass(eq=False)
class AddFeatures(BaseTransform):
    """Appends to each object's ``x`` the features ``names``, in the order of ``config.features.FEATURES``.

    ``"extent"`` is the logarithm of the object's height and of its spread along its two horizontal principal
    axes, so apply this before normalizing. ``"height"`` is the height above its lowest point.
    """

    names: Sequence[str]
    up: Axis = "z"

    def __post_init__(self) -> None:
        self.names = sort_features(self.names)

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        for name in self.names:
            if name == "height":
                values = _compute_height(data, self.up)
            elif name == "extent":
                extents = [_compute_extent(pos, self.up) for pos in data.pos.split(clouds.sizes)]
                values = clouds.broadcast_to_points(torch.stack(extents))
            elif name in data and data[name].any():  # LAS stores zeros where a sensor gives nothing.
                values = torch.cat([encode_attribute(name, part) for part in data[name].split(clouds.sizes)])
            else:
                raise ValueError(describe_missing_feature(name))
            data = append_features(data, values, clouds)
        return data


@dataclass(eq=False)
class UpdateFeatures(BaseTransform):
    """Copies ``normal`` into ``x`` again after the points have moved, and recomputes an object's height.

    The other features describe the points as they were measured. It never waits for the device.
    """

    names: Sequence[str]
    up: Axis = "z"
    is_scan: bool = False

    def forward(self, data: Data) -> Data:
        columns, updates = get_feature_columns(self.names, self.is_scan), {}
        if "normal" in columns:
            updates[columns["normal"].start] = encode_attribute("normal", data.normal)
        if "height" in columns and not self.is_scan:
            updates[columns["height"].start] = _compute_height(data, self.up)
        if updates:
            x = data.x.clone()
            for start, values in updates.items():
                x[:, start : start + values.size(1)] = values
            set_attribute(data, "x", x, Clouds.from_data(data))
        return data


def _compute_height(data: Data, up: Axis) -> Tensor:
    return AddHeight(up)(Data(pos=data.pos, clouds=Clouds.from_data(data))).x.float()


def _compute_extent(pos: Tensor, up: Axis) -> Tensor:
    """Three lengths that no rotation about ``up`` changes."""
    pos = convert_up_axis(promote_to_float32(pos), up, "z")
    pos = pos - pos.mean(0)
    variances = torch.linalg.eigvalsh((pos[:, :2].t() @ pos[:, :2] / len(pos)).cpu()).to(pos)
    # A uniform distribution's width is the square root of 12 times its variance.
    lengths = torch.cat([(12 * variances.clamp(min=0)).sqrt(), (pos[:, 2].max() - pos[:, 2].min())[None]])
    return lengths.clamp(min=max(1e-3 * float(lengths.max()), 1e-30)).log().float()
