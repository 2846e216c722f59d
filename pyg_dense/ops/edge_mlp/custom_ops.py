"""Registers the kernels of ``ops.edge_mlp`` as custom ops, with their derivatives and FLOP counts."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pyg_dense.ops.autograd import create_zeros_like, differentiate_reference
from pyg_dense.ops.backend import launch
from pyg_dense.ops.edge_mlp import reference
from pyg_dense.ops.edge_mlp.constants import GRAM, MAX, MEAN, MOMENTS, PROJECT, REDUCTION_CODES


def allocate_outputs(
    target: Tensor, projection: Tensor, k: int, depth: int, reduce: int, backend: str
) -> tuple[Tensor, Tensor]:
    """Allocates ``out`` and ``argmax``: the edge of each maximum, or numba's sign bits of a mean's terms."""
    rows = 2 if reduce == MOMENTS else 1 + target.size(1) if reduce == GRAM else target.size(0)
    out = target.new_empty(rows, projection.size(1) if reduce == PROJECT else target.size(1))
    if backend == "numba" and reduce == MEAN and depth > 0:
        return out, target.new_empty(rows, k * target.size(1) // 16, dtype=torch.int16)
    # numba's vectors keep the ranks in the lanes of the values.
    argmax_dtype = target.dtype if backend == "numba" else torch.int16 if k < 1 << 15 else torch.int32
    return out, target.new_empty(rows if reduce == MAX else 0, target.size(1), dtype=argmax_dtype)


@torch.library.custom_op("pyg_dense::edge_mlp", mutates_args=())
def forward(
    target: Tensor,
    source: Tensor,
    weights: Tensor,
    biases: Tensor,
    projection: Tensor,
    dilation_scale: Tensor,
    index: Tensor,
    reduce: int,
    slope: float,
    bf16: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    out, argmax = allocate_outputs(target, projection, index.size(1), len(weights), reduce, backend)
    inputs = (target, source, weights, biases, projection, dilation_scale)
    launch(_load_kernels(backend).edge_forward, index, inputs, index, reduce, slope, bf16, out, argmax)
    return out, argmax


@forward.register_fake
def _(*args: Any) -> tuple[Tensor, Tensor]:
    return allocate_outputs(args[0], args[4], args[6].size(1), len(args[2]), args[7], args[-1])


@torch.library.custom_op("pyg_dense::edge_mlp_backward", mutates_args=("grads",))
def _backward(
    inputs: list[Tensor],
    index: Tensor,
    argmax: Tensor,
    grad: Tensor,
    reduce: int,
    slope: float,
    bf16: bool,
    backend: str,
    grads: list[Tensor],
) -> None:
    """Adds the gradient of each of ``inputs`` to ``grads``."""
    arguments = (tuple(inputs), index, reduce, slope, bf16, grad.contiguous(), argmax, grads)
    launch(_load_kernels(backend).edge_backward, index, *arguments)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[7:]


def _compute_grads(
    ctx: Any, grad: Tensor | None, _: Tensor | None, term_grads: Sequence[Tensor] = ()
) -> tuple[Tensor | None, ...]:
    """The gradients of ``target`` and ``source`` are added to ``term_grads`` in place, if it is given."""
    if grad is None:
        return (None,) * 11
    *inputs, index, argmax = ctx.saved_tensors
    if not torch.is_grad_enabled():
        grads = [*term_grads, *create_zeros_like(inputs[len(term_grads) :])]
        _backward(inputs, index, argmax, grad, *ctx.options, grads)
        return *grads, *[None] * 5
    reduce, slope, *_ = ctx.options

    def call_reference(
        target: Tensor, source: Tensor, weights: Tensor, biases: Tensor, projection: Tensor, scale: Tensor
    ) -> Tensor:
        layers, dilation_scale = list(zip(weights, biases, strict=True)), scale if len(scale) else None
        name = list(REDUCTION_CODES)[reduce]
        return reference.edge_mlp(target, source, index, name, layers, dilation_scale, projection, slope)

    return *differentiate_reference(call_reference, inputs, grad), *[None] * 5


forward.register_autograd(_compute_grads, setup_context=_setup_context)


class LinkedPass(torch.autograd.Function):
    """``forward``, for several passes that add to one gradient of ``target`` and one of ``source``.

    It takes two links before the arguments of ``forward``, and returns them after its outputs. The first
    pass's links are ``target`` and ``source``, and each later pass's are those that the previous one
    returned. Nothing else may use a link, since its gradient is changed in place.
    """

    @staticmethod
    def forward(ctx: Any, target_link: Tensor, source_link: Tensor, *args: Any) -> tuple[Tensor, ...]:
        output = forward(*args)
        _setup_context(ctx, args, output)
        return *output, target_link, source_link

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None, *link_grads: Any) -> tuple[Tensor | None, ...]:
        if grad is None or torch.is_grad_enabled():
            return *link_grads, *_compute_grads(ctx, grad, None)
        grads = _compute_grads(ctx, grad, None, () if link_grads[0] is None else link_grads)
        return *grads[:2], None, None, *grads[2:]


def _count_product_flops(inputs: Sequence[torch.Size], index: torch.Size, reduce: int) -> int:
    """The FLOPs of the matrix products, which are all that ``FlopCounterMode`` counts of torch's own ops."""
    (_, width), _, weights, _, projection, _ = inputs
    reduction_width = width if reduce == GRAM else projection[1]
    return 2 * index.numel() * (weights.numel() + reduction_width * width)


@register_flop_formula(torch.ops.pyg_dense.edge_mlp)
def _count_flops(*args: Any, **_: Any) -> int:
    *inputs, index, reduce, _slope, _bf16, _backend = args
    return _count_product_flops(inputs, index, reduce)


@register_flop_formula(torch.ops.pyg_dense.edge_mlp_backward)
def _count_backward_flops(
    inputs: list[torch.Size], index: torch.Size, _argmax: Any, _grad: Any, reduce: int, *_: Any, **__: Any
) -> int:
    return 2 * _count_product_flops(inputs, index, reduce)


def _load_kernels(backend: str) -> ModuleType:
    if backend == "numba":
        from pyg_dense.ops.edge_mlp import numba_kernels

        return numba_kernels
    from pyg_dense.ops.edge_mlp import triton_kernels

    return triton_kernels
