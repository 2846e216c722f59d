"""``ops.curve_gate`` in plain torch."""

from torch import Tensor

from pyg_dense.ops.numerics import promote_to_float32


def apply_gate(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    x = promote_to_float32(x)
    return scale_by_logit(x, x @ weight[0].to(x))


def scale_by_logit(x: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
    return x * logit.sigmoid()[:, None], logit.detach()
