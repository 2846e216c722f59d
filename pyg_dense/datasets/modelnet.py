"""ModelNet's meshes, and its resampled release of text files."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch_geometric import datasets
from torch_geometric.data import Data

from pyg_dense.datasets import raw_files
from pyg_dense.datasets.description import (
    CloudSource,
    DataOptions,
    DatasetDescription,
    SkippedFile,
    group_by_split,
)
from pyg_dense.datasets.listing import Listing, read_lines
from pyg_dense.io.formats import read_cloud
from pyg_dense.transforms import Preprocessing

CLASSES = frozenset(
    """airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser
    flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio
    range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox""".split()  # noqa: SIM905
)


class ModelNet(datasets.ModelNet):
    """PyG's ``ModelNet`` as fixed clouds: surface samples, thinned by FPS, in the unit ball, z up.

    Each item has ``pos``, ``normal`` and ``y``; ``classes`` names the labels. The cache follows the files
    and the arguments. ``pre_transform`` applies after the protocol.
    """

    def __init__(
        self,
        root: str | Path,
        name: str = "10",
        train: bool = True,
        num_points: int = 1024,
        transform: Callable | None = None,
        pre_transform: Callable | None = None,
        pre_filter: Callable | None = None,
    ) -> None:
        if name not in self.urls:
            raise ValueError(f"'name' must be '10' or '40', not {name!r}")
        self.split, self.preprocessing = "train" if train else "test", raw_files.create_protocol(num_points)
        super().__init__(str(root), name, train, transform, pre_transform, pre_filter)

    @cached_property
    def raw_dir(self) -> str:
        default, versioned = Path(self.root) / "raw", Path(self.root) / f"raw{self.name}"
        return str(default if detect_version(default) in (None, self.name) else versioned)

    @property
    def classes(self) -> list[str]:
        return list_classes(Path(self.raw_dir))

    @property
    def raw_file_names(self) -> list[str]:
        return self.classes

    @cached_property
    def processed_dir(self) -> str:
        settings = (self.classes, self.preprocessing, self.pre_transform, self.pre_filter)
        return str(
            raw_files.get_cache_dir(self.root, _list_meshes(Path(self.raw_dir), self.split), *settings)
        )

    @property
    def processed_file_names(self) -> list[str]:
        return ["clouds.pt"] * 2  # PyG looks up a split by index; here each has its own directory.

    def download(self) -> None:
        raw_files.download_archive(self.urls[self.name], Path(self.root), Path(self.raw_dir))

    def process(self) -> None:
        classes, files = self.classes, _list_meshes(Path(self.raw_dir), self.split)
        clouds = raw_files.prepare_files(files, lambda file: _prepare_shape(file, self.preprocessing))
        for cloud, file in zip(clouds, files, strict=True):
            cloud.y = torch.tensor([classes.index(file.parts[-3])])
        raw_files.save_processed(self, clouds, self.processed_paths[0])


def list_classes(raw_dir: Path) -> list[str]:
    """The directories with meshes named as ModelNet's. Another one, such as ``__MACOSX``, is not a class."""
    return [path.name for path in sorted(raw_dir.glob("*/")) if any(path.glob(f"t*/{path.name}_[0-9]*.off"))]


def detect_version(raw_dir: Path) -> str | None:
    classes = list_classes(raw_dir)
    return None if not classes else "40" if len(classes) > 10 else "10"


def is_release(classes: Collection[str]) -> bool:
    """Whether these are the classes of a whole ModelNet, and not a user's own with the same names."""
    return len(classes) >= 10 and CLASSES.issuperset(classes)


def describe_meshes(listing: Listing, options: DataOptions) -> DatasetDescription | None:
    """PyG's ``raw/``, or the unzipped archive: ModelNet's class and file names, and no other cloud."""
    root = listing.root
    for raw_dir in (root / "raw", root, root / "ModelNet40", root / "ModelNet10"):
        classes = list_classes(raw_dir)
        splits = group_by_split(
            (split, CloudSource(file.relative_to(root).as_posix(), file.parts[-3]))
            for split in ("train", "test")
            for file in _list_meshes(raw_dir, split)
        )
        if not (splits["train"] and splits["test"]):
            continue
        unused = raw_files.list_unused_shapes(listing, raw_dir, splits["train"] + splits["test"])
        is_published = raw_dir.name == "raw" or is_release(classes)
        if is_published or (CLASSES.issuperset(classes) and not unused):
            name = f"ModelNet{detect_version(raw_dir)}" if is_published else root.name
            description = DatasetDescription(name, str(root), "modelnet", "classification", splits, classes)
            description.layout_up, description.skipped = "z" if is_published else None, unused
            return description
    return None


def describe_resampled(listing: Listing, options: DataOptions) -> DatasetDescription | None:
    """The release has the lists of both versions: ``variant``, ``published`` or the model chooses one."""
    root = listing.root
    versions = [
        version for version in ("10", "40") if (root / f"modelnet{version}_shape_names.txt").is_file()
    ]
    if not versions:
        return None
    requested = (options.variant or "").lower().removeprefix("modelnet")
    if requested in ("10", "40") and requested not in versions:
        raise FileNotFoundError(f"{root / f'modelnet{requested}_shape_names.txt'} is missing")
    model_version = str(len(options.card.labels)) if options.card and options.is_evaluation else None
    preferences = (requested, str(options.published)[-2:], model_version, versions[-1])
    version = next(version for version in preferences if version in versions)
    pairs, skipped = [], []
    for split in ("train", "test"):
        for shape in read_lines(root / f"modelnet{version}_{split}.txt"):
            class_name = shape.rpartition("_")[0]
            if (root / (path := f"{class_name}/{shape}.txt")).is_file():
                pairs.append((split, CloudSource(path, class_name)))
            else:
                skipped.append(SkippedFile(path, "it is in a split list, but missing"))
    return DatasetDescription(
        root.name,
        str(root),
        "modelnet-resampled",
        "classification",
        group_by_split(pairs),
        read_lines(root / f"modelnet{version}_shape_names.txt"),
        layout_up="y",
        variant=f"ModelNet{version}",
        skipped=skipped,
    )


def load_shapes(description: DatasetDescription, sources: Sequence[CloudSource]) -> list[Data]:
    return raw_files.load_cached(description, sources, _prepare_shape)


def _list_meshes(raw_dir: Path, split: str) -> list[Path]:
    classes = list_classes(raw_dir)
    return [file for name in classes for file in sorted((raw_dir / name).glob(f"{split}/{name}_*.off"))]


def _prepare_shape(file: Path, preprocessing: Preprocessing) -> Data:
    cloud = preprocessing(read_cloud(file))
    return Data(pos=cloud.pos, normal=cloud.get("normal"))
