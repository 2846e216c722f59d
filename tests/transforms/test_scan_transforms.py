import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_dense.config.model_card import ModelCard, PreprocessingConfig
from pyg_dense.config.options import Options
from pyg_dense.train.recipe_options import resolve_augmentation
from pyg_dense.train.recipes import RECIPES
from pyg_dense.transforms import (
    AddFeatures,
    AddHeightAboveGround,
    CropColumn,
    Preprocessing,
    RandomMirror,
    RandomRotation,
    VoxelSubsample,
)


def test_voxel_subsample_keeps_one_real_point_in_any_order():
    pos = torch.rand(2000, 3).double() * 4 + 6e6
    order = torch.randperm(len(pos))
    batch = Batch.from_data_list([Data(pos=pos, y=torch.arange(len(pos))), Data(pos=pos[order], y=order)])
    first, second = VoxelSubsample(0.5)(batch).to_data_list()
    assert (
        len(first.pos) == len((first.pos * 2).floor().unique(dim=0)) == len((pos * 2).floor().unique(dim=0))
    )
    assert torch.equal(first.pos, pos[first.y])
    assert torch.equal(first.y, second.y)


def test_crop_column_ignores_the_up_axis():
    pos = torch.randn(200, 3) * torch.tensor([1, 100, 1])
    crop = CropColumn(20, (0.5, 0, 0), up="y")(Data(pos=pos))
    assert torch.equal(crop.pos, pos[(pos[:, ::2] - torch.tensor([0.5, 0])).norm(dim=1).argsort()[:20]])
    assert CropColumn(150)(Batch.from_data_list([Data(pos=pos), Data(pos=pos[:30])])).ptr.tolist() == [
        0,
        150,
        180,
    ]


def test_height_follows_a_slope_despite_noise():
    horizontal = torch.rand(20_000, 2).double() * 40
    expected = 6.0 * ((horizontal - 20).abs().amax(1) < 3)
    pos = torch.column_stack([horizontal, 0.2 * horizontal[:, 0] + expected]) + 5e6
    noise = pos[:12] + torch.tensor([[0, 0, -30], [0, 0, 1300], [1e6, 1e6, 0]]).repeat(4, 1)
    height = AddHeightAboveGround(0.5, (3, 27))(Data(pos=torch.cat([pos, noise]))).x[: len(pos)]
    is_interior = (horizontal - 20).abs().amax(1) < 12
    assert (height[:, 1] - expected)[is_interior].abs().max() < 0.7
    assert height[(horizontal - 20).abs().amax(1) < 1, 0].abs().max() < 0.3  # The roof is wider than 3 cells.


def test_extent_is_the_size_before_normalizing_in_any_orientation():
    box = Data(pos=torch.rand(4000, 3) * torch.tensor([8, 2, 3]))
    for cloud in (box, RandomRotation()(box)):
        x = Preprocessing(4000, features=["extent"])(cloud).x
        torch.testing.assert_close(x.exp(), torch.tensor([2.0, 8, 3]).expand_as(x), rtol=0.05, atol=0)


def test_features_stay_true_under_augmentation():
    features, direction = ["normal", "height", "extent"], torch.nn.functional.normalize(torch.randn(64, 3))
    clouds = [Preprocessing(64, features=features)(Data(pos=r * direction, normal=direction)) for r in (1, 5)]
    batch, card = (
        Batch.from_data_list(clouds),
        ModelCard("normals", [], {}, PreprocessingConfig(features=features)),
    )
    augment = resolve_augmentation(
        RandomRotation("x"), Options(), RECIPES["adamw"], torch.nn.Identity(), card, 64
    )
    result = augment(batch)
    torch.testing.assert_close(result.x[:, :3], result.normal)
    torch.testing.assert_close(result.x[:64, 3], result.pos[:64, 2] - result.pos[:64, 2].min())
    assert not torch.allclose(result.normal, batch.normal)
    assert torch.equal(result.x[:, 4:], batch.x[:, 4:])


def test_mirror_keeps_the_up_axis_and_moves_normals():
    batch = Batch.from_data_list([Data(pos=torch.ones(1, 3), normal=torch.ones(1, 3))] * 32)
    result = RandomMirror()(batch)
    assert result.pos.unique(dim=0).tolist() == [[-1, 1, 1], [1, 1, 1]]
    assert torch.equal(result.normal, result.pos)


def test_missing_feature_is_named():
    with pytest.raises(ValueError, match="no intensity"):
        AddFeatures(["intensity"])(Data(pos=torch.rand(5, 3), intensity=torch.zeros(5)))
