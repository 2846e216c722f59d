"""What all models share: their input, its validation, and a record of how they were built."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_dense.config.model_card import ModelCard
from pyg_dense.nn.module_utils import reset_children
from pyg_dense.nn.validation import require_channels
from pyg_dense.ops.clouds import Clouds, get_batch_layout
from pyg_dense.ops.numerics import can_read_values, promote_to_float32

# Allows augmentation and standard normal coordinates. Raw files are typically far larger.
_MAX_RADIUS_RATIO = 6


class ModelInput(NamedTuple):
    """A model's validated input."""

    pos: Tensor
    clouds: Clouds
    x: Tensor | None
    one_hot: Tensor | None
    is_dense: bool

    def restore_shape(self, per_point: Tensor) -> Tensor:
        """``[N, C]``, or ``[B, N, C]`` if the input came so."""
        return per_point.unflatten(0, (len(self.clouds), -1)) if self.is_dense else per_point


Input: TypeAlias = Data | Tensor | ModelInput
Layout = Tensor | Clouds | None


class PointModel(nn.Module):
    """Takes a ``Data`` or ``Batch``, or ``(pos, batch, x=..., category=...)`` with packed or dense ``pos``.

    Attributes:
        config: The constructor's arguments as plain data, from which a model file rebuilds the model.
        card: The ``ModelCard`` of a model that was loaded from a file or trained by our loop.
        network: The registry name of the model's family, which also selects the paper's recipe.
        task: The task of a model without a card; ``None`` for an encoder.
        vote_scale_range: The range of the random scale of each axis in voting.
    """

    config: dict[str, Any]
    card: Any = None
    network: str | None = None
    task: str | None = None
    vote_scale_range = (0.87, 1.15)
    in_channels = 0
    num_categories = 0
    normalizes_over_clouds = False

    def __init_subclass__(cls) -> None:
        original_init = cls.__init__

        @functools.wraps(original_init)
        def init_and_record_config(self: PointModel, *args: Any, **kwargs: Any) -> None:
            original_init(self, *args, **kwargs)
            bound = inspect.signature(original_init).bind(self, *args, **kwargs)
            bound.apply_defaults()  # So that a stored model outlives a change of defaults.
            arguments: dict[str, Any] = {}
            for name, value in list(bound.arguments.items())[1:]:
                parameter = bound.signature.parameters[name]
                if parameter.kind is parameter.VAR_KEYWORD:
                    arguments |= value
                elif parameter.kind is not parameter.VAR_POSITIONAL:
                    arguments[name] = value
                elif value:  # `*args` went to the base class, which has recorded them by name.
                    arguments = getattr(self, "config", {}) | arguments
            self.config = {name: _convert_to_plain_data(value) for name, value in arguments.items()}

        cls.__init__ = init_and_record_config  # type: ignore[method-assign, assignment]

    @property
    def has_auxiliary_loss(self) -> bool:
        """Whether ``model(data, return_error=True)`` returns ``(output, auxiliary_loss)``."""
        return False

    def forward_features(self, *args: Any, **kwargs: Any) -> Any:
        """The input of the head ``out``. This default records it during a call of the whole model."""
        head, features = getattr(self, "out", None), []
        if not isinstance(head, nn.Module):
            raise ValueError(f"{type(self).__name__} needs a head named 'out', or its own 'forward_features'")
        with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            self(*args, **kwargs)
        return features[-1]

    def compute_plot_inputs(self, data: Input) -> dict[str, tuple[Any, ...]]:
        """For one cloud, the leading arguments of each ``pyg_dense.plot.plot_<key>`` that shows the model."""
        encoder = getattr(self, "encoder", None)
        return encoder.compute_plot_inputs(data) if isinstance(encoder, PointModel) else {}

    def reset_parameters(self) -> None:
        reset_children(self)

    def validate_input(
        self, data: Input, batch: Layout = None, x: Tensor | None = None, category: Tensor | int | None = None
    ) -> ModelInput:
        """Validates the input, with at most one wait for the device."""
        if isinstance(data, ModelInput):
            return data
        num_clouds = None
        if isinstance(data, Tensor):
            pos = data
        elif isinstance(data, Data):
            pos, (batch, num_clouds) = data.pos, get_batch_layout(data)
            x = data.x if x is None else x
            category = data.get("category") if category is None else category
        else:
            raise TypeError(f"expected a Data, a Batch or a tensor of positions, not {type(data).__name__}")
        has_layout = isinstance(batch, Clouds)
        is_dense = pos is not None and pos.dim() == 3
        if is_dense:
            if pos.size(2) != 3 or batch is not None:
                raise ValueError(f"dense 'pos' must be [B, N, 3], with no 'batch', but is {list(pos.shape)}")
            batch = Clouds.from_sizes([pos.size(1)] * pos.size(0), pos.device)
            pos, x = pos.flatten(0, 1), None if x is None else x.flatten(0, -2)
        weight = next(self.parameters())
        pos = require_channels("pos", pos, 3).to(promote_to_float32(weight[:0]).dtype)
        if self.in_channels == 0 and x is not None and isinstance(data, Tensor):
            raise ValueError("'x' was given, but the model was built with in_channels=0")
        x = require_channels("x", x, self.in_channels).to(weight.dtype) if self.in_channels else None
        if x is not None and x.size(0) != pos.size(0):
            raise ValueError(f"'x' has {x.size(0)} rows, but 'pos' has {pos.size(0)}")
        one_hot = self._encode_one_hot(category, weight) if self.num_categories else None

        # A `Clouds` layout comes from code that prepared the points itself, such as the training loop.
        expected_radius = None if self.training or has_layout else get_expected_radius(self.card)

        all_valid = None
        if can_read_values(pos):
            checks = [part.isfinite().all() for part in (pos, x) if part is not None]
            if one_hot is not None:
                checks.append(one_hot.any(1).all())
            if expected_radius is not None:
                checks.append((pos.detach().norm(dim=1) <= _MAX_RADIUS_RATIO * expected_radius).all())
            all_valid = torch.stack(checks).all()
        clouds, is_valid = Clouds.resolve_batch_and_flag(batch, pos, num_clouds, all_valid)
        if not is_valid:
            clouds.require_finite(pos, "'pos'")
            clouds.require_finite(pos if x is None else x, "'x'")
            if expected_radius is not None:
                _require_radius(pos, clouds, expected_radius)
            raise ValueError(f"'category' must hold integers from 0 to {self.num_categories - 1}: {category}")
        self._check_layout(clouds, one_hot)
        return ModelInput(pos, clouds, x, one_hot, is_dense)

    def _encode_one_hot(self, category: Tensor | int | None, like: Tensor) -> Tensor:
        if category is None:
            raise ValueError(
                f"the model was built with num_categories={self.num_categories}: give 'category'"
            )
        ids = torch.as_tensor(category, device=like.device).reshape(-1, 1)
        return (ids == torch.arange(self.num_categories, device=like.device)).to(like.dtype)

    def _check_layout(self, clouds: Clouds, one_hot: Tensor | None) -> None:
        if min(clouds.sizes) == 0:
            raise ValueError(f"cloud {clouds.sizes.index(0)} is empty")
        if one_hot is not None and one_hot.size(0) != len(clouds):
            raise ValueError(f"'category' has {one_hot.size(0)} entries, but there are {len(clouds)} clouds")
        if len(clouds) == 1 and self.normalizes_over_clouds:
            norms = [m for m in self.modules() if type(m) is nn.BatchNorm1d]
            if any(norm.training for norm in norms):
                raise ValueError(
                    "training needs at least two clouds in a batch, because a BatchNorm runs over them, "
                    "but this batch has one cloud: use drop_last=True, or call model.eval() to predict"
                )


def get_expected_radius(card: ModelCard | None) -> float | None:
    """The radius of the clouds that ``card`` says the model was trained on, or ``None`` if it does not say.

    Training writes ``notes``. The card that ``save_model`` creates for a model without one has none: that
    model was trained by other code, on clouds of unknown scale.
    """
    return 1.0 if card is not None and card.notes else None


def _require_radius(pos: Tensor, clouds: Clouds, expected_radius: float) -> None:
    radius, row = pos.detach().norm(dim=1).max(0)
    if radius > _MAX_RADIUS_RATIO * expected_radius:
        raise ValueError(
            f"cloud {int(clouds.batch[row])} extends {float(radius):.4g} from the origin, but the model was "
            f"trained on clouds of radius {expected_radius:g}. Call pyg_dense.predict.predict(model, cloud), "
            "which samples and normalizes the cloud. If you retrained the model at this scale, set "
            "model.card = None"
        )


def _convert_to_plain_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return [_convert_to_plain_data(item) for item in value] if isinstance(value, list | tuple) else value
