"""The files of a run, and the lock that lets one process write them."""

import csv
import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import filelock
import torch
from matplotlib.figure import Figure

from pyg_dense.config.options import SETTING_TYPES
from pyg_dense.io.atomic import PARTIAL_PATTERN, replace_files, write_atomically
from pyg_dense.io.model_file import MODEL_FILE, find_non_finite
from pyg_dense.train.recipes import Recipe

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
DATASET_FILE = "dataset.json"
CHECKPOINT_FILE = "checkpoint.pt"
METRICS_FILE = "metrics.json"
LOG_FILE = "log.csv"
LOCK_FILE = ".lock"
PICTURE_FILES = ("history.png", "confusion.png", "samples.png", "curves.png", "dilations.png")

_TRAINED_FILES = (CHECKPOINT_FILE, MODEL_FILE, METRICS_FILE, LOG_FILE)


@dataclass(frozen=True)
class RunRecord:
    """How a run was started. Format 1 stored only ``settings``, so its other fields are ``None``.

    Attributes:
        settings: The options of ``SETTING_TYPES``, as they were given.
        recipe: The recipe with every option and default applied.
        precision: ``"32"`` or ``"bf16"``.
        labels: The name of each output.
        dataset: The data set's description as a dictionary; ``None`` also for a user's own ``Splits``.
    """

    settings: dict[str, Any]
    recipe: Recipe | None = None
    precision: str | None = None
    labels: list[str] | None = None
    dataset: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION


def read_run_record(path: str | Path) -> RunRecord | None:
    """The record of the run directory at ``path``, or ``None`` if there is no ``run.json`` in it."""
    return RunDirectory(Path(path)).read_record() if Path(path, RECORD_FILE).is_file() else None


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: filelock.BaseFileLock | None = None

    @staticmethod
    def find_latest(stem: str) -> "RunDirectory":
        """Of ``runs/<stem>``, ``runs/<stem>-2``, …, the run with the highest number, or else the first."""
        suffixes = (path.name.removeprefix(f"{stem}-") for path in Path("runs").glob("*"))
        numbers = sorted((int(suffix) for suffix in suffixes if suffix.isdecimal()), reverse=True)
        directories = (_get_numbered(stem, number) for number in numbers)
        return next((directory for directory in directories if directory.holds_run()), _get_numbered(stem, 1))

    @staticmethod
    def lock_unused(stem: str) -> "RunDirectory":
        """The first of ``runs/<stem>``, ``runs/<stem>-2``, … that holds no run and can be locked."""
        for number in count(1):
            directory = _get_numbered(stem, number)
            if not directory.holds_run() and directory._try_lock():
                if not directory.holds_run():
                    break
                directory.unlock()
        return directory

    def holds_run(self) -> bool:
        names = (RECORD_FILE, DATASET_FILE, *_TRAINED_FILES, *PICTURE_FILES)
        return any((self.path / name).exists() for name in names)

    def lock(self) -> None:
        """Creates and locks the directory. The operating system unlocks it if the process is killed."""
        if self._lock is None and not self._try_lock():
            raise FileExistsError(
                f"{self.path} is in use by another run: wait for it, or choose another --out"
            )

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def read_record(self) -> RunRecord:
        content = self._read_json(RECORD_FILE)
        version = _check_version(content, self.path / RECORD_FILE)
        dataset = self._read_json(DATASET_FILE) if content.get("has_dataset") else None
        try:
            settings = content["settings"]
            for name, value in settings.items():
                _require_type(name, value, SETTING_TYPES.get(name, object))
            if version == 1:
                return RunRecord(settings | {"votes": self._read_format1_votes()}, format_version=1)
            recipe = Recipe(
                **content["recipe"] | {"augmentations": tuple(content["recipe"]["augmentations"])}
            )
            for name, annotation in get_type_hints(Recipe).items():
                _require_type(name, getattr(recipe, name), annotation)
            _require_type("precision", content["precision"], Literal["32", "bf16"])
            return RunRecord(settings, recipe, content["precision"], content["labels"], dataset)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{self.path / RECORD_FILE} is damaged ({error!r})") from error

    def require_resumable(self) -> None:
        if not self.holds_run():
            raise FileNotFoundError(f"there is no run to resume in {self.path}")
        trained_files = [name for name in _TRAINED_FILES if (self.path / name).exists()]
        if trained_files and CHECKPOINT_FILE not in trained_files:
            raise FileNotFoundError(
                f"{self.path / CHECKPOINT_FILE} is missing, so the run cannot be resumed; "
                "to train its model further, pass it as --init with another --out"
            )

    def read_checkpoint(self) -> dict[str, Any] | None:
        """``None`` if the run stopped in its first epoch."""
        path = self.path / CHECKPOINT_FILE
        if not path.exists():
            return None
        payload = io.BytesIO(path.read_bytes())
        try:
            # A checkpoint is a zip archive with a CRC-32 for each member, which torch.load does not verify.
            if (member := zipfile.ZipFile(payload).testzip()) is not None:
                raise zipfile.BadZipFile(f"'{member}' does not match its checksum")
            payload.seek(0)
            checkpoint = torch.load(payload, map_location="cpu", weights_only=True)
            if key := find_non_finite(checkpoint["model"]):
                raise ValueError(f"'{key}' is not finite")
        except (
            zipfile.BadZipFile,
            zlib.error,
            pickle.UnpicklingError,
            EOFError,
            KeyError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{path} is damaged, so the run cannot be resumed: {str(error)[:200]}"
            ) from error
        _check_version(checkpoint, path)
        return checkpoint

    def write_files(self, payloads: Mapping[str, bytes | None]) -> None:
        """Writes, or for ``None`` deletes, all of the files. If any cannot be written, none changes."""
        replace_files({self.path / name: payload for name, payload in payloads.items()})

    def write_picture(self, name: str, figure: Figure) -> None:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        write_atomically(self.path / name, buffer.getvalue())

    def _try_lock(self) -> bool:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            return False
        self._lock = lock
        for partial_file in self.path.glob(PARTIAL_PATTERN):
            partial_file.unlink()
        return True

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise ValueError(f"{self.path / name} is missing or damaged") from error
        if not isinstance(content, dict):
            raise ValueError(f"{self.path / name} is damaged: it holds no JSON object")
        return content

    def _read_format1_votes(self) -> int:
        """Format 1 recorded the votes only with the results."""
        try:
            return int(self._read_json(METRICS_FILE).get("votes", 1))
        except ValueError:
            return 1


