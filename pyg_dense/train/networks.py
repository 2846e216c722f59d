"""Builds the model that ``pyg-dense train`` was asked for, and applies ``--model-arg``."""

import functools
import inspect
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyg_dense.datasets.splits import Splits
from pyg_dense.io.model_file import load_model
from pyg_dense.nn.models import create_model
from pyg_dense.nn.models.base import PointModel
from pyg_dense.nn.models.registry import has_model
from pyg_dense.nn.module_utils import is_unmodified
from pyg_dense.tasks import create_task
from pyg_dense.transforms.scan_features import list_height_channels

Model = TypeVar("Model", bound=nn.Module)

_MAX_CLOUDS_PER_CLASS = 16
_CAPTURABLE_PACKAGES = ("pyg_dense.", "torch.nn.modules.", "torch_geometric.nn.")


def create_network(network: str, data: Splits, /, **model_args: Any) -> PointModel:
    """A new model of the registered ``network`` for the task and the labels of ``data``."""
    task = "scans" if data.card.scan and has_model(network, "scans") else str(data.card.task)
    return create_model(network, task, _get_data_args(data, model_args), **model_args)


def adapt_model(name_or_path: str, data: Splits, /, **model_args: Any) -> PointModel:
    """A trained model for the labels of ``data``. Layers that depend on other labels are reinitialised."""
    trained = load_model(name_or_path)
    if trained.card.task != data.card.task:
        raise ValueError(
            f"{name_or_path} is a model for {trained.card.task}, but the task is {data.card.task}"
        )
    has_same_labels = (trained.card.labels, trained.card.categories) == (
        data.card.labels,
        data.card.categories,
    )
    data_args = _get_data_args(data, model_args)
    if trained.config.get("signed"):  # A trained linear head also serves normals without a sign.
        data_args.pop("signed", None)
    config = {
        name: value if has_same_labels and name.startswith("num_") else data_args.get(name, value)
        for name, value in trained.config.items()
    }
    model = type(trained)(**config | model_args).to(next(trained.parameters()).dtype)
    shapes = {
        key: value.shape
        for key, value in model.state_dict().items()
        if has_same_labels or not key.startswith("out.")
    }
    model.load_state_dict(
        {key: value for key, value in trained.state_dict().items() if shapes.get(key) == value.shape},
        strict=False,
    )
    head = getattr(model, "out", None)
    if not has_same_labels and isinstance(head, nn.Linear) and head.bias is not None:
        if not create_task(data.card).is_per_point:
            _init_head_from_class_means(model, data)
        elif data.card.scan:
            _copy_shared_head_rows(trained, model, data.card.labels)
    return model.eval()


def call_with_model_args(constructor: "functools.partial[Model]", model_args: dict[str, Any]) -> Model:
    """``constructor(**model_args)``, which raises ``ValueError`` for an unknown name or a wrong type."""
    if not model_args:
        return constructor()
    try:
        inspect.signature(constructor).bind(**model_args)
    except TypeError as error:
        names = ", ".join(inspect.signature(constructor).parameters)
        raise ValueError(f"--model-arg: {error}; the model's arguments are {names}") from None
    try:
        model = constructor(**model_args)
    except TypeError as error:
        if not constructor.func.__module__.startswith("pyg_dense."):
            raise
        raise ValueError(f"--model-arg: the model cannot be built with {model_args}: {error}") from error
    for name, parameter in inspect.signature(type(model)).parameters.items():
        # Any string is true, so back_projection=no would otherwise train the wrong ablation.
        if isinstance(parameter.default, bool) and model_args.get(name, False) not in (False, True):
            raise ValueError(f"--model-arg {name} must be true or false, not {model_args[name]!r}")
    return model


def is_capturable(model: nn.Module) -> bool:
    """Whether ``model`` runs no user code, which might wait for the device inside a CUDA graph."""
    return isinstance(model, PointModel) and all(
        type(module).__module__.startswith(_CAPTURABLE_PACKAGES) and is_unmodified(module, type(module))
        for module in model.modules()
    )


def _get_data_args(data: Splits, model_args: dict[str, Any]) -> dict[str, Any]:
    data_args: dict[str, Any] = {"num_classes": data.num_classes, "num_categories": data.num_categories}
    if data.num_features or data.description is not None:  # Hand-made splits may have an `x` of their own.
        data_args["in_channels"] = data.num_features
    if not create_task(data.card).has_labels:
        data_args["signed"] = data.card.signed_normals
    if data.card.scan:
        data_args["crop_size"] = data.card.scan.crop_size
        data_args["periodic_channels"] = list_height_channels(data.card.preprocessing.features)
    if "num_classes" in model_args:
        raise ValueError(f"--model-arg cannot set num_classes: {data.name} has {data.num_classes} labels")
    return data_args


@torch.no_grad()
def _copy_shared_head_rows(trained: PointModel, model: PointModel, labels: list[str]) -> None:
    """A code that both sets of scans use usually means the same class."""
    shared = [label for label in labels if label in trained.card.labels]
    rows, trained_rows = ([names.index(label) for label in shared] for names in (labels, trained.card.labels))
    for key in ("out.weight", "out.bias"):
        if model.get_parameter(key).shape[1:] == trained.get_parameter(key).shape[1:]:
            model.get_parameter(key)[rows] = trained.get_parameter(key)[trained_rows]


@torch.no_grad()
def _init_head_from_class_means(model: PointModel, data: Splits) -> None:
    """Makes the last layer a nearest-mean classifier: a few scans give too few steps to learn it."""
    class_features: dict[int, list[Tensor]] = defaultdict(list)
    model.eval()
    for cloud in data.train:
        if len(features := class_features[int(cloud.y)]) < _MAX_CLOUDS_PER_CLASS:
            features.append(model.forward_features(cloud)[0])  # type: ignore[operator]
    means = torch.stack([torch.stack(features).mean(0) for features in class_features.values()])
    center, labels = means.mean(0), list(class_features)
    # The factor 3 gives logits of about the size at which training with label smoothing ends.
    weight = (means - center) * 3 / (means - center).square().sum(1).mean().clamp(min=1e-12)
    model.get_parameter("out.weight")[labels] = weight
    model.get_parameter("out.bias")[labels] = -(weight * (means + center)).sum(1) / 2
