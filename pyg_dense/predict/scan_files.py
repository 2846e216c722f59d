"""Applies a scan model to files, and writes a labelled copy of each."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pyg_dense.datasets.scans.files import ScanFile
from pyg_dense.io.formats.las import LAS_SUFFIXES
from pyg_dense.io.formats.las_copy import PREDICTED_LABEL, write_las_copy
from pyg_dense.predict.files import FilePredictor, FileResult, InputFile, PredictOptions
from pyg_dense.predict.model import get_card
from pyg_dense.predict.output import get_label_codes, write_prediction
from pyg_dense.predict.scan import ScanPredictor


class ScanFilePredictor(FilePredictor):
    """Treats adjacent inputs as one scan. A LAS or LAZ input gives a copy in its own format."""

    def __init__(self, model: nn.Module, inputs: Sequence[InputFile], options: PredictOptions) -> None:
        card = get_card(model)
        self._scans = {
            file: ScanFile.from_card(file.path, card, options.label_column, options.up) for file in inputs
        }
        super().__init__(model, inputs, options)
        self._predictor = ScanPredictor(
            model,
            card,
            list(self._scans.values()),
            with_labels=bool(options.preserved_labels),
            rank=options.rank,
            world_size=options.world_size,
        )
        input_files = {scan: file for file, scan in self._scans.items()}
        self.files = [input_files[scan] for scan in self._predictor.files]
        for file in filter(self.is_done, self.files):
            self._predictor.skip_file(self._scans[file])
        codes = get_label_codes(card)[:-1].tolist()
        self._codes = codes + sorted(set(options.preserved_labels) - set(codes))
        self.card = replace(card, labels=card.labels + [str(code) for code in self._codes[len(codes) :]])

    def create_progress_bar(self) -> AbstractContextManager[Any]:
        return self._predictor.create_progress_bar("Labelling", self.options.rank == 0)

    def predict_file(self, file: InputFile) -> FileResult:
        assert self.location is not None
        scan, result = self._scans[file], self._predictor.predict_file(self._scans[file])
        num_points, counts = scan.header.num_points, np.zeros(len(self._codes))
        labels, confidence = np.full(num_points, -1, np.int16), np.zeros(num_points, np.float16)
        for records in result.read_records():
            is_preserved = self._restore_labels(records["label"], records["y"])
            labels[records["row"]] = records["label"]
            confidence[records["row"]] = np.where(is_preserved, 1, records["confidence"])
            counts += np.bincount(records["label"], minlength=len(counts))
        output = self.location.prepare_path(file)
        if output.suffix.lower() not in LAS_SUFFIXES:
            cloud = scan.read_cloud(with_labels=False)
            write_prediction(output, cloud, torch.from_numpy(labels).long(), self.card)
        elif large_codes := write_las_copy(scan.path, output, self._codes, labels, confidence):
            print(
                f"{output}: its point format has no class {', '.join(map(str, large_codes))}, so those "
                f"points have the class 1. The extra dimension '{PREDICTED_LABEL}' has every point's label.",
                file=sys.stderr,
            )
        preview = result.get_preview()
        self._restore_labels(preview.label.numpy(), preview.y.numpy())
        scores = self._rank_labels(torch.from_numpy(counts / num_points))
        return FileResult(file.path, scores, preview.pos, preview.label, num_points, output)

    def _get_output_suffix(self, file: InputFile) -> str:
        return Path(file.path).suffix.lower() if self._scans[file].is_las else ".ply"

    def _restore_labels(self, labels: np.ndarray, input_codes: np.ndarray) -> np.ndarray:
        """Sets ``labels`` in place where the input has a preserved code, and returns that mask."""
        for code in self.options.preserved_labels:
            labels[input_codes == code] = self._codes.index(code)
        return np.isin(input_codes, self.options.preserved_labels)
