"""Every layer against the authors' code: outputs, paths, gradients and running statistics."""

import pytest
import torch
from golden import Case
from torch_geometric.nn import MessagePassing

from pyg_dense import Clouds, Neighbors, nn, set_backend
from pyg_dense.nn.models.drnet_encoder import Gate, MultiResolution
from pyg_dense.ops.search import search_self_knn, select_dilated_ranks

LPFA_NAMES = {"geo": "mlp.0", "mlp1": "mlp.1", "mlp2": "mlp.2"}
BLOCK_NAMES = {
    **{f"lpfa.{golden_name}": module_name for golden_name, module_name in LPFA_NAMES.items()},
    **{f"group.{name}": f"grouping.{name}" for name in ("gate", "policy", "momentum")},
    **{
        f"agg.{name}": f"aggregation.{name}"
        for name in ("score", "key_curve", "key_step", "query", "value_curve", "value_step")
    },
    "agg.fuse": "aggregation.merge",
}


@pytest.fixture(params=["kernel", "reference", "propagate"], autouse=True)
def select_path(request):
    """Runs a test on the kernels, on the ops' references and through `propagate`. Call it on the module."""

    def prepare(module):
        if request.param == "propagate":
            for layer in module.modules():
                if isinstance(layer, MessagePassing):
                    layer.register_message_forward_hook(lambda *_: None)
        return module

    with set_backend("numba" if request.param == "kernel" else "torch"):
        yield prepare


@pytest.mark.parametrize("name", ["lpfa_stem", "lpfa_depth1", "lpfa_depth2"])
def test_lpfa(name, select_path):
    case = Case(name)
    stem = name == "lpfa_stem"
    conv = (
        nn.LPFAConv(0, case.config["out"], stem=True) if stem else nn.LPFAConv(8, depth=case.config["depth"])
    )

    def compute_outputs(pos, batch, x=None):
        table = search_self_knn(pos, Clouds.from_batch(batch), case.config["k"])
        return {"out": conv(x, pos, table), "neighbours": table.index}

    case.check(select_path(conv), compute_outputs, {"mlp1": "mlp.0"} if stem else LPFA_NAMES)


@pytest.mark.parametrize("name", ["curve_grouping", "curve_grouping_long"])
def test_curve_grouping(name, select_path):
    case = Case(name)
    grouping = nn.CurveGrouping(case.get_width("x"), case.config["curves"], case.config["length"])

    def compute_outputs(pos, batch, x):
        table = search_self_knn(pos, Clouds.from_batch(batch), case.config["k"], loop=False)
        curves = grouping(x, table, batch)
        return {"out": curves.features, "path": curves.path, "neighbours": table.index}

    case.check(select_path(grouping), compute_outputs)


def test_curve_aggregation(select_path):
    case = Case("curve_aggregation")
    layer = nn.CurveAggregation(case.get_width("x"))
    case.check(
        select_path(layer), lambda batch, x, curves: {"out": layer(x, curves, batch)}, {"fuse": "merge"}
    )


def test_ball_pool():
    case = Case("ball_pool")
    pool = nn.BallMaxPool(case.config["points"], case.config["radius"], case.config["k"], "index")

    def compute_outputs(pos, batch, x):
        sample, balls, _ = pool.select(pos, Clouds.from_batch(batch))
        out, pooled_pos, _ = pool(x, pos, batch)
        members = balls.index.where(balls.mask, balls.index[:, :1])
        return {"out": out, "pos": pooled_pos, "sample": sample, "members": members}

    case.check(pool, compute_outputs)


