"""What prediction needs of any module."""

from typing import Any

from torch import Tensor, nn

from pyg_dense.config.model_card import ModelCard


def get_card(model: nn.Module) -> ModelCard:
    card = getattr(model, "card", None)
    if card is None:
        raise ValueError("'model.card' is not set; load or train the model, or assign it a ModelCard")
    return card


def get_main_output(output: Any) -> Tensor:
    """The output of a model that may return ``(output, auxiliary_loss)``."""
    return output[0] if isinstance(output, tuple) else output


def require_finite_scores(scores: Tensor) -> None:
    if not scores.isfinite().all():
        raise FloatingPointError("the model's output is NaN or infinite: its weights are damaged or diverged")
