"""ShapeNet Part's text releases, and users' own shapes in their layout."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from torch_geometric import datasets
from torch_geometric.data import Data

from pyg_dense.datasets import raw_files
from pyg_dense.datasets.description import CloudSource, DataOptions, DatasetDescription, group_by_split
from pyg_dense.datasets.listing import Listing, read_annotated_cloud, read_lines
from pyg_dense.transforms import Preprocessing

CATEGORIES: dict[str, list[int]] = datasets.ShapeNet.seg_classes
PART_NAMES = [f"{name} {index}" for name, parts in CATEGORIES.items() for index in range(len(parts))]
SPLIT_LISTS = "train_test_split"

_CATEGORY_FILE = "synsetoffset2category.txt"
_SPLITS = {"train": ["train"], "val": ["val"], "test": ["test"], "trainval": ["train", "val"]}
_SYNSET_NAMES = {synset: name for name, synset in datasets.ShapeNet.category_ids.items()}


class ShapeNet(datasets.ShapeNet):
    """PyG's ``ShapeNet`` as fixed clouds: thinned by FPS, in the unit ball, y up.

    Each item has ``pos``, ``y`` (0 to 49), ``category`` (0 to 15, also for a subset of ``categories``) and,
    if the release has them, ``normal``. It also reads the release of ``.pts`` and ``.seg`` files, and a
    ``root`` that is the unpacked archive itself. The cache follows the files and the arguments.
    """

    def __init__(
        self,
        root: str | Path,
        categories: str | list[str] | None = None,
        split: str = "trainval",
        num_points: int = 2048,
        transform: Callable | None = None,
        pre_transform: Callable | None = None,
        pre_filter: Callable | None = None,
    ) -> None:
        if split not in _SPLITS:
            raise ValueError(f"'split' must be one of {', '.join(_SPLITS)}, not {split!r}")
        for name in [categories] if isinstance(categories, str) else categories or []:
            if name not in CATEGORIES:
                raise ValueError(f"unknown category {name!r}; choose from {', '.join(CATEGORIES)}")
        self.split, self.preprocessing = split, raw_files.create_protocol(num_points)
        self.preprocessing.up = "y"
        super().__init__(str(root), categories, False, split, transform, pre_transform, pre_filter)

    @cached_property
    def raw_dir(self) -> str:
        return self.root if (Path(self.root) / SPLIT_LISTS).is_dir() else str(Path(self.root) / "raw")

    @property
    def raw_file_names(self) -> list[str]:
        return [SPLIT_LISTS]

    @cached_property
    def processed_dir(self) -> str:
        settings = (self.preprocessing, self.pre_transform, self.pre_filter)
        return str(raw_files.get_cache_dir(self.root, self._list_shapes(), *settings))

    @property
    def processed_file_names(self) -> list[str]:
        return ["clouds.pt"] * 4  # PyG looks up a split by index; here each has its own directory.

    def download(self) -> None:
        raw_files.download_archive(self.url, Path(self.root), Path(self.raw_dir))

    def process(self) -> None:
        clouds = raw_files.prepare_files(
            self._list_shapes(), lambda file: _prepare_shape(file, self.preprocessing)
        )
        raw_files.save_processed(self, clouds, self.processed_paths[0])

    def _list_shapes(self) -> list[Path]:
        files = (
            file for split in _SPLITS[self.split] for file in _read_split_list(Path(self.raw_dir), split)
        )
        return [file for file in files if _SYNSET_NAMES.get(_get_synset(file)) in self.categories]


def describe_shapenet(listing: Listing, options: DataOptions) -> DatasetDescription | None:
    """The release if every shape has ShapeNet's categories and parts; else a user's own files."""
    root = listing.root
    raw_dir = next((path for path in (root, root / "raw") if _has_layout(path)), None)
    if raw_dir is None:
        return None
    shapes = _list_shapes_by_split(listing, raw_dir)
    first_shapes = {_get_synset(file): file for file in reversed(shapes)}
    if first_shapes and all(map(_has_shapenet_parts, first_shapes.values())):
        description = describe_release(root, shapes)
    else:
        lines = read_lines(raw_dir / _CATEGORY_FILE) if (raw_dir / _CATEGORY_FILE).is_file() else []
        names = _SYNSET_NAMES | {line.split()[-1]: line.rsplit(None, 1)[0] for line in lines}
        has_categories = len(first_shapes) > 1 or bool(options.card and options.card.categories)
        names = {synset: names.get(synset, synset) for synset in first_shapes} if has_categories else {}
        splits = group_by_split(
            (split, CloudSource(file.relative_to(root).as_posix(), names.get(_get_synset(file))))
            for file, split in shapes.items()
        )
        description = DatasetDescription(
            root.name, str(root), "files", options.task or "segmentation", splits
        )
        description.layout_up = None if options.is_evaluation else "y"
        is_last_column = options.label_column is None and all(file.suffix == ".txt" for file in shapes)
        description.label_column = -1 if is_last_column else options.label_column
    description.skipped = listing.skipped + raw_files.list_unused_shapes(
        listing, raw_dir, description.get_sources()
    )
    return description


def describe_release(root: Path, shapes: dict[Path, str]) -> DatasetDescription:
    """The papers' protocol trains on the validation split too."""
    splits = group_by_split(
        (
            "test" if split == "test" else "train",
            CloudSource(file.relative_to(root).as_posix(), _SYNSET_NAMES[_get_synset(file)]),
        )
        for file, split in shapes.items()
        if _get_synset(file) in _SYNSET_NAMES
    )
    return DatasetDescription(
        "ShapeNet", str(root), "shapenet", "segmentation", splits, PART_NAMES, CATEGORIES, layout_up="y"
    )


