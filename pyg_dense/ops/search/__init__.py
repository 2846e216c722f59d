"""Exact neighbour search over ragged batches."""

from types import ModuleType

import torch
from torch import Tensor

from pyg_dense.ops.backend import launch, select_search_backend
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import is_exporting, promote_to_float32, require_positive
from pyg_dense.ops.search import reference


def search_knn(x: Tensor, sources: Clouds, y: Tensor, queries: Clouds, k: int) -> Neighbors:
    """For each row of ``y``, the ``k`` nearest rows of ``x`` in its cloud, ties to the lower index."""
    return _search_knn(x, sources, y, queries, k, self_first=False)


def search_self_knn(x: Tensor, clouds: Clouds, k: int, loop: bool = True) -> Neighbors:
    """Each row's ``k`` nearest in its own cloud. With ``loop`` the first is the row itself."""
    require_positive(k=k)
    if loop:
        return _search_knn(x, clouds, x, clouds, k, self_first=True)
    return _search_knn(x, clouds, x, clouds, k + 1, self_first=True).slice_ranks(1, k + 1)


def filter_by_radius(table: Neighbors, radius: float) -> Neighbors:
    """The entries of a search result that lie within ``radius``."""
    assert table.distance is not None
    return table.where(table.distance <= radius * radius)


