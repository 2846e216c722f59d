import numpy as np
import pytest
import torch
from sample_files import write
from torch_geometric.data import Data
from user_datasets import draw_spheres, write_hdf5

from pyg_dense.datasets import load_described_splits, load_format1_splits, load_splits
from pyg_dense.io import ModelCard
from pyg_dense.transforms import Preprocessing


def write_classes(path, *clouds):
    pos = np.concatenate(clouds)
    return write_hdf5(path, data=pos, label=np.arange(len(pos)) % 2)


def get_sizes(splits):
    return len(splits.train), len(splits.validation or ()), len(splits.test)


def test_normalized_clouds_keep_the_protocol(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_classes(tmp_path / f"{split}.h5", pos := draw_spheres(seed, 4))
    assert torch.equal(load_splits(tmp_path, num_points=16).test[1].pos, torch.from_numpy(pos[1, :16]))


@pytest.mark.parametrize("modify", [lambda pos: pos * 30 + 100, lambda pos: np.sort(pos, 1) / 1.75])
def test_other_clouds_are_preprocessed_as_predict_does(tmp_path, modify):
    for seed, split in enumerate(("train", "test")):
        write_classes(tmp_path / f"{split}.h5", pos := modify(draw_spheres(seed, 4)))
    splits = load_splits(tmp_path, num_points=16)
    expected = Preprocessing.from_config(splits.card.preprocessing)(Data(pos=torch.from_numpy(pos[1])))
    assert torch.equal(splits.test[1].pos, expected.pos)
    assert torch.equal(load_described_splits(splits.description).test[1].pos, expected.pos)


def test_each_cloud_is_in_one_split(tmp_path):
    train, validation, test = (draw_spheres(seed, count) for seed, count in enumerate((6, 4, 2)))
    contents = {"train": [train], "val": [validation], "trainval": [train, validation], "test_eval": [test]}
    for name, clouds in contents.items():
        write_classes(tmp_path / f"{name}.h5", *clouds)
    splits = load_splits(tmp_path)
    assert get_sizes(splits) == (6, 4, 2) and "trainval.h5: 10 of its clouds" in splits.skipped[0]
    format1 = load_format1_splits(tmp_path, ModelCard("classification", ["0", "1"]))
    assert get_sizes(format1) == (6 + 10 + 10 + 4 + 2, 0, 2)


def test_list_files_take_precedence_over_names(tmp_path):
    for seed, name in enumerate(("a", "b", "train_old")):
        write_classes(tmp_path / f"{name}.h5", draw_spheres(seed, 2 + 2 * seed))
    write(tmp_path / "train_files.txt", "data/release/b.h5\n")
    write(tmp_path / "test_files.txt", "data/release/a.h5\n")
    splits = load_splits(tmp_path)
    assert get_sizes(splits) == (4, 0, 2) and "train_old.h5" in splits.skipped[0]


@pytest.mark.parametrize("cloud_label", [np.zeros(5), np.arange(5), None])
def test_own_point_labels_are_not_shapenet_parts(tmp_path, cloud_label):
    parts = np.arange(5 * 40).reshape(5, 40) % 3
    labels = {"label": parts} if cloud_label is None else {"label": cloud_label, "pid": parts}
    write_hdf5(tmp_path / "parts.h5", data=draw_spheres(0, 5), **labels)
    splits = load_splits(tmp_path, num_points=16)
    assert (splits.card.task, splits.card.labels, splits.card.categories) == ("segmentation", list("012"), {})
    assert get_sizes(splits) == (4, 0, 1) and len(splits.test[0].original.pos) == 40


def test_shapenet_release_is_found_from_the_outer_directory_and_trains_on_validation(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        path = tmp_path / f"hdf5_data/ply_data_{split}0.h5"
        write_hdf5(path, data=draw_spheres(seed, 2), label=[[0], [4]], pid=np.repeat([[1], [13]], 40, 1))
    write(tmp_path / "hdf5_data/all_object_categories.txt", "Airplane 02691156\n")
    splits = load_splits(tmp_path)
    assert (get_sizes(splits), splits.num_classes, splits.card.preprocessing.up) == ((4, 0, 2), 50, "y")
    assert int(splits.test[1].category) == 4 and not splits.skipped


def test_normals_release_is_signed(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_hdf5(tmp_path / f"normal_{split}.h5", xyz=(pos := draw_spheres(seed, 3)), normal=pos)
    card = load_splits(tmp_path).card
    assert card.task == "normals" and card.signed_normals
    with pytest.raises(ValueError, match="no targets for classification"):
        load_splits(tmp_path, "classification")


def test_normals_of_modelnet_meshes_are_unsigned(real_data):
    assert not load_splits(real_data / "modelnet10_h5", "normals", 256).card.signed_normals


def test_other_common_keys_are_read(tmp_path):
    parts = np.arange(5 * 40).reshape(5, 40) % 3
    write_hdf5(tmp_path / "parts.h5", points=draw_spheres(0, 5), label=np.zeros(5), seg=parts)
    card = load_splits(tmp_path, num_points=16).card
    assert (card.task, card.labels) == ("segmentation", list("012"))


def test_fractional_labels_are_refused(tmp_path):
    write_hdf5(tmp_path / "train.h5", data=draw_spheres(0, 4), label=np.arange(4) * 0.6)
    with pytest.raises(ValueError, match="'label' must hold integers"):
        load_splits(tmp_path)


def test_unused_file_and_untrained_class_are_named(tmp_path):
    for seed, name in enumerate(("train", "test", "more/train")):
        write_hdf5(tmp_path / f"{name}.h5", data=draw_spheres(seed, 4), label=np.arange(4) % (2 + seed))
    splits = load_splits(tmp_path)
    assert splits.description.notices == ["No training cloud has the label 2"]
    assert [file.path for file in splits.description.skipped] == ["more/train.h5"]
