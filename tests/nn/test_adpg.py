import brute_force
import pytest
import torch

from pyg_dense.nn import ADPG, ADPGConv


def test_table_has_the_dilated_ranks():
    x = torch.randn(60, 5)
    table, factor = ADPG(4, 3)(x, return_dilation=True)
    ranked = brute_force.knn(x, [60], x, [60], 12)[0]
    assert torch.equal(table.index, ranked.gather(1, factor[:, None] * torch.arange(4)))
    assert set(factor.tolist()) == {1, 2, 3}


@pytest.mark.parametrize(("size", "factor"), [(3, 1), (7, 2), (50, 3)])
def test_fixed_factor_is_clamped_to_the_cloud_size(size, factor):
    edge_index, factors = ADPG(4, dilation=3, as_edge_index=True)(torch.randn(size, 2), return_dilation=True)
    assert factors.tolist() == [factor] * size
    assert edge_index.shape == (2, size * min(size, 4))


@pytest.mark.parametrize("dilation", ["learned", "frozen"])
def test_training_changes_the_factors_unless_frozen(dilation):
    x, layer = torch.rand(200, 3), ADPGConv(3, 8, 5, 4, dilation)
    before = layer.adpg(x, return_dilation=True)[1]
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(25):
        optimizer.zero_grad()
        out, error = layer(x, return_error=True)
        ((out[:, :3] - x).square().mean() + 0.1 * error).backward()
        optimizer.step()
    changed_fraction = (layer.adpg(x, return_dilation=True)[1] != before).float().mean()
    assert changed_fraction > 0.2 if dilation == "learned" else changed_fraction == 0


def test_unused_back_projection_gets_a_zero_gradient():
    layer = ADPGConv(3, 8, 5, 2)
    layer(torch.rand(30, 3)).sum().backward()
    assert all(not weight.grad.any() for weight in layer.back.parameters())
