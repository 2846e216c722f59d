"""``pyg-dense predict``."""

import json
import os
import sys
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from pyg_dense.config.literals import Axis
from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import Backend, Device, LabelColumn, parse_label_column
from pyg_dense.errors import is_refusal, report_error

if TYPE_CHECKING:
    from pyg_dense.predict.files import FileResult

_MAX_PANELS = 24
_DEFAULT_OUT = Path("predictions")


def predict(
    files: Annotated[list[Path], Argument(help="Point clouds, meshes, or directories of them.")],
    model: Annotated[
        str, Option(help="A run directory, a model file, or the name of a shipped model.")
    ] = "curvenet-robust",
    up: Annotated[Axis | None, Option(help="The files' up axis. Default: that of the training data.")] = None,
    category: Annotated[str | None, Option(help="The shapes' category, for a model that needs one.")] = None,
    top: Annotated[int, Option(min=1, help="The number of classes to print.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each file.")] = False,
    out: Annotated[
        Path, Option(help="The directory for labelled files or, for one input, the file. None is replaced.")
    ] = _DEFAULT_OUT,
    plot: Annotated[Path | None, Option(help=f"Save a plot of the first {_MAX_PANELS} results here.")] = None,
    label_column: LabelColumn = None,
    preserve_label: Annotated[
        list[int] | None,
        Option(
            min=0, metavar="CODE", help="Leave a scan's points of this class as they are. Can be repeated."
        ),
    ] = None,
    skip_existing: Annotated[
        bool, Option("--skip-existing", help="Skip the files whose output is already in --out.")
    ] = False,
    backend: Backend = "auto",
    device: Device = "auto",
) -> None:
    """Classify files, or give every point of them a label or a normal."""
    import torch
    from tqdm import tqdm

    from pyg_dense.io import load_model
    from pyg_dense.ops.backend import set_backend
    from pyg_dense.ops.compile_notice import announce_compilation
    from pyg_dense.predict.device import choose_device
    from pyg_dense.predict.files import FilePredictor, PredictOptions, list_input_files
    from pyg_dense.predict.scan_files import ScanFilePredictor

    set_backend(backend)
    rank, world_size, target_device = 0, 1, torch.device(choose_device(device))
    if "LOCAL_WORLD_SIZE" in os.environ:  # Under torchrun. The processes share files, and never communicate.
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if target_device.type == "cuda":
            target_device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(target_device)
    announce_compilation(target_device)
    network, inputs = load_model(model).to(target_device), list_input_files(files)
    column = parse_label_column(label_column)
    options = PredictOptions(out, up, category, column, preserve_label or (), skip_existing, rank, world_size)
    predictor = (ScanFilePredictor if network.card.scan else FilePredictor)(network, inputs, options)
    if predictor.location is None and out != _DEFAULT_OUT:
        print("A classifier writes no files, so --out is unused; --json prints its scores.", file=sys.stderr)
    plotted: list[FileResult] = []
    # Scans are predicted by position, but the lines keep the order of the arguments.
    own_files, lines, has_failed = set(predictor.files), {}, False
    unprinted = deque(file for file in inputs if file in own_files)
    with predictor.create_progress_bar():
        for file in predictor.files:
            lines[file] = ""
            try:
                if predictor.is_done(file):
                    lines[file] = _format_skipped(file.path, predictor.location.paths[file], as_json)  # type: ignore[union-attr]
                else:
                    result = predictor.predict_file(file)
                    lines[file] = _format_result(result, predictor.card, top, as_json)
                    plotted += [result] * (plot is not None and len(plotted) < _MAX_PANELS)
            except Exception as error:
                if not is_refusal(error):
                    raise
                report_error(error if str(file.path) in str(error) else f"{file.path}: {error}")
                has_failed = True
            while unprinted and unprinted[0] in lines:
                if line := lines.pop(unprinted.popleft()):
                    tqdm.write(f"{line}\n", end="")  # In one write, since processes share the stream.
                    sys.stdout.flush()
    if plot is not None and plotted:
        _save_plot(plot if rank == 0 else plot.with_stem(f"{plot.stem}-{rank}"), plotted, predictor.card, up)
    if has_failed:
        raise Exit(1)


def _save_plot(path: Path, results: list["FileResult"], card: ModelCard, up: Axis | None) -> None:
    from pyg_dense.plot import plot_clouds, plot_scans

    panels: list[Any] = [
        (result.path.name + ("" if result.output else f": {result.label}"), result.pos, result.values)
        for result in results
    ]
    names, up = card.format_labels() or None, up or card.preprocessing.default_input_up
    figure = (
        plot_scans(panels, label_names=names) if card.scan else plot_clouds(panels, up, label_names=names)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:  # The suffix names no image format.
        raise ValueError(f"--plot {path}: {error}") from error


def _format_skipped(path: Path, output: Path, as_json: bool) -> str:
    record = {"file": str(path), "output": str(output), "skipped": True}
    return json.dumps(record) if as_json else f"{path}: skipped, since {output} exists"


def _format_result(result: "FileResult", card: ModelCard, top: int, as_json: bool) -> str:
    if as_json:
        return json.dumps(result.to_dict(), allow_nan=False)
    ranked = list(result.scores.items())[:top]
    scores = ", ".join(f"{card.format_label(label)} {score:.1%}" for label, score in ranked if score > 0)
    if result.output is None:
        return f"{result.path}: {scores}"
    if not result.scores:
        return f"{result.path}: {result.num_points} normals written to {result.output}"
    return f"{result.path}: {result.num_points} labels written to {result.output} ({scores})"
