"""Runs a function of a batch as CUDA graphs, one for each recurring batch shape."""

import copy
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.ops.backend import has_fused_kernels
from pyg_dense.ops.clouds import Clouds

Result = TypeVar("Result")

_EAGER_CALL_COUNT = 2
_MAX_GRAPH_COUNT = 16
_MAX_COUNTED_SHAPES = 256


class _GraphGroup:
    """The graphs of all runners on a device, which share one memory pool and are destroyed together.

    Destroying a graph frees the cuBLAS workspace of its stream, which the other graphs still use.
    """

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []


class _Capture(NamedTuple, Generic[Result]):
    graph: torch.cuda.CUDAGraph
    batch: Data
    result: Result
    group: _GraphGroup


_graph_groups = weakref.WeakValueDictionary[torch.device, _GraphGroup]()


class CUDAGraphRunner(Generic[Result]):
    """``function(batch)``, replayed as a CUDA graph once a batch shape has recurred.

    ``function`` runs exactly once for each call, so the results are those of eager calls. A replay may
    overwrite the tensors of any runner's earlier result. A graph freezes Python values: those that can change
    go in ``settings``, which is part of the shape.
    """

    def __init__(self, function: Callable[[Data], Result], enabled: bool = True) -> None:
        self.function, self.enabled = function, enabled
        self._call_counts: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture[Result]] = {}

    def __call__(self, batch: Data, settings: Hashable = None) -> Result:
        clouds = batch.get("clouds")
        is_capturable = self.enabled and isinstance(clouds, Clouds) and batch.pos.is_cuda
        if not (is_capturable and has_fused_kernels(batch.pos)):
            return self.function(batch)
        tensors = {name: value for name, value in batch if isinstance(value, Tensor)}
        key = (clouds.sizes, tuple((name, t.shape, t.dtype) for name, t in tensors.items()), settings)
        with torch.cuda.device_of(batch.pos):
            if key not in self._captures:
                return self._run_eagerly(key, batch, tensors)
            capture = self._captures[key]
            for name, value in tensors.items():
                capture.batch[name].copy_(value)
            capture.graph.replay()
            return capture.result

    def _run_eagerly(self, key: Hashable, batch: Data, tensors: dict[str, Tensor]) -> Result:
        """Also captures the graph for later calls, if ``key`` has recurred."""
        if len(self._call_counts) >= _MAX_COUNTED_SHAPES:
            self._call_counts.clear()
        self._call_counts[key] += 1
        if self._call_counts[key] < _EAGER_CALL_COUNT or len(self._captures) >= _MAX_GRAPH_COUNT:
            return self.function(batch)
        static_batch = copy.copy(batch).update({name: value.clone() for name, value in tensors.items()})
        group = _graph_groups.setdefault(batch.pos.device, _GraphGroup())
        # The warm-up makes the stream's library workspaces and fills the layout cache of `batch.clouds`.
        stream = _get_capture_stream(batch.pos.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self.function(batch)
        torch.cuda.current_stream().wait_stream(stream)
        graph, pool = torch.cuda.CUDAGraph(), group.graphs[0].pool() if group.graphs else None
        # "thread_local" lets NCCL's watchdog thread query its events meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            self._captures[key] = _Capture(graph, static_batch, self.function(static_batch), group)
        group.graphs.append(graph)
        return result


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: torch hands out streams from a pool of 32, and would repeat them."""
    return torch.cuda.Stream(device)
