import itertools
import shutil
import urllib.error
from pathlib import Path

import pytest
import sample_files
import torch
import torch_geometric.datasets

from pyg_dense.datasets import BuiltInShapes, ModelNet, ScanObjectNN, ShapeNet, load_splits
from pyg_dense.datasets.scanobjectnn import VARIANTS
from pyg_dense.transforms import KNNGraph


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    def raise_url_error(url, directory):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr("pyg_dense.datasets.raw_files.download_url", raise_url_error)


def write_archive(directory, name, classes):
    sample_files.modelnet(directory / name, classes)
    return Path(shutil.make_archive(directory / name, "zip", directory, name))


def test_modelnet_gives_fixed_clouds_in_the_unit_ball(tmp_path):
    sample_files.modelnet(tmp_path / "raw")
    sample_files.write(tmp_path / "raw/__MACOSX/chair/train/._chair_0001.off", "junk")
    data = ModelNet(tmp_path, train=False, num_points=32)
    assert isinstance(data, torch_geometric.datasets.ModelNet)
    assert data.classes == ["chair", "table"] and data.y.tolist() == [0, 0, 1, 1]
    assert data[0].pos.shape == (32, 3) and data[0].pos.norm(dim=1).max() == pytest.approx(1)
    shutil.rmtree(tmp_path / "processed")
    assert torch.equal(ModelNet(tmp_path, train=False, num_points=32).pos, data.pos)


def test_cache_is_invalidated_by_settings_and_files(tmp_path):
    raw = sample_files.modelnet(tmp_path / "raw")
    assert [len(ModelNet(tmp_path, num_points=count)[0].pos) for count in (16, 24, 16)] == [16, 24, 16]
    graphs = [ModelNet(tmp_path, num_points=16, pre_transform=KNNGraph(k))[0] for k in (2, 3)]
    assert [graph.num_edges for graph in graphs] == [32, 48]
    (raw / "chair/train/chair_0000.off").unlink()
    assert len(ModelNet(tmp_path, num_points=16)) == 5


def test_another_modelnet_version_in_the_same_root(tmp_path, monkeypatch):
    zips = {
        "10": write_archive(tmp_path, "ModelNet10", "ab"),
        "40": write_archive(tmp_path, "ModelNet40", "abcdefghijk"),
    }
    monkeypatch.setattr("pyg_dense.datasets.raw_files.download_url", lambda url, _: str(zips[url[-6:-4]]))
    counts = [ModelNet(tmp_path / "root", name, False, 8).num_classes for name in ("10", "40", "10")]
    assert counts == [2, 11, 2]


