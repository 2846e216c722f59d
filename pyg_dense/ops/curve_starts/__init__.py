"""Where CurveNet's curves start."""

from types import ModuleType

import torch
from torch import Tensor

from pyg_dense.ops.backend import launch, select_search_backend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import get_tie_tolerance


def curve_starts(logit: Tensor, clouds: Clouds, count: int) -> tuple[Tensor, Tensor | None]:
    """Each cloud's ``count`` rows of largest ``logit``, in order; a tie at the cut goes to the lower.

    A smaller cloud gives all its rows, then row 0. If there is one, a ``[B, count]`` mask tells them apart.
    """
    has_kernel, mask = select_search_backend(logit) == "triton", None
    rows = (
        _select_starts(logit.contiguous(), clouds.ptr.contiguous(), count)
        if has_kernel
        else _select_reference(logit, clouds, count)
    )
    if min(clouds.sizes) < count:
        slot = torch.arange(count, device=logit.device)
        mask = slot < clouds.counts[:, None]
        rows = torch.where(mask[:, -1:], rows, (clouds.ptr[:-1, None] + slot) * mask)
    return rows.flatten(), mask


def _select_reference(logit: Tensor, clouds: Clouds, count: int) -> Tensor:
    threshold = clouds.broadcast_to_points(logit[clouds.select_topk(logit, count)[:, -1]])
    margin = get_tie_tolerance(logit.dtype) * (1 + threshold.abs())
    tier = (logit > threshold + margin).long() + (logit >= threshold - margin).long()
    rows = clouds.select_topk(tier * clouds.num_points - clouds.rank, count)
    return -(-rows).topk(count).values


def _allocate_rows(_: Tensor, ptr: Tensor, count: int) -> Tensor:
    return ptr.new_empty(ptr.size(0) - 1, count)


@torch.library.custom_op("pyg_dense::curve_starts", mutates_args=())
def _select_starts(logit: Tensor, ptr: Tensor, count: int) -> Tensor:
    rows = _allocate_rows(logit, ptr, count)
    launch(_load_kernels().curve_starts, logit, logit, ptr, get_tie_tolerance(logit.dtype), rows)
    return rows


_select_starts.register_fake(_allocate_rows)


def _load_kernels() -> ModuleType:
    from pyg_dense.ops.curve_starts import triton_kernels

    return triton_kernels
