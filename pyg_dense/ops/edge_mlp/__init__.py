r"""An MLP over the edges of a table, reduced without ever storing an ``[N, k, C]`` tensor.

For target ``i`` and its source ``j`` of rank ``r``, with ``φ`` a LeakyReLU::

    h⁰ = φ(target_i + dilation_scale_i · source_j)
    hᵈ = φ(weight_d hᵈ⁻¹ + bias_d),    d = 1 … D

The last ``h`` is reduced for each target by ``"mean"``, ``"max"`` or ``"project"``, which is
``Σ_r projection_r h``; or over all edges by ``"moments"``, the sums of ``h`` and ``h²``, or ``"gram"``, the
sums of ``h`` and ``h hᵀ``. Those sums are differentiable and give the statistics of the next BatchNorm,
which then is a rescaling of weights. The backward pass recomputes the edges.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_dense.ops.autograd import requires_reference
from pyg_dense.ops.backend import has_fused_kernels, select_backend
from pyg_dense.ops.edge_mlp import custom_ops, reference
from pyg_dense.ops.edge_mlp.constants import REDUCTION_CODES, TRITON_WIDE_RANKS, is_narrow
from pyg_dense.ops.numerics import disable_autocast, is_bf16_autocast_enabled

Reduction = Literal["moments", "gram", "mean", "max", "project"]
Layers = Sequence[tuple[Tensor, Tensor]]

_ALIGNMENT = 16


def has_kernel(x: Tensor, width: int, depth: int, k: int, projects: bool = False) -> bool:
    """Whether the backend of ``x`` has kernels for this MLP."""
    if select_backend(x) == "triton":
        return is_narrow(width, depth, is_bf16_autocast_enabled(x)) or (
            k <= TRITON_WIDE_RANKS and not projects
        )
    return has_fused_kernels(x)


def edge_mlp(
    target: Tensor,
    source: Tensor,
    index: Tensor,
    reduce: Reduction,
    layers: Layers = (),
    dilation_scale: Tensor | None = None,
    projection: Tensor | None = None,
    slope: float = 0.2,
) -> Tensor:
    """See the module's docstring.

    Shapes:
        ``target`` ``[N, C]`` and ``source`` ``[M, C]``, float32 or float64; ``index`` ``[N, k]`` with -1
        where absent; ``layers``, pairs ``[out, in]`` and ``[out]``; ``dilation_scale`` ``[N]``;
        ``projection`` ``[k, P, out]``. The result is ``[N, out]``, ``[N, P]``, ``[2, out]`` or
        ``[1 + out, out]``.
    """
    return EdgePasses(target, source, dilation_scale).run_pass(index, reduce, layers, projection, slope)


class EdgePasses:
    """Calls of ``edge_mlp`` on the same terms, which share their padding and their gradient's memory."""

    def __init__(self, target: Tensor, source: Tensor, dilation_scale: Tensor | None = None) -> None:
        self.target, self.source, self.dilation_scale = target, source, dilation_scale
        self._aligned_terms: dict[int, list[Tensor]] = {}  # By width, like the links.
        self._links: dict[int, list[Tensor]] = {}

    def run_pass(
        self,
        index: Tensor,
        reduce: Reduction,
        layers: Layers = (),
        projection: Tensor | None = None,
        slope: float = 0.2,
    ) -> Tensor:
        target, source, scale = self.target, self.source, self.dilation_scale
        widths = [target.size(1), *[weight.size(0) for weight, _ in layers]]
        parameters = [tensor for layer in layers for tensor in layer]
        optional = [tensor for tensor in (scale, projection) if tensor is not None]
        if (
            index.numel() == 0
            or source.size(0) == 0
            or not has_kernel(target, max(widths), len(layers), index.size(1), reduce == "project")
            or requires_reference(target, source, *optional, *parameters)
        ):
            with disable_autocast(target):  # The reductions are sums over many rows.
                return reference.edge_mlp(target, source, index, reduce, layers, scale, projection, slope)
        # The kernels take one aligned width for all layers. Zero channels stay zero throughout.
        width = _align_width(max(widths))
        weights, biases = target.new_empty(0, width, width), target.new_empty(0, width)
        if layers:
            weights = _stack_layers([_pad_to(weight, width, width) for weight, _ in layers])
            biases = _stack_layers([_pad_to(bias, width) for _, bias in layers])
        if projection is None:
            out_width, projection = widths[-1], target.new_empty(0, 0, width)
        else:
            out_width = projection.size(1)
            projection = _pad_to(projection, _align_width(out_width), width)
        floats = [weights, biases, projection, target.new_empty(0) if scale is None else scale]
        floats = [tensor.to(target.dtype).contiguous() for tensor in floats]
        options = (REDUCTION_CODES[reduce], slope, is_bf16_autocast_enabled(target), select_backend(target))
        out = self._call_op(width, *floats, index.contiguous(), *options)
        if out.size(1) == out_width:
            return out
        return out[: 1 + out_width, :out_width] if reduce == "gram" else out[:, :out_width]

    def _call_op(self, width: int, *args: object) -> Tensor:
        if width not in self._aligned_terms:
            self._aligned_terms[width] = self._links[width] = [
                _pad_to(term, width).to(self.target.dtype).contiguous() for term in (self.target, self.source)
            ]
        terms = self._aligned_terms[width]
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return custom_ops.forward(*terms, *args)[0]
        out, _, *self._links[width] = custom_ops.LinkedPass.apply(*self._links[width], *terms, *args)
        return out


def _align_width(width: int) -> int:
    return width + -width % _ALIGNMENT


def _stack_layers(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _pad_to(x: Tensor, *last_sizes: int) -> Tensor:
    padding = [size - x.size(-1 - axis) for axis, size in enumerate(reversed(last_sizes))]
    return pad(x, [side for extra in padding for side in (0, extra)]) if max(padding) > 0 else x
