import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Compose

from pyg_dense import nn
from pyg_dense import transforms as T

CUBE = torch.cartesian_prod(*[torch.tensor([0.0, 1])] * 3)
TWO_FACES = torch.tensor([[0, 2, 4], [6, 4, 2], [0, 1, 2], [3, 2, 1]]).t()  # z = 0 and x = 0


def create_cloud(size):
    """Points on the unit sphere, which are their own normals, labelled by their row."""
    pos = torch.nn.functional.normalize(torch.randn(size, 3))
    return Data(
        pos=pos, normal=pos.clone(), x=torch.rand(size, 4), y=torch.arange(size), category=torch.tensor([2])
    )


def assert_data_close(actual, expected):
    torch.testing.assert_close(actual.to_dict(), expected.to_dict())


DETERMINISTIC_TRANSFORMS = {
    "knn": lambda: T.KNNGraph(4),
    "dilated": lambda: T.DilatedKNNGraph(4, 3, key="x"),
    "adaptive": lambda: T.AdaptiveDilatedGraph(nn.ADPG(4, 2)),
    "curves": lambda: T.WalkCurves(nn.CurveGrouping(4, 5, 3), 4),
    "geometry": lambda: Compose([T.KNNGraph(3, loop=True), T.EdgeGeometry()]),
    "farthest": lambda: T.FarthestPoints(8),
    "random": lambda: T.RandomPoints(8, seed=1),
    "unit-ball": lambda: T.NormalizeUnitBall(),
    "height": lambda: T.AddHeight("y"),
    "protocol": lambda: T.Preprocessing(8),
}


