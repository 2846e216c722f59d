from functools import cache

import pytest
import torch
from layer_results import OpRecorder

from pyg_dense.nn import ADPGConv, BallMaxPool, CurveConv, knn_interpolate
from pyg_dense.ops.backend import select_backend


def make_leaves(value, differentiable):
    if isinstance(value, list):
        return [make_leaves(item, differentiable) for item in value]
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.detach().requires_grad_(differentiable) if is_float else value


@cache
def record_last_calls(backend, device):
    """The last call of each op that the layers make."""
    pos, conv = torch.rand(12, 3, device=device), CurveConv(3, 8, 4, 3, 2).to(device)
    with OpRecorder() as recorder:
        ADPGConv(3, 8, 4, 2, depth=2).to(device)(pos, return_error=True)[1].backward()
        BallMaxPool(5, 0.5, 4, "index")(pos, pos)
        BallMaxPool(5, 0.5, 4).eval()(pos, pos)
        knn_interpolate(pos.clone().requires_grad_(), pos, pos + 0.1).sum().backward()
        with torch.no_grad():
            conv.eval()(pos, pos)
        conv.train()(pos, pos).sum().backward()
    return {op.name(): (op, args) for op, args, _ in recorder.calls}


SHARED = [
    "knn",
    "ball",
    "fps",
    "edge_mlp",
    "edge_mlp_backward",
    "walk",
    "walk_backward",
    "attend",
    "attend_backward",
]
TRITON_ONLY = [
    "curve_starts",
    "curve_gate",
    "curve_gate_backward",
    "curve_pooling",
    "curve_pooling_backward",
    "fold_running",
    "fold_batch",
    "fold_batch_backward",
    "track",
    "norm_activation",
    "norm_activation_backward",
    "edge_terms",
    "edge_terms_backward",
    "weighted_gather",
    "weighted_scatter",
    "find_outermost",
]
DIFFERENTIABLE = {
    "edge_mlp": range(6),
    "walk": (0, 4, 5),
    "attend": range(3),
    "curve_gate": range(2),
    "curve_pooling": range(2),
    "fold_batch": range(4),
    "norm_activation": range(4),
    "edge_terms": range(2, 5),
    "weighted_gather": (0,),
    "weighted_scatter": (0,),
}


def run_opcheck(name, device):
    op, args = record_last_calls(select_backend(torch.empty(0, device=device)), device)[f"pyg_dense::{name}"]
    args = [
        make_leaves(value, position in DIFFERENTIABLE.get(name, ())) for position, value in enumerate(args)
    ]
    assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", SHARED)
def test_opcheck(name):
    run_opcheck(name, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@pytest.mark.parametrize("name", TRITON_ONLY)
@pytest.mark.slow
def test_opcheck_on_triton(triton_device, name):
    run_opcheck(name, triton_device)
