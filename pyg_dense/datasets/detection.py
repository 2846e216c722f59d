"""Detects the layout of the data set in a directory, and loads it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pyg_dense.config.features import sort_features
from pyg_dense.config.labels import LabelMapping
from pyg_dense.config.literals import Axis, Published, TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import parse_label_column
from pyg_dense.datasets import builtin, directories, modelnet, scanobjectnn, shapenet
from pyg_dense.datasets.completion import complete_and_load
from pyg_dense.datasets.description import (
    DataOptions,
    DatasetDescription,
)
from pyg_dense.datasets.hdf5.layout import describe_hdf5
from pyg_dense.datasets.listing import list_directory
from pyg_dense.datasets.raw_files import download_archive
from pyg_dense.datasets.scans.loader import (
    describe_synthetic_scans,
    detect_scans,
    resolve_scan_option,
)
from pyg_dense.datasets.splits import Splits
from pyg_dense.tasks import TASKS

# Each returns None unless the directory has its layout.
_DETECTORS = (
    shapenet.describe_shapenet,
    scanobjectnn.describe_scanobjectnn,
    modelnet.describe_meshes,
    modelnet.describe_resampled,
    describe_hdf5,
)
_URLS = {f"ModelNet{version}": url for version, url in modelnet.ModelNet.urls.items()}
_URLS |= {"ShapeNet": shapenet.ShapeNet.url}


def load_splits(
    path: str | Path | None,
    task: TaskName | None = None,
    num_points: int | None = None,
    published: Published | None = None,
    variant: str | None = None,
    label_column: int | str | None = None,
    *,
    up: Axis | None = None,
    initial_card: ModelCard | None = None,
    validation_fraction: float = 0.0,
    exclude: Sequence[str | Path] = (),
    scans: bool | None = None,
    features: Sequence[str] | None = None,
    ignore_labels: Sequence[int] = (),
    merge_labels: Sequence[str] = (),
    voxel_size: float | None = None,
    crop_size: int | None = None,
    feature_dropout: float | None = None,
) -> Splits:
    """The data set at ``path``, in any layout of docs/data.md, or with ``None`` the built-in shapes.

    Args:
        task: By default, what the files hold targets for.
        num_points: By default, the papers' number for the task.
        published: The data set to download into a new or empty directory.
        variant: Of ScanObjectNN, or ``"ModelNet10"`` for the resampled ModelNet.
        label_column: The name or index of the label column in a user's own files.
        up: The files' up axis. By default the layout's, else that of ``initial_card``, else z.
        initial_card: The card of a model to fine-tune. The clouds are rotated to its up axis.
        validation_fraction: The part of the training split that chooses the epoch, unless the data have one.
        exclude: Directories below ``path`` that are not data.
        scans: Whether the files are whole scans. By default, what the other arguments or the files suggest.
        features: The inputs beside the positions. By default those of ``initial_card``, else none for
            objects, and for scans the height and the attributes that all files have.
        ignore_labels, merge_labels: Codes, and strings such as ``"3,4,5=5"``, for a user's point labels.
        voxel_size, crop_size, feature_dropout: See ``ScanConfig``. The sizes are by default derived.
    """
    options = DataOptions(
        task,
        num_points,
        published,
        variant,
        label_column,
        up,
        initial_card,
        validation_fraction,
        exclude,
        scans=scans,
        features=None if features is None else sort_features(features),
        label_mapping=LabelMapping.parse(ignore_labels, merge_labels),
        voxel_size=voxel_size,
        crop_size=crop_size,
        feature_dropout=feature_dropout,
    )
    return complete_and_load(detect_layout(path, options), options)


def detect_layout(path: str | Path | None, options: DataOptions) -> DatasetDescription:
    """A draft: what is known before every cloud is read, with the splits that the data themselves have."""
    if options.task is not None and options.task not in TASKS:
        raise ValueError(f"'task' must be one of {', '.join(TASKS)}, not {options.task!r}")
    if scans := resolve_scan_option(options):
        options = replace(options, task="segmentation")
    if path is None:
        return (
            describe_synthetic_scans() if scans else builtin.describe_shapes(options.task or "classification")
        )
    root = Path(path).expanduser().resolve()
    if root.is_file():
        raise ValueError(f"{path} is a file; give the directory that holds the data set")
    if isinstance(options.label_column, str):
        options = replace(options, label_column=parse_label_column(options.label_column))
    listing = list_directory(root, options.exclude)
    if not (listing.clouds or listing.skipped or any(file.suffix != ".zip" for file in listing.other_files)):
        if options.published is None:
            raise FileNotFoundError(f"there are no files in {path}")
        if options.published in _URLS:
            download_archive(_URLS[options.published], root, root / "raw")
            listing = list_directory(root, options.exclude)
    drafts = (describe(listing, options) for describe in _DETECTORS)
    draft = next(filter(None, drafts), None) or directories.describe_files(listing, options)
    is_variant_requested = options.variant not in (None, scanobjectnn.DEFAULT_VARIANT, draft.name)
    if is_variant_requested and draft.variant is None and not options.is_evaluation:
        raise ValueError(f"--variant {options.variant} was given, but {root} has no variants to choose from")
    if scans and draft.layout != "files":
        raise ValueError(
            f"{draft.name} has the layout '{draft.layout}', which holds objects and not whole scans"
        )
    if scans or (scans is None and detect_scans(draft, options)):
        draft.layout = "scans"
    return draft
