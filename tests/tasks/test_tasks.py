import pytest
import torch
from torch_geometric.data import Data

from pyg_dense import Clouds
from pyg_dense.io import ModelCard
from pyg_dense.tasks import create_task


def create_batch(sizes, **targets):
    return Data(
        clouds=Clouds.from_sizes(sizes), **{key: torch.tensor(value) for key, value in targets.items()}
    )


def create_report(card, out, sizes=(1,), **targets):
    task, batch = create_task(card), create_batch(sizes, **targets)
    prediction = task.compute_prediction(task.compute_scores(out, batch))
    return task.create_report(task.compute_statistics(prediction, batch))


def test_absent_part_has_iou_one():
    card = ModelCard("segmentation", list("abc"), {"A": [0, 1, 2]})
    report = create_report(card, torch.eye(3)[[0, 1, 1, 1]], [4], y=[0, 0, 1, 1], category=[0])
    assert report.metrics["instance_miou"] == pytest.approx(13 / 18)


@pytest.mark.parametrize(("restrict_parts", "expected"), [(False, (2 / 3, 1 / 2)), (True, (1, 1))])
def test_instance_and_class_miou(restrict_parts, expected):
    card = ModelCard("segmentation", list("ab"), {"A": [0], "B": [1]}, restrict_parts=restrict_parts)
    metrics = create_report(card, torch.eye(2)[[0, 0, 0]], [1, 1, 1], y=[0, 0, 1], category=[0, 0, 1]).metrics
    assert (metrics["instance_miou"], metrics["class_miou"]) == pytest.approx(expected)


def test_class_miou_without_categories_averages_the_labels_of_the_target():
    out, card = torch.eye(4)[[0, 0, 1, 2, 1, 3, 3]], ModelCard("segmentation", list("abcd"))
    report = create_report(card, out, [6, 1], y=[0, 0, 0, 0, 1, -1, -7])
    assert report.per_label == {"a": (4, 0.5, 1, 0.5), "b": (1, 0.5, 0.5, 1), "c": (0, 0, 0, 0)}
    assert report.metrics == pytest.approx({"accuracy": 0.6, "instance_miou": 1 / 3, "class_miou": 0.5})


def test_overall_and_mean_class_accuracy():
    report = create_report(
        ModelCard("classification", list("abc")), torch.eye(3)[[0] * 5], y=[0, 0, 0, 1, -1]
    )
    assert report.metrics == {"accuracy": 0.75, "class_accuracy": 0.5}


def test_normal_error_ignores_the_sign_and_zero_targets():
    out, normal = torch.tensor([[-2.0, 0, 0], [0, 3, 0], [1, 1, 1]]), [[1.0, 0, 0], [1, 0, 0], [0, 0, 0]]
    signed, unsigned = (
        create_report(ModelCard("normals", signed_normals=is_signed), out, [3], normal=normal).metrics
        for is_signed in (True, False)
    )
    assert unsigned == pytest.approx({"normal_error": 0.5, "angle_degrees": 45})
    assert signed == pytest.approx(unsigned | {"signed_normal_error": 1.5})


@pytest.mark.parametrize(
    ("task_name", "key", "labelled", "unlabelled"),
    [("segmentation", "y", [2, 0], -5), ("normals", "normal", [[0.0, 0, 1], [0, 1, 0]], [0.0, 0, 0])],
)
def test_loss_ignores_unlabelled_points(task_name, key, labelled, unlabelled):
    task, out = create_task(ModelCard(task_name, list("abc"))), torch.randn(3, 3, requires_grad=True)
    loss = task.compute_loss(out, create_batch([3], **{key: [*labelled, unlabelled]}), 0.2)
    torch.testing.assert_close(loss, task.compute_loss(out[:2], create_batch([2], **{key: labelled}), 0.2))
    assert not torch.autograd.grad(loss, out)[0][2].any()
    assert task.compute_loss(out, create_batch([3], **{key: [unlabelled] * 3}), 0.2) == 0


def test_loss_accepts_class_probabilities():
    task, out = create_task(ModelCard("classification", list("ab"))), torch.randn(2, 2)
    losses = (task.compute_loss(out, create_batch([1, 1], y=y), 0.2) for y in ([1, 0], [[0.0, 1], [1, 0]]))
    torch.testing.assert_close(*losses)


def test_scores_of_half_precision_outputs_are_float32():
    task = create_task(ModelCard("classification", list("ab")))
    assert task.compute_scores(torch.randn(2, 2).bfloat16(), Data()).dtype == torch.float32
