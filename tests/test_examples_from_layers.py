"""The examples that assemble CurveNet and DRNet from public layers."""

import re
import runpy
from pathlib import Path

import pytest
import sample_files
import torch
from small_models import randomize_batch_norm
from torch_geometric.data import Batch, Data

from pyg_dense import nn


def load_example(network):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{network}_from_layers.py"))


def assert_networks_match(example_model, library_model, sizes, **kwargs):
    state = randomize_batch_norm(library_model).double().state_dict()
    example_model.double().load_state_dict(dict(zip(example_model.state_dict(), state.values(), strict=True)))
    batch = Batch.from_data_list(
        [Data(pos=torch.rand(size, 3).double() / 3, category=index) for index, size in enumerate(sizes)]
    )
    for is_training in (False, True):
        torch.manual_seed(0)
        actual = example_model.train(is_training)(batch)
        torch.manual_seed(0)
        expected = library_model.train(is_training)(batch, **kwargs)
        torch.testing.assert_close(actual, expected, atol=1e-8, rtol=0)


@torch.no_grad()
def test_curvenet_example_equals_library_model():
    assert_networks_match(load_example("curvenet")["CurveNet"](5), nn.CurveNetClassifier(5), [1030, 70, 9])


@torch.no_grad()
def test_drnet_example_equals_library_model():
    example_model, library_model = load_example("drnet")["DRNet"](5, 3), nn.DRNetSegmenter(5, 3)
    assert_networks_match(example_model, library_model, [110, 37, 9], return_error=True)


@pytest.mark.parametrize(("network", "dataset"), [("curvenet", "ModelNet"), ("drnet", "ShapeNet")])
def test_example_trains_on_published_layout(tmp_path, capsys, network, dataset):
    getattr(sample_files, dataset.lower())(tmp_path / "raw")
    load_example(network)["main"](tmp_path, epochs=1, num_points=16)
    assert re.search(rf"Training on {dataset}.*\nEpoch 1: loss \d", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["curvenet", "drnet"])
def test_example_learns_built_in_shapes(capsys, network):
    load_example(network)["main"](epochs=2, num_points=32)
    output = capsys.readouterr().out
    first_loss, last_loss = map(float, re.findall(r"loss ([\d.]+)", output))
    assert "built-in shapes" in output and last_loss < first_loss
