"""``ops.edge_terms`` in plain torch."""

from torch import Tensor
from torch.nn.functional import linear


def compute_edge_terms(
    target: Tensor,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_target: Tensor | None,
    x_source: Tensor | None,
) -> tuple[Tensor, Tensor]:
    target, source = linear(target, weight, bias), linear(source, weight)
    return (
        (target, source) if x_target is None or x_source is None else (target - x_target, source + x_source)
    )
