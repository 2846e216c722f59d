"""The linear map before a BatchNorm, under bfloat16 autocast. Its reference is ``torch.nn.Linear``.

The kernels round their operands as they load them, so no launch casts a weight, an input or a gradient. In
inference they also apply the norm, the residual and the activation; in training they sum for the norm.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.flop_counter import register_flop_formula

from pyg_dense.ops import norm as norm_ops
from pyg_dense.ops.autograd import differentiate_reference
from pyg_dense.ops.backend import launch, select_backend
from pyg_dense.ops.norm_activation.constants import MAX_PARTIAL_SUMS
from pyg_dense.ops.numerics import is_bf16_autocast_enabled

_MIN_ROWS_PER_SUM = 128
_MAX_MULTIPLICATIONS = 1 << 29  # Of a wide map. A narrow one waits for memory at any size.
_MAX_UNALIGNED_MULTIPLICATIONS = 1 << 26  # The kernels load unaligned rows element by element.


def has_kernel(x: Tensor, weight: Tensor, norm: nn.BatchNorm1d) -> bool:
    """Whether ``apply_linear_and_sum`` applies, by batch statistics; or else ``apply_linear_norm``."""
    if not is_bf16_autocast_enabled(x) or select_backend(x) != "triton" or weight.dtype != torch.float32:
        return False
    # Tested last, since torch.compile cannot compare a number of rows that depends on the data.
    if not (x.dim() == 2 and x.size(0) > 0 and x.size(1) == weight.size(1)):
        return False
    is_training = norm_ops.uses_batch_statistics(norm)
    is_supported = not _is_cublas_faster(x, weight) if is_training else not torch.is_grad_enabled()
    return is_supported and norm_ops.has_kernels(norm, x, weight)


def _is_cublas_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether cuBLAS's faster product outweighs the extra launches and passes."""
    multiplications, narrower_width = x.size(0) * weight.numel(), min(weight.shape)
    if narrower_width > 64 and (weight.size(0) % 16 or weight.size(1) % 16):
        return multiplications > _MAX_UNALIGNED_MULTIPLICATIONS
    return narrower_width > 128 and multiplications > _MAX_MULTIPLICATIONS


def apply_linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: nn.BatchNorm1d,
    residual: Tensor | None,
    slope: float,
    bias_index: Tensor | None = None,
) -> Tensor:
    """``LeakyReLU(norm(weight x + bias) + residual)``. ``bias_index`` selects a bias for each row."""
    tensors = [None if t is None else t.contiguous() for t in (residual, bias, bias_index)]
    return _linear_norm(
        x.contiguous(),
        weight,
        *tensors,
        norm.weight,
        norm.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        slope,
    )


def apply_linear_and_sum(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """``y``, and ``[parts, 2, C]``: the sums of ``y`` and ``y²`` over parts of the rows, with no gradient."""
    return _linear(x.contiguous(), weight.contiguous(), bias)


def _allocate_normalized(x: Tensor, weight: Tensor, residual: Tensor | None, *_: Any) -> Tensor:
    dtype = torch.bfloat16 if residual is None else torch.promote_types(torch.bfloat16, residual.dtype)
    return x.new_empty(x.size(0), weight.size(0), dtype=dtype)


@torch.library.custom_op("pyg_dense::linear_norm", mutates_args=())
def _linear_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    bias: Tensor | None,
    bias_index: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    slope: float,
) -> Tensor:
    out = _allocate_normalized(x, weight, residual)
    epilogue = (residual, bias, bias_index, gamma, beta, mean, variance, eps, slope)
    if _is_cublas_faster(x, weight):
        launch(_load_kernels().linear_norm, x, x.bfloat16().mm(weight.bfloat16().t()), None, out, *epilogue)
    else:
        launch(_load_kernels().linear_norm, x, x, weight.contiguous(), out, *epilogue)
    return out


def _allocate_outputs(x: Tensor, weight: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
    num_parts = torch.sym_min((x.size(0) + _MIN_ROWS_PER_SUM - 1) // _MIN_ROWS_PER_SUM, MAX_PARTIAL_SUMS)
    sums = x.new_empty(num_parts, 2, weight.size(0), dtype=torch.float32)
    return _allocate_normalized(x, weight, None), sums


@torch.library.custom_op("pyg_dense::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(x, weight, bias)
    launch(_load_kernels().linear, x, x, weight, bias, *outputs)
    return outputs


def _allocate_grads(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs]


@torch.library.custom_op("pyg_dense::linear_backward", mutates_args=())
def _backward(inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    """The gradients of ``inputs``: ``x``, the weight and, if there is one, the bias."""
    grads = _allocate_grads(inputs)
    launch(_load_kernels().linear_backward, grad, *inputs[:2], grad.contiguous(), *grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*[tensor for tensor in inputs if tensor is not None])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_grads(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    inputs = list(ctx.saved_tensors)
    if torch.is_grad_enabled():
        grads = differentiate_reference(lambda x, *rest: linear(x.float(), *rest), inputs, grad.float())
    else:
        grads = _backward(inputs, grad)
    return (*grads, None)[:3]


_linear_norm.register_fake(_allocate_normalized)
_linear.register_fake(_allocate_outputs)
_linear.register_autograd(_compute_grads, setup_context=_setup_context)
_backward.register_fake(_allocate_grads)


@register_flop_formula([torch.ops.pyg_dense.linear_norm, torch.ops.pyg_dense.linear])
def _count_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x[0] * weight.numel()


@register_flop_formula(torch.ops.pyg_dense.linear_backward)
def _count_backward_flops(inputs: list[torch.Size], *_: Any, **__: Any) -> int:
    return 4 * inputs[0][0] * inputs[1].numel()


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.linear import triton_kernels

    return triton_kernels
