import json
import shutil

import numpy as np
import pytest
import torch
from golden import DATA
from small_runs import skip_pictures  # noqa: F401
from user_datasets import (
    draw_box,
    draw_spheres,
    invoke,
    invoke_json,
    save_untrained_model,
    train_run,
    write_classes,
    write_labelled,
    write_tiles,
)

from pyg_dense.config.model_card import PreprocessingConfig
from pyg_dense.datasets import load_splits
from pyg_dense.datasets.held_out import load_held_out
from pyg_dense.io import ModelCard, load_model, read_cloud, write_ply
from pyg_dense.predict import predict


def test_run_is_evaluated_on_its_stored_split(tmp_path):
    data, run = write_tiles(tmp_path / "mine/scans"), tmp_path / "run"
    metrics = train_run(data, run)
    write_tiles(data / "added", 7, seed=1)
    for arguments in ([], ["--data", data]):
        result = invoke_json("evaluate", run, *arguments)
        assert (result["clouds"], result["class_miou"]) == (1, metrics["class_miou"])
    assert (
        invoke_json("evaluate", run, "--data", write_tiles(tmp_path / "other/scans", seed=2))["clouds"] == 5
    )
    copy = shutil.copytree(data, tmp_path / "copy")
    assert "trained on copies" in invoke("evaluate", run, "--data", copy).stderr
    shutil.rmtree(data)
    assert invoke_json("evaluate", run, "--data", copy)["class_miou"] == metrics["class_miou"]
    assert "is missing" in invoke("evaluate", run, exit_code=1).stderr


def test_validation_directory_chooses_the_epoch(tmp_path):
    for seed, (split, count) in enumerate((("train", 3), ("val", 2), ("test", 1))):
        write_classes(tmp_path / "data" / split, count=count, seed=seed)
    metrics = train_run(tmp_path / "data", tmp_path / "run")
    assert (metrics["num_training_clouds"], metrics["selected_on"], metrics["clouds"]) == (6, "validation", 2)
    assert "accuracy std" in invoke("evaluate", tmp_path / "run", "--votes=2", "--repeats=2").stdout


@pytest.mark.parametrize("config", [PreprocessingConfig(up="y"), PreprocessingConfig(input_up="y")])
def test_other_data_have_the_models_input_axis(tmp_path, config):
    card = ModelCard("classification", ["tall", "other", "flat"], preprocessing=config)
    expected = load_splits(write_classes(tmp_path), up="y", initial_card=card)
    splits = load_held_out(card, tmp_path)
    assert splits.description.preprocessing == expected.card.preprocessing == config
    assert torch.equal(splits.test[0].pos, expected.train[0].pos)
    assert [int(cloud.y) for cloud in splits.test] == [2] * 5 + [0] * 5


def test_segmentation_score_is_that_of_predict_on_every_labelled_point(tmp_path):
    card = ModelCard("segmentation", ["1", "2", "6"], preprocessing=PreprocessingConfig(24, input_up="y"))
    model, data = (
        save_untrained_model(tmp_path / "model.safetensors", card),
        write_tiles(tmp_path / "data", 2),
    )
    write_labelled(
        data / "stray.csv", np.r_[draw_box(0, num_points=99), [[9, 9, 9]]], [-1] * 20 + [2, 6] * 40
    )
    clouds = [read_cloud(file) for file in sorted(data.iterdir())]
    target = torch.cat([cloud.y for cloud in clouds])
    prediction = torch.tensor([1, 2, 6])[torch.cat([predict(load_model(model), c).values for c in clouds])]
    target, prediction = target[target >= 0], prediction[target >= 0]
    assert len(prediction.unique()) > 1
    result, ious = invoke_json("evaluate", model, "--data", data), []
    for code in (2, 6):
        is_target, is_predicted = target == code, prediction == code
        hits = int((is_target & is_predicted).sum())
        ious.append(hits / int((is_target | is_predicted).sum()))
        assert result["per_label"][str(code)] == {
            "num_points": int(is_target.sum()),
            "iou": ious[-1],
            "precision": hits / max(int(is_predicted.sum()), 1),
            "recall": hits / int(is_target.sum()),
        }
    assert result["class_miou"] == pytest.approx(sum(ious) / 2)
    assert "Precision" in invoke("evaluate", tmp_path, "--data", data).stdout


def test_normals_score_is_that_of_predict(tmp_path):
    card = ModelCard("normals", preprocessing=PreprocessingConfig(24, input_up="y"))
    model, pos = save_untrained_model(tmp_path / "model", card), torch.from_numpy(draw_spheres(0, 1, 200)[0])
    write_ply(tmp_path / "sphere.ply", pos, normal=pos)
    cosine = (predict(load_model(model), read_cloud(tmp_path / "sphere.ply")).values * pos).sum(1)
    result = invoke_json("evaluate", model, "--data", tmp_path)
    assert result["normal_error"] == pytest.approx(1 - float(cosine.abs().mean()), abs=1e-5)
    assert result["signed_normal_error"] == pytest.approx(1 - float(cosine.mean()), abs=1e-5)


def test_label_that_the_model_lacks_is_named(tmp_path):
    with pytest.raises(ValueError, match="label 'tall', which the model lacks"):
        load_held_out(ModelCard("classification", ["flat", "cone"]), write_classes(tmp_path))


def test_format1_run_evaluates_to_its_stored_metrics():
    expected = json.loads((DATA / "format1/metrics.json").read_text())
    result = invoke_json("evaluate", DATA / "format1")
    assert result["clouds"] == expected["clouds"]
    assert result["normal_error"] == pytest.approx(expected["normal_error"], abs=2e-3)
