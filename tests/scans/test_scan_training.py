import json
import math
import shutil

import laspy
import numpy as np
import pytest
import torch
from small_runs import skip_pictures  # noqa: F401
from small_scans import TRAIN_ARGUMENTS, invoke, predict_files

from pyg_dense.config.labels import LabelMapping
from pyg_dense.datasets import generate_scan, load_splits
from pyg_dense.datasets.scans.crops import ColumnIndex
from pyg_dense.datasets.scans.settings import derive_voxel_size
from pyg_dense.io import load_model, write_ply
from pyg_dense.tasks.scan_segmentation import compute_lovasz_loss
from pyg_dense.train.scan_crops import ScanCrops

ONE_STEP_BATCH = ["--batch-size", 64, "--epochs", 1]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_score_equals_that_of_the_predicted_files(run_directory, scan_directory, tmp_path):
    (output,) = predict_files(run_directory, tmp_path, scan_directory / "test")
    target, prediction = np.array(output.original_classification), np.array(output.classification)
    ious = [
        ((target == code) & (prediction == code)).sum() / ((target == code) | (prediction == code)).sum()
        for code in np.unique(target)
    ]
    assert read_metrics(run_directory)["class_miou"] == pytest.approx(np.mean(ious))
    assert np.mean(ious) > 0.7
    evaluated = json.loads(invoke("evaluate", run_directory, "--json").stdout)
    assert evaluated["class_miou"] == pytest.approx(np.mean(ious))
    assert (run_directory / "samples.png").exists()


def test_card_stores_the_derived_settings(run_directory):
    card = load_model(run_directory).card
    assert card.labels == ["2", "3", "5", "6"]
    assert card.format_label("2") == "2 ground"
    assert card.preprocessing.features == ["intensity", "return_numbers", "height"]
    assert 0.25 < card.scan.voxel_size < 0.7
    assert card.scan.voxel_size < card.scan.scale < 6


def test_evaluate_on_other_data_applies_ignored_labels(run_directory, scan_directory, tmp_path):
    las = laspy.read(scan_directory / "test/3.laz")
    las.classification[:50] = 9
    las.write(tmp_path / "other.laz")
    assert "--ignore-label 9" in invoke("evaluate", run_directory, "--data", tmp_path, exit_code=1).stderr
    result = invoke(
        "evaluate", run_directory, "--data", tmp_path, "--ignore-label", 9, "--votes", 2, "--json"
    )
    assert (
        sum(entry["num_points"] for entry in json.loads(result.stdout)["per_label"].values()) == len(las) - 50
    )


