from itertools import pairwise

from torch import Tensor, nn

from pyg_dense.nn.conv.error_minimizing_conv import ErrorMinimizingConv
from pyg_dense.nn.linear_norm import LinearNorm, call_with_context, concatenate_inputs
from pyg_dense.nn.module_utils import reset_children
from pyg_dense.nn.validation import require_channels
from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.interpolate import add_epsilon, build_interpolation
from pyg_dense.ops.numerics import require_positive
from pyg_dense.ops.sample import Sampling, check_sampling, get_start_rule, sample_farthest_points
from pyg_dense.ops.search import search_self_knn


def _build_mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*[LinearNorm(a, b) for a, b in pairwise(widths)])


class MultiResolution(nn.Module):
    """DRNet's multi-resolution branch: edge convolutions on a quarter and a sixteenth of the points.

    Their outputs are interpolated back to all points through dense skip connections.

    Args:
        channels: The input width.
        k: The two levels search ``k // 2`` and ``k // 4`` neighbors, in feature space.
        sampling: As in ``BallMaxPool``.

    Shapes:
        ``x`` ``[N, channels]``, ``pos`` ``[N, 3]``, ``batch`` ``[N]``. The output is ``[N, 16 * channels]``.
    """

    def __init__(self, channels: int, k: int = 20, sampling: Sampling = "geometric") -> None:
        super().__init__()
        require_positive(channels=channels, k=k)
        check_sampling(sampling)
        self.channels, self.sampling = channels, sampling
        self.k1, self.k2 = max(k // 2, 1), max(k // 4, 1)
        c = channels
        self.edge1 = ErrorMinimizingConv(c, 2 * c, self.k1, 2, c, back_projection=False)
        self.edge2 = ErrorMinimizingConv(2 * c, 4 * c, self.k2, back_projection=False)
        self.skip0a = LinearNorm(3 * c, 2 * c)
        self.skip1 = LinearNorm(6 * c, 2 * c)
        self.skip0b = LinearNorm(5 * c, 2 * c)
        self.summary = _build_mlp(4 * c, 8 * c, 16 * c)
        self.up2a = LinearNorm(20 * c, 4 * c)
        self.up2b = LinearNorm(4 * c, 4 * c)
        self.up1 = _build_mlp(8 * c, 4 * c, 2 * c)
        self.up0 = _build_mlp(7 * c, 8 * c, 16 * c)
        self.edge1.opt_out_of_explain()
        self.edge2.opt_out_of_explain()

    def reset_parameters(self) -> None:
        reset_children(self)

    def forward(self, x: Tensor, pos: Tensor, batch: Tensor | Clouds | None = None) -> Tensor:
        pos = require_channels("pos", pos, 3).detach()
        if require_channels("x", x, self.channels).size(0) != pos.size(0):
            raise ValueError(f"'x' has {x.size(0)} rows, but 'pos' has {pos.size(0)}")
        clouds = Clouds.resolve_batch(batch, pos)
        level1 = clouds.resized([min(max(size // 4, 1), size) for size in clouds.sizes])
        level2 = clouds.resized([min(max(size // 16, 1), size) for size in clouds.sizes])
        index1 = sample_farthest_points(pos, clouds, level1, get_start_rule(self.sampling, self.training))
        # Farthest point sampling of a farthest-point sample returns its first rows.
        index2 = level2.rank + level2.broadcast_to_points(level1.ptr[:-1])
        pos1 = pos[index1]
        to_level0 = build_interpolation(pos1, level1, pos, clouds, _compute_distance)
        to_level1 = build_interpolation(pos1[index2], level2, pos1, level1, _compute_distance)
        x1 = x.index_select(0, index1)
        a1 = self.edge1(x1, search_self_knn(x1, level1, self.k1))
        x2 = a1.index_select(0, index2)
        a2 = self.edge2(x2, search_self_knn(x2, level2, self.k2))
        s0a = self.skip0a(concatenate_inputs(to_level0(a1), x))
        s1 = self.skip1(concatenate_inputs(to_level1(a2), a1))
        s0b = self.skip0b(concatenate_inputs(to_level0(s1), s0a, x))
        r2 = self.up2b(
            call_with_context(self.up2a, a2, level2.max(self.summary(a2)), level2, context_first=True)
        )
        r1 = self.up1(concatenate_inputs(to_level1(r2), s1, a1))
        return self.up0(concatenate_inputs(to_level0(r1), s0b, s0a, x))


def _compute_distance(squared: Tensor) -> Tensor:
    return add_epsilon(squared.sqrt())
