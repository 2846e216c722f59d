"""Layers, models, and drop-in replacements for PyG's search functions."""

from pyg_dense.nn.adpg import ADPG
from pyg_dense.nn.ball_max_pool import BallMaxPool
from pyg_dense.nn.conv.adpg_conv import ADPGConv
from pyg_dense.nn.conv.curve_aggregation import CurveAggregation
from pyg_dense.nn.conv.curve_conv import CurveConv
from pyg_dense.nn.conv.curve_grouping import CurveGrouping
from pyg_dense.nn.conv.error_minimizing_conv import ErrorMinimizingConv
from pyg_dense.nn.conv.lpfa_conv import LPFAConv
from pyg_dense.nn.curves import Curves
from pyg_dense.nn.feature_propagation import FeaturePropagation
from pyg_dense.nn.functional import fps, knn, knn_graph, knn_interpolate, radius, radius_graph
from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.nn.models import PointModel, create_model, list_networks, register_model
from pyg_dense.nn.models.curvenet import CurveNetClassifier, CurveNetNormalEstimator, CurveNetSegmenter
from pyg_dense.nn.models.curvenet_encoder import CurveNetEncoder, Stage
from pyg_dense.nn.models.curvenet_scan import CurveNetScanSegmenter
from pyg_dense.nn.models.drnet import DRNetClassifier, DRNetSegmenter
from pyg_dense.nn.models.drnet_encoder import DRNetEncoder
from pyg_dense.nn.multi_resolution import MultiResolution

__all__ = [
    "ADPG",
    "ADPGConv",
    "BallMaxPool",
    "CurveAggregation",
    "CurveConv",
    "CurveGrouping",
    "CurveNetClassifier",
    "CurveNetEncoder",
    "CurveNetNormalEstimator",
    "CurveNetScanSegmenter",
    "CurveNetSegmenter",
    "Curves",
    "DRNetClassifier",
    "DRNetEncoder",
    "DRNetSegmenter",
    "ErrorMinimizingConv",
    "FeaturePropagation",
    "LPFAConv",
    "LinearNorm",
    "MultiResolution",
    "PointModel",
    "Stage",
    "create_model",
    "fps",
    "knn",
    "knn_graph",
    "knn_interpolate",
    "list_networks",
    "radius",
    "radius_graph",
    "register_model",
]
