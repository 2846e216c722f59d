"""Compares each op of ``torch.ops.pyg_dense`` on the selected backend with its reference."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_dense.diagnostics.comparison import Comparison, Difference, compute_errors, run_forward_backward
from pyg_dense.diagnostics.inputs import sample_surfaces
from pyg_dense.nn.linear_norm import SLOPE, LinearNorm, call_with_residual
from pyg_dense.ops import sample, search
from pyg_dense.ops.attention import attend
from pyg_dense.ops.backend import has_fused_kernels, set_backend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.curve_gate import apply_gate
from pyg_dense.ops.curve_pooling import pool_curves
from pyg_dense.ops.curve_starts import curve_starts
from pyg_dense.ops.edge_mlp import Reduction, edge_mlp
from pyg_dense.ops.edge_terms import compute_edge_terms
from pyg_dense.ops.norm import Moments
from pyg_dense.ops.norm_activation import apply_norm
from pyg_dense.ops.sample import reference as sample_reference
from pyg_dense.ops.search import reference as search_reference
from pyg_dense.ops.walk import Walker, walk
from pyg_dense.ops.weighted_gather import gather_weighted

Function = Callable[[], Tensor | Sequence[Tensor]]

K = 20
# For the outputs and the gradients. bfloat16 rounding flips the sign of a few activations' inputs.
_TOLERANCES = {False: (2e-3, 5e-3), True: (0.02, 0.08)}


class OpCase(NamedTuple):
    """``reference`` defaults to ``function`` on the ``"torch"`` backend."""

    function: Function
    leaves: Sequence[Tensor] = ()
    reference: Function | None = None


class OpCheck(NamedTuple):
    build_case: Callable[[Clouds], OpCase]
    has_bf16_variant: bool = False


def check_op(name: str, sizes: Sequence[int], device: torch.device, bf16: bool = False) -> Comparison:
    torch.manual_seed(0)
    case = OP_CHECKS[name].build_case(Clouds.from_sizes(sizes, device))
    actual = run_forward_backward(case.function, case.leaves, bf16, device)
    with set_backend("torch"):
        expected = run_forward_backward(case.reference or case.function, case.leaves, False, device)
    output_tolerance, grad_tolerance = _TOLERANCES[bf16]
    forward = Difference(float(compute_errors(actual.outputs, expected.outputs).max()), output_tolerance)
    if not case.leaves:
        return Comparison(forward)
    return Comparison(
        forward, Difference(float(compute_errors(actual.grads, expected.grads).max()), grad_tolerance)
    )


def _draw(clouds: Clouds, *shape: int, scale: float = 1) -> Tensor:
    return (scale * torch.randn(shape)).to(clouds.ptr.device).requires_grad_()


def _draw_points(clouds: Clouds, width: int = 3) -> Tensor:
    return sample_surfaces(clouds.sizes, width, clouds.ptr.device)


def _build_table(clouds: Clouds) -> Tensor:
    pos = _draw_points(clouds)
    return search_reference.knn(pos, pos, clouds, clouds, K, True)[0]


def _build_knn(width: int, k: int, clouds: Clouds) -> OpCase:
    # On a grid, distances are exact, so the order does not depend on rounding.
    x = (_draw_points(clouds, width) * 64).round()

    def call_op() -> list[Tensor]:
        table = search.search_self_knn(x, clouds, k)
        assert table.distance is not None
        return [table.marked_index, table.distance]

    return OpCase(call_op, reference=lambda: search_reference.knn(x, x, clouds, clouds, k, True))


def _build_ball(clouds: Clouds) -> OpCase:
    x = _draw_points(clouds)
    return OpCase(
        lambda: search.query_ball(x, clouds, x, clouds, 0.4, K).marked_index,
        reference=lambda: search_reference.ball(x, x, clouds, clouds, 0.4, K),
    )


def _build_fps(clouds: Clouds) -> OpCase:
    x, samples = _draw_points(clouds), clouds.clamp_sizes(16)
    return OpCase(
        lambda: sample.sample_farthest_points(x, clouds, samples, "first"),
        reference=lambda: sample_reference.fps(x, clouds, samples, torch.zeros_like(clouds.counts)),
    )


def _build_edge_mlp(reduce: Reduction, widths: Sequence[int], clouds: Clouds) -> OpCase:
    index, num_points = _build_table(clouds), clouds.num_points
    target, source = (_draw(clouds, num_points, widths[0]) for _ in range(2))
    layers = [(_draw(clouds, b, a, scale=a**-0.5), _draw(clouds, b)) for a, b in pairwise(widths)]
    scale = torch.ones_like(target[:, 0]).requires_grad_()
    projection = _draw(clouds, K, 64, widths[-1]) if reduce == "project" else None
    if layers:  # The first product is then exact in bfloat16, so that rounding cannot move a maximum.
        for tensor in (target, source):
            tensor.detach().mul_(16).round_().div_(16)
        layers[0][0].detach().copy_(layers[0][0].detach().bfloat16())
    leaves = [target, source, scale, *[tensor for layer in layers for tensor in layer]]
    return OpCase(
        lambda: edge_mlp(target, source, index, reduce, layers, scale, projection, 0.25),
        leaves if projection is None else [*leaves, projection],
    )


def _build_edge_terms(clouds: Clouds) -> OpCase:
    target, source = (_draw_points(clouds, 9) for _ in range(2))
    weight, bias, x = _draw(clouds, 24, 9), _draw(clouds, 24), _draw(clouds, clouds.num_points, 24)
    return OpCase(lambda: compute_edge_terms(target, source, weight, bias, x, x), [weight, bias, x])


def _build_weighted_gather(clouds: Clouds) -> OpCase:
    index, x = _build_table(clouds)[:, :3].clamp(min=0), _draw(clouds, clouds.num_points, 24)
    weight = _draw(clouds, *index.shape).detach()
    return OpCase(lambda: gather_weighted(x, index, weight), [x])


def _build_outermost(clouds: Clouds) -> OpCase:
    x = _draw_points(clouds)
    return OpCase(lambda: sample.sample_farthest_points(x, clouds, clouds.clamp_sizes(1), "outermost"))


def _build_walk(is_training: bool, clouds: Clouds) -> OpCase:
    index, z = _build_table(clouds), _draw(clouds, clouds.num_points, 16)
    weights, affine = _draw(clouds, 3, 32, scale=0.2), _draw(clouds, 2, 3)
    running = z.new_empty(0, 3) if is_training else torch.rand(2, 3).add(0.5).to(z.device)
    start = torch.randperm(clouds.num_points)[: 4 + clouds.num_points // 8].to(z.device)
    walker, curve_mask = Walker(weights, affine, running, [1e-5, 1e-5]), start != start[0]
    return OpCase(lambda: walk(z, index, start, curve_mask, walker, 3)[:2], [z, weights, affine])


def _build_curve_gate(clouds: Clouds) -> OpCase:
    x, weight = _draw(clouds, clouds.num_points, 16), _draw(clouds, 1, 16, scale=0.2)
    return OpCase(lambda: apply_gate(x, weight)[0], [x, weight])


def _build_curve_pooling(clouds: Clouds) -> OpCase:
    features, weight = _draw(clouds, len(clouds), 40, 5, 16), _draw(clouds, 1, 16, scale=0.2)
    mask = None if clouds.is_uniform else torch.arange(40, device=weight.device) < clouds.counts[:, None]
    return OpCase(lambda: pool_curves(features, weight, mask), [features, weight])


def _build_curve_starts(clouds: Clouds) -> OpCase:
    logit = _draw(clouds, clouds.num_points).detach()
    return OpCase(lambda: curve_starts(logit, clouds, 16)[0])


def _build_attention(clouds: Clouds) -> OpCase:
    query, key, value = (
        _draw(clouds, clouds.num_points, 8),
        *(_draw(clouds, len(clouds), 40, 8) for _ in range(2)),
    )
    mask = None if clouds.is_uniform else torch.arange(40, device=key.device) < clouds.counts[:, None]

    def call_op() -> Tensor:
        is_bf16 = torch.is_autocast_enabled(query.device.type)
        return attend(query.bfloat16() if is_bf16 else query, key, value, mask, clouds)

    return OpCase(call_op, [query, key, value])


def _build_block(call: Callable[[LinearNorm, Tensor], Tensor], is_training: bool, clouds: Clouds) -> OpCase:
    block = LinearNorm(16, 16, slope=1).train(is_training)
    for tensor in (*block.norm.parameters(), *block.norm.buffers()):
        if tensor.is_floating_point():
            tensor.detach().uniform_(0.5, 1.5)
    block, x = block.to(clouds.ptr.device), _draw(clouds, clouds.num_points, 16)
    initial_state = copy.deepcopy(block.state_dict())

    def call_op() -> list[Tensor]:
        block.load_state_dict(initial_state)
        out = call(block, x)
        return [out, *[buffer.clone() for buffer in block.buffers()]]

    return OpCase(call_op, [x, *block.parameters()] if is_training else [])


def _call_folded(block: LinearNorm, x: Tensor) -> Tensor:
    moments = Moments(torch.cat([x.sum(0, keepdim=True), x.t() @ x]), len(x)) if block.training else None
    return torch.nn.functional.linear(x, *block.fold_norm(moments))


def _call_residual(block: LinearNorm, x: Tensor) -> Tensor:
    if block.training and has_fused_kernels(x):  # On the CPU, the block would leave so few rows to torch.
        return apply_norm(block.lin(x), block.norm, x, SLOPE)
    return call_with_residual(block, x, x)


OP_CHECKS = {
    "knn, positions": OpCheck(partial(_build_knn, 3, K + 1)),
    "knn, features": OpCheck(partial(_build_knn, 64, 100)),
    "ball": OpCheck(_build_ball),
    "fps": OpCheck(_build_fps),
    "find_outermost": OpCheck(_build_outermost),
    "weighted_gather": OpCheck(_build_weighted_gather),
    "edge_terms": OpCheck(_build_edge_terms),
    "edge_mlp, moments": OpCheck(partial(_build_edge_mlp, "moments", [64])),
    "edge_mlp, max": OpCheck(partial(_build_edge_mlp, "max", [32])),
    "edge_mlp, layer and max": OpCheck(partial(_build_edge_mlp, "max", [64, 64]), True),
    "edge_mlp, gram": OpCheck(partial(_build_edge_mlp, "gram", [16, 16]), True),
    "edge_mlp, mean": OpCheck(partial(_build_edge_mlp, "mean", [16, 16, 16]), True),
    "edge_mlp, wide mean": OpCheck(partial(_build_edge_mlp, "mean", [128, 128]), True),
    "edge_mlp, project": OpCheck(partial(_build_edge_mlp, "project", [128]), True),
    "walk, training": OpCheck(partial(_build_walk, True)),
    "walk, evaluation": OpCheck(partial(_build_walk, False)),
    "curve_gate": OpCheck(_build_curve_gate),
    "curve_pooling": OpCheck(_build_curve_pooling),
    "curve_starts": OpCheck(_build_curve_starts),
    "attend": OpCheck(_build_attention, True),
    "fold_batch, track": OpCheck(partial(_build_block, _call_folded, True)),
    "fold_running": OpCheck(partial(_build_block, _call_folded, False)),
    "norm_activation": OpCheck(partial(_build_block, _call_residual, True), True),
    "linear": OpCheck(partial(_build_block, LinearNorm.forward, True), True),
    "linear_norm": OpCheck(partial(_build_block, _call_residual, False), True),
}
