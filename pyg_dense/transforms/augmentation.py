"""Training augmentations for objects in the unit ball. They read no values, so a GPU is never waited for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform, Compose

from pyg_dense.ops.clouds import Clouds
from pyg_dense.transforms.geometry import Axis, NormalizeUnitBall, RandomScaleShift
from pyg_dense.transforms.storage import take_rows

_MIN_POINT_COUNT = 32


def _sample_per_cloud(clouds: Clouds, low: float, high: float, probability: Tensor | float = 1) -> Tensor:
    """``[N]``: for each cloud one value in ``[low, high]`` with ``probability``, and else zero."""
    value, draw = torch.rand(2, len(clouds), device=clouds.ptr.device)
    return clouds.broadcast_to_points((low + (high - low) * value) * (draw < probability))


def _compute_quantiles(clouds: Clouds, keys: Tensor) -> Tensor:
    """``[N]``, the fraction of each point's cloud that has smaller ``keys``."""
    ranks = torch.empty_like(clouds.batch).scatter_(0, clouds.argsort(keys), clouds.rank)
    return ranks / clouds.broadcast_to_points(clouds.counts)


@dataclass(eq=False)
class RandomPatchMix(BaseTransform):
    """Replaces up to half of a cloud by a patch of the previous cloud of the batch (RSMix, Lee et al. 2021).

    ``y`` ``[B]`` becomes class probabilities ``[B, num_classes]``, in proportion to the points.
    """

    num_classes: int
    probability: float = 0.5

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        if data.get("y") is None or data.y.shape != (len(clouds),):
            raise ValueError("mixing applies to classification only: it needs one 'y' for each cloud")
        first_rows, counts = clouds.ptr[:-1], clouds.counts
        seed_rows = first_rows + torch.randint_like(counts, 1 << 62) % counts
        seed_pos = clouds.broadcast_to_points(data.pos[seed_rows])
        order = clouds.argsort((data.pos - seed_pos).square().sum(1))
        fraction = _sample_per_cloud(clouds, 0, 0.5, self.probability)
        in_patch = clouds.rank < fraction * clouds.broadcast_to_points(counts.minimum(counts.roll(1)))
        donor_rows = clouds.broadcast_to_points(first_rows.roll(1)) + clouds.rank
        rows = order[donor_rows.where(in_patch, clouds.broadcast_to_points(first_rows) + clouds.rank)]
        data = take_rows(data, rows, clouds)
        data.pos = data.pos + (seed_pos - seed_pos[rows])
        target = (data.y[:, None] == torch.arange(self.num_classes, device=rows.device)).float()
        data.y = target.lerp(target.roll(1, 0), clouds.mean(in_patch.float())[:, None])
        return data


@dataclass(eq=False)
class RandomPartialView(BaseTransform):
    """Thins the clouds of a batch, and cuts some of them by a random plane.

    ``fractions`` are the fractions of points kept, spread over the batch in order. One batch thus mixes
    densities, which BatchNorm would otherwise hide, and batches keep one shape, as a CUDA graph needs.
    """

    fractions: tuple[float, ...] = (1, 1, 1, 0.75, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.25, 0.15)
    cut_probability: float = 0.75

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        step = len(self.fractions) / len(clouds)
        sizes = [round(size * self.fractions[int((i + 0.5) * step)]) for i, size in enumerate(clouds.sizes)]
        kept = clouds.resized(list(map(max, sizes, clouds.clamp_sizes(_MIN_POINT_COUNT).sizes)))
        direction = clouds.broadcast_to_points(torch.randn_like(data.pos[: len(clouds)]))
        depth = _compute_quantiles(clouds, (data.pos * direction).sum(1))
        # Sparse clouds are cut less often: with both losses, little is left to recognise.
        probability = self.cut_probability * (2 * kept.counts / clouds.counts).clamp(max=1)
        is_hidden = depth < _sample_per_cloud(clouds, 0.35, 0.65, probability)
        priority = torch.where(is_hidden, 2 - depth, torch.rand_like(depth))
        rows = clouds.argsort(priority)[kept.rank + kept.broadcast_to_points(clouds.ptr[:-1])]
        return take_rows(data, rows, kept)


