"""``out_i = Σ_r weight_ir · x[index_ir]`` in one pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pyg_dense.ops.autograd import requires_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.weighted_gather import reference


def gather_weighted(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """``[N, C]`` in the dtype of ``x`` ``[M, C]``. Every entry of ``index`` ``[N, k]`` must be in range."""
    is_supported = x.dim() == 2 and x.numel() > 0 and index.numel() > 0 and not weight.requires_grad
    if not (is_supported and select_backend(x) == "triton") or requires_reference(x, weight):
        return reference.gather_weighted(x, index, weight)
    return _gather(x.contiguous(), index.contiguous(), weight.float().contiguous())


def _allocate_output(x: Tensor, index: Tensor, *_: Any) -> Tensor:
    return x.new_empty(index.size(0), x.size(1))


@torch.library.custom_op("pyg_dense::weighted_gather", mutates_args=())
def _gather(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    out = _allocate_output(x, index)
    launch(_load_kernels().gather, x, x, index, weight, out)
    return out


def _allocate_sums(grad: Tensor, _index: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    return weight.new_zeros(num_rows, grad.size(1))


@torch.library.custom_op("pyg_dense::weighted_scatter", mutates_args=())
def _scatter(grad: Tensor, index: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    """The transpose of ``_gather``, in float32. Each is the other's derivative."""
    sums = _allocate_sums(grad, index, weight, num_rows)
    launch(
        _load_kernels().scatter, grad, sums, index, weight, grad if grad.stride(1) == 1 else grad.contiguous()
    )
    return sums


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, index, weight, *_ = inputs
    ctx.save_for_backward(index, weight)
    ctx.num_rows = x.size(0)


def _compute_gather_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _scatter(grad, *ctx.saved_tensors, ctx.num_rows), None, None


def _compute_scatter_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gather(grad.contiguous(), *ctx.saved_tensors), None, None, None


_gather.register_fake(_allocate_output)
_gather.register_autograd(_compute_gather_grads, setup_context=_setup_context)
_scatter.register_fake(_allocate_sums)
_scatter.register_autograd(_compute_scatter_grads, setup_context=_setup_context)


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.weighted_gather import triton_kernels

    return triton_kernels
