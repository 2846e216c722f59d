"""Transforms for a ``Data`` or a whole ``Batch``, on any device, cloud by cloud."""

from pyg_dense.transforms.augmentation import (
    RandomNoise,
    RandomOrientation,
    RandomOutliers,
    RandomPartialView,
    RandomPatchMix,
)
from pyg_dense.transforms.features import AddFeatures, UpdateFeatures
from pyg_dense.transforms.geometry import (
    AddHeight,
    NormalizeUnitBall,
    RandomMirror,
    RandomRotation,
    RandomScaleShift,
)
from pyg_dense.transforms.graphs import (
    AdaptiveDilatedGraph,
    DilatedKNNGraph,
    EdgeGeometry,
    KNNGraph,
    WalkCurves,
)
from pyg_dense.transforms.ground import AddHeightAboveGround
from pyg_dense.transforms.outliers import RemoveOutliers
from pyg_dense.transforms.preprocessing import Preprocessing
from pyg_dense.transforms.sampling import FarthestPoints, RandomPoints, SampleSurface
from pyg_dense.transforms.voxels import CropColumn, VoxelSubsample

__all__ = [
    "AdaptiveDilatedGraph",
    "AddFeatures",
    "AddHeight",
    "AddHeightAboveGround",
    "CropColumn",
    "DilatedKNNGraph",
    "EdgeGeometry",
    "FarthestPoints",
    "KNNGraph",
    "NormalizeUnitBall",
    "Preprocessing",
    "RandomMirror",
    "RandomNoise",
    "RandomOrientation",
    "RandomOutliers",
    "RandomPartialView",
    "RandomPatchMix",
    "RandomPoints",
    "RandomRotation",
    "RandomScaleShift",
    "RemoveOutliers",
    "SampleSurface",
    "UpdateFeatures",
    "VoxelSubsample",
    "WalkCurves",
]
