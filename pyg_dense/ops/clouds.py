"""How the rows of a packed tensor divide into clouds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyg_dense.ops.numerics import can_read_values, gather_rows, promote_to_float32

if TYPE_CHECKING:
    from torch_geometric.data import Data

_MAX_CACHED_LAYOUTS = 16


@dataclass(frozen=True, eq=False)
class Clouds:
    """A batch layout: sizes on the host, offsets on the device.

    Layers accept it wherever they accept ``batch``. They then neither wait for the device nor check
    values, which is what ``torch.compile`` and CUDA graphs need.

    Attributes:
        sizes: The number of points of each cloud.
        ptr: ``[B + 1]``, the first row of each cloud, then the number of rows.
        batch: ``[N]``, the cloud of each row.
    """

    sizes: tuple[int, ...]
    ptr: Tensor
    batch: Tensor
    _resized_cache: dict[tuple[int, ...], Clouds] = field(default_factory=dict, repr=False)

    @staticmethod
    def from_sizes(sizes: Sequence[int], device: torch.device | str | None = None) -> Clouds:
        sizes = tuple(sizes)
        if len(sizes) == 0 or min(sizes) < 0:
            raise ValueError(f"cloud sizes must be one or more non-negative numbers, but are {sizes}")
        ids = torch.arange(len(sizes) + 1, device=device)
        if len(sizes) == 1:
            return Clouds(sizes, ids * sizes[0], ids.new_zeros(sizes[0]))
        if min(sizes) == max(sizes):  # No copy from the host, which a CUDA graph could not capture.
            return Clouds(sizes, ids * sizes[0], ids[:-1, None].repeat(1, sizes[0]).flatten())
        ptr = torch.tensor([0, *accumulate(sizes)]).to(ids.device, non_blocking=True)
        return Clouds(sizes, ptr, ids[:-1].repeat_interleave(ptr.diff(), output_size=sum(sizes)))

    @staticmethod
    def from_ptr(ptr: Tensor) -> Clouds:
        offsets = ptr.cpu()
        if offsets.dim() != 1 or offsets.numel() < 2 or offsets[0] != 0:
            raise ValueError("'ptr' must be a vector of two or more offsets that starts at 0")
        return Clouds.from_sizes(offsets.diff().tolist(), ptr.device)

    @staticmethod
    def from_batch(batch: Tensor, num_clouds: int | None = None) -> Clouds:
        """``num_clouds`` is needed only to keep empty clouds at the end."""
        return Clouds.resolve_batch_and_flag(batch, batch, num_clouds)[0]

    @staticmethod
    def from_data(data: Data) -> Clouds:
        """The layout of a ``Data`` or ``Batch`` with ``pos``."""
        if data.pos is None:
            raise ValueError("the data has no 'pos'")
        batch, num_clouds = get_batch_layout(data)
        return Clouds.resolve_batch(batch, data.pos, num_clouds)

    @staticmethod
    def resolve_batch(batch: Tensor | Clouds | None, points: Tensor, num_clouds: int | None = None) -> Clouds:
        """The layout of ``points``, which are checked for NaN unless it is a ``Clouds`` already."""
        check = not isinstance(batch, Clouds) and can_read_values(points)
        clouds, is_finite = Clouds.resolve_batch_and_flag(
            batch, points, num_clouds, points.isfinite().all() if check else None
        )
        if not is_finite:
            clouds.require_finite(points)
        return clouds

    @staticmethod
    def resolve_batch_and_flag(
        batch: Tensor | Clouds | None,
        points: Tensor,
        num_clouds: int | None = None,
        flag: Tensor | None = None,
    ) -> tuple[Clouds, bool]:
        """The layout of ``points`` and the value of a scalar ``flag``, in one wait for the device."""
        if isinstance(batch, Tensor):
            if batch.dim() != 1 or batch.is_floating_point():
                raise ValueError(f"'batch' must be an integer vector, not {batch.dtype} {list(batch.shape)}")
            batch = batch.to(points.device, torch.long)
            host = (batch if flag is None else torch.cat([batch, flag[None]])).cpu()
            flag = None if flag is None else host[-1]
            sizes = _count_points(host[: batch.numel()], num_clouds)
            clouds = Clouds.from_sizes(sizes, points.device)
        else:
            clouds = Clouds.from_sizes([points.size(0)], points.device) if batch is None else batch
        if clouds.num_points != points.size(0):
            raise ValueError(f"'batch' covers {clouds.num_points} points, but there are {points.size(0)}")
        return clouds.to(points.device), flag is None or bool(flag)

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Clouds(sizes={self.sizes})"

    @property
    def num_points(self) -> int:
        return sum(self.sizes)

    @property
    def is_uniform(self) -> bool:
        return min(self.sizes) == max(self.sizes) > 0

    @property
    def counts(self) -> Tensor:
        """``sizes`` on the device."""
        return self.ptr[1:] - self.ptr[:-1]

    @property
    def rank(self) -> Tensor:
        """``[N]``, the index of each row within its cloud."""
        return torch.arange(self.num_points, device=self.ptr.device) - self.broadcast_to_points(self.ptr[:-1])

    def to(self, device: torch.device | str) -> Clouds:
        ptr = self.ptr.to(device)
        return self if ptr.device == self.ptr.device else Clouds(self.sizes, ptr, self.batch.to(device))

    def resized(self, sizes: Sequence[int]) -> Clouds:
        """A layout on the same device. It is cached, since a CUDA graph cannot copy one from the host."""
        if torch.compiler.is_compiling():
            return Clouds.from_sizes(sizes, self.ptr.device)
        sizes = tuple(sizes)
        if sizes in self._resized_cache:
            return self._resized_cache[sizes]
        with torch.inference_mode(False):  # A later backward pass may save its tensors.
            layout = Clouds.from_sizes(sizes, self.ptr.device)
        if can_read_values(self.ptr) and len(self._resized_cache) < _MAX_CACHED_LAYOUTS:
            self._resized_cache[sizes] = layout
        return layout

    def clamp_sizes(self, limit: int) -> Clouds:
        return self.resized([min(size, limit) for size in self.sizes])

    def require_finite(self, values: Tensor, name: str = "the input") -> None:
        non_finite = (~values.isfinite()).nonzero()
        if len(non_finite):
            row = int(non_finite[0, 0])
            raise ValueError(f"cloud {int(self.batch[row])} has NaN or infinity in row {row} of {name}")

    def broadcast_to_points(self, per_cloud: Tensor) -> Tensor:
        """``[B, ...]`` to ``[N, ...]``."""
        if self.is_uniform:
            return (
                per_cloud[:, None].expand(-1, self.sizes[0], *per_cloud.shape[1:]).contiguous().flatten(0, 1)
            )
        return gather_rows(per_cloud, self.batch)

    def apply_per_cloud(self, x: Tensor, per_cloud: Tensor, operation: str) -> Tensor:
        """``x`` with its cloud's row applied by ``"add"`` or ``"mul"``, by broadcasting if possible."""
        apply = torch.add if operation == "add" else torch.mul
        if self.is_uniform:
            return apply(x.unflatten(0, (len(self), -1)), per_cloud[:, None]).flatten(0, 1)
        return apply(x, self.broadcast_to_points(per_cloud))

    def max(self, x: Tensor) -> Tensor:
        """``[N, ...]`` to ``[B, ...]``; zeros for an empty cloud."""
        if not self.is_uniform:
            return self._scatter(promote_to_float32(x) if x.requires_grad else x, "max").to(x)
        dense = x.unflatten(0, (len(self), -1))
        # amax has the faster forward pass, but its backward pass sweeps the input several times.
        return dense.max(1).values if x.requires_grad else dense.amax(1)

    def mean(self, x: Tensor) -> Tensor:
        """``[N, ...]`` to ``[B, ...]``; zeros for an empty cloud."""
        if self.is_uniform:
            return (
                x.unflatten(0, (len(self), -1))
                .sum(1, dtype=promote_to_float32(x[:0]).dtype)
                .div(self.sizes[0])
                .to(x)
            )
        return self._scatter(promote_to_float32(x), "mean").to(x)

    def _scatter(self, x: Tensor, reduce: str) -> Tensor:
        from torch_geometric.utils import scatter  # Seconds to import, and the search ops do without.

        return scatter(x, self.batch, 0, len(self), reduce)

    def argsort(self, keys: Tensor) -> Tensor:
        """``[N]``, the rows of each cloud in turn by increasing key, ties to the lower row."""
        order = keys.argsort(stable=True)
        return order[self.batch[order].argsort(stable=True)]

    def select_topk(self, scores: Tensor, count: int) -> Tensor:
        """``[B, count]``, each cloud's rows by falling score, with ties in any order.

        A smaller cloud repeats its last row, and an empty one gives an arbitrary row.
        """
        slot = torch.arange(count, device=scores.device)
        if self.is_uniform:
            top = scores.view(len(self), -1).topk(min(count, self.sizes[0])).indices
            return top[:, slot.clamp(max=self.sizes[0] - 1)] + self.ptr[:-1, None]
        return self.argsort(-scores)[torch.minimum(self.ptr[:-1, None] + slot, self.ptr[1:, None] - 1)]


def get_batch_layout(data: Data) -> tuple[Tensor | Clouds | None, int | None]:
    """The ``batch`` of a ``Data`` (its ``clouds`` attribute if it has one) and its number of clouds."""
    if "clouds" in data:
        return data.clouds, None
    return data.batch, data.ptr.numel() - 1 if "ptr" in data else None


def _count_points(batch: Tensor, num_clouds: int | None) -> list[int]:
    if batch.numel() and (batch[0] < 0 or (batch[1:] < batch[:-1]).any()):
        raise ValueError("'batch' must be sorted and non-negative: keep the points of each cloud together")
    sizes = batch.bincount(minlength=num_clouds or 1).tolist()
    if num_clouds and len(sizes) > num_clouds:
        raise ValueError(f"'batch' names cloud {len(sizes) - 1}, but the batch size is {num_clouds}")
    return sizes
