"""Labels every point of whole scans, in memory that does not grow with a scan's area."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from tqdm import tqdm

from pyg_dense.config.model_card import ModelCard
from pyg_dense.datasets.scans.files import ScanFile, group_adjacent_files
from pyg_dense.datasets.scans.mosaic import BlockIndex, Mosaic, get_field
from pyg_dense.datasets.scans.spool import RecordStore, convert_from_voxels
from pyg_dense.io.formats import CloudFileError
from pyg_dense.nn import knn_interpolate
from pyg_dense.nn.evaluation_mode import set_evaluation_mode
from pyg_dense.ops.backend import set_backend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.predict.model import get_main_output
from pyg_dense.predict.scan_blocks import compute_block_probabilities

_RESULT_DTYPE = np.dtype([("y", "i8"), ("row", "i4"), ("label", "i2"), ("confidence", "f2")])
_PREVIEW_POINTS = 100_000


class Preview(NamedTuple):
    """Some points of a scan, to plot: with z up, the predicted index, and the code in the file."""

    pos: Tensor
    label: Tensor
    y: Tensor


@dataclass
class ScanResult:
    """The prediction for the points of a file that are finite and not withheld, in no particular order."""

    store: RecordStore = field(default_factory=lambda: RecordStore(_RESULT_DTYPE))
    previews: list[Preview] = field(default_factory=list)

    def read_records(self) -> Iterator[np.ndarray]:
        """Batches with the fields ``row``, ``label``, ``confidence``, and ``y``: the code in the file."""
        return self.store.read(list(self.store.segments))

    def get_preview(self) -> Preview:
        empty = Preview(torch.zeros(0, 3).double(), torch.zeros(0).long(), torch.zeros(0).long())
        return Preview(*map(torch.cat, zip(empty, *self.previews, strict=True)))


class ScanPredictor:
    """Predicts ``files``, each with its neighbors among them as context.

    Attributes:
        files: This process's share of the files, in the order in which to give them to ``predict_file``.
    """

    def __init__(
        self,
        model: nn.Module,
        card: ModelCard,
        files: Sequence[ScanFile],
        votes: int = 1,
        forward: Callable[[Data], Tensor] | None = None,
        with_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if card.scan is None:
            raise ValueError("'card.scan' is not set: the model was not trained on whole scans")
        self.model, self.card, self.config, self.votes = model, card, card.scan, votes
        self._forward = forward or (lambda batch: get_main_output(model(batch)))
        self._layout = Clouds.from_sizes([card.scan.crop_size], next(model.parameters()).device)
        self._errors: dict[ScanFile, CloudFileError] = {}
        for file in files:
            try:
                file.footprint  # noqa: B018
            except CloudFileError as error:
                self._errors[file] = error
        self._mosaics: dict[ScanFile, Mosaic] = {}
        for adjacent in group_adjacent_files([file for file in files if file not in self._errors]):
            mosaic = Mosaic(adjacent, card.scan, card.preprocessing.features, with_labels)
            self._mosaics |= dict.fromkeys(adjacent, mosaic)
        # Contiguous shares of about equal size, since a process reads the neighbors of its files too.
        sizes = np.array([file.header.num_points for file in self._mosaics], float)
        ranks = ((sizes.cumsum() - sizes / 2) / max(sizes.sum(), 1) * world_size).astype(int)
        self.files = list(self._errors) if rank == 0 else []
        self.files += [file for file, owner in zip(self._mosaics, ranks, strict=True) if owner == rank]
        self._results = {file: ScanResult() for file in self.files if file not in self._errors}
        self._progress: tqdm | None = None

    def skip_file(self, file: ScanFile) -> None:
        """Excludes ``file`` from the prediction. It remains the context of its neighbors."""
        self._results.pop(file, None)

    def create_progress_bar(self, title: str, is_enabled: bool = True) -> tqdm:
        """A bar that counts the points as they are predicted. It is drawn only on a terminal."""
        total = sum(file.header.num_points for file in self._results)
        disable = None if is_enabled else True
        self._progress = tqdm(None, title, total, False, unit=" points", unit_scale=True, disable=disable)
        return self._progress

    @torch.no_grad()
    def predict_file(self, file: ScanFile) -> ScanResult:
        if file in self._errors:
            raise self._errors[file]
        mosaic, result = self._mosaics[file], self._results[file]
        try:
            with set_evaluation_mode(self.model):
                for index in mosaic.list_blocks(file):
                    if index not in result.store.segments:
                        self._predict_block(mosaic, index)
        finally:
            del self._results[file]
            mosaic.release_spools([other for other in mosaic.files if other in self._results])
        return result

    def _predict_block(self, mosaic: Mosaic, index: BlockIndex) -> None:
        """Adds the block's points to the result of every file that has some."""
        block = mosaic.load_block(index)
        probabilities = compute_block_probabilities(self._forward, block, self.card, self._layout, self.votes)
        is_covered = probabilities.any(1)
        probabilities, voxel_pos = probabilities[is_covered], block.pos[is_covered]
        for file, spool in mosaic.open_spools(index).items():
            result = self._results.get(file)
            if result is None or index in result.store.segments:
                continue
            for points in spool.read(mosaic.list_tiles(index)):
                pos, records = get_field(points, "pos"), np.empty(len(points), _RESULT_DTYPE)
                with set_backend("auto"):  # On the CPU, whichever backend the model uses.
                    scores = knn_interpolate(probabilities, voxel_pos, (pos - block.origin).float())
                confidence, label = scores.max(1)
                records["y"], records["row"] = points["y"], points["row"]
                records["label"], records["confidence"] = label.numpy(), confidence.clamp(max=1).numpy()
                result.store.append(index, records)
                shown = get_field(points, "row") % (file.header.num_points // _PREVIEW_POINTS + 1) == 0
                shown_pos = convert_from_voxels(pos[shown], self.config)
                result.previews.append(Preview(shown_pos, label[shown], get_field(points, "y")[shown]))
                if self._progress is not None:
                    self._progress.update(len(points))