def test_single_file_with_mapped_labels_trains_and_resumes(scan_directory, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(scan_directory / "train/0.laz", tmp_path / "data")
    arguments = ["--ignore-label", 6, "--merge-labels", "3,5=5", "--features", "height", *TRAIN_ARGUMENTS]
    invoke("train", "--data", tmp_path / "data", "--out", tmp_path / "run", *arguments, *ONE_STEP_BATCH)
    invoke("train", "--out", tmp_path / "run", "--resume", "--epochs", 2)
    card, metrics = load_model(tmp_path / "run").card, read_metrics(tmp_path / "run")
    assert (card.labels, card.label_mapping) == (["2", "5"], LabelMapping([6], {"3": 5, "5": 5}))
    assert (metrics["split"], metrics["epoch"]) == ("validation", 2)
    evaluated = json.loads(invoke("evaluate", tmp_path / "run", "--json").stdout)
    assert evaluated["class_miou"] == metrics["class_miou"]
    num_labelled = (laspy.read(scan_directory / "train/0.laz").classification != 6).sum()
    num_scored = sum(entry["num_points"] for entry in evaluated["per_label"].values())
    assert num_scored == pytest.approx(0.2 * num_labelled, rel=0.05)


def test_fine_tuning_with_dropout_accepts_coordinates_only(run_directory, scan_directory, tmp_path):
    scan = generate_scan(5, size=24, density=6)
    write_ply(tmp_path / "bare.ply", scan.pos)
    arguments = ["predict", tmp_path / "bare.ply", "--out", tmp_path / "out", "--model"]
    assert "has no intensity" in invoke(*arguments, run_directory, exit_code=1).stderr
    options = ["--init", run_directory, "--feature-dropout", 0.5, "--crop-size", 256, "--ignore-label", 3]
    invoke("train", "--data", scan_directory, "--out", tmp_path / "run", *options, *ONE_STEP_BATCH)
    assert read_metrics(tmp_path / "run")["accuracy"] > 0.9
    assert "bare.ply" in invoke(*arguments, tmp_path / "run").stdout


@pytest.mark.parametrize(
    ("scale", "options", "is_scan"),
    [
        (1, {}, True),
        (1, {"num_points": 64}, False),
        (1, {"scans": False}, False),
        (0.04, {}, False),
        (0.04, {"scans": True}, True),
    ],
)
def test_scans_are_told_from_objects(scale, options, is_scan, tmp_path):
    for index in range(2):
        scan = generate_scan(index, size=33)
        write_ply(tmp_path / f"{index}.ply", scan.pos * scale, label=scan.y)
    splits = load_splits(tmp_path, **options)
    assert (splits.card.scan is not None) == is_scan
    assert splits.card.preprocessing.features == ["height"] * is_scan
    assert ("Whole scans" if is_scan else "one object") in splits.description.format_summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scans": True, "num_points": 64}, "--num-points is for objects"),
        ({"scans": True, "features": ["color"]}, "has no color"),
        ({"scans": True, "features": ["extent"]}, "size of an object"),
        ({"features": ["colour"]}, "no feature 'colour'"),
        ({"voxel_size": 0}, "must be positive"),
        ({"merge_labels": ["3+4"]}, "3,4,5=5"),
        ({"merge_labels": ["3=4", "3=5"]}, "both 4 and 5"),
        ({"merge_labels": ["3=4", "4=5"]}, "list them all"),
    ],
)
def test_invalid_options_are_refused(options, message, scan_directory):
    with pytest.raises(ValueError, match=message):
        load_splits(scan_directory, **options)


def test_object_labels_are_ignored_and_merged(scan_directory):
    splits = load_splits(scan_directory, num_points=128, ignore_labels=[2], merge_labels=["3,5=4"])
    assert splits.card.labels == ["4", "6"]
    assert splits.train[0].y.unique().tolist() == [-1, 0, 1]


def test_crops_have_equal_size_and_favor_rare_labels():
    splits = load_splits(None, scans=True, crop_size=128)
    batch = ScanCrops(splits.train[:1], splits.card, torch.device("cpu")).batch(torch.arange(200))
    assert batch.clouds.sizes == (128,) * 200
    assert batch.x.shape == (200 * 128, splits.num_features)
    assert (batch.y == 1).float().mean() > 1.5 * (generate_scan(0).y == 3).float().mean()


def test_voxel_size_follows_the_unit_and_the_sparse_parts():
    pos = generate_scan(size=36).pos
    pos = pos - pos.mean(0)
    size = derive_voxel_size([pos])
    assert derive_voxel_size([1000 * pos]) == pytest.approx(1000 * size, rel=0.05)
    dense_patch = torch.rand(2 * len(pos), 3).double() * torch.tensor([2, 2, 0.01])
    assert derive_voxel_size([torch.cat([pos, dense_patch])]) > 0.1


def test_column_index_matches_brute_force():
    pos = np.random.default_rng(0).normal(size=(5000, 3)) ** 3
    index = ColumnIndex(pos)
    pos = pos[index.order]
    for center, count in ((pos[0], 700), (pos[-1], 10), (pos[7], 6000)):
        expected = np.square(pos - center)[:, :2].sum(1).argsort()[:count]
        assert index.query(pos, center, center, count).tolist() == expected.tolist()


def test_lovasz_loss_of_hard_predictions_is_one_minus_iou():
    target, prediction = torch.tensor([0, 0, 0, 1, 1, -1]), torch.tensor([0, 0, 1, 1, 2, 0])
    loss = compute_lovasz_loss(100 * torch.eye(3)[prediction], target)
    assert math.isclose(loss, 1 - (2 / 3 + 1 / 3) / 2, rel_tol=1e-5)
