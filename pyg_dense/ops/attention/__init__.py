"""Attention from points to their own cloud's keys."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pyg_dense.ops.attention import reference
from pyg_dense.ops.autograd import differentiate_reference, requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.clouds import Clouds

TRITON_MAX_WIDTH = 64


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, clouds: Clouds) -> Tensor:
    """``[N, C]``, unscaled, for keys and values ``[B, n, C]``. Only the reference stores ``[N, n]``."""
    if query.size(0) == 0:
        return query
    backend = select_backend(query)
    has_kernel = backend == "numba" or (backend == "triton" and query.size(1) <= TRITON_MAX_WIDTH)
    if not has_kernel or requires_reference(query, key, value):
        return reference.attend(query, key, value, mask, clouds)
    dtype = torch.promote_types(query.dtype, torch.float32)  # Each key's gradient is a sum over many queries.
    inputs = [tensor.contiguous() for tensor in (query, key.to(dtype), value.to(dtype))]
    mask = None if mask is None else mask.contiguous()
    return _forward(*inputs, mask, clouds.batch.contiguous(), backend)[0]


def _allocate_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocates ``out`` and ``logsumexp``, the logarithm of each softmax's denominator."""
    return torch.empty_like(query), query.new_empty(query.size(0), dtype=torch.float32)


@torch.library.custom_op("pyg_dense::attend", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, batch: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(query)
    launch(_load_kernels(backend).attend, query, query, key, value, mask, batch, *outputs)
    return outputs


def _allocate_grads(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocates ``grad_query``, and accumulators for ``key`` and ``value``."""
    return torch.empty_like(query), key.new_zeros(2, *key.shape)


@torch.library.custom_op("pyg_dense::attend_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    batch: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grad_query, grad_key_value = _allocate_grads(query, key)
    saved = (query, key, value, mask, batch, out, logsumexp)
    launch(
        _load_kernels(backend).attend_backward, query, *saved, grad.contiguous(), grad_query, *grad_key_value
    )
    return grad_query, grad_key_value


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_grads(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    saved = query, key, value, mask, batch, *_ = ctx.saved_tensors
    if torch.is_grad_enabled():
        clouds = Clouds.from_batch(batch, key.size(0))
        grads = differentiate_reference(
            lambda q, k, v: reference.attend(q, k, v, mask, clouds), (query, key, value), grad
        )
        return *grads, None, None, None
    grad_query, grad_key_value = _backward(*saved, grad, ctx.backend)
    return grad_query, *grad_key_value, None, None, None


_forward.register_fake(_allocate_outputs)
_forward.register_autograd(_compute_grads, setup_context=_setup_context)
_backward.register_fake(_allocate_grads)


@register_flop_formula(torch.ops.pyg_dense.attend)
def _count_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * query.numel() * key[1]


@register_flop_formula(torch.ops.pyg_dense.attend_backward)
def _count_backward_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 8 * query.numel() * key[1]


def _load_kernels(backend: str) -> ModuleType:
    if backend == "numba":
        from pyg_dense.ops.attention import numba_kernels

        return numba_kernels
    from pyg_dense.ops.attention import triton_kernels

    return triton_kernels
