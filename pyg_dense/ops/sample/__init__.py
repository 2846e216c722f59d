"""Farthest point sampling over ragged batches."""

from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from pyg_dense.ops.backend import launch, select_search_backend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import get_tie_tolerance, is_exporting
from pyg_dense.ops.sample import reference
from pyg_dense.ops.search import flatten_clouds, prepare_points

Sampling = Literal["geometric", "index"]
Start = Literal["first", "outermost", "random"]


def check_sampling(sampling: str) -> None:
    if sampling not in ("geometric", "index"):
        raise ValueError(f"'sampling' must be 'geometric' or 'index', not '{sampling}'")


def get_start_rule(sampling: Sampling, training: bool) -> Start:
    if sampling == "index":
        return "first"
    return "random" if training else "outermost"


def sample_farthest_points(pos: Tensor, clouds: Clouds, samples: Clouds, start: Start) -> Tensor:
    """``samples.sizes`` distinct rows of each cloud, in order of selection, ties to the lower row.

    ``"outermost"`` starts at the point farthest from the centroid, so point order does not matter.
    """
    if any(count > size for count, size in zip(samples.sizes, clouds.sizes, strict=True)):
        raise ValueError(f"cannot sample {samples.sizes} distinct points from clouds of {clouds.sizes}")
    pos = prepare_points(pos)
    if samples.num_points == 0:
        return clouds.ptr.new_empty(0)
    start_indices = _select_start_indices(pos, clouds, start)
    if is_exporting():
        return reference.fps(pos, clouds, samples, start_indices)
    return _fps(
        pos, *flatten_clouds(clouds), *flatten_clouds(samples), start_indices, select_search_backend(pos)
    )


def _select_start_indices(pos: Tensor, clouds: Clouds, start: Start) -> Tensor:
    if start == "first":
        return clouds.ptr.new_zeros(len(clouds))
    if start == "random":
        return torch.randint(1 << 62, (len(clouds),), device=pos.device) % clouds.counts.clamp(min=1)
    if select_search_backend(pos) == "triton" and pos.size(1) == 3:
        return _find_outermost(pos, clouds.ptr.contiguous())
    return reference.find_outermost(pos, clouds)


def _allocate_indices(_pos: Tensor, ptr: Tensor) -> Tensor:
    return ptr.new_empty(ptr.size(0) - 1)


@torch.library.custom_op("pyg_dense::find_outermost", mutates_args=())
def _find_outermost(pos: Tensor, ptr: Tensor) -> Tensor:
    indices = _allocate_indices(pos, ptr)
    launch(_load_kernels("triton").find_outermost, pos, pos, ptr, get_tie_tolerance(pos.dtype), indices)
    return indices


_find_outermost.register_fake(_allocate_indices)


@torch.library.custom_op("pyg_dense::fps", mutates_args=())
def _fps(
    pos: Tensor,
    sizes: list[int],
    ptr: Tensor,
    batch: Tensor,
    sample_sizes: list[int],
    sample_ptr: Tensor,
    sample_batch: Tensor,
    start: Tensor,
    backend: str,
) -> Tensor:
    clouds, samples = Clouds(tuple(sizes), ptr, batch), Clouds(tuple(sample_sizes), sample_ptr, sample_batch)
    return launch(_load_kernels(backend).fps, pos, pos, clouds, samples, start)


@_fps.register_fake
def _(pos: Tensor, *args: Tensor) -> Tensor:
    return args[5].new_empty(args[5].shape)


def _load_kernels(backend: str) -> ModuleType:
    if backend == "numba":
        from pyg_dense.ops.sample import numba_kernels

        return numba_kernels
    if backend == "triton":
        from pyg_dense.ops.sample import triton_kernels

        return triton_kernels
    if backend == "torch_cluster":
        from pyg_dense.ops.sample import torch_cluster_kernels

        return torch_cluster_kernels
    return reference
