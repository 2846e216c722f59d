"""A user's own files."""

import json
import shutil

import laspy
import numpy as np
import pytest
import sample_files
import torch
from sample_files import table, write
from torch_geometric.loader import DataLoader
from user_datasets import draw_box, draw_spheres, write_classes, write_labelled, write_tiles

from pyg_dense.datasets import DatasetDescription, load_described_splits, load_format1_splits, load_splits
from pyg_dense.io import ModelCard, write_ply
from pyg_dense.transforms import Preprocessing


def get_paths(splits, split):
    return [source.path for source in splits.description.splits[split]]


def get_sizes(splits):
    return len(splits.train), len(splits.validation or ()), len(splits.test)


def test_class_directories_get_a_seeded_validation_split(tmp_path):
    sample_files.modelnet(tmp_path, ("bolt", "nut"), [("", 5)])
    write(tmp_path / "nut/broken.off", "OFF\n8 12 0\n0 0 0\n")
    first, second = (load_splits(tmp_path, num_points=16) for _ in range(2))
    assert (first.card.labels, first.held_out) == (["bolt", "nut"], "validation")
    assert [int(cloud.y) for cloud in first.test] == [0, 1] and len(first.train) == 8
    assert torch.equal(first.test[0].pos, second.test[0].pos)
    assert len(first.skipped) == 1 and "broken.off" in first.skipped[0]


@pytest.mark.parametrize(
    ("names", "sizes", "held_out"),
    [(["train", "val", "test"], (6, 4, 2), "test"), (["Train", "validation"], (6, 0, 4), "validation")],
)
def test_validation_directory_is_never_trained_on(tmp_path, names, sizes, held_out):
    for name, count in zip(names, (3, 2, 1), strict=False):
        write_classes(tmp_path / name, count=count)
    splits = load_splits(tmp_path)
    assert (get_sizes(splits), splits.held_out) == (sizes, held_out)
    assert "copies of training files" in splits.description.format_summary()


def test_stored_description_gives_the_same_clouds_and_names_changes(tmp_path):
    root = write_classes(tmp_path / "data")
    splits = load_splits(root, num_points=16, up="y", validation_fraction=0.25)
    description = DatasetDescription.from_dict(json.loads(json.dumps(splits.description.to_dict())))
    assert description == splits.description and get_sizes(splits) == (6, 2, 2)
    assert "6 training, 2 validation" in description.format_summary()
    write_classes(root, ("extra", "flat"), suffix=".txt")
    moved = root.rename(tmp_path / "moved")
    loaded = load_described_splits(description, moved)
    assert loaded.card == splits.card and not description.find_changes(moved)
    for name in ("train", "validation", "test"):
        for actual, expected in zip(getattr(loaded, name), getattr(splits, name), strict=True):
            torch.testing.assert_close(actual.to_dict(), expected.to_dict(), rtol=0, atol=0)
    (moved / "tall/1.xyz").unlink()
    write(moved / "flat/0.xyz", (moved / "flat/0.xyz").read_text().replace("1", "2"))
    assert sorted(description.find_changes(moved)) == ["flat/0.xyz has changed", "tall/1.xyz is missing"]
    with pytest.raises(ValueError, match=r"tall/1\.xyz is missing"):
        description.require_unchanged(moved)


def test_clouds_are_rotated_to_the_axis_of_the_initial_model(tmp_path):
    initial_card = ModelCard("classification", preprocessing=Preprocessing(up="y"))
    splits = load_splits(write_classes(tmp_path), up="z", initial_card=initial_card)
    assert splits.train[-1].pos.std(0).argmax() == 1
    assert (splits.card.preprocessing.up, splits.card.preprocessing.default_input_up) == ("y", "z")


def test_unusual_class_and_file_names_are_read(tmp_path):
    root = write_classes(tmp_path / "data", ("__background__", "train", "valid"), 2)
    (root / "linked").symlink_to(write_classes(tmp_path / "other", ["car"], 2, ".asc") / "car")
    write(root / "train/license_plate_1.xyz", table(draw_box(0)))
    splits = load_splits(root)
    assert splits.card.labels == ["__background__", "linked", "train", "valid"]
    assert len(splits.train) + len(splits.test) == 9 and not splits.skipped


@pytest.mark.parametrize("pattern", ["{split}/{name}", "{name}/{split}"])
def test_class_names_ignore_case_and_may_be_split_names(tmp_path, pattern):
    for split, names in (("train", ["Ball", "train"]), ("test", ["ball", "train"])):
        write_classes(tmp_path, [pattern.format(split=split, name=name) for name in names], 2)
    splits = load_splits(tmp_path)
    assert [name.lower() for name in splits.card.labels] == ["ball", "train"] and get_sizes(splits) == (
        4,
        0,
        4,
    )