@pytest.mark.parametrize("name", ["cic_plain", "cic_curves", "cic_down", "cic_down_curves", "cic_ragged"])
def test_block(name, select_path):
    case = Case(name)
    config = case.config
    pool = nn.BallMaxPool(config["points"], config["radius"], config["k"], "index")
    conv = nn.CurveConv(
        config["in"],
        config["out"],
        config["k"],
        config["curves"] or 0,
        config["length"] or 1,
        config["ratio"],
        config["depth"],
    )

    def compute_outputs(pos, batch, x):
        x, pos, batch = pool(x, pos, batch)
        out, curves = conv(x, pos, batch, return_curves=True)
        return {"out": out, "pos": pos, "path": curves and curves.path}

    case.check(select_path(conv), compute_outputs, BLOCK_NAMES)


def test_propagation():
    case = Case("propagation")
    layer = nn.FeaturePropagation(
        case.get_width("x_coarse"), case.get_width("x"), case.config["out"], case.config["att"]
    )
    case.check(layer, lambda **inputs: {"out": layer(**inputs)})


def test_adpg_select():
    case = Case("adpg_select")
    k = case.config["k"]

    def compute_outputs(batch, x, dilation):
        candidates = search_self_knn(x, Clouds.from_batch(batch), k * case.config["max_dilation"])
        return {"neighbours": select_dilated_ranks(candidates, dilation, k).index}

    case.check(torch.nn.Identity(), compute_outputs)


def test_adpg():
    case = Case("adpg")
    adpg = nn.ADPG(case.config["k"], case.config["max_dilation"])
    logits = []
    adpg.dil2.register_forward_hook(lambda _, __, out: logits.append(out[:, 0]))

    def compute_outputs(batch, x):
        table, dilation = adpg(x, batch, return_dilation=True)
        return {"logit": logits[-1], "dilation": dilation, "neighbours": table.index}

    case.check(adpg, compute_outputs)


@pytest.mark.parametrize("depth", [1, 2])
def test_error_module(depth, select_path):
    case = Case(f"error_module_depth{depth}")
    conv = nn.ErrorMinimizingConv(case.get_width("x"), len(case.arrays["w/enc1.W"]), case.config["k"], depth)
    reconstructions = []

    def record(convolve):
        def wrapper(*args):
            out, reconstruction = convolve(*args)
            reconstructions.append(reconstruction)
            return out, reconstruction

        return wrapper

    conv._convolve, conv._convolve_fused = record(conv._convolve), record(conv._convolve_fused)

    def compute_outputs(batch, x, neighbours):
        out, error = conv(x, Neighbors(neighbours), return_error=True)
        return {"out": out, "error": error, "residual": reconstructions[-1] - x}

    case.check(select_path(conv), compute_outputs, {"enc1": "mlp.0", "enc2": "mlp.1"})


def test_multi_resolution_branch(select_path):
    case = Case("mr_branch")
    branch = MultiResolution(case.config["width"], case.config["k"], "index")
    names = {"edge2": "edge2.mlp.0"}
    for golden_name, module_name in {
        "edge1": "edge1.mlp",
        "glob_": "summary",
        "up1": "up1",
        "up0": "up0",
    }.items():
        names |= {f"{golden_name}a": f"{module_name}.0", f"{golden_name}b": f"{module_name}.1"}

    inputs, outputs = {}, {}

    def record(conv, args, out):
        inputs[conv], outputs[conv] = args[0], out

    for conv in (branch.edge1, branch.edge2):
        conv.register_forward_hook(record)

    def compute_outputs(pos, batch, x):
        out = branch(x, pos, batch)
        # Each conv reads the sampled rows of the previous level's features.
        sample1 = torch.cdist(inputs[branch.edge1], x).argmin(1)
        sample2 = torch.cdist(inputs[branch.edge2], outputs[branch.edge1]).argmin(1)
        return {"out": out, "sample1": sample1, "sample2": sample2}

    case.check(select_path(branch), compute_outputs, names)


def test_merge():
    case = Case("merge")
    gate = Gate(case.get_width("x_fr"))
    case.check(gate, lambda batch, x_fr, x_mr: {"out": gate(x_fr, x_mr, Clouds.from_batch(batch))})
