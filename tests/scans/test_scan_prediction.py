import json
import shutil

import laspy
import numpy as np
import pyproj
import pytest
import torch
from small_scans import invoke, predict_files, rewrite, write_rows
from torch_geometric.data import Data

from pyg_dense.datasets import generate_scan
from pyg_dense.io import load_model, read_cloud, write_ply
from pyg_dense.io.formats.las_copy import write_las_copy
from pyg_dense.predict import predict

US_FOOT = 1200 / 3937


@pytest.fixture
def source(scan_directory):
    return scan_directory / "test/3.laz"


@pytest.fixture(scope="module")
def expected(run_directory, scan_directory, tmp_path_factory):
    return predict_files(run_directory, tmp_path_factory.mktemp("expected"), scan_directory / "test")[0]


def test_result_is_independent_of_order_files_and_chunks(
    run_directory, source, expected, tmp_path, monkeypatch
):
    las = laspy.read(source)
    order = np.random.default_rng(0).permutation(len(las))
    is_west = np.array(las.x)[order] < np.median(las.x)
    parts = [order[~is_west], order[is_west]]
    paths = [write_rows(las, rows, tmp_path / f"{index}.laz") for index, rows in enumerate(parts)]
    for name in ("las.POINTS_PER_READ", "las_copy.POINTS_PER_READ"):
        monkeypatch.setattr(f"pyg_dense.io.formats.{name}", 500)
    monkeypatch.setattr("pyg_dense.datasets.scans.spool._RECORDS_PER_BATCH", 700)
    for rows, output in zip(parts, predict_files(run_directory, tmp_path / "out", *paths), strict=True):
        assert np.array_equal(output.classification, expected.classification[rows])
        assert np.array_equal(output.confidence, expected.confidence[rows])


def test_scan_of_several_blocks_is_labelled_whole(run_directory):
    scan, model = generate_scan(7, size=72, density=6), load_model(run_directory)
    scan.pos[0], scan.pos[1, 2], scan.pos[2, :2] = torch.nan, 1500, scan.pos[2, :2] + 1e5
    labels = predict(model, scan).values
    assert labels[0] == -1
    assert (labels[1:] >= 0).all()
    assert (torch.tensor([2, 3, 5, 6])[labels] == scan.y).float().mean() > 0.9


def test_overlapping_files_are_separate_scans(run_directory, source, expected, tmp_path):
    raised = laspy.read(source)
    raised.z = raised.z - 5
    raised.write(tmp_path / "lower.laz")
    outputs = predict_files(run_directory, tmp_path / "out", source, tmp_path / "lower.laz")
    assert np.array_equal(outputs[0].classification, expected.classification)


def test_copy_keeps_everything_else(run_directory, source, tmp_path):
    las = laspy.read(source)
    las.add_extra_dims([laspy.ExtraBytesParams("echo", "3i2"), laspy.ExtraBytesParams("confidence", "u1")])
    las.echo, las.gps_time = np.arange(3 * len(las)).reshape(-1, 3), np.arange(len(las)) / 3
    las.scan_angle[:], las.withheld[:10], las.classification[:10] = 77, 1, 18
    las.evlrs.append(laspy.VLR("survey", 7, "notes", b"kept"))
    las.write(tmp_path / "input.las")
    content = (tmp_path / "input.las").read_bytes()
    (output,) = predict_files(run_directory, tmp_path, tmp_path / "input.las")
    assert (tmp_path / "input.las").read_bytes() == content
    assert not output.header.are_points_compressed
    for name in set(las.point_format.dimension_names) - {"classification", "confidence"}:
        assert np.array_equal(output[name], las[name]), name
    assert np.array_equal(output.original_classification, las.classification)
    for name in ("version", "scales", "offsets", "mins", "maxs", "uuid", "generating_software"):
        assert np.array_equal(getattr(output.header, name), getattr(las.header, name)), name
    assert output.header.parse_crs() == las.header.parse_crs()
    assert [record.record_data for record in output.evlrs] == [b"kept"]
    assert (output.classification[:10] == 18).all()
    assert ((output.confidence[10:] >= 0.25) & (output.confidence[10:] <= 1)).all()


def test_large_codes_go_to_an_extra_dimension(source, tmp_path):
    las = rewrite(laspy.read(source), tmp_path / "old.las", point_format=1)
    las.synthetic[:] = 1
    las.write(tmp_path / "old.las")
    labels = np.resize([0, 1, -1], len(las))
    assert write_las_copy(tmp_path / "old.las", tmp_path / "new.laz", [2, 300], labels, labels * 0.0) == [300]
    output = laspy.read(tmp_path / "new.laz")
    assert output.point_format.id == 1
    assert list(output.classification[:3]) == [2, 1, 1]
    assert list(output.predicted_label[:3]) == [2, 300, -1]
    assert np.all(output.synthetic)


def test_copc_index_is_dropped(source, tmp_path):
    las = laspy.read(source)
    las.vlrs.append(laspy.VLR("copc", 1, "", bytes(160)))
    las.evlrs.append(laspy.VLR("copc", 1000, "", bytes(32)))
    las.write(tmp_path / "a.copc.laz")
    write_las_copy(
        tmp_path / "a.copc.laz", tmp_path / "a.laz", [2], np.zeros(len(las), int), np.ones(len(las))
    )
    assert b"copc" not in (tmp_path / "a.laz").read_bytes()


