"""``pyg-dense evaluate``."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pyg_dense.config.literals import Axis
from pyg_dense.config.options import Backend, Device, IgnoredLabels, LabelColumn, Votes

if TYPE_CHECKING:
    from pyg_dense.tasks import Report


def evaluate(
    model: Annotated[str, Argument(help="A run directory, a model file, or the name of a shipped model.")],
    data: Annotated[Path | None, Option(help="The data set's directory. Default: the run's own.")] = None,
    votes: Votes = 1,
    repeats: Annotated[int, Option(min=1, help="Repeat the voting, and give the mean and deviation.")] = 1,
    num_points: Annotated[int | None, Option(min=1, help="Default: as in training.")] = None,
    up: Annotated[
        Axis | None, Option(help="The data's up axis. Default: a published layout's, else as in training.")
    ] = None,
    variant: Annotated[
        str | None, Option(help="The variant of ScanObjectNN, or ModelNet10 for the resampled ModelNet.")
    ] = None,
    label_column: LabelColumn = None,
    ignore_label: IgnoredLabels = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    backend: Backend = "auto",
    device: Device = "auto",
) -> None:
    """Score a model on a data set's held-out split, class by class."""
    import torch

    from pyg_dense.datasets.held_out import load_held_out
    from pyg_dense.io import load_model
    from pyg_dense.ops.backend import set_backend
    from pyg_dense.ops.compile_notice import announce_compilation
    from pyg_dense.predict.device import choose_device
    from pyg_dense.tasks import create_task
    from pyg_dense.train import evaluation
    from pyg_dense.train.run_directory import read_run_record

    set_backend(backend)
    target_device = torch.device(choose_device(device))
    announce_compilation(target_device)
    network, record = load_model(model).to(target_device), read_run_record(model)
    task = create_task(network.card)
    task.check_votes(votes)
    splits = load_held_out(
        replace(network.card, label_mapping=network.card.label_mapping.add_ignored(ignore_label or ())),
        data,
        record.dataset if record else None,
        record.settings if record and record.format_version == 1 else None,
        num_points=num_points,
        up=up,
        variant=variant,
        label_column=label_column,
    )
    if splits.description is not None:
        for line in splits.description.format_skipped() + splits.description.notices:
            print(line, file=sys.stderr)
    clouds = evaluation.pack_held_out(splits.test, splits.card, target_device)
    runner = evaluation.create_runner(network)
    report = evaluation.average_reports(
        [evaluation.evaluate(network, clouds, splits.card, votes, seed, runner) for seed in range(repeats)]
    )
    if as_json:
        header = {"dataset": splits.name, "split": splits.held_out, "clouds": len(clouds), "votes": votes}
        header["skipped_files"] = len(splits.skipped)
        print(json.dumps(header | report.metrics | _get_class_records(report), allow_nan=False))
        return
    if report.per_label:
        rows = {splits.card.format_label(label): scores for label, scores in report.per_label.items()}
        _print_table(["Label", "Points", "IoU", "Precision", "Recall"], rows)
    if report.per_class and (splits.card.categories or not report.per_label):
        _print_table(["Class", "Clouds", "IoU" if task.is_per_point else "Accuracy"], report.per_class)
    voting = f", {votes} votes" if votes > 1 else ""
    print(
        f"{splits.name}, {len(clouds)} {splits.held_out} clouds{voting}: {evaluation.format_metrics(report)}"
    )


def _get_class_records(report: "Report") -> dict[str, Any]:
    per_label = {name: scores._asdict() for name, scores in report.per_label.items()}
    per_class = {
        name: {"clouds": entry.num_clouds, "score": entry.score, **per_label.get(name, {})}
        for name, entry in report.per_class.items()
    }
    return {"per_class": per_class} | ({"per_label": per_label} if per_label else {})


def _print_table(headers: list[str], rows: dict[str, Any]) -> None:
    width = max(len(headers[0]), *map(len, rows))
    print(f"{headers[0]:{width}}" + "".join(f"{header:>11}" for header in headers[1:]))
    for name, (count, *scores) in rows.items():
        print(f"{name:{width}}{count:11.0f}" + "".join(f"{score:11.4f}" for score in scores))
