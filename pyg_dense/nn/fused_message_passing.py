"""The decision between ``propagate`` and a fused op, and the overrides of PyG's private methods."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Optional

import torch
from torch import Tensor, nn
from torch_geometric.nn import MaxAggregation, MeanAggregation, MessagePassing, SumAggregation

from pyg_dense.nn.linear_norm import is_fusable
from pyg_dense.nn.module_utils import (
    get_message_hooks,
    get_parameter_dtype,
    has_message_passing_hooks,
    is_unmodified,
    reset_children,
)
from pyg_dense.nn.validation import Graph, Pair
from pyg_dense.ops.neighbors import Neighbors
from pyg_dense.ops.numerics import gather_rows, is_exporting, promote_to_float32

_METHOD_NAMES = ("propagate", "message", "aggregate", "update")
_AGGREGATION_TYPES = {"sum": SumAggregation, "mean": MeanAggregation, "max": MaxAggregation}


class FusedBlock(NamedTuple):
    """A submodule that a fused op computes as a ``LinearNorm`` with this ``slope`` and no bias."""

    module: nn.Module
    slope: float


class FusedMessagePassing(MessagePassing):
    """A layer that ``message`` defines, and that a fused op computes whenever ``can_fuse``.

    A class with such an op passes the class argument ``fused_aggrs``, the reductions that the op has. The op
    then stands for that class's ``propagate``, ``message``, ``aggregate`` and ``update``.
    """

    _fused_aggrs: ClassVar[tuple[str, ...]] = ()
    _fused_methods: ClassVar[tuple[Callable[..., Any], ...]] = ()

    def __init_subclass__(cls, fused_aggrs: tuple[str, ...] = (), **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if fused_aggrs:
            cls._fused_aggrs = fused_aggrs
            cls._fused_methods = tuple(getattr(cls, name) for name in _METHOD_NAMES)

    def __init__(self, node_dim: int = 0, decomposed_layers: int = 1, **kwargs: Any) -> None:
        if node_dim not in (0, -2):
            raise ValueError(f"'node_dim' must be 0 or -2, since the inputs are [N, C], but is {node_dim}")
        if decomposed_layers != 1:
            raise ValueError(
                f"'decomposed_layers' must be 1, as 'message' mixes channels, but is {decomposed_layers}"
            )
        super().__init__(node_dim=0, **kwargs)

    def reset_parameters(self) -> None:
        reset_children(self)

    def can_fuse(self, graph: Graph | None = None) -> bool:
        """Whether the fused op applies, and nothing could tell it from ``propagate``."""
        if self.explain or self.decomposed_layers != 1 or self.get_fused_aggr() is None:
            return False
        if graph is not None:
            is_table = isinstance(graph, Neighbors)
            if (graph.index if is_table else graph).numel() == 0:  # type: ignore[union-attr]
                return False
            # ONNX has no stable sort for the conversion, and a trace would fix the degrees of one graph.
            if not is_table and (is_exporting() or torch.jit.is_tracing()):
                return False
        for name, method in zip(_METHOD_NAMES, self._fused_methods, strict=True):
            if getattr(type(self), name) is not method or name in self.__dict__:
                return False
        if has_message_passing_hooks(self):
            return False
        for module, slope in self.get_fused_blocks():
            if not is_fusable(module) or module.slope != slope or module.lin.bias is not None:  # type: ignore[union-attr]
                return False
        return True

    def get_fused_blocks(self) -> Sequence[FusedBlock]:
        """The submodules that the fused op reads instead of calling them."""
        return []

    def get_fused_aggr(self) -> str | None:
        """The fused op's name for ``aggr_module``, or ``None`` if it has no such reduction."""
        for name in self._fused_aggrs:
            if is_unmodified(self.aggr_module, _AGGREGATION_TYPES[name]):
                return name
        return None

    def opt_out_of_explain(self) -> None:
        """For a layer that builds its own graph, to which an explainer's edge mask cannot apply."""
        for module in self.modules():
            if isinstance(module, MessagePassing):
                module.explain = False

    def get_edge_mask(self) -> Tensor:
        """``[E]``, the weights that an explainer gives to the edges of the user's graph."""
        return self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask

    def propagate_graph(self, graph: Graph, num_sources: int, num_targets: int, **kwargs: Any) -> Tensor:
        """``propagate`` for a source-to-target graph and ``Pair`` attributes, whatever the ``flow``."""
        edge_index = graph.edge_index() if isinstance(graph, Neighbors) else graph
        step = 1 if self.flow == "source_to_target" else -1
        kwargs = {
            name: (v.source, v.target)[::step] if isinstance(v, Pair) else v for name, v in kwargs.items()
        }
        size = (num_sources, num_targets)[::step]
        return self.propagate(edge_index if step == 1 else edge_index.flip(0), size=size, **kwargs)

    def propagate_with_messages(
        self, graph: Graph, num_sources: int, num_targets: int, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """``propagate_graph``, and the messages ``[E, C]`` that it aggregated. ``message`` runs only once."""
        recorded: list[Tensor] = []
        key = _get_thread_key()

        def record(_module: nn.Module, _inputs: Any, messages: Tensor) -> None:
            if _get_thread_key() == key:
                recorded.append(messages)

        get_message_hooks(self)[key] = record
        try:
            out = self.propagate_graph(graph, num_sources, num_targets, **kwargs)
        finally:
            del get_message_hooks(self)[key]
        messages = recorded[0]
        return out, self.explain_message(messages, num_targets) if self.explain else messages

    # PyG inspects this signature and that of `message`, and cannot read "X | None".
    def aggregate(
        self,
        inputs: Tensor,
        index: Tensor,
        ptr: Optional[Tensor] = None,  # noqa: UP045
        dim_size: Optional[int] = None,  # noqa: UP045
    ) -> Tensor:
        """PyG's aggregation, accumulated in at least float32 unless it has parameters of its own."""
        dtype = get_parameter_dtype(self.aggr_module, torch.promote_types(inputs.dtype, torch.float32))
        return super().aggregate(inputs.to(dtype), index, ptr, dim_size).to(inputs.dtype)

    def _index_select(self, src: Tensor, index: Tensor) -> Tensor:
        return gather_rows(src, index)

    def _collect(self, args: Any, edge_index: Tensor, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Applies ``dilation_scale`` to ``x_j - x_i``, so that any ``message`` trains the dilations."""
        out = super()._collect(args, edge_index, size, kwargs)
        if kwargs.get("dilation_scale") is not None and "x_j" in out:
            x_target = kwargs["x"][1 if self.flow == "source_to_target" else 0]
            x_i, x_j = gather_rows(x_target, out["index"]), out["x_j"]
            scale = promote_to_float32(kwargs["dilation_scale"]).index_select(0, out["index"])[:, None]
            out["x_j"] = x_j + ((scale - 1) * (x_j - x_i)).to(x_j.dtype)
        return out

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keeps PyG's plain ``propagate``. The generated one skips ``_collect``, reads bipartite pairs
        differently, and on any error leaves a subclass with the arguments of its parent's ``message``."""


def _get_thread_key() -> int:
    """A key for the current thread. It is negative, unlike the ids of hook handles."""
    return -1 if torch.compiler.is_compiling() else -threading.get_ident()
