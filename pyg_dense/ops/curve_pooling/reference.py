"""``ops.curve_pooling`` in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def pool_curves(features: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return pool_by_score(features, linear(features, weight), mask)


def pool_by_score(features: Tensor, score: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    masked_score = score
    if mask is not None:  # Finite, so that an empty cloud's unused softmax gives no NaN.
        masked_score = score.masked_fill(~mask[..., None, None], torch.finfo(score.dtype).min)
    return (score.softmax(2) * features).sum(2), (masked_score.softmax(1) * features).sum(1)