@dataclass(eq=False)
class RandomNoise(BaseTransform):
    """Adds Gaussian noise with a deviation of up to ``deviation`` to a cloud, with ``probability``."""

    deviation: float = 0.05
    probability: float = 0.35

    def forward(self, data: Data) -> Data:
        deviation = _sample_per_cloud(Clouds.from_data(data), 0, self.deviation, self.probability)
        data.pos = data.pos + torch.randn_like(data.pos) * deviation[:, None]
        return data


@dataclass(eq=False)
class RandomOutliers(BaseTransform):
    """Moves up to ``fraction`` of a cloud's points into the cube ``±extent``, with ``probability``."""

    fraction: float = 0.02
    extent: float = 1.2
    probability: float = 0.15

    def forward(self, data: Data) -> Data:
        fraction = _sample_per_cloud(Clouds.from_data(data), 0, self.fraction, self.probability)
        outliers = torch.empty_like(data.pos).uniform_(-self.extent, self.extent)
        data.pos = torch.where((torch.rand_like(fraction) < fraction)[:, None], outliers, data.pos)
        return data


@dataclass(eq=False)
class RandomOrientation(BaseTransform):
    """Rotates a cloud and its ``normal`` by up to ``degrees`` with ``probability``.

    The rotation is about ``axis``, or by default about a random one.
    """

    degrees: float = 180.0
    probability: float = 1.0
    axis: Axis | None = None

    def forward(self, data: Data) -> Data:
        clouds = Clouds.from_data(data)
        axis = torch.randn_like(data.pos[: len(clouds)])
        if self.axis is not None:
            axis *= torch.arange(3, device=axis.device) == "xyz".index(self.axis)
        axis = clouds.broadcast_to_points(F.normalize(axis))
        angle = _sample_per_cloud(clouds, 0, self.degrees, self.probability).deg2rad()[:, None]
        for key in {"pos", "normal"} & set(data.keys()):  # Rodrigues' formula.
            vectors = data[key].to(axis)
            parallel = axis * (axis * vectors).sum(1, keepdim=True)
            data[key] = parallel + (vectors - parallel) * angle.cos() + axis.cross(vectors, 1) * angle.sin()
        return data


# Each builds its transforms from the up axis and the number of classes. They apply in this order.
AUGMENTATIONS: dict[str, Callable[[Axis, int], list[BaseTransform]]] = {
    "mix": lambda up, num_classes: [RandomPatchMix(num_classes)],
    "partial": lambda up, num_classes: [RandomPartialView()],
    "stretch": lambda up, num_classes: [RandomScaleShift((0.75, 4 / 3), 0)],
    "rotate": lambda up, num_classes: [RandomOrientation(180, 0.5, up), RandomOrientation(15, 0.2)],
    "orient": lambda up, num_classes: [RandomOrientation(180, 2 / 3)],
    "noise": lambda up, num_classes: [RandomNoise()],
    "outliers": lambda up, num_classes: [RandomOutliers()],
    "normalize": lambda up, num_classes: [NormalizeUnitBall(), RandomScaleShift((0.9, 1.1), 0.05)],
    "scale": lambda up, num_classes: [RandomScaleShift()],
}


def build_augmentation(names: Sequence[str], up: Axis, num_classes: int) -> Compose:
    if unknown := [name for name in names if name not in AUGMENTATIONS]:
        raise ValueError(f"there is no augmentation '{unknown[0]}'; choose from {', '.join(AUGMENTATIONS)}")
    builders = [build for name, build in AUGMENTATIONS.items() if name in names]
    return Compose([transform for build in builders for transform in build(up, num_classes)])
