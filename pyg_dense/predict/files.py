"""Applies a trained model to files and directories."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from pyg_dense.config.literals import Axis
from pyg_dense.datasets.listing import list_directory, read_annotated_cloud
from pyg_dense.datasets.raw_files import name_file_in_errors
from pyg_dense.predict.cloud import get_category_index, predict
from pyg_dense.predict.model import get_card
from pyg_dense.predict.output import InputFile, OutputLocation, write_prediction
from pyg_dense.tasks import create_task


@dataclass(frozen=True)
class PredictOptions:
    """The options of ``pyg-dense predict``, and this process's position among those that share the files."""

    out: Path
    up: Axis | None = None
    category: str | None = None
    label_column: int | str | None = None
    preserved_labels: Sequence[int] = ()
    skip_existing: bool = False
    rank: int = 0
    world_size: int = 1


@dataclass
class FileResult:
    """The prediction for one file.

    Attributes:
        scores: Each class's probability, or each label's fraction of the points, in descending order.
        pos: The points to plot: those with ``values``, or for a classifier its sample.
        output: The file that was written, for a per-point task.
    """

    path: Path
    scores: dict[str, float]
    pos: Tensor
    values: Tensor | None = None
    num_points: int | None = None
    output: Path | None = None

    @property
    def label(self) -> str | None:
        return next(iter(self.scores), None)

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = {"file": str(self.path), "label": self.label}
        record |= {"scores": self.scores} if self.scores else {}
        return record | (
            {} if self.output is None else {"points": self.num_points, "output": str(self.output)}
        )


class FilePredictor:
    """Checks the arguments once, so that a mistake in them is not reported for every file.

    Attributes:
        files: This process's share of the inputs, in the order in which to give them to ``predict_file``.
    """

    def __init__(self, model: nn.Module, inputs: Sequence[InputFile], options: PredictOptions) -> None:
        self.model, self.options, self.card = model, options, get_card(model)
        self.task, self.location = create_task(self.card), None
        if options.preserved_labels and self.card.scan is None:
            raise ValueError("--preserve-label needs a model that was trained on whole scans")
        get_category_index(model, options.category)
        if self.task.is_per_point:
            suffixes = {file: self._get_output_suffix(file) for file in inputs}
            self.location = OutputLocation(options.out, suffixes, options.skip_existing)
        self.files = list(inputs[options.rank :: options.world_size])
        self._progress: tqdm | None = None

    def is_done(self, file: InputFile) -> bool:
        """Whether ``skip_existing`` applies to ``file``."""
        return self.options.skip_existing and self.location is not None and self.location.paths[file].exists()

    def create_progress_bar(self) -> AbstractContextManager[Any]:
        total, disable = sum(not self.is_done(file) for file in self.files), self.options.rank > 0 or None
        self._progress = tqdm(total=total, unit="file", leave=False, delay=2, disable=disable)
        return self._progress

    def predict_file(self, file: InputFile) -> FileResult:
        task, options = self.task, self.options
        if self._progress is not None:
            self._progress.update()
        with name_file_in_errors(file.path):
            cloud = read_annotated_cloud(file.path, options.label_column, with_labels=False)
            values, sample = predict(self.model, cloud, options.up, options.category)
        if self.location is None:
            return FileResult(file.path, self._rank_labels(values), sample)
        output = self.location.prepare_path(file)
        write_prediction(output, cloud, values, task.card)
        mask, scores = task.get_target_mask(values), {}
        if task.has_labels:
            scores = self._rank_labels(values[mask].bincount(minlength=task.num_outputs) / len(values))
        return FileResult(file.path, scores, cloud.pos[mask], values[mask], len(values), output)

    def _get_output_suffix(self, file: InputFile) -> str:
        return ".ply"

    def _rank_labels(self, scores: Tensor) -> dict[str, float]:
        return dict(sorted(zip(self.card.labels, scores.tolist(), strict=True), key=lambda pair: -pair[1]))


def list_input_files(paths: Sequence[Path]) -> list[InputFile]:
    """Each file, and the clouds below each directory, except earlier predictions and run directories."""
    files = []
    for path in paths:
        clouds = list_directory(path).clouds if path.is_dir() else [Path()]
        if not clouds:
            raise FileNotFoundError(
                f"{path} holds no point cloud or mesh files, other than earlier predictions"
            )
        files += [
            InputFile(path / cloud, cloud if cloud.name else Path(path.absolute().name)) for cloud in clouds
        ]
    return list(dict.fromkeys(files))
