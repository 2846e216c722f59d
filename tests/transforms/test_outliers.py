import h5py
import pytest
import torch
from torch.nn.functional import normalize
from torch_geometric.data import Batch, Data

from pyg_dense.transforms import Preprocessing, RemoveOutliers


def draw_sphere(num_points):
    return normalize(torch.randn(num_points, 3))


def get_inlier_rows(*parts):
    pos = torch.cat(parts)
    return RemoveOutliers()(Data(pos=pos, row=torch.arange(len(pos)))).row.tolist()


@pytest.mark.parametrize("num_points", [40, 1000, 6000])
@pytest.mark.parametrize(
    "outliers",
    [
        torch.tensor([[3.0, 0, 0]]),
        torch.tensor([[4.0, 0, 0], [0, -5, 0], [1e30, 0, 0]]),
        torch.full((30, 3), -4e6),  # Invalid returns at the origin of a survey.
    ],
    ids=["one", "several", "coincident"],
)
def test_far_points_are_removed(num_points, outliers):
    assert get_inlier_rows(draw_sphere(num_points), outliers) == list(range(num_points))


def test_small_far_cluster_is_removed_and_a_second_object_is_kept():
    assert len(get_inlier_rows(draw_sphere(1000), draw_sphere(10) * 0.05 + 3)) == 1000
    assert len(get_inlier_rows(draw_sphere(1000), draw_sphere(100) * 0.3 + 3)) == 1100


@pytest.mark.parametrize(("body_size", "pole_size"), [(5000, 12), (5000, 300), (1000, 10), (160, 8)])
def test_thin_part_is_kept(body_size, pole_size):
    pole = torch.linspace(1, 4, pole_size + 1)[1:, None] * torch.eye(3)[2] + torch.randn(pole_size, 3) * 0.01
    assert len(get_inlier_rows(draw_sphere(body_size), pole)) == body_size + pole_size


@pytest.mark.parametrize(
    "draw",
    [
        lambda: draw_sphere(160),
        lambda: draw_sphere(160).repeat(6, 1),
        lambda: draw_sphere(1024) + 0.04 * torch.randn(1024, 3),
        lambda: torch.zeros(50, 3),
    ],
    ids=["sparse", "duplicated", "noisy", "coincident"],
)
def test_clean_cloud_is_unchanged(draw):
    pos = draw()
    assert len(get_inlier_rows(pos)) == len(pos)


@pytest.mark.parametrize("sampler", ["farthest", "random"])
def test_stray_point_does_not_change_the_sample(sampler):
    pos, preprocessing = draw_sphere(300).double() + 5e6, Preprocessing(64, sampler)
    with_stray = Data(pos=torch.cat([pos[:9], torch.zeros(1, 3), pos[9:]]))
    samples = preprocessing(Batch.from_data_list([Data(pos=pos), with_stray]))
    assert torch.equal(samples[0].pos, samples[1].pos)


def test_real_shapes_keep_their_points_and_their_scale(real_data):
    with h5py.File(real_data / "modelnet40_h5/ply_data_train0.h5") as file:
        shapes = torch.from_numpy(file["data"][:200:4]).float()
    num_removed, num_rescaled = 0, 0
    for shape in shapes:
        pos = torch.cat([shape, torch.rand(15, 3) * 3 - 1.5])
        rows = torch.tensor(get_inlier_rows(pos))
        num_removed += len(shape) - int((rows < len(shape)).sum())
        num_rescaled += not 0.9 < pos[rows].norm(dim=1).max() < 1.15
    assert num_removed < len(shapes) and num_rescaled <= 2