def serialize_record(record: RunRecord) -> dict[str, bytes | None]:
    """The files of ``record`` by name. The description lists every data file, so it has its own."""
    content = asdict(record)
    dataset = content.pop("dataset")
    return {
        DATASET_FILE: dataset and serialize_json(dataset),
        RECORD_FILE: serialize_json(
            {"format_version": FORMAT_VERSION, "has_dataset": bool(dataset)} | content
        ),
    }


def serialize_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def serialize_checkpoint(state: dict[str, Any]) -> bytes:
    buffer, had_checksums = io.BytesIO(), torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    finally:
        torch.serialization.set_crc32_options(had_checksums)
    return buffer.getvalue()


def serialize_log(rows: list[dict[str, float]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _get_numbered(stem: str, number: int) -> RunDirectory:
    return RunDirectory(Path("runs") / (stem if number == 1 else f"{stem}-{number}"))


def _require_type(name: str, value: Any, annotation: Any) -> None:
    if get_origin(annotation) is Literal:
        is_valid = value in get_args(annotation)
    else:  # An int is a valid float.
        expected = tuple if get_origin(annotation) is tuple else annotation
        is_valid = isinstance(value, expected) or (isinstance(value, int) and isinstance(0.0, expected))
    if not is_valid:
        raise TypeError(f"'{name}' is {value!r}")


def _check_version(content: dict[str, Any], path: Path) -> int:
    if not isinstance(version := content.get("format_version"), int) or version < 1:
        raise ValueError(f"{path} is damaged: it has no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}: upgrade pyg_dense, which reads up to {FORMAT_VERSION}"
        )
    return version
