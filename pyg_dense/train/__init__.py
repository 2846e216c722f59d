"""One training loop, on Lightning Fabric, for both networks and all tasks."""

from pyg_dense.config.options import Options
from pyg_dense.train.evaluation import evaluate
from pyg_dense.train.recipes import RECIPES, Recipe
from pyg_dense.train.run import Run
from pyg_dense.train.script import script

__all__ = ["RECIPES", "Options", "Recipe", "Run", "evaluate", "script"]