@pytest.mark.parametrize(
    ("published", "name"), [("ModelNet40", "ModelNet40.zip"), ("ShapeNet", "shapenetcore_part")]
)
def test_failed_download_names_the_archive_and_the_directory(tmp_path, published, name):
    for _ in range(2):
        with pytest.raises(OSError, match=f"Put a whole {name}.* in {tmp_path} "):
            load_splits(tmp_path, published=published)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_truncated_archive_is_named_and_a_complete_one_is_used(tmp_path):
    content, root = write_archive(tmp_path, "ModelNet10", "ab").read_bytes(), tmp_path / "root"
    root.mkdir()
    (root / "ModelNet10.zip").write_bytes(content[: len(content) // 2])
    with pytest.raises(OSError, match=r"ModelNet10\.zip is incomplete"):
        load_splits(root, published="ModelNet10")
    (root / "ModelNet10.zip").write_bytes(content)
    assert load_splits(root, num_points=8, published="ModelNet10").card.labels == ["a", "b"]


def test_shapenet_subset_keeps_the_global_label_indices(tmp_path):
    sample_files.shapenet(tmp_path / "raw")
    assert len(ShapeNet(tmp_path, num_points=32)) == 8
    chairs = ShapeNet(tmp_path, "Chair", num_points=32)
    assert isinstance(chairs, torch_geometric.datasets.ShapeNet) and len(chairs) == 4
    assert int(chairs[0].category) == 4 and set(chairs.y.tolist()) == {12, 13}
    assert chairs[0].x is None and chairs[0].normal.shape == (32, 3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_scanobjectnn_variant_reads_its_own_files(tmp_path, variant):
    for clouds, pattern in enumerate(VARIANTS.values(), 3):
        for split in ("training", "test"):
            sample_files.hdf5(tmp_path / pattern.format(split), clouds)
    splits = load_splits(tmp_path, num_points=16, variant=variant)
    assert len(splits.test) == 3 + list(VARIANTS).index(variant) and splits.num_classes == 15
    assert splits.test[0].pos.norm(dim=1).max() == pytest.approx(1)


def test_missing_or_damaged_hdf5_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"training_objectdataset_augmentedrot_scale75\.h5"):
        ScanObjectNN(tmp_path)
    sample_files.hdf5(tmp_path / "train0.h5")
    (tmp_path / "test0.h5").write_bytes((tmp_path / "train0.h5").read_bytes()[:900])
    with pytest.raises(ValueError, match=r"test0\.h5 is truncated"):
        load_splits(tmp_path)


def test_built_in_shapes_are_fixed_and_the_splits_differ():
    first, second, test = (BuiltInShapes(train, 6, 64, parts=True) for train in (True, True, False))
    assert torch.equal(first[3].pos, second[3].pos) and not torch.equal(first[3].pos, test[3].pos)
    assert all(len(shape.y.unique()) > 1 for shape in first)


@pytest.mark.parametrize(
    ("directory", "task", "sizes"),
    [
        ("raw/ModelNet10", "classification", 60),
        ("raw/ShapeNet", "segmentation", 29),
        ("modelnet10_h5", "classification", 3928 + 899),
        ("shapenet_h5", "segmentation", 199),
        ("raw/modelnet40_normal_resampled", "classification", None),
        ("raw/shapenetcore_partanno_segmentation_benchmark_v0", "segmentation", None),
    ],
)
def test_real_layouts_are_recognised(real_data, tmp_path, directory, task, sizes):
    root = shutil.copytree(real_data / directory, tmp_path / "copy", copy_function=shutil.copyfile)
    root.chmod(0o755)
    splits = load_splits(root, num_points=64)
    assert splits.card.task == task and not splits.skipped
    assert sizes in (None, len(splits.train) + len(splits.test))
    assert splits.test[0].pos.shape == (64, 3) and 0 <= splits.test[0].y.max() < splits.num_classes


@pytest.mark.parametrize(
    ("directory", "variant", "is_valid"),
    [
        ("split1", "OBJ_BG", True),
        ("split1", "OBJ_ONLY", False),
        ("split1_nobg", "OBJ_BG", False),
        ("split1_nobg", "OBJ_ONLY", True),
    ],
)
def test_scanobjectnn_directory_must_match_the_variant(tmp_path, directory, variant, is_valid):
    for split in ("training", "test"):
        sample_files.hdf5(tmp_path / directory / f"{split}_objectdataset.h5")
    if is_valid:
        assert variant in load_splits(tmp_path / directory, variant=variant).name
    else:
        with pytest.raises(ValueError, match=f"not the variant {variant}"):
            load_splits(tmp_path / directory, variant=variant)


def write_point_release(root, synsets):
    """Five shapes of each synset with the parts 1 and 2, and no split lists."""
    for synset, index in itertools.product(synsets, range(5)):
        sample_files.write(
            root / synset / f"points/{index}.pts", sample_files.table(torch.rand(20, 3).tolist())
        )
        sample_files.write(root / synset / f"points_label/{index}.seg", "1\n2\n" * 10)


@pytest.mark.parametrize(
    ("synsets", "num_classes", "num_categories"),
    [(["02691156", "03001627"], 50, 16), (["widget"], 2, 0), (["."], 2, 0), (["02691156", "99999999"], 4, 2)],
)
def test_shapenet_layout_without_split_lists(tmp_path, synsets, num_classes, num_categories):
    write_point_release(tmp_path, synsets)
    splits = load_splits(tmp_path)
    assert (splits.num_classes, splits.num_categories) == (num_classes, num_categories)
    assert (len(splits.train), len(splits.test), splits.skipped) == (4 * len(synsets), len(synsets), [])


def test_shapenet_layout_with_an_own_synset(tmp_path):
    sample_files.shapenet(tmp_path)
    (tmp_path / "03001627").rename(tmp_path / "99999999")
    for file in tmp_path.glob("*/*.json"):
        file.write_text(file.read_text().replace("03001627", "99999999"))
    sample_files.write(tmp_path / "synsetoffset2category.txt", "Airplane\t02691156\nWidget\t99999999\n")
    splits = load_splits(tmp_path, num_points=32)
    assert splits.card.labels == ["Airplane 0", "Airplane 1", "Widget 12", "Widget 13"]
    assert splits.card.categories == {"Airplane": [0, 1], "Widget": [2, 3]}
    assert (len(splits.train), len(splits.validation), len(splits.test)) == (4, 4, 4)


def write_resampled(root):
    for version, classes in (("10", ["bed", "desk"]), ("40", ["bed", "cup", "desk"])):
        sample_files.write(root / f"modelnet{version}_shape_names.txt", "\n".join(classes))
        for index, split in enumerate(("train", "test")):
            shapes = [f"{name}_000{index}" for name in classes]
            sample_files.write(root / f"modelnet{version}_{split}.txt", "\n".join(shapes))
            for name, shape in zip(classes, shapes, strict=True):
                sample_files.write(
                    root / name / f"{shape}.txt", sample_files.table(torch.rand(20, 3).tolist(), ",")
                )


def test_resampled_modelnet_has_both_versions(tmp_path):
    write_resampled(tmp_path)
    options = ({}, {"variant": "ModelNet10"}, {"published": "ModelNet10"})
    assert [len(load_splits(tmp_path, **option).test) for option in options] == [3, 2, 2]


@pytest.mark.parametrize("write_release", [write_resampled, sample_files.modelnet])
def test_resampled_and_unzipped_modelnet_are_cached(tmp_path, monkeypatch, write_release):
    write_release(tmp_path)
    expected = load_splits(tmp_path, num_points=16)
    monkeypatch.delattr("pyg_dense.datasets.modelnet.read_cloud")
    cached = load_splits(tmp_path, num_points=16)
    assert torch.equal(cached.test[1].pos, expected.test[1].pos) and not cached.skipped
