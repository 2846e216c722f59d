"""The default recipe and augmentation for whole scans."""

from dataclasses import replace

from torch_geometric.transforms import Compose

from pyg_dense.train.recipes import Recipe
from pyg_dense.transforms.geometry import RandomMirror, RandomRotation, RandomScaleShift

# A few tiles are quickly overfitted: a longer run, or less weight decay, scores lower on other tiles.
SCAN_RECIPE = Recipe(
    "adamw", 0.01, "warm_cosine", 1e-5, 0.3, epochs=16, batch_size=4, max_grad_norm=1.0, augmentations=()
)
SCAN_FINETUNE_RECIPE = replace(SCAN_RECIPE, learning_rate=0.004, epochs=10)
# Sizes and heights are real, so a crop is scaled only slightly.
SCAN_AUGMENTATION = Compose([RandomMirror(), RandomRotation(), RandomScaleShift((0.9, 1.1), 0)])
