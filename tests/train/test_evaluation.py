import pytest
import torch
from small_models import MODELS, randomize_batch_norm
from torch_geometric.data import Batch, Data

from pyg_dense.io import ModelCard
from pyg_dense.tasks import ClassScore, Report
from pyg_dense.train import evaluate
from pyg_dense.train.evaluation import average_reports, create_runner
from pyg_dense.train.packed import PackedClouds
from pyg_dense.transforms import KNNGraph

CARD = ModelCard("classification", list("abcde"))


@pytest.fixture
def clouds():
    return [Data(pos=torch.rand(30, 3) + 1, y=index % 5) for index in range(6)]


def test_first_vote_is_unscaled_and_later_votes_scale_the_original(clouds):
    model, inputs = randomize_batch_norm(MODELS["curvenet-classifier"]()), []
    model.register_forward_pre_hook(lambda _, args: inputs.append(args[0].pos))
    rng_state = torch.get_rng_state()
    evaluate(model, clouds, CARD, votes=12)
    scales = torch.stack(inputs) / torch.cat([cloud.pos for cloud in clouds])
    assert (scales[0] == 1).all() and 2 / 3 - 1e-6 < scales.min() < 0.7 < 1.4 < scales.max() < 3 / 2 + 1e-6
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_evaluate_uses_the_given_runner_and_restores_each_modules_mode(clouds):
    model, calls = MODELS["curvenet-classifier"](), []
    model.encoder.eval()
    runner = create_runner(model)
    report = evaluate(model, clouds, CARD, runner=lambda batch: calls.append(batch) or runner(batch))
    assert len(calls) == 1 and report.metrics == evaluate(model, clouds, CARD).metrics
    assert model.training and not model.encoder.training


def test_nan_output_is_an_error(clouds):
    model = MODELS["curvenet-classifier"]()
    torch.nn.init.constant_(model.out.weight, torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        evaluate(model, clouds, CARD)


def test_average_reports_gives_mean_and_standard_deviation():
    report = average_reports([Report({"accuracy": s}, {"a": ClassScore(3, s)}) for s in (0.8, 0.9, 0.7)])
    assert report.metrics == pytest.approx({"accuracy": 0.8, "accuracy_std": 0.1})
    assert report.per_class["a"] == pytest.approx((3, 0.8))


def test_packed_batch_has_every_attribute_as_pyg_collates_it():
    clouds = [
        KNNGraph(2)(
            Data(pos=torch.rand(size, 3), y=size % 5, normal=torch.rand(size, 3), intensity=torch.rand(size))
        ).update({"mass": size / 2, "extent": torch.rand(1, 3), "code": torch.rand(2), "name": str(size)})
        for size in (4, 7, 5)
    ]
    batch = PackedClouds(clouds, CARD, torch.device("cpu")).batch(torch.tensor([2, 0]))
    expected = Batch.from_data_list([clouds[2], clouds[0]])
    assert batch.name == expected.name
    for key in set(expected.keys()) - {"name", "ptr"}:
        assert torch.equal(batch[key], expected[key]), key


@pytest.mark.parametrize(("y", "message"), [(None, "lacks the 'y'"), (5, "below 5"), (-1, "no cloud")])
def test_invalid_targets_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        PackedClouds([Data(pos=torch.rand(3, 3), y=y)], CARD, torch.device("cpu"))
