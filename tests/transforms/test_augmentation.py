import pytest
import torch
from torch_geometric.data import Data

from pyg_dense import Clouds
from pyg_dense.transforms.augmentation import (
    AUGMENTATIONS,
    RandomOrientation,
    RandomPartialView,
    RandomPatchMix,
    build_augmentation,
)


def make_batch(sizes):
    clouds = Clouds.from_sizes(sizes)
    pos = torch.nn.functional.normalize(torch.randn(clouds.num_points, 3))
    labels = torch.arange(len(sizes))
    return Data(pos=pos, normal=pos, x=clouds.batch[:, None], y=labels, batch=clouds.batch, clouds=clouds)


def test_mixed_labels_are_proportional_to_the_points():
    mixed = RandomPatchMix(4, probability=1)(make_batch([50, 200, 7, 90]))
    expected = mixed.clouds.mean(torch.nn.functional.one_hot(mixed.x[:, 0]).float())
    torch.testing.assert_close(mixed.y, expected)
    assert 0.4 < mixed.y.diagonal().min() < 1


def test_partial_views_mix_sizes_in_a_recurring_layout():
    batch = make_batch([400] * 4)
    transform = RandomPartialView((1, 0.5), cut_probability=1)
    view = transform(batch)
    assert view.clouds.sizes == transform(batch).clouds.sizes == (400, 400, 200, 200)
    assert torch.equal(view.x[:, 0], view.batch)
    assert len(view.pos.unique(dim=0)) == 1200
    assert (view.clouds.mean(view.pos).norm(dim=1) > 0.25).tolist() == [False, False, True, True]


def test_normals_follow_a_rotation():
    batch = make_batch([30, 40])
    rotated = RandomOrientation()(batch)
    torch.testing.assert_close(rotated.normal, rotated.pos)
    torch.testing.assert_close(rotated.pos[:30] @ rotated.pos[:30].t(), batch.pos[:30] @ batch.pos[:30].t())


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_changes_a_copy(name):
    batch = make_batch([500] * 30)
    original = batch.pos.clone()
    augmented = build_augmentation([name], "z", 30)(batch)
    assert torch.equal(batch.pos, original)
    assert augmented.pos.isfinite().all() and not torch.equal(augmented.pos, original)


def test_unknown_augmentation_is_refused():
    with pytest.raises(ValueError, match="no augmentation 'flip'"):
        build_augmentation(["flip"], "z", 2)
