"""``ops.attention`` in plain torch."""

import torch
from torch import Tensor

from pyg_dense.ops.clouds import Clouds
from pyg_dense.ops.numerics import gather_rows

_TILE_SIZE = 128


def _attend_dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Unscaled attention from ``[B, m, C]`` to ``[B, n, C]``; zeros where ``mask`` leaves no key."""
    score = query @ key.mT
    if mask is None:
        return score.softmax(2) @ value
    absent = ~mask[:, None]
    return score.masked_fill(absent, torch.finfo(score.dtype).min).softmax(2).masked_fill(absent, 0) @ value


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, clouds: Clouds) -> Tensor:
    key, value = key.to(query.dtype), value.to(query.dtype)
    if clouds.is_uniform:
        return _attend_dense(query.unflatten(0, (len(clouds), -1)), key, value, mask).flatten(0, 1)
    # Each tile lies in one cloud, so a cloud has less than one tile of padding, however ragged the batch.
    tiles = clouds.resized([(size + _TILE_SIZE - 1) // _TILE_SIZE for size in clouds.sizes])
    tiled_index = clouds.rank + clouds.broadcast_to_points(tiles.ptr[:-1] * _TILE_SIZE)
    tiled = query.new_zeros(tiles.num_points * _TILE_SIZE, query.size(1)).index_copy(0, tiled_index, query)
    out = _attend_dense(
        tiled.view(-1, _TILE_SIZE, query.size(1)),
        gather_rows(key, tiles.batch),
        gather_rows(value, tiles.batch),
        None if mask is None else tiles.broadcast_to_points(mask),
    )
    return out.flatten(0, 1).index_select(0, tiled_index)
