"""Loads the splits of a complete description."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch_geometric.data import Data

from pyg_dense.datasets import builtin, modelnet, shapenet
from pyg_dense.datasets.description import (
    CloudSource,
    DatasetDescription,
    Layout,
)
from pyg_dense.datasets.hdf5.arrays import load_release
from pyg_dense.datasets.raw_files import name_file_in_errors
from pyg_dense.datasets.scans.loader import (
    ScanLoader,
)
from pyg_dense.datasets.splits import Splits
from pyg_dense.datasets.user_clouds import UserCloudLoader
from pyg_dense.tasks import TASKS
from pyg_dense.transforms.geometry import convert_cloud_up_axis
from pyg_dense.transforms.preprocessing import Preprocessing

Loader = UserCloudLoader | ScanLoader
# The layouts that keep the papers' protocol. `UserCloudLoader` loads the others.
PROTOCOL_LOADERS: dict[Layout, Callable[[DatasetDescription, Sequence[CloudSource]], list[Data]]] = {
    "built-in": builtin.load_shapes,
    "modelnet": modelnet.load_shapes,
    "modelnet-resampled": modelnet.load_shapes,
    "shapenet": shapenet.load_shapes,
    "hdf5-release": load_release,
}


def load_described_splits(description: DatasetDescription, root: str | Path | None = None) -> Splits:
    """Exactly the files, labels and splits of ``description``. Pass ``root`` if the data have moved."""
    description = description.move_to(root)
    return load_with_loader(description, create_loader(description))


def create_loader(description: DatasetDescription) -> Loader | None:
    if description.layout in PROTOCOL_LOADERS:
        return None
    return ScanLoader(description) if description.layout == "scans" else UserCloudLoader(description)


def load_with_loader(description: DatasetDescription, loader: Loader | None) -> Splits:
    splits = description.splits
    if loader is None:
        # Loaded together, so that the cache does not depend on the validation fraction.
        training = _load_protocol(description, splits["train"] + splits["validation"])
        train, validation = training[: len(splits["train"])], training[len(splits["train"]) :]
        test = _load_protocol(description, splits["test"])
    else:
        train, validation, test = (
            loader.load(splits[name], name != "train") for name in ("train", "validation", "test")
        )
        if isinstance(loader, ScanLoader):
            return _create_splits(description, train, validation, test)
        _drop_uncommon_attributes(train + validation + test)
    task = TASKS[description.task]
    classes = {name: index for index, name in enumerate(description.categories or description.labels)}
    sources = splits["train"] + splits["validation"] + splits["test"]
    for cloud, source in zip(train + validation + test, sources, strict=True):
        if not task.is_per_point:
            if source.group not in classes:
                raise ValueError(f"the class of {description.get_path(str(source))} is not among the labels")
            cloud.y = torch.tensor([classes[source.group]])
        elif description.categories:
            cloud.category = torch.tensor([classes[str(source.group)]])
        elif task.target_key not in cloud:
            raise ValueError(f"{description.name} has no targets for {description.task}")
    return _create_splits(description, train, validation, test)


def _create_splits(description: DatasetDescription, train: list, validation: list, test: list) -> Splits:
    card, skipped = description.create_card(), description.list_skipped()
    return Splits(
        description.name, train, test, card, description.held_out, skipped, validation or None, description
    )


def _load_protocol(description: DatasetDescription, sources: list[CloudSource]) -> list[Data]:
    clouds = PROTOCOL_LOADERS[description.layout](description, sources) if sources else []
    config = Preprocessing.from_config(description.preprocessing)
    if config.input_up:
        clouds = [convert_cloud_up_axis(cloud, config.input_up, config.up) for cloud in clouds]
    with name_file_in_errors(description.name):
        return [config.add_features(cloud) for cloud in clouds]


def _drop_uncommon_attributes(clouds: list[Data]) -> None:
    """Formats may be mixed, and a ``DataLoader`` needs the same attributes in every cloud."""
    common = set.intersection(*(set(cloud.keys()) for cloud in clouds)) | {"original", "sample_pos"}
    for cloud in clouds:
        for key in set(cloud.keys()) - common:
            del cloud[key]