def clamp_dilation(clouds: Clouds, k: int, dilation: int, loop: bool = True) -> Tensor:
    """``[N]``, ``dilation`` lowered where a cloud is too small for ``k`` ranks that far apart."""
    return clouds.broadcast_to_points(
        ((clouds.counts - (1 if loop else 2)) // max(k - 1, 1)).clamp(1, dilation)
    )


def select_dilated_ranks(candidates: Neighbors, factor: Tensor, k: int) -> Neighbors:
    """The ranks ``0, factor_i, 2 · factor_i, …`` of each row."""
    ranks = factor[:, None] * torch.arange(k, device=factor.device)
    mask = None if candidates.mask is None else candidates.mask.gather(1, ranks)
    return Neighbors(candidates.index.gather(1, ranks), mask).with_bound(candidates.num_sources)


def query_ball(x: Tensor, sources: Clouds, y: Tensor, queries: Clouds, radius: float, k: int) -> Neighbors:
    """For each row of ``y``, the ``k`` lowest rows of ``x`` within ``radius``, as the authors query it."""
    x, y = _prepare_pair(x, y)
    if is_exporting():
        index = reference.ball(x, y, sources, queries, radius, k)
    else:
        index = _ball(
            x, y, *flatten_clouds(sources), *flatten_clouds(queries), radius, k, select_search_backend(x)
        )
    return Neighbors(index, index >= 0).with_bound(x.size(0))


def prepare_points(x: Tensor, origin: Tensor | None = None) -> Tensor:
    """Makes ``x`` floating-point, finite and contiguous: then no distance is NaN, and kernels stay in bounds.

    Integer coordinates, which float32 rounds above 2²⁴, become exact offsets from ``origin`` (by default the
    first row) in float64, or in float32 on MPS, which has no float64.
    """
    if x.dim() != 2 or x.size(1) == 0:
        raise ValueError(f"points must have the shape [N, C], not {list(x.shape)}")
    if not x.is_floating_point():
        offsets = x.long() - (x[:1] if origin is None else origin).long()
        return offsets.to(torch.float32 if x.is_mps else torch.float64).contiguous()
    x = promote_to_float32(x.detach())
    return x if is_exporting() else x.nan_to_num().contiguous()


def flatten_clouds(clouds: Clouds) -> tuple[list[int], Tensor, Tensor]:
    """The fields of ``clouds``, as arguments of a custom op."""
    return list(clouds.sizes), clouds.ptr.contiguous(), clouds.batch.contiguous()


def _prepare_pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Sources and queries with one dtype and one origin."""
    if x is y:
        x = prepare_points(x)
        return x, x
    if x.dim() == y.dim() == 2 and x.size(1) != y.size(1):
        raise ValueError(f"sources have {x.size(1)} channels, but queries have {y.size(1)}")
    is_shifted = not (x.is_floating_point() or y.is_floating_point()) and x.dim() == 2 and x.size(0) > 0
    origin = x[:1] if is_shifted else x.new_zeros(())
    x, y = prepare_points(x, origin), prepare_points(y, origin)
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype), y.to(dtype)


def _search_knn(
    x: Tensor, sources: Clouds, y: Tensor, queries: Clouds, k: int, self_first: bool
) -> Neighbors:
    require_positive(k=k)
    if len(sources) != len(queries):
        raise ValueError(f"there are {len(sources)} source clouds, but {len(queries)} query clouds")
    x, y = _prepare_pair(x, y)
    if is_exporting():
        index, distance = reference.knn(x, y, sources, queries, k, self_first)
    else:
        backend = select_search_backend(x)
        index, distance = torch.ops.pyg_dense.knn.default(
            x, y, *flatten_clouds(sources), *flatten_clouds(queries), k, self_first, backend
        )
    return Neighbors(index, index >= 0 if min(sources.sizes) < k else None, distance).with_bound(x.size(0))


def _run_knn(
    x: Tensor,
    y: Tensor,
    sizes_x: list[int],
    ptr_x: Tensor,
    batch_x: Tensor,
    sizes_y: list[int],
    ptr_y: Tensor,
    batch_y: Tensor,
    k: int,
    self_first: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    if x.size(0) == 0 or y.size(0) == 0:
        return ptr_x.new_full((y.size(0), k), -1), x.new_full((y.size(0), k), torch.inf)
    sources, queries = Clouds(tuple(sizes_x), ptr_x, batch_x), Clouds(tuple(sizes_y), ptr_y, batch_y)
    return launch(_load_kernels(backend).knn, x, x, y, sources, queries, k, self_first)


# Not a `custom_op`, whose autograd wrapper costs a fifth as much as searching a small cloud.
torch.library.define("pyg_dense::knn", torch.library.infer_schema(_run_knn, mutates_args=()))
torch.library.impl("pyg_dense::knn", "default", _run_knn)


@torch.library.register_fake("pyg_dense::knn")
def _(x: Tensor, y: Tensor, *args: object) -> tuple[Tensor, Tensor]:
    shape = (y.size(0), args[6])
    return x.new_empty(shape, dtype=torch.long), x.new_empty(shape)  # type: ignore[arg-type]


@torch.library.custom_op("pyg_dense::ball", mutates_args=())
def _ball(
    x: Tensor,
    y: Tensor,
    sizes_x: list[int],
    ptr_x: Tensor,
    batch_x: Tensor,
    sizes_y: list[int],
    ptr_y: Tensor,
    batch_y: Tensor,
    radius: float,
    k: int,
    backend: str,
) -> Tensor:
    if x.size(0) == 0 or y.size(0) == 0:
        return ptr_x.new_full((y.size(0), k), -1)
    sources, queries = Clouds(tuple(sizes_x), ptr_x, batch_x), Clouds(tuple(sizes_y), ptr_y, batch_y)
    return launch(_load_kernels(backend).ball, x, x, y, sources, queries, radius, k)


@_ball.register_fake
def _(x: Tensor, y: Tensor, *args: object) -> Tensor:
    return x.new_empty((y.size(0), args[7]), dtype=torch.long)  # type: ignore[arg-type]


def _load_kernels(backend: str) -> ModuleType:
    if backend == "numba":
        from pyg_dense.ops.search import numba_kernels

        return numba_kernels
    if backend == "triton":
        from pyg_dense.ops.search import triton_kernels

        return triton_kernels
    if backend == "torch_cluster":
        from pyg_dense.ops.search import torch_cluster_kernels

        return torch_cluster_kernels
    return reference
