import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import sample_files

from pyg_dense import set_backend

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_STAGES = [{"channels": 16, "points": points, "radius": 0.8, "blocks": 1} for points in (None, 16, 8)]
SMALL_MODEL_ARGS = {
    "curvenet": "stages=" + json.dumps(SMALL_STAGES),
    "drnet": "merge=fr",
}


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs an example as a script in an empty directory, and returns its metrics and logged losses."""
    monkeypatch.chdir(tmp_path)

    def run(name, *args, small=True):
        if name.startswith(("curvenet", "drnet")) and small:
            args += (f"--model-arg={SMALL_MODEL_ARGS[name.partition('_')[0]]}",)
        monkeypatch.setattr(sys, "argv", [name, "--out=run", *map(str, args)])
        with set_backend("auto"), pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert Path("run/samples.png").exists()
        losses = [float(line.split(",")[1]) for line in Path("run/log.csv").read_text().splitlines()[1:]]
        return json.loads(Path("run/metrics.json").read_text()), losses

    return run


@pytest.mark.parametrize(
    "command", ["compose_with_pyg", "pointnet2_dgcnn", "pointnet2_dgcnn --network=dgcnn", "curvenet_modelnet"]
)
def test_example_without_data_trains_on_built_in_shapes(run_example, capsys, command):
    metrics, losses = run_example(*command.split(), "--epochs=2", "--num-points=24")
    assert capsys.readouterr().out.startswith("Using the built-in shapes")
    assert metrics["dataset"] == "built-in shapes" and losses[1] < losses[0]


@pytest.mark.parametrize(
    ("name", "dataset", "metric"),
    [
        ("curvenet_shapenet", "ShapeNet", "instance_miou"),
        ("drnet_shapenet", "ShapeNet", "class_miou"),
        ("drnet_modelnet", "ModelNet10", "accuracy"),
        ("curvenet_normals", "ModelNet10", "normal_error"),
        ("drnet_scanobjectnn", "ScanObjectNN PB_T50_RS", "accuracy"),
    ],
)
def test_example_finds_default_dataset_directory(run_example, name, dataset, metric):
    sample_files.shapenet(Path("data/ShapeNet/raw"))
    sample_files.modelnet(Path("data/ModelNet40/raw"))
    for split in ("training", "test"):
        sample_files.hdf5(Path(f"data/ScanObjectNN/main_split/{split}_objectdataset_augmentedrot_scale75.h5"))
    metrics, _ = run_example(name, "--epochs=1", "--num-points=32", "--batch-size=4")
    assert metrics["dataset"] == dataset and 0 <= metrics[metric] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch_cluster"])
def test_curvenet_example_trains_on_real_shapenet(run_example, real_data, backend):
    if backend != "auto":
        pytest.importorskip(backend, reason="needs the cluster extra")
    shutil.copytree(real_data / "raw/ShapeNet/raw", "shapes/raw")
    options = ["--data=shapes", "--epochs=2", "--num-points=128", "--batch-size=4", "--backend", backend]
    metrics, losses = run_example("curvenet_shapenet", *options, small=False)
    assert metrics["dataset"] == "ShapeNet" and backend in ("auto", metrics["backend"])
    assert losses[1] < losses[0]
