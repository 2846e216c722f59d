"""Transforms that choose points. Per-point attributes follow; graphs and faces are dropped."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.sample import sample_farthest_points
from pyg_dense.transforms.storage import set_attribute, take_rows


@dataclass(eq=False)
class FarthestPoints(BaseTransform):
    """Up to ``num_points`` points of each cloud, in farthest-point order.

    It starts at the point farthest from the centroid, or with ``random_start`` at a random one.
    """

    num_points: int
    random_start: bool = False

    def __post_init__(self) -> None:
        require_positive(num_points=self.num_points)

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        new_clouds = clouds.clamp_sizes(self.num_points)
        rows = sample_farthest_points(
            data.pos, clouds, new_clouds, "random" if self.random_start else "outermost"
        )
        return take_rows(data, rows, new_clouds)


@dataclass(eq=False)
class RandomPoints(BaseTransform):
    """Up to ``num_points`` points of each cloud, shuffled, without replacement.

    With a ``seed`` a cloud always gets the same draw. Without, the draw comes from torch's generator.
    """

    num_points: int
    seed: int | None = None

    def __post_init__(self) -> None:
        require_positive(num_points=self.num_points)

    def forward(self, data: Data) -> Data:
        clouds, device = Clouds.from_data(data), data.pos.device
        new_clouds = clouds.clamp_sizes(self.num_points)
        if self.seed is None:
            keys = torch.randint(1 << 62, (clouds.num_points,), device=device)
        else:
            # MPS has no float64, and positive floats sort as their bit patterns do.
            keys = (
                torch.cat([_draw_uniform((size,), self.seed) for size in clouds.sizes])
                .view(torch.int64)
                .to(device)
            )
        return take_rows(
            data,
            clouds.argsort(keys)[new_clouds.rank + new_clouds.broadcast_to_points(clouds.ptr[:-1])],
            new_clouds,
        )


@dataclass(eq=False)
class SampleSurface(BaseTransform):
    """``num_points`` points on each mesh (``pos``, ``face``), uniformly by area, with the faces' ``normal``.

    A mesh always gets the same points; ``seed=None`` draws them from torch's generator. A point takes its
    other attributes from the corner of its triangle that has the largest barycentric weight in it.
    """

    num_points: int
    seed: int | None = 0

    def __post_init__(self) -> None:
        require_positive(num_points=self.num_points)

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        if data.get("face") is None or data.face.dim() != 2 or data.face.size(0) != 3:
            raise ValueError("sampling a surface needs triangles: 'face' of shape [3, F]")
        faces = data.face.t().split(Clouds.from_batch(clouds.batch[data.face[0]], len(clouds)).sizes)
        vertices, dtype, device = (
            data.pos.cpu().double(),
            data.pos.dtype,
            data.pos.device,
        )  # MPS has no float64.
        samples = [self._sample(vertices, face.cpu(), cloud) for cloud, face in enumerate(faces)]
        pos, normal, corner = (torch.cat(parts) for parts in zip(*samples, strict=True))
        new_clouds = clouds.resized([self.num_points] * len(clouds))
        data = take_rows(data, corner.to(device), new_clouds)
        set_attribute(data, "pos", pos.to(dtype).to(device), new_clouds)
        set_attribute(data, "normal", normal.to(dtype).to(device), new_clouds)
        return data

    def _sample(self, vertices: Tensor, face: Tensor, cloud: int) -> tuple[Tensor, Tensor, Tensor]:
        corners = vertices[face]
        edges = corners[:, 1:] - corners[:, :1]
        normal = torch.linalg.cross(edges[:, 0], edges[:, 1])
        area = normal.norm(dim=1)
        if not area.sum() > 0:
            raise ValueError(f"mesh {cloud} has no surface to sample")
        uniform = _draw_uniform((self.num_points, 3), self.seed)
        total = area.cumsum(0)
        face_index = torch.searchsorted(total, uniform[:, 0] * total[-1], right=True).clamp(max=len(face) - 1)
        weights = torch.where(uniform[:, 1:].sum(1, keepdim=True) > 1, 1 - uniform[:, 1:], uniform[:, 1:])
        pos = corners[face_index, 0] + (weights[..., None] * edges[face_index]).sum(1)
        nearest_corner = torch.cat([1 - weights.sum(1, keepdim=True), weights], 1).argmax(1)
        return pos, normal[face_index] / area[face_index, None], face[face_index, nearest_corner]


def keep_points(cloud: Data, mask: Tensor) -> Data:
    """One cloud without the points that ``mask`` excludes, and without the faces that touch them."""
    if mask.all():
        return cloud
    if not mask.any():
        raise ValueError("none of its points is usable")
    face, rows = cloud.get("face"), mask.nonzero()[:, 0]
    cloud = take_rows(copy.copy(cloud), rows, Clouds.from_sizes([len(rows)], rows.device))
    if face is not None:
        cloud.face = (mask.cumsum(0) - 1)[face[:, mask[face].all(0)]]
    return cloud


def _draw_uniform(shape: tuple[int, ...], seed: int | None) -> Tensor:
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float64)