def read_split_lists(raw_dir: Path) -> dict[Path, str]:
    """Each listed shape's split. A shape in several lists belongs to the last."""
    lists = {"train": "train", "val": "validation", "test": "test"}
    return {file: split for name, split in lists.items() for file in _read_split_list(raw_dir, name)}


def load_shapes(description: DatasetDescription, sources: Sequence[CloudSource]) -> list[Data]:
    return raw_files.load_cached(description, sources, _prepare_shape)


def _has_layout(raw_dir: Path) -> bool:
    return (
        (raw_dir / SPLIT_LISTS).is_dir()
        or (raw_dir / _CATEGORY_FILE).is_file()
        or any((raw_dir / synset / "points_label").is_dir() for synset in _SYNSET_NAMES)
    )


def _list_shapes_by_split(listing: Listing, raw_dir: Path) -> dict[Path, str]:
    files = (listing.root / path for path in listing.clouds)
    return read_split_lists(raw_dir) or {file: "train" for file in files if raw_dir in file.parent.parents}


def _read_split_list(raw_dir: Path, split: str) -> list[Path]:
    list_file, files = raw_dir / SPLIT_LISTS / f"shuffled_{split}_file_list.json", []
    try:
        for entry in json.loads(list_file.read_bytes()) if list_file.exists() else []:
            synset, shape = entry.split("/")[-2:]
            points = raw_dir / synset / "points" / f"{shape}.pts"
            files.append(points if points.exists() else raw_dir / synset / f"{shape}.txt")
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{list_file} is not a JSON list of '<synset>/<shape>' entries") from error
    return files


def _get_synset(file: Path) -> str:
    return file.parts[-3] if file.parent.name == "points" else file.parent.name


def _has_shapenet_parts(file: Path) -> bool:
    try:
        _read_shape(file)
    except (KeyError, ValueError):
        return False
    return True


def _read_shape(file: Path) -> Data:
    category = _SYNSET_NAMES[_get_synset(file)]
    parts = CATEGORIES[category]
    cloud = read_annotated_cloud(file, None if file.suffix == ".pts" else -1)
    if cloud.y is not None and file.suffix == ".pts":  # This release counts each category's parts from 1.
        cloud.y = cloud.y - 1 + parts[0]
    if cloud.y is None or not parts[0] <= cloud.y.min() <= cloud.y.max() <= parts[-1]:
        raise ValueError(f"its labels are missing, or are not ShapeNet's {len(parts)} parts of {category}")
    cloud.category = list(CATEGORIES).index(category)
    return cloud


def _prepare_shape(file: Path, preprocessing: Preprocessing) -> Data:
    cloud = preprocessing(_read_shape(file))
    return Data(pos=cloud.pos, y=cloud.y, normal=cloud.get("normal"), category=cloud.category)
