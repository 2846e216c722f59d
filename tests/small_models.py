"""Small instances of every layer and model, with a uniform calling convention."""

import torch

from pyg_dense import nn
from pyg_dense.nn import Stage

STAGES = [
    Stage(16, num_curves=6, curve_length=3),
    Stage(32, 24, 0.6, 4, 2, blocks=1),
    Stage(32, 6, 1.2, blocks=1),
]
CURVENET, DRNET = {"k": 6, "stages": STAGES}, {"k": 6, "max_dilation": 3}

MODELS = {
    "curvenet-classifier": lambda **kwargs: nn.CurveNetClassifier(5, **CURVENET | kwargs),
    "curvenet-segmenter": lambda **kwargs: nn.CurveNetSegmenter(5, **CURVENET | kwargs),
    "curvenet-normals": lambda **kwargs: nn.CurveNetNormalEstimator(width=1, **CURVENET | kwargs),
    "drnet-classifier": lambda **kwargs: nn.DRNetClassifier(5, **DRNET | kwargs),
    "drnet-segmenter": lambda **kwargs: nn.DRNetSegmenter(5, **DRNET | kwargs),
}

WIDTH, K = 8, 4


def _call_aggregation(layer, x, pos, batch, graph):
    curves = (
        x.sum(0).expand(len(batch), 3, 2, WIDTH)
        * torch.arange(6.0).view(3, 2, 1).cos().to(x)
        / max(len(x), 1)
    )
    return layer(x, curves, batch)


# How to build each layer, and how to call it on (x, pos, clouds, graph) for one tensor.
LAYERS = {
    "lpfa": (lambda: nn.LPFAConv(WIDTH, 12, depth=2), lambda layer, x, pos, _, graph: layer(x, pos, graph)),
    "stem": (lambda: nn.LPFAConv(WIDTH, 12, stem=True), lambda layer, x, pos, _, graph: layer(x, pos, graph)),
    "error-minimizing": (
        lambda: nn.ErrorMinimizingConv(WIDTH, 12, K, depth=2),
        lambda layer, x, pos, _, graph: torch.add(*layer(x, graph, return_error=True)),
    ),
    "adpg-conv": (
        lambda: nn.ADPGConv(WIDTH, 12, K, 3),
        lambda layer, x, pos, batch, _: torch.add(*layer(x, batch, return_error=True)),
    ),
    "grouping": (
        lambda: nn.CurveGrouping(WIDTH, 3, 3),
        lambda layer, x, pos, batch, graph: _mask_curve_features(layer(x, graph, batch, pos)),
    ),
    "aggregation": (lambda: nn.CurveAggregation(WIDTH), _call_aggregation),
    "curve-conv": (
        lambda: nn.CurveConv(WIDTH, 12, K, 3, 3),
        lambda layer, x, pos, batch, _: layer(x, pos, batch),
    ),
    "pool": (lambda: nn.BallMaxPool(5, 0.7, K), lambda layer, x, pos, batch, _: layer(x, pos, batch)[0]),
    "propagation": (
        lambda: nn.FeaturePropagation(WIDTH, WIDTH, 12),
        lambda layer, x, pos, batch, _: layer(x, pos.flip(1), batch, x, pos, batch),
    ),
}


def _mask_curve_features(curves):
    return curves.features * (curves.path[..., :1, None] >= 0)


def randomize_batch_norm(module):
    """The module with norms that are far from the identity, some scales negative, as after training."""
    with torch.no_grad():
        for norm in module.modules():
            if isinstance(norm, torch.nn.BatchNorm1d):
                norm.weight.uniform_(0.5, 1.5)[1::3].neg_()
                norm.bias.normal_(0, 0.2)
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.5, 1.5)
    return module
