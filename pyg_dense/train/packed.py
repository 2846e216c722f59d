"""A whole split as a few tensors on the device, so that a batch costs one gather and no loader."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.splits import OriginalCloud
from pyg_dense.ops.clouds import Clouds
from pyg_dense.tasks import Task, create_task
from pyg_dense.transforms.storage import move_to_device

_RESERVED_KEYS = {"batch", "ptr", "clouds", "num_nodes", "original", "sample_pos"}


class PackedClouds:
    """Packs every attribute that all clouds have. It checks the values once, because a captured step cannot.

    Attributes:
        per_point: The attributes with a row for each point, concatenated on the device.
        per_cloud: The attributes with one row for each cloud, likewise.
        originals: Each cloud's ``original``, or ``None``. They stay on the host.
        sample_positions: Each cloud's ``sample_pos``, or ``None``.
    """

    def __init__(self, dataset: Sequence[Data], card: ModelCard, device: torch.device) -> None:
        items, task = list(dataset), create_task(card)
        if not items:
            raise ValueError("a split of the data set is empty")
        is_per_point = _check_required_keys(items, task)
        self.clouds = Clouds.from_sizes([len(item.pos) for item in items], device)
        self.originals: list[OriginalCloud | None] = [item.get("original") for item in items]
        self.sample_positions: list[Tensor | None] = [item.get("sample_pos") for item in items]
        self.per_point: dict[str, Tensor] = {}
        self.per_cloud: dict[str, Tensor] = {}
        self._other_keys: list[str] = []  # Graphs, strings and the like, which PyG collates for each batch.
        for key in sorted(set.intersection(*(set(item.keys()) for item in items)) - _RESERVED_KEYS):
            columns = [_get_rows(item, key) for item in items]
            rows = [column for column in columns if column is not None]
            is_packable = len(rows) == len(items) and len({column.shape[1:] for column in rows}) == 1
            lengths = tuple(len(column) for column in rows)
            if is_packable and lengths == self.clouds.sizes and is_per_point.get(key, True):
                self.per_point[key] = move_to_device(torch.cat(rows), device)
            elif is_packable and set(lengths) == {1}:
                self.per_cloud[key] = move_to_device(torch.cat(rows), device)
            elif key in is_per_point:
                raise ValueError(f"'{key}' has different numbers of columns in different clouds")
            else:
                self._other_keys.append(key)
        self._items = items if self._other_keys else []
        self._check_values(task)

    def __len__(self) -> int:
        return len(self.clouds)

    def batch(self, indices: Tensor) -> Data:
        """The clouds at ``indices``, which is on the host."""
        host_indices, device = indices.tolist(), self.clouds.ptr.device
        clouds = self.clouds.resized([self.clouds.sizes[index] for index in host_indices])
        indices = indices.to(device, non_blocking=True)
        rows = clouds.rank + clouds.broadcast_to_points(self.clouds.ptr[indices])
        values = {key: value[rows] for key, value in self.per_point.items()}
        values |= {key: value[indices] for key, value in self.per_cloud.items()}
        if self._other_keys:
            items = [self._items[index] for index in host_indices]
            unused_keys = {key for item in items for key in item.keys()} - {"pos", *self._other_keys}  # noqa: SIM118
            collated = Batch.from_data_list(items, exclude_keys=list(unused_keys))
            for key in self._other_keys:
                value = collated[key]
                values[key] = move_to_device(value, device) if isinstance(value, Tensor) else value
        return Data(**values, batch=clouds.batch, clouds=clouds)

    def _check_values(self, task: Task) -> None:
        values = self.per_point | self.per_cloud
        for key in ("pos", "x", task.target_key):
            if key in self.per_point:
                self.clouds.require_finite(values[key], f"'{key}'")
        if not (task.get_target_mask(values[task.target_key]).any() or any(self.originals)):
            raise ValueError(f"no cloud of a split has a target in '{task.target_key}'")
        if task.has_labels and values["y"].max() >= task.num_outputs:
            raise ValueError(f"'y' must be below {task.num_outputs}, but reaches {values['y'].max()}")
        count = len(task.card.categories)
        if count and not 0 <= (category := values["category"]).min() <= category.max() < count:
            raise ValueError(
                f"'category' must lie in 0 to {count - 1}, but spans {category.min()} to {category.max()}"
            )


def _check_required_keys(items: list[Data], task: Task) -> dict[str, bool]:
    """The keys that every cloud needs, and whether each has a row for each point."""
    is_per_point = {"pos": True, task.target_key: task.is_per_point}
    is_per_point |= {"x": True} if items[0].x is not None else {}
    is_per_point |= {"category": False} if task.card.categories else {}
    for index, item in enumerate(items):
        for key in is_per_point:
            rows = _get_rows(item, key)
            if rows is None or len(rows) == 0 or len(rows) != (len(item.pos) if is_per_point[key] else 1):
                raise ValueError(f"cloud {index} is empty, or lacks the '{key}' that {task.name} needs")
    return is_per_point


def _get_rows(item: Data, key: str) -> Tensor | None:
    """The attribute as a tensor, or ``None`` unless PyG would collate it by concatenating its rows."""
    value = item.get(key)
    if isinstance(value, Tensor):
        is_rows = value.layout == torch.strided and item.__cat_dim__(key, value) == 0
    else:
        is_numpy = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        is_rows = is_numpy or isinstance(value, int | float)
    return torch.atleast_1d(torch.as_tensor(value)) if is_rows else None