@pytest.mark.parametrize("name", DETERMINISTIC_TRANSFORMS)
def test_batched_result_equals_per_cloud_results(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transform, clouds = (
        DETERMINISTIC_TRANSFORMS[name](),
        [create_cloud(size).to(device) for size in (20, 3, 1, 11)],
    )
    for module in vars(transform).values():
        if isinstance(module, torch.nn.Module):
            module.to(device)
    batch = Batch.from_data_list(clouds)
    original, batched, separate = batch.clone(), transform(batch), [transform(data) for data in clouds]
    assert_data_close(batched, Batch.from_data_list(separate))
    for actual, expected in zip(batched.to_data_list(), separate, strict=True):
        assert_data_close(actual, expected)
    assert_data_close(batch, original)


def test_transforms_run_in_loader_workers():
    class TransformedList(list):
        def __getitem__(self, index):
            return transform(super().__getitem__(index))

    transform = Compose([T.FarthestPoints(2000), T.KNNGraph(4), T.WalkCurves(nn.CurveGrouping(4, 5, 3), 4)])
    clouds = TransformedList(create_cloud(3000) for _ in range(2))
    expected = next(iter(DataLoader(clouds, 2)))  # The parent has used its threads before the fork.
    assert_data_close(next(iter(DataLoader(clouds, 2, num_workers=1, timeout=120))), expected)


def test_layers_accept_stored_graphs_and_curves():
    conv, lpfa = nn.CurveConv(8, 8, 4, 5, 3).eval(), nn.LPFAConv(4).eval()
    clouds = [create_cloud(size) for size in (20, 3, 11)]
    for data in clouds:
        data.wide = torch.randn(len(data.pos), 8)
        data.x = conv.reduce(data.wide).detach()
    transform = Compose([T.KNNGraph(5, loop=True), T.EdgeGeometry(), T.WalkCurves(conv.grouping, 4)])
    data = Batch.from_data_list([transform(data) for data in clouds])
    args = (data.wide, data.pos, data.batch)
    torch.testing.assert_close(conv(*args, graph=data.edge_index, curve_index=data.curve_index), conv(*args))
    args = (data.x, data.pos, data.edge_index)
    torch.testing.assert_close(lpfa(*args, data.edge_attr), lpfa(*args))


@pytest.mark.parametrize("sampler", [T.FarthestPoints(9, random_start=True), T.RandomPoints(9)], ids=repr)
def test_resampling_keeps_rows_aligned_and_drops_the_graph(sampler):
    before = Compose([T.KNNGraph(3), T.EdgeGeometry()])(create_cloud(30))
    after = sampler(before)
    assert len(after.y.unique()) == 9 and after.category.tolist() == [2]
    assert all(torch.equal(after[key], before[key][after.y]) for key in ("pos", "normal", "x"))
    assert after.edge_index is None and after.edge_attr is None


@pytest.mark.parametrize("transform", [T.RandomRotation("y"), T.RandomScaleShift()], ids=repr)
def test_normals_stay_unit_and_perpendicular(transform):
    normal = torch.nn.functional.normalize(torch.randn(1, 3)).expand(10, 3)
    after = transform(Data(pos=torch.linalg.cross(torch.randn(10, 3), normal), normal=normal))
    torch.testing.assert_close(after.normal.norm(dim=1), torch.ones(10))
    torch.testing.assert_close(((after.pos - after.pos[0]) * after.normal).sum(1), torch.zeros(10))


def test_uneven_scaling_drops_the_graph_and_rotation_recomputes_edge_attr():
    before = Compose([T.KNNGraph(3), T.EdgeGeometry()])(create_cloud(30))
    assert T.RandomScaleShift()(before).edge_index is None
    after = T.RandomRotation("z")(before)
    assert torch.equal(after.pos[:, 2], before.pos[:, 2]) and not torch.equal(after.pos, before.pos)
    assert torch.equal(after.edge_attr, T.EdgeGeometry()(after).edge_attr)


@pytest.mark.parametrize("transform", [T.RandomRotation(), T.RandomScaleShift(), T.RandomPoints(9)], ids=repr)
def test_random_parameters_are_per_cloud_and_seeded(transform):
    batch, draws = Batch.from_data_list([create_cloud(20)] * 2), []
    for _ in range(2):
        torch.manual_seed(3)
        draws.append(transform(batch).pos)
    assert torch.equal(*draws) and not torch.equal(*draws[0].chunk(2))


def test_shift_is_constant_within_a_cloud():
    before = create_cloud(10)
    shift = T.RandomScaleShift((1, 1), 0.2)(before).pos - before.pos
    torch.testing.assert_close(shift, shift[:1].expand(10, 3))


def test_unit_ball_normalization_and_height_feature():
    data = T.AddHeight()(T.NormalizeUnitBall()(Data(pos=torch.rand(50, 3) * 7 + 3)))
    torch.testing.assert_close(data.pos.mean(0), torch.zeros(3))
    torch.testing.assert_close(data.pos.norm(dim=1).max(), torch.tensor(1.0))
    torch.testing.assert_close(data.x[:, 0], data.pos[:, 2] - data.pos[:, 2].min())


def test_surface_samples_are_deterministic_and_area_weighted():
    mesh = Data(pos=CUBE * torch.tensor([3, 1, 1]), face=TWO_FACES)
    first, second = (T.SampleSurface(4000)(mesh) for _ in range(2))
    assert_data_close(first, second)
    is_horizontal = first.normal[:, 2].abs() == 1
    assert abs(is_horizontal.float().mean() - 0.75) < 0.03
    assert not first.pos[is_horizontal, 2].any() and not first.pos[~is_horizontal, 0].any()
    assert_data_close(T.SampleSurface(4000)(Batch.from_data_list([mesh, mesh]))[1], first)


@pytest.mark.parametrize(("scale", "shift"), [(1e11, 0), (1e-11, 0), (1, 1000), (1, 5e6)])
def test_preprocessing_is_scale_and_shift_invariant(scale, shift):
    corners = CUBE.double() + torch.rand(8, 3) / 4
    expected, actual = (
        T.Preprocessing(50)(Data(pos=pos, face=TWO_FACES)) for pos in (corners, corners * scale + shift)
    )
    assert_data_close(actual, expected)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.SampleSurface(5), "needs triangles"),
        (T.EdgeGeometry(), "no 'edge_index'"),
        (T.KNNGraph(key="h"), "no 'h'"),
    ],
)
def test_missing_attributes_are_named(transform, message):
    with pytest.raises(ValueError, match=message):
        transform(create_cloud(5))
