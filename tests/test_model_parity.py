"""Whole models against the authors' code: one test for each model_*.json in --reference-dir."""

import json
import re
from pathlib import Path

import torch
from data.make_checkpoint import build
from golden import assert_matches, load_arrays

from pyg_dense.io import import_checkpoint
from pyg_dense.io.authors import load_renamed
from pyg_dense.nn import DRNetSegmenter


def pytest_generate_tests(metafunc):
    directory = Path(metafunc.config.getoption("--reference-dir"))
    manifests = sorted(directory.glob("model_*.json"))
    assert manifests, f"{directory} holds no model_*.json"
    metafunc.parametrize("path", manifests, ids=[manifest.stem for manifest in manifests])


def get_drnet_key_map():
    trunk = {
        "multi.edge1.mlp.0": "conv2",
        "multi.edge1.mlp.1": "conv24",
        "multi.edge2.mlp.0": "conv3",
        "multi.skip0a": "conv23",
        "multi.skip1": "conv34",
        "multi.skip0b": "conv35",
        "multi.summary.0": "conv53",
        "multi.summary.1": "conv54",
        "multi.up2a": "conv32",
        "multi.up2b": "conv33",
        "multi.up1.0": "conv21",
        "multi.up1.1": "conv22",
        "multi.up0.0": "conv12",
        "multi.up0.1": "conv13",
        "full": "conv7",
        "gate.squeeze": "fuse.squeeze_conv",
        "gate.excite": "fuse.excite_conv",
        "post": "conv9",
    }
    for i, conv in enumerate(["conv1", "convfc2", "convfc3", "convfc4"]):
        parts = {"adpg.dil1": f"conv_op{i + 1}", "adpg.dil2": f"conv_op{i + 1}2"}
        parts |= {"mlp.0": conv, "mlp.1": f"{conv}4", "back": f"{conv}1"}
        trunk |= {f"convs.{i}.{name}": source_name for name, source_name in parts.items()}
    head = {"category": "conv5", "seg1": "conv8", "seg2": "conv63", "out": "conv64.0"}
    return {f"encoder.{name}": source_name for name, source_name in trunk.items()} | head


def run_drnet(state, config, inputs):
    model = DRNetSegmenter(config["classes"], config["categories"], k=config["k"], sampling="index")
    state = {key.removeprefix("module."): value for key, value in state.items()}
    unused = re.compile(r"(fuse\.)?bn|conv_op\d1\.")
    # The authors' back-projection is a convolution [C, C', 1, k].
    state = {k: v.transpose(1, 3) if v.dim() == 4 else v for k, v in state.items() if not unused.match(k)}
    load_renamed(model, state, get_drnet_key_map())
    model.double().eval()
    encoding = model.encoder(inputs["pos"], inputs["batch"], return_error=True)
    results = {f"dilation.em{i}": factors for i, factors in enumerate(encoding.dilations, 1)}
    out = model(inputs["pos"], inputs["batch"], category=inputs["category"])
    return results | {"out": out, "error": torch.stack(encoding.errors)}


def run_curvenet(state, config, inputs, directory):
    torch.save(state, directory / "model.t7")
    names = {
        "classes": "num_classes",
        "categories": "num_categories",
        "k": "k",
        "curves": "curves",
        "width": "width",
    }
    model = import_checkpoint(
        directory / "model.t7", **{names[k]: v for k, v in config.items() if k in names}
    )
    out, traces = model.double()(inputs.pop("pos"), **inputs, return_curves=True)
    return {"out": out} | {f"path.{block}": trace.path for block, trace in traces.items()}


@torch.no_grad()
def test_model_matches_reference(path, tmp_path):
    manifest = json.loads(path.read_text())
    arrays, _ = load_arrays(path.with_suffix(".npz"))
    state = {key: torch.from_numpy(value) for key, value in build(path).items()}
    inputs = {key.removeprefix("in/"): value for key, value in arrays.items() if key.startswith("in/")}
    if manifest["model"].startswith("drnet"):
        results = run_drnet(state, manifest["config"], inputs)
    else:
        results = run_curvenet(state, manifest["config"], inputs, tmp_path)
    if "eval/rows" in arrays:
        results["out"] = results["out"][arrays.pop("eval/rows")]
    expected = {key.removeprefix("eval/"): value for key, value in arrays.items() if key.startswith("eval/")}
    assert "out" in expected
    for name, value in expected.items():
        assert_matches(results[name], value, name)
