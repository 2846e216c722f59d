from pyg_dense.ops.walk.numba_kernels.backward import walk_backward
from pyg_dense.ops.walk.numba_kernels.forward import walk

__all__ = ["walk", "walk_backward"]