def test_every_skipped_file_is_named(tmp_path):
    write_classes(tmp_path)
    for name in ("flat/a.step", "flat/.b.xyz", "loose.xyz", "runs/train/run.json", "runs/train/log.csv"):
        write(tmp_path / name, table(draw_box(0)))
    write(tmp_path / "runs/model.onnx", "")
    (tmp_path / "tall/loop").symlink_to(tmp_path)
    skipped = {file.path for file in load_splits(tmp_path).description.skipped}
    assert skipped == {
        "flat/a.step",
        "flat/.b.xyz",
        "loose.xyz",
        "runs/train",
        "runs/model.onnx",
        "tall/loop",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/cone/a.ply", "", "'cone'.*no usable file"),
        ("train/cone/a.step", "", "cone has no usable file"),
        ("test/cone/a.xyz", table(draw_box(0)), "no training clouds of cone"),
    ],
)
def test_class_without_training_files_is_refused(tmp_path, name, content, message):
    for split in ("train", "test"):
        write_classes(tmp_path / split, count=1)
    write(tmp_path / name, content)
    with pytest.raises(ValueError, match=message):
        load_splits(tmp_path)


def test_point_labels_take_precedence_over_directory_names(tmp_path):
    for area in ("Area_1", "Area_2"):
        write_tiles(tmp_path / area, 2)
    splits = load_splits(tmp_path, num_points=40)
    assert (splits.card.task, splits.card.labels) == ("segmentation", ["2", "6"])
    for cloud in splits.train:  # Survey coordinates keep their digits.
        assert cloud.pos[cloud.y == 1, 2].min() > cloud.pos[cloud.y == 0, 2].max()
        assert len(cloud.pos[:, 1].unique()) == 40
    assert load_splits(tmp_path, "classification").card.labels == ["Area_1", "Area_2"]


def test_constant_label_column_does_not_make_segmentation(tmp_path):
    for index in range(4):
        write_labelled(tmp_path / "ab"[index % 2] / f"{index}.csv", draw_box(index), np.ones(40))
    assert load_splits(tmp_path).card.task == "classification"


def test_directory_of_attribute_arrays_is_one_cloud(tmp_path):
    for index in range(3):
        (room := tmp_path / f"room_{index}").mkdir()
        np.save(room / "coord.npy", draw_box(index))
        np.save(room / "color.npy", np.full((40, 3), 51, np.uint8))
        np.save(room / "segment.npy", np.arange(40).reshape(-1, 1) % 3)
    splits = load_splits(tmp_path)
    assert (splits.card.task, splits.card.labels, get_sizes(splits)) == (
        "segmentation",
        list("012"),
        (2, 0, 1),
    )
    torch.testing.assert_close(splits.train[0].color, torch.full((40, 3), 0.2))
    assert not splits.skipped


def test_label_files_beside_the_clouds(tmp_path):
    for name, num_labels in (("a", 9), ("b", 9), ("c", 9), ("short", 8)):
        write(tmp_path / f"{name}.xyz", table(torch.rand(9, 3).tolist()))
        write(tmp_path / f"{name}.seg", table([[row % 3 - 1] for row in range(num_labels)]))
    splits = load_splits(tmp_path)
    assert splits.card.labels == ["0", "1"] and sorted(splits.train[0].y.tolist()) == sorted([-1, 0, 1] * 3)
    assert "9 points, but its label file has 8" in splits.skipped[0]


@pytest.mark.parametrize("file_index", range(3))
def test_rare_label_is_a_label_of_the_model_and_is_trained_on(tmp_path, file_index):
    pos = draw_box(9, num_points=2000)
    labels = np.where(pos[:, 2] > 0.5, 6, 2)
    labels[np.linalg.norm(pos - 0.4, axis=1).argsort()[:3]] = 9
    write_labelled(write_tiles(tmp_path, 3) / f"{file_index}.csv", pos, labels)
    splits = load_splits(tmp_path, num_points=8)
    assert splits.card.labels == ["2", "6", "9"] and any((cloud.y == 2).any() for cloud in splits.train)


def test_label_that_only_held_out_files_have_is_named(tmp_path):
    write_tiles(tmp_path / "train", 2)
    write_labelled(tmp_path / "test/a.csv", draw_box(0), np.full(40, 7))
    assert "No training point has the label 7" in load_splits(tmp_path).description.format_summary()


def test_withheld_points_are_not_an_input(tmp_path):
    for index in range(2):
        las = laspy.create(point_format=6, file_version="1.4")
        las.x, las.y, las.z = draw_box(index).T
        las.classification, las.withheld = np.arange(40) % 4 + 1, np.arange(40) % 4 == 3
        las.write(tmp_path / f"{index}.las")
    splits = load_splits(tmp_path)
    assert splits.card.labels == list("123") and len(splits.train[0].pos) == len(splits.test[0].pos) == 30


