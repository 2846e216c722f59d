"""Downloading, reading and caching for the published data sets that have one file for each shape."""

import contextlib
import hashlib
import http.client
import io
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch_geometric.data import Data, InMemoryDataset, download_url, extract_zip
from tqdm import tqdm

from pyg_dense.datasets.description import CloudSource, DatasetDescription, SkippedFile
from pyg_dense.datasets.listing import CACHE_PREFIX, Listing, list_cloud_files
from pyg_dense.io.atomic import write_atomically
from pyg_dense.io.formats import CloudFileError
from pyg_dense.ops.backend import set_backend
from pyg_dense.transforms import Preprocessing

Item = TypeVar("Item")

_CACHE_VERSION = 2


def download_archive(url: str, root: Path, raw_dir: Path) -> None:
    """Atomically unpacks the archive at ``url``, or its copy in ``root``, as ``raw_dir``."""
    archive = root / url.rpartition("/")[2]
    if raw_dir.is_dir() and any(raw_dir.iterdir()):
        raise FileExistsError(f"{raw_dir} holds other files; use a new directory for {archive.name}")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, prefix=".download-") as staging:
        try:
            extract_zip(str(archive) if archive.is_file() else download_url(url, staging), staging)
            (Path(staging) / archive.stem).replace(raw_dir)
        except (OSError, EOFError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
            failure = (
                f"{archive} is incomplete or damaged" if archive.is_file() else f"could not download {url}"
            )
            raise OSError(
                f"{failure} ({error}). Put a whole {archive.name} in {root} and run again"
            ) from error


def create_protocol(num_points: int) -> Preprocessing:
    """The papers' preprocessing. Their shapes have no outliers, so no point is removed."""
    return Preprocessing(num_points, remove_outliers=False)


def get_cache_dir(root: str | Path, shapes: Iterable[Path], *settings: object) -> Path:
    """A directory for processed data whose name changes with any file or setting."""
    files = (file for shape in shapes for file in list_cloud_files(shape))
    stamps = [(str(file.relative_to(root)), (s := file.stat()).st_size, s.st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((_CACHE_VERSION, settings, stamps)).encode()).hexdigest()[:16]
    return Path(root) / "processed" / f"{CACHE_PREFIX}{key}"


def show_progress(items: Sequence[Item]) -> Iterable[Item]:
    return tqdm(items, "Reading", unit="cloud", leave=False, delay=1, disable=None)


@contextlib.contextmanager
def name_file_in_errors(name: object) -> Iterator[None]:
    try:
        yield
    except CloudFileError:
        raise
    except ValueError as error:
        raise CloudFileError(f"{name}: {error}") from error


def prepare_files(files: Sequence[Path], prepare: Callable[[Path], Data]) -> list[Data]:
    clouds = []
    with set_backend("auto"):  # On the CPU, whichever backend trains, so that the data never depend on it.
        for file in show_progress(files):
            with name_file_in_errors(file):
                clouds.append(prepare(file))
    return clouds


def load_cached(
    description: DatasetDescription,
    sources: Sequence[CloudSource],
    prepare: Callable[[Path, Preprocessing], Data],
) -> list[Data]:
    """``prepare`` on each source, cached in the data set's directory if that is writable."""
    files = sorted({description.get_path(source.path) for source in sources})
    preprocessing = create_protocol(description.preprocessing.num_points)
    preprocessing.sampler = description.preprocessing.sampler
    cache = get_cache_dir(description.get_path(), files, description.layout, preprocessing) / "clouds.pt"
    try:
        clouds = torch.load(cache, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        clouds = [
            cloud.to_dict() for cloud in prepare_files(files, lambda file: prepare(file, preprocessing))
        ]
        torch.save(clouds, buffer := io.BytesIO())
        with contextlib.suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cache, buffer.getvalue())
    by_file = dict(zip(files, clouds, strict=True))
    return [Data(**by_file[description.get_path(source.path)]) for source in sources]


def save_processed(dataset: InMemoryDataset, clouds: list[Data], path: str) -> None:
    """Applies the data set's ``pre_filter`` and ``pre_transform``, and caches the result atomically."""
    pre_filter: Any = dataset.pre_filter
    clouds = [cloud for cloud in clouds if pre_filter is None or pre_filter(cloud)]
    if not clouds:
        raise ValueError(f"{dataset.raw_dir} holds no shapes for this split")
    if dataset.pre_transform is not None:
        clouds = [dataset.pre_transform(cloud) for cloud in clouds]
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as staging:
        dataset.save(clouds, f"{staging}/data.pt")
        Path(staging, "data.pt").replace(path)


def list_unused_shapes(listing: Listing, raw_dir: Path, sources: Iterable[CloudSource]) -> list[SkippedFile]:
    """The clouds in the subdirectories of a release that belong to none of its splits."""
    used, prefix = {source.path for source in sources}, raw_dir.relative_to(listing.root)
    return [
        SkippedFile(path.as_posix(), "it is in none of the release's splits")
        for path in listing.clouds
        if prefix in path.parent.parents and path.as_posix() not in used
    ]
