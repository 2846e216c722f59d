"""ScanObjectNN's HDF5 release."""

from collections.abc import Callable
from pathlib import Path

from pyg_dense.datasets.description import DataOptions, DatasetDescription
from pyg_dense.datasets.hdf5.arrays import HDF5Clouds, normalize_clouds, read_arrays
from pyg_dense.datasets.hdf5.layout import describe_arrays
from pyg_dense.datasets.listing import Listing

DEFAULT_VARIANT = "PB_T50_RS"
VARIANTS = {
    "PB_T50_RS": "main_split/{}_objectdataset_augmentedrot_scale75.h5",
    "PB_T50_R": "main_split/{}_objectdataset_augmentedrot.h5",
    "PB_T25_R": "main_split/{}_objectdataset_augmented25rot.h5",
    "PB_T25": "main_split/{}_objectdataset_augmented25_norot.h5",
    "OBJ_BG": "main_split/{}_objectdataset.h5",
    "OBJ_ONLY": "main_split_nobg/{}_objectdataset.h5",
}
CLASSES = ["bag", "bin", "box", "cabinet", "chair", "desk", "display", "door", "shelf", "table", "bed"]
CLASSES += ["pillow", "sink", "sofa", "toilet"]


class ScanObjectNN(HDF5Clouds):
    """One variant of ScanObjectNN, in the unit ball, y up. Its authors give the files out on request."""

    def __init__(
        self,
        root: str | Path,
        train: bool = True,
        variant: str = DEFAULT_VARIANT,
        num_points: int = 1024,
        transform: Callable | None = None,
    ) -> None:
        super().__init__([_find_file(Path(root), variant, train)], num_points, transform)
        self.arrays["pos"] = normalize_clouds(self.arrays["pos"])


def describe_scanobjectnn(listing: Listing, options: DataOptions) -> DatasetDescription | None:
    root, variant = listing.root, options.variant or DEFAULT_VARIANT
    is_requested = options.published == "ScanObjectNN" and not listing.clouds and not any(root.rglob("*.h5"))
    if not (is_requested or any(path.match("*_objectdataset*.h5") for path in listing.other_files)):
        return None
    splits = {
        _find_file(root, variant, split == "train").relative_to(root).as_posix(): split
        for split in ("train", "test")
    }
    arrays = {path: read_arrays(root / path, options.num_points or 1024) for path in splits}
    for path, file_arrays in arrays.items():
        if "cloud_label" not in file_arrays or file_arrays["cloud_label"].max() >= len(CLASSES):
            raise ValueError(f"{root / path} must hold 'label' [clouds], with values below {len(CLASSES)}")
    description = describe_arrays(
        root, splits, arrays, "classification", False, True, options.num_points, CLASSES
    )
    description.name = f"ScanObjectNN {variant}" + f" ({root.name})" * root.name.startswith("split")
    description.variant, description.layout_up, description.needs_normalization = variant, "y", True
    return description


def _find_file(root: Path, variant: str, train: bool) -> Path:
    """Files with and without background have the same names, so only their directory tells them apart."""
    if variant not in VARIANTS:
        raise ValueError(f"unknown variant {variant!r}; choose from {', '.join(VARIANTS)}")
    name = Path(VARIANTS[variant].format("training" if train else "test"))
    file = next(
        (path for path in (root / name, root / "h5_files" / name, root / name.name) if path.is_file()), None
    )
    if file is None:
        raise FileNotFoundError(
            f"{root / name} is missing. Ask ScanObjectNN's authors for h5_files.zip and unpack it in {root}"
        )
    has_background = not file.absolute().parent.name.endswith("_nobg")
    if has_background == name.parent.name.endswith("_nobg"):
        raise ValueError(
            f"{root} holds objects {'with' if has_background else 'without'} background, so it is not the "
            f"variant {variant}: only OBJ_ONLY is read from a directory whose name ends in _nobg"
        )
    return file
