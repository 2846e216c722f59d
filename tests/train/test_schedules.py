import pytest

from pyg_dense.train import RECIPES
from pyg_dense.train.loop import draw_batches


@pytest.mark.parametrize("size", [2, 31, 33, 34, 65])
@pytest.mark.parametrize("recipe", ["adamw", "drnet-segmentation"])
def test_no_batch_has_one_cloud(size, recipe):
    assert min(map(len, draw_batches(size, RECIPES[recipe], 1))) >= 2


def test_papers_schedules():
    rates = {
        name: [RECIPES[name].get_learning_rate(epoch, 0.5) for epoch in (0, 21, 100, 140, 180)]
        for name in RECIPES
    }
    assert rates["curvenet-classification"][::2] == pytest.approx([0.1, 0.0505, 0.003423], rel=1e-3)
    assert rates["curvenet-segmentation"] == pytest.approx([0.05, 0.05, 0.05, 0.005, 0.0005])
    assert rates["drnet-segmentation"] == pytest.approx([0.001, 0.0005, 0.0000625, 0.000015625, 0.00001])
