import pytest
import torch

from pyg_dense import Clouds, set_backend
from pyg_dense.ops.curve_starts import curve_starts

LOGITS = {
    "distinct": torch.randn,
    "negative": lambda n: -torch.rand(n) - 5,
    "zeros of both signs": lambda n: torch.randn(n) * 0,
    "equal but for rounding": lambda n: torch.randint(-3, 4, (n,)) + 1e-7 * torch.randn(n),
}


@pytest.mark.parametrize("distribution", LOGITS)
@pytest.mark.parametrize("sizes", [(40, 40), (3, 0, 2500, 7, 8)], ids=str)
def test_kernel_matches_reference(triton_device, distribution, sizes):
    logit = LOGITS[distribution](sum(sizes)).to(triton_device)
    clouds = Clouds.from_sizes(sizes, triton_device)
    actual = curve_starts(logit, clouds, 7)
    with set_backend("torch"):
        torch.testing.assert_close(actual, curve_starts(logit, clouds, 7))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_starts_are_distinct_for_any_logits(triton_device, value):
    logit = torch.randn(20).masked_fill(torch.arange(20) > 2, value).to(triton_device)
    rows, _ = curve_starts(logit, Clouds.from_sizes([20], triton_device), 7)
    assert len(set(rows.tolist()) & set(range(20))) == 7
