"""Edits of a ``Data`` that keep its attributes aligned, and a ``Batch`` separable into its examples."""

from itertools import accumulate

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.ops.clouds import Clouds

_NOT_PER_POINT = ("batch", "ptr", "face", "category")


def move_to_device(value: Tensor, device: torch.device) -> Tensor:
    """``value.to(device)``, in float32 if the device has no float64."""
    return (value.float() if device.type == "mps" and value.dtype == torch.float64 else value).to(device)


def set_attribute(data: Data, key: str, value: Tensor, layout: Clouds, offsets: Clouds | None = None) -> None:
    """Sets an attribute whose entries divide as ``layout``. For rows, ``offsets`` has their clouds."""
    data[key] = value
    if getattr(data, "_slice_dict", None) is not None:
        # New dictionaries: a transform's shallow copy shares the old ones with the caller's batch.
        starts = [0] * len(layout) if offsets is None else [0, *accumulate(offsets.sizes[:-1])]
        data._slice_dict = {**data._slice_dict, key: torch.tensor([0, *accumulate(layout.sizes)])}
        data._inc_dict = {**data._inc_dict, key: torch.tensor(starts)}


def append_features(data: Data, values: Tensor, clouds: Clouds) -> Data:
    set_attribute(data, "x", values if data.x is None else torch.column_stack([data.x, values]), clouds)
    return data


def set_index_attribute(data: Data, key: str, index: Tensor, clouds: Clouds) -> None:
    """Sets ``[*, E]`` rows of the points, whose columns are grouped by cloud."""
    set_attribute(data, key, index, Clouds.from_batch(clouds.batch[index[0]], len(clouds)), clouds)


def drop_attributes(data: Data, keys: list[str]) -> None:
    for key in keys:
        del data[key]
    if keys and getattr(data, "_slice_dict", None) is not None:
        data._slice_dict = {key: value for key, value in data._slice_dict.items() if key not in keys}
        data._inc_dict = {key: value for key, value in data._inc_dict.items() if key not in keys}


def get_graph_keys(data: Data) -> list[str]:
    """The attributes that describe a neighbour graph or curves."""
    names = data.keys()
    return [key for key in names if key.startswith("edge_") or key in ("adj_t", "curve_index", "dilation")]


def take_rows(data: Data, rows: Tensor, new_clouds: Clouds) -> Data:
    """Keeps ``rows`` of every per-point attribute, and drops the attributes that index the old rows."""
    size = data.pos.size(0)
    drop_attributes(data, get_graph_keys(data) + ["face"] * ("face" in data))
    for key, value in data.to_dict().items():
        if isinstance(value, Tensor) and value.dim() and len(value) == size and key not in _NOT_PER_POINT:
            set_attribute(data, key, value[rows], new_clouds)
    for key, value in {
        "batch": new_clouds.batch,
        "ptr": new_clouds.ptr,
        "clouds": new_clouds,
        "num_nodes": len(rows),
    }.items():
        if key in data:
            data[key] = value
    if getattr(data, "_num_nodes", None) is not None:
        data._num_nodes = list(new_clouds.sizes)
    return data
