"""Decides which files of a run directory are written, and when."""

import sys
from typing import Any

from pyg_dense.io.model_file import MODEL_FILE, UnsupportedModelError, serialize_model
from pyg_dense.train.loop import TrainingLoop
from pyg_dense.train.run_directory import (
    CHECKPOINT_FILE,
    LOG_FILE,
    METRICS_FILE,
    PICTURE_FILES,
    RunDirectory,
    RunRecord,
    serialize_checkpoint,
    serialize_json,
    serialize_log,
    serialize_record,
)


class RunWriter:
    """Writes a run to a locked directory. An earlier run's files stay until the first epoch replaces them."""

    def __init__(
        self, directory: RunDirectory, record: RunRecord, loop: TrainingLoop, is_resumed: bool
    ) -> None:
        self.directory, self.loop = directory, loop
        self.has_model_file = True
        self._pending_files = serialize_record(record)
        if not directory.holds_run():  # So that --resume knows the settings after a stop in the first epoch.
            self._write_files({})
        elif not is_resumed:
            self._pending_files[MODEL_FILE] = None
        self._serialize_model()  # Tells the user before training if there will be no model file.

    def write_epoch(self) -> None:
        loop = self.loop
        is_selected = loop.selected_epoch == len(loop.history)
        self._write_files(
            dict.fromkeys([METRICS_FILE, *PICTURE_FILES])  # These describe an earlier model.
            | {CHECKPOINT_FILE: serialize_checkpoint(loop.state_dict())}
            | (self._serialize_model() if is_selected else {})
            | {LOG_FILE: serialize_log(loop.history)}
        )

    def write_results(self, results: dict[str, Any]) -> None:
        files = {LOG_FILE: serialize_log(self.loop.history), METRICS_FILE: serialize_json(results)}
        self._write_files({**self._serialize_model(), **files})

    def _serialize_model(self) -> dict[str, bytes | None]:
        if self.has_model_file:
            try:
                return {MODEL_FILE: serialize_model(self.loop.model)}
            except UnsupportedModelError as error:
                self.has_model_file = False
                print(f"The weights go to {CHECKPOINT_FILE} only, because {error}.", file=sys.stderr)
        return {}

    def _write_files(self, files: dict[str, bytes | None]) -> None:
        self.directory.write_files(self._pending_files | files)
        self._pending_files = {}
