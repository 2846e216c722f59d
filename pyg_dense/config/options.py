"""The options that the examples and ``pyg-dense train`` share."""

import ast
import contextlib
import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

from pyg_dense.config.literals import Axis, BackendName, DeviceName

Backend = Annotated[BackendName, Option(help="The kernels to use.")]
Device = Annotated[DeviceName, Option(help="Where to compute.")]
Variant = Annotated[str, Option(help="The variant of ScanObjectNN, or ModelNet10 of the resampled ModelNet.")]
LabelColumn = Annotated[
    str | None, Option(help="The name or position (-1 is the last) of the label column in your files.")
]
IgnoredLabels = Annotated[
    list[int] | None,
    Option(metavar="CODE", help="A point label to leave out of the loss and the score. Can be repeated."),
]
Votes = Annotated[int, Option(min=1, help="Passes to average in evaluation; the papers use 10.")]


@dataclass(frozen=True)
class Options:
    data: Annotated[Path | None, Option(help="The data set's directory. Its layout is recognised.")] = None
    out: Annotated[Path | None, Option(help="The run directory. Default: a new one in runs/.")] = None
    epochs: Annotated[int | None, Option(min=1, help="Default: the recipe's.")] = None
    num_points: Annotated[int | None, Option(min=1, help="Points in a cloud. Default: the papers'.")] = None
    batch_size: Annotated[int | None, Option(min=2, help="Over all processes. Default: the recipe's.")] = None
    recipe: Annotated[str | None, Option(help="paper, adamw, finetune, or another recipe by name.")] = None
    learning_rate: Annotated[float | None, Option(min=0, help="The peak value. Default: the recipe's.")] = (
        None
    )
    seed: Annotated[
        int, Option(min=0, max=2**31, help="Seeds the weights, the order and the augmentation.")
    ] = 0
    validation: Annotated[
        float,
        Option(min=0, max=0.9, help="Hold out this fraction of the training split, and keep its best epoch."),
    ] = 0.0
    votes: Votes = 1
    up: Annotated[Axis | None, Option(help="The data's up axis, if it is not the layout's usual one.")] = None
    variant: Variant = "PB_T50_RS"
    label_column: LabelColumn = None
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, with its settings.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False
    backend: Backend = "auto"
    device: Device = "auto"
    devices: Annotated[int, Option(min=1, help="Processes on this machine. torchrun sets it itself.")] = 1
    precision: Annotated[Literal["auto", "32", "bf16"], Option(help="auto is bf16 on GPUs that have it.")] = (
        "auto"
    )
    cuda_graph: Annotated[bool, Option(help="Replay the step as a CUDA graph while shapes are fixed.")] = True
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log for TensorBoard.")] = False
    augment: Annotated[
        str | None, Option(help="Augmentations, such as scale,rotate,noise, or none. Default: the recipe's.")
    ] = None
    model_arg: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="An argument of the model, such as curves=none. Can be repeated."),
    ] = None
    scans: Annotated[
        bool | None,
        Option("--scans/--objects", help="Whether files are whole scans. Default: what the data suggest."),
    ] = None
    features: Annotated[
        str | None,
        Option(
            help="Inputs beside the positions: color,normal,intensity,return_numbers,height,extent, or none. "
            "Default: none for objects; for scans, the height and what all files have."
        ),
    ] = None
    ignore_label: IgnoredLabels = None
    merge_labels: Annotated[
        list[str] | None, Option(metavar="3,4,5=5", help="Point labels to join. Can be repeated.")
    ] = None
    voxel_size: Annotated[float | None, Option(help="For scans, in meters. Default: from the data.")] = None
    crop_size: Annotated[
        int | None, Option(min=64, max=2**18, help="Voxels in a crop of a scan. Default: from the data.")
    ] = None
    feature_dropout: Annotated[
        float | None,
        Option(min=0, max=0.9, help="For scans: train to do without each attribute, with this probability."),
    ] = None


# The options that a run stores and --resume restores, with their types in JSON. A new option that decides the
# weights belongs here. A run that was stored without it gets its default, which must mean the old behaviour.
SETTING_TYPES: dict[str, type | UnionType] = {
    "data": str | None,
    "epochs": int | None,
    "num_points": int | None,
    "batch_size": int | None,
    "recipe": str | None,
    "learning_rate": float | None,
    "seed": int,
    "validation": float,
    "votes": int,
    "up": str | None,
    "variant": str,
    "label_column": str | int | None,
    "augment": str | None,
    "model_arg": list | None,
    "network": str | None,
    "task": str | None,
    "init": str | None,
    "scans": bool | None,
    "features": str | None,
    "ignore_label": list | None,
    "merge_labels": list | None,
    "voxel_size": float | None,
    "crop_size": int | None,
    "feature_dropout": float | None,
}

AnyOptions = TypeVar("AnyOptions", bound=Options)


def get_settings(options: Options) -> dict[str, Any]:
    """The options that a run stores, as they are in JSON."""
    values = {name: getattr(options, name) for name in SETTING_TYPES if hasattr(options, name)}
    values["data"] = options.data and Path(options.data).expanduser().resolve()
    for name in ("model_arg", "ignore_label", "merge_labels"):
        values[name] = list(values[name] or []) or None
    return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}


def restore_settings(options: AnyOptions, stored: dict[str, Any]) -> AnyOptions:
    """``options`` with a run's settings. Only the epochs, the votes and the path of moved data may change."""
    defaults = {field.name: field.default for field in fields(options)}
    changes: dict[str, Any] = {}
    for name, value in get_settings(options).items():
        old_value = stored.get(name, defaults[name])
        has_moved = name == "data" and old_value and not Path(old_value).exists()
        if value in (defaults[name], old_value):
            changes[name] = Path(old_value) if name == "data" and old_value else old_value
        elif name not in ("epochs", "votes") and not has_moved:
            shown = "its default" if old_value is None else old_value
            raise ValueError(f"the run was started with --{name.replace('_', '-')} at {shown}, not {value}")
    return replace(options, **changes)


def parse_model_args(assignments: list[str] | None) -> dict[str, Any]:
    """Reads each ``key=value`` as JSON or a Python literal, and otherwise keeps the value as a string."""
    arguments = {}
    for assignment in assignments or []:
        key, separator, text = assignment.partition("=")
        if not (separator and key):
            raise ValueError(f"--model-arg must be key=value, not '{assignment}'")
        value = text
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                value = parse(text)
        arguments[key.replace("-", "_")] = value
    return arguments


def parse_features(text: str | None) -> list[str] | None:
    names = [name.strip() for name in (text or "").split(",")]
    return None if text is None else [name for name in names if name not in ("", "none")]


def parse_label_column(text: str | None) -> int | str | None:
    return int(text) if text is not None and text.removeprefix("-").isdecimal() else text