@pytest.mark.parametrize(
    ("crs", "point_format", "units"),
    [("EPSG:2263", 3, [US_FOOT] * 3), ("EPSG:2263+5703", 6, [US_FOOT, US_FOOT, 1]), (None, 6, [1, 1, 1])],
)
def test_units_are_converted(crs, point_format, units, run_directory, source, expected, tmp_path):
    rewrite(laspy.read(source), tmp_path / "a.laz", point_format, crs and pyproj.CRS(crs), np.array(units))
    (output,) = predict_files(run_directory, tmp_path / "out", tmp_path / "a.laz")
    assert np.array_equal(output.classification, expected.classification)


@pytest.mark.parametrize(
    ("crs", "units", "message"),
    [("EPSG:4326", [1e5, 1e5, 1], "degrees"), (None, [1e5, 1e5, 1], "degrees"), (None, [1e-3] * 3, "unit")],
)
def test_wrong_units_are_refused(crs, units, message, run_directory, source, tmp_path):
    rewrite(laspy.read(source), tmp_path / "a.laz", 6, crs and pyproj.CRS(crs), np.array(units))
    arguments = [tmp_path / "a.laz", source, "--model", run_directory, "--out", tmp_path / "out"]
    assert message in invoke("predict", *arguments, exit_code=1).stderr
    assert [path.name for path in (tmp_path / "out").glob("*.laz")] == ["3.laz"]


def test_preserved_labels_stay(run_directory, source, expected, tmp_path):
    las = laspy.read(source)
    las.classification[:100], las.classification[100:200], las.classification[200:] = 6, 9, 1
    las.write(tmp_path / "a.laz")
    options = ["--preserve-label", 6, "--preserve-label", 9, "--plot", tmp_path / "top.png"]
    (output,) = predict_files(run_directory, tmp_path / "out", tmp_path / "a.laz", *options)
    assert np.array_equal(output.classification[:200], las.classification[:200])
    assert np.array_equal(output.classification[200:], expected.classification[200:])
    assert (tmp_path / "top.png").exists()


def test_other_formats_give_ply(run_directory, source, expected, tmp_path):
    cloud = read_cloud(source)
    table = torch.column_stack(
        [cloud.pos[:, [0, 2]], -cloud.pos[:, 1], cloud.intensity, cloud.return_numbers]
    )
    header = "x,y,z,intensity,return_number,number_of_returns"
    np.savetxt(tmp_path / "a.csv", table, "%.3f", ",", header=header, comments="")
    invoke("predict", tmp_path / "a.csv", "--model", run_directory, "--out", tmp_path / "out", "--up", "y")
    assert read_cloud(tmp_path / "out/a.ply").y.tolist() == list(expected.classification)
    write_ply(tmp_path / "b.ply", cloud.pos)
    arguments = [tmp_path / "b.ply", "--model", run_directory, "--out", tmp_path / "b.laz"]
    assert "can be written as" in invoke("predict", *arguments, exit_code=1).stderr


def test_interrupted_run_leaves_no_part_and_is_continued(
    run_directory, scan_directory, tmp_path, monkeypatch
):
    def copy_once(staging, file):
        if list(tmp_path.glob("*.laz")):
            file.write(b"LASF")
            raise KeyboardInterrupt
        file.write(staging.read())

    arguments = ["predict", scan_directory / "train", "--model", run_directory, "--out", tmp_path, "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", copy_once)
        invoke(*arguments, exit_code=130)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".pyg_dense_predictions", "0.laz"]
    records = [json.loads(line) for line in invoke(*arguments, "--skip-existing").stdout.splitlines()]
    assert [record.get("skipped", False) for record in records] == [True, False, False]
    assert sorted(path.name for path in tmp_path.glob("*.laz")) == ["0.laz", "1.laz", "2.laz"]


def test_processes_share_the_files(run_directory, scan_directory, tmp_path, monkeypatch):
    alone, shared = predict_files(run_directory, tmp_path / "alone", scan_directory / "train"), []
    for rank in "01":
        for name, value in {
            "LOCAL_WORLD_SIZE": "2",
            "WORLD_SIZE": "2",
            "RANK": rank,
            "LOCAL_RANK": rank,
        }.items():
            monkeypatch.setenv(name, value)
        shared.append(predict_files(run_directory, tmp_path / "shared", scan_directory / "train"))
    assert all(shared)
    for output, expected_output in zip(shared[0] + shared[1], alone, strict=True):
        assert np.array_equal(output.confidence, expected_output.confidence)


def test_shipped_model_labels_coordinates_only():
    scan, model = generate_scan(size=24, density=25), load_model("curvenet-aerial")
    codes = torch.tensor([int(label) for label in model.card.labels])[
        predict(model, Data(pos=scan.pos)).values
    ]
    for code in (2, 5, 6):
        assert (codes[scan.y == code] == code).float().mean() > 0.8


@pytest.mark.slow
def test_shipped_model_reproduces_its_score(real_data):
    result = invoke("evaluate", "curvenet-aerial", "--data", real_data / "scans/town", "--json")
    expected = load_model("curvenet-aerial").card.notes["class_miou"]
    assert json.loads(result.stdout)["class_miou"] == pytest.approx(expected, abs=0.002)
