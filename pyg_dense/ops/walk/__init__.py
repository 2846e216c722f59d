"""CurveNet's whole walk as one op.

Each step has two phases, because each of its norms spans all curves. *Scoring* updates the descriptor and
scores the candidates; *stepping* chooses one and computes the next momentum logits. A phase leaves each
curve's terms of the power sums (see ``ops.norm``) that the next one needs. With running statistics, all
phases are one kernel. The three normalised channels are the policy's score and the momentum's two logits.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import has_fused_kernels, launch, select_backend
from pyg_dense.ops.numerics import disable_autocast, get_tie_tolerance
from pyg_dense.ops.walk import reference
from pyg_dense.ops.walk.reference import MOMENTUM, POLICY, Walker, WalkOutput

__all__ = ["WalkOutput", "Walker", "walk"]

TRITON_MAX_VALUES = 8192  # One program holds the features of all candidates in its registers.


def walk(
    z: Tensor, index: Tensor, start: Tensor, curve_mask: Tensor, walker: Walker, length: int
) -> WalkOutput:
    """Walks ``length`` steps from each row ``start`` of the features ``z``.

    ``index`` is -1 where a candidate is absent. Curves outside ``curve_mask`` stay put and enter no norm. The
    kernels' power sums are float64; the reference's have the dtype of ``z``, since MPS has no float64.
    """
    is_too_large = select_backend(z) == "triton" and index.size(1) * z.size(1) > TRITON_MAX_VALUES
    if is_too_large or not has_fused_kernels(z) or requires_reference(z, walker.weights, walker.affine):
        with disable_autocast(z):
            return reference.walk(z, index, start, curve_mask, walker, length)
    inputs = (z, index, start, curve_mask, walker.weights, walker.affine, walker.running)
    outputs = _walk(*[tensor.contiguous() for tensor in inputs], walker.eps, length, select_backend(z))
    return WalkOutput(*outputs[:3])


def _allocate_outputs(
    z: Tensor, index: Tensor, start: Tensor, *args: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Allocates the outputs, the descriptors, and each candidate's score, probability and suppression."""
    num_curves, length = start.size(0), args[-2]
    features, descriptors = (z.new_empty(num_curves, length, z.size(1)) for _ in range(2))
    path, power_sums = start[:, None].repeat(1, length + 1), z.new_zeros(length, 3, 3, dtype=torch.float64)
    return features, path, power_sums, descriptors, z.new_empty(num_curves, length, 3, index.size(1))


def _sum_terms(terms: Tensor, sums: Tensor, step: int, channels: slice) -> None:
    torch.sum(terms[channels], -1, out=sums[step, channels])


@torch.library.custom_op("pyg_dense::walk", mutates_args=())
def _walk(
    z: Tensor,
    index: Tensor,
    start: Tensor,
    curve_mask: Tensor,
    weights: Tensor,
    affine: Tensor,
    running: Tensor,
    eps: list[float],
    length: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    out = features, path, power_sums, descriptors, saved = _allocate_outputs(z, index, start, length, backend)
    state = (z, index, curve_mask, weights, affine, running, path, power_sums, descriptors, saved)
    terms = power_sums.new_empty(3, 3, len(start))

    def run_phases(first: int, last: int) -> None:
        launch(
            _load_kernels(backend).walk,
            z,
            state,
            *eps,
            get_tie_tolerance(z.dtype),
            first,
            last,
            terms,
            features,
        )

    if len(running):
        run_phases(0, 2 * length)
        return out
    for step in range(length):
        if step > 0:
            _sum_terms(terms, power_sums, step, MOMENTUM)
        run_phases(2 * step, 2 * step + 1)
        _sum_terms(terms, power_sums, step, POLICY)
        run_phases(2 * step + 1, 2 * step + 2)
    return out


@torch.library.custom_op("pyg_dense::walk_backward", mutates_args=())
def _backward(
    state: list[Tensor], grad: Tensor, eps: list[float], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs the phases in reverse. Each norm sums ``gradient · standardised value`` and ``gradient``."""
    z, index, *_ = state
    num_curves, length, width = grad.shape
    sums, terms = z.new_zeros(length, 3, 2), z.new_empty(3, 2, num_curves)
    grad_z, grad_score = torch.zeros_like(z), z.new_empty(num_curves, index.size(1))
    # Each curve's term of the weights' gradient; then the gradients of its current features and descriptor.
    per_curve = z.new_zeros(num_curves, 4, 2 * width)
    grads = (grad.contiguous(), sums, terms, grad_z, per_curve, grad_score)
    for step in reversed(range(length)):
        launch(_load_kernels(backend).walk_backward, z, tuple(state), *eps, 2 * step + 1, grads)
        _sum_terms(terms, sums, step, POLICY)
        launch(_load_kernels(backend).walk_backward, z, tuple(state), *eps, 2 * step, grads)
        if step > 0:
            _sum_terms(terms, sums, step, MOMENTUM)
    return grad_z, per_curve[:, :3].sum(0), sums.mT.sum(0).contiguous()


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    z, index, _, *walker, ctx.eps, _, ctx.backend = inputs
    ctx.save_for_backward(z, index, *walker, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _compute_grads(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    state = list(ctx.saved_tensors)
    z, index, curve_mask, weights, affine, running, path, *_rest = state

    def call_reference(z: Tensor, weights: Tensor, affine: Tensor) -> Tensor:
        walker = Walker(weights, affine, running, ctx.eps)
        return reference.walk(z, index, path[:, 0], curve_mask, walker, grad.size(1), path).features

    if torch.is_grad_enabled():
        grad_z, grad_weights, grad_affine = differentiate_reference(
            call_reference, (z, weights, affine), grad
        )
    else:
        grad_z, grad_weights, grad_affine = _backward(state, grad, ctx.eps, ctx.backend)
    return grad_z, None, None, None, grad_weights, grad_affine, *[None] * 4


_walk.register_fake(_allocate_outputs)
_walk.register_autograd(_compute_grads, setup_context=_setup_context)


@_backward.register_fake
def _allocate_grads(state: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    z, _index, _curve_mask, weights, affine, *_rest = state
    return torch.empty_like(z), torch.empty_like(weights), torch.empty_like(affine)


def _count_product_flops(features: torch.Size, index: torch.Size) -> int:
    """Each step has a dot product for each candidate, one for the descriptor and four for the momentum."""
    return 2 * features.numel() * (index[1] + 5)


@register_flop_formula(torch.ops.pyg_dense.walk)
def _count_flops(_z: torch.Size, index: torch.Size, *_: Any, out_shape: Any, **__: Any) -> int:
    return _count_product_flops(out_shape[0], index)


@register_flop_formula(torch.ops.pyg_dense.walk_backward)
def _count_backward_flops(state: list[torch.Size], grad: torch.Size, *_: Any, **__: Any) -> int:
    _z, index, *_rest = state
    return 2 * _count_product_flops(grad, index)


def _load_kernels(backend: str) -> ModuleType:
    if backend == "numba":
        from pyg_dense.ops.walk import numba_kernels

        return numba_kernels
    from pyg_dense.ops.walk import triton_kernels

    return triton_kernels
