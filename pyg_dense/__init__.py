"""DRNet and CurveNet for PyTorch Geometric.

The attributes are imported on first access, so that ``pyg-dense --help`` does not import torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_dense.nn.pyg_compat import patch_pyg
    from pyg_dense.ops.backend import set_backend
    from pyg_dense.ops.clouds import Clouds
    from pyg_dense.ops.neighbors import Neighbors

__all__ = ["Clouds", "Neighbors", "patch_pyg", "set_backend"]


def __getattr__(name: str) -> Any:
    value: Any
    if name == "Clouds":
        from pyg_dense.ops.clouds import Clouds as value
    elif name == "Neighbors":
        from pyg_dense.ops.neighbors import Neighbors as value
    elif name == "patch_pyg":
        from pyg_dense.nn.pyg_compat import patch_pyg as value
    elif name == "set_backend":
        from pyg_dense.ops.backend import set_backend as value
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
