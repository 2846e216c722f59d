"""The recipes of format 1 runs, which stored only a recipe's name. These values must never change."""

from dataclasses import replace

from pyg_dense.train.recipes import Recipe

DEFAULT_RECIPE = "adamw"
BUILT_IN_OVERRIDES = {"epochs": 8, "batch_size": 8}

_ADAMW = Recipe(
    optimizer="adamw",
    learning_rate=0.002,
    schedule="warm_cosine",
    final_learning_rate=1e-5,
    weight_decay=0.05,
    epochs=200,
    batch_size=32,
    drop_last=True,
    label_smoothing=0.2,
    max_grad_norm=1.0,
    augmentations=("scale",),
    restrict_parts=False,
)
_CURVENET = replace(
    _ADAMW,
    optimizer="sgd",
    learning_rate=0.1,
    schedule="cosine",
    final_learning_rate=0.001,
    weight_decay=1e-4,
)
_DRNET = replace(_CURVENET, label_smoothing=0.0, max_grad_norm=None)

RECIPES = {
    "adamw": _ADAMW,
    "finetune": replace(_ADAMW, learning_rate=0.0005, epochs=30, batch_size=16),
    "curvenet-classification": _CURVENET,
    "curvenet-segmentation": replace(_CURVENET, learning_rate=0.05, schedule="steps"),
    "curvenet-normals": replace(_CURVENET, learning_rate=0.05, augmentations=()),
    "drnet-classification": replace(_DRNET, epochs=300),
    "drnet-segmentation": replace(
        _DRNET,
        optimizer="adam",
        learning_rate=0.001,
        schedule="halving",
        final_learning_rate=1e-5,
        weight_decay=0.0,
        drop_last=False,
        restrict_parts=True,
    ),
}


def find_recipe(name: str | None, network: str, task: str) -> Recipe:
    """The recipe that ``name`` stood for. A later name comes from a default that has since changed."""
    key = f"{network}-{task}" if name == "paper" else name
    return RECIPES[key if key in RECIPES else DEFAULT_RECIPE]
