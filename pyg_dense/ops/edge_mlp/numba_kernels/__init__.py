"""The kernels of ``ops.edge_mlp``. The edges of a few targets pass through the whole MLP while in cache."""

from pyg_dense.ops.edge_mlp.numba_kernels.backward import edge_backward
from pyg_dense.ops.edge_mlp.numba_kernels.forward import edge_forward

__all__ = ["edge_backward", "edge_forward"]
