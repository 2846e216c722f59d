"""Applies a run's options to the recipe and the augmentation that its script gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch_geometric.data import Data
from torch_geometric.transforms import Compose

from pyg_dense.config.model_card import ModelCard
from pyg_dense.config.options import Options
from pyg_dense.datasets import BUILT_IN
from pyg_dense.datasets.scans.synthetic import BUILT_IN_SCANS
from pyg_dense.datasets.splits import Splits
from pyg_dense.nn.models.base import PointModel
from pyg_dense.train import format1
from pyg_dense.train.recipes import Recipe, find_recipe
from pyg_dense.train.run_directory import RunRecord
from pyg_dense.train.scan_recipe import SCAN_AUGMENTATION, SCAN_FINETUNE_RECIPE, SCAN_RECIPE
from pyg_dense.transforms import RandomPoints, UpdateFeatures
from pyg_dense.transforms.augmentation import build_augmentation

DEFAULT_RECIPE = "adamw"
_BUILT_IN_SCAN_EPOCHS = 4
_BUILT_IN_OVERRIDES = {"epochs": 8, "batch_size": 8}


def resolve_recipe(
    default: str | Recipe | None, options: Options, model: nn.Module, data: Splits, stored: RunRecord | None
) -> Recipe:
    """The recipe of a run, which for a resumed one does not depend on the current defaults."""
    if stored is not None and stored.recipe is not None:
        return replace(stored.recipe, epochs=options.epochs or stored.recipe.epochs)
    recipe, is_format1 = options.recipe or default, stored is not None
    if data.card.scan and options.recipe is None and default in (None, "finetune"):
        recipe = SCAN_FINETUNE_RECIPE if default else SCAN_RECIPE
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        recipe = replace(recipe, batch_size=max(recipe.batch_size, 2 * world_size))
    if not isinstance(recipe, Recipe):
        # For a module that wraps one of our models, "paper" is that model's recipe.
        network = next((module.network for module in _find_models(model) if module.network), "curvenet")
        if is_format1:
            recipe = format1.find_recipe(recipe, network, str(data.card.task))
        else:
            recipe = find_recipe(recipe or DEFAULT_RECIPE, network, str(data.card.task))
    changes: dict[str, Any] = {}
    if data.name == BUILT_IN:
        changes |= format1.BUILT_IN_OVERRIDES if is_format1 else _BUILT_IN_OVERRIDES
    elif data.name == BUILT_IN_SCANS:
        changes["epochs"] = _BUILT_IN_SCAN_EPOCHS
    for name in ("epochs", "batch_size", "learning_rate"):
        if getattr(options, name) is not None:
            changes[name] = getattr(options, name)
    if options.augment is not None:
        names = (name.strip() for name in options.augment.split(","))
        changes["augmentations"] = tuple(name for name in names if name != "none")
    return replace(recipe, **changes)


def resolve_augmentation(
    default: Callable[[Data], Data] | None,
    options: Options,
    recipe: Recipe,
    model: nn.Module,
    card: ModelCard,
    max_num_points: int,
) -> Callable[[Data], Data]:
    """The script's ``default``, unless ``--augment`` or a ``--recipe`` with more than scaling replaces it."""
    is_replaced = options.augment is not None or (options.recipe and set(recipe.augmentations) - {"scale"})
    if card.scan and default is None and options.augment is None:
        default = SCAN_AUGMENTATION
    elif default is None or is_replaced:
        default = build_augmentation(recipe.augmentations, card.preprocessing.up, len(card.labels))
    if features := card.preprocessing.features:
        default = Compose([default, UpdateFeatures(features, card.preprocessing.up, card.scan is not None)])
    if any(submodule.config.get("sampling") == "index" for submodule in _find_models(model)):
        return Compose([default, RandomPoints(max_num_points)])  # The point order is its only randomness.
    return default


def _find_models(model: nn.Module) -> list[PointModel]:
    return [module for module in model.modules() if isinstance(module, PointModel)]
