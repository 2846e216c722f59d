"""Model files: safetensors whose metadata says how to build, feed and read the model."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from pyg_dense.config.literals import TaskName
from pyg_dense.config.model_card import ModelCard
from pyg_dense.io.atomic import write_atomically
from pyg_dense.io.model_difference import find_difference
from pyg_dense.nn.models import get_model_class, is_registered
from pyg_dense.nn.models.base import PointModel

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
PRETRAINED = Path(__file__).parent / "pretrained"


class UnsupportedModelError(ValueError, TypeError):
    """A model file cannot rebuild the model: its class is not registered, or it was changed."""


def save_model(
    model: PointModel, path: str | Path, card: ModelCard | None = None, half: bool = False
) -> None:
    """Writes a model with ``card``, or else its own. ``half`` stores the weight matrices in float16.

    A replaced ``model.out`` and pruned weights are stored. Any other change that ``load_model`` could not
    rebuild, and a class that is not registered, raise ``UnsupportedModelError``.
    """
    write_atomically(path, serialize_model(model, card, half))


def serialize_model(model: nn.Module, card: ModelCard | None = None, half: bool = False) -> bytes:
    """The content of the file that ``save_model`` writes."""
    class_name = type(model).__name__
    if not (isinstance(model, PointModel) and is_registered(type(model))):
        raise UnsupportedModelError(
            f"a model file can rebuild only a registered PointModel, and {class_name} is not one"
        )
    config = dict(model.config)
    if "num_classes" in config and isinstance(head := getattr(model, "out", None), nn.Linear):
        config["num_classes"] = head.out_features
    card = card or _get_default_card(model, config.get("num_classes", 0))
    try:
        rebuilt = _build_model(class_name, json.loads(json.dumps(config)))
    except TypeError as error:
        raise UnsupportedModelError(f"a model file cannot store {class_name}'s arguments: {error}") from error
    state = _apply_pruning_masks(model.state_dict())
    rebuilt.config = model.config
    if difference := find_difference(model, state, rebuilt):
        raise UnsupportedModelError(
            f"a model file cannot rebuild this {class_name} from its arguments: {difference}"
        )
    # Norm statistics stay as they are: they are few, and a small variance would underflow.
    state = {
        key: (value.half() if half and value.dim() > 1 else value).to("cpu", copy=True).contiguous()
        for key, value in state.items()
    }
    if key := find_non_finite(state):
        raise ValueError(f"cannot save this {class_name}: '{key}' is not finite in {state[key].dtype}")
    description = json.dumps({"model": class_name, "config": config, "card": card.to_dict()})
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "pyg_dense": description,
        "sha256": _compute_checksum(description, state),
    }
    return safetensors.torch.save(state, metadata)


def load_model(name_or_path: str | Path) -> PointModel:
    """The model of a shipped name, a file or a run directory, in evaluation mode and with its ``card``."""
    path = _find_model_file(name_or_path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a model file ({error})") from error
    if "pyg_dense" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a pyg_dense model")
    if (version := metadata.get("format_version")) not in ("1", "2"):
        raise ValueError(
            f"{path} has format version {version}: upgrade pyg_dense, which reads up to {FORMAT_VERSION}"
        )
    if version != "1" and metadata.get("sha256") != _compute_checksum(metadata["pyg_dense"], state):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    if key := find_non_finite(state):
        raise ValueError(f"{path} is damaged: '{key}' is not finite")
    try:
        description = json.loads(metadata["pyg_dense"])
        model = _build_model(description["model"], description["config"])
        if any(value.dtype == torch.float64 for value in state.values()):
            model.double()
        model.load_state_dict(state)
        model.card = ModelCard.from_dict(description["card"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot rebuild the model in {path}: {str(error)[:200]}") from error
    return model.eval()


def find_non_finite(state: Mapping[str, Any]) -> str | None:
    """The first key whose tensor holds NaN or infinity. It waits for the device once."""
    flags = {key: value.isfinite().all() for key, value in state.items() if isinstance(value, Tensor)}
    values = torch.stack(list(flags.values())).tolist() if flags else []
    return next((key for key, is_finite in zip(flags, values, strict=True) if not is_finite), None)


def _get_default_card(model: PointModel, num_classes: int) -> ModelCard:
    """The model's own card, but with numbered labels if it has none or its head was replaced."""
    labels = [str(index) for index in range(num_classes)]
    if model.card is None:
        return ModelCard(cast(TaskName | None, model.task), labels)
    if num_classes in (model.config.get("num_classes", 0), len(model.card.labels)):
        return model.card
    return replace(model.card, labels=labels, categories={}, notes={})


def _apply_pruning_masks(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replaces each pair ``<name>_orig`` and ``<name>_mask`` of ``torch.nn.utils.prune`` by its product."""
    for key in list(state):
        name = key.removesuffix("_orig")
        if name != key and f"{name}_mask" in state:
            state[name] = state.pop(key) * state.pop(f"{name}_mask")
    return state


def _build_model(class_name: str, config: dict[str, Any]) -> PointModel:
    with torch.random.fork_rng([]):  # Saving and loading must not advance the caller's generator.
        return get_model_class(class_name)(**config)


def _compute_checksum(description: str, state: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for key, value in sorted(state.items()):
        digest.update(f"{key} {value.dtype} {list(value.shape)}".encode())
        digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _find_model_file(name_or_path: str | Path) -> Path:
    shipped = {file.stem: file for file in sorted(PRETRAINED.glob("*.safetensors"))}
    path = shipped.get(str(name_or_path), Path(name_or_path))
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no model file {path}; the shipped models are: {', '.join(shipped)}"
        )
    return path