def test_mixed_formats_collate(tmp_path):
    write_classes(tmp_path)
    write_ply(tmp_path / "flat/a.ply", torch.rand(30, 3), color=torch.rand(30, 3))
    splits = load_splits(tmp_path)
    assert next(iter(DataLoader([*splits.train, *splits.test], 11))).num_graphs == 11


@pytest.mark.parametrize("has_reliable_signs", [True, False])
def test_normals_are_signed_if_their_signs_are_reliable(tmp_path, has_reliable_signs):
    for index, pos in enumerate(torch.from_numpy(draw_spheres(0, 3, 200))):
        sign = 1 if has_reliable_signs else torch.randn(200, 1).sign()
        write_ply(tmp_path / f"{index}.ply", pos, normal=pos * sign)
    assert load_splits(tmp_path, "normals").card.signed_normals == has_reliable_signs


def test_format1_run_keeps_its_split(tmp_path):
    root, card = write_classes(tmp_path / "unsplit"), ModelCard("classification", ["flat", "tall"])
    write(root / "flat/license_plate.xyz", table(draw_box(0)))
    write(root / "predictions/0.xyz", table(draw_box(0)))
    assert get_paths(load_format1_splits(root, card), "test") == ["flat/4.xyz", "tall/2.xyz"]
    for name in ("train", "val", "test"):
        write_classes(tmp_path / "split" / name, count=2)
    assert get_sizes(load_format1_splits(tmp_path / "split", card)) == (8, 0, 4)
    shutil.move(root / "tall", root / "cone")
    with pytest.raises(ValueError, match="cone, tall changed"):
        load_format1_splits(root, card)


def test_format1_run_keeps_its_labels(tmp_path):
    write_labelled(write_tiles(tmp_path) / "5.csv", draw_box(0), np.arange(40) % 2 + 1)
    splits = load_format1_splits(tmp_path, ModelCard("segmentation", ["2", "6"]))
    assert splits.card.labels == ["2", "6"] and splits.description.ignored_labels == ["1"]


@pytest.mark.parametrize(
    ("name", "message"), [(None, "no files"), ("notes.md", "no data set"), ("a.xyz", "no label column")]
)
def test_unusable_directory_error_names_the_cause(tmp_path, name, message):
    if name:
        write(tmp_path / name, "0 0 0\n1 1 1\n")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_splits(tmp_path)


def test_class_directory_with_only_hidden_files_is_an_error(tmp_path):
    write(write_classes(tmp_path) / "ball/.gitkeep", "")
    with pytest.raises(ValueError, match="ball has no usable file"):
        load_splits(tmp_path)


def test_split_names_may_have_a_suffix(tmp_path):
    for count, name in enumerate(("TestSet", "eval", "train_data"), 1):
        write_classes(tmp_path / name, count=count, seed=count)
    splits = load_splits(tmp_path)
    assert (splits.card.labels, get_sizes(splits)) == (["flat", "tall"], (6, 4, 2))


def test_arrays_with_other_common_names_are_one_cloud(tmp_path):
    for index in range(5):
        (room := tmp_path / f"room{index}").mkdir()
        arrays = {"points": draw_box(index), "colors": draw_box(index + 5), "labels": np.arange(40) % 3}
        for name, array in arrays.items():
            np.save(room / f"{name}.npy", array)
    splits = load_splits(tmp_path)
    assert (splits.card.task, get_sizes(splits), splits.skipped) == ("segmentation", (4, 0, 1), [])
    assert "color" in splits.train[0]


def test_unnamed_column_that_may_be_labels_is_refused(tmp_path):
    for index in range(6):
        pos, labels = draw_box(index), np.arange(40) % 3
        write(tmp_path / f"labels/Area_{index % 2}/{index}.txt", table(np.c_[pos, labels]))
        write(
            tmp_path / f"colors/class{index % 2}/{index}.txt", table(np.c_[pos, np.outer(labels, [9, 8, 7])])
        )
    with pytest.raises(ValueError, match="--label-column -1 if it is, or --task classification"):
        load_splits(tmp_path / "labels")
    assert load_splits(tmp_path / "labels", label_column=-1).card.labels == ["0", "1", "2"]
    assert load_splits(tmp_path / "labels", "classification").card.labels == ["Area_0", "Area_1"]
    assert load_splits(tmp_path / "colors").card.task == "classification"


def test_variant_of_data_without_variants_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no variants"):
        load_splits(write_classes(tmp_path), variant="OBJ_ONLY")


def test_excluded_directory_with_files_is_named(tmp_path):
    (write_classes(tmp_path, ("a", "b", "c")) / "empty").mkdir()
    splits = load_splits(tmp_path, exclude=[tmp_path / "c", tmp_path / "empty"])
    assert (splits.card.labels, [file.path for file in splits.description.skipped]) == (["a", "b"], ["c"])
