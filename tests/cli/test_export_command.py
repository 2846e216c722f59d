import json

import pytest
import torch
from small_models import randomize_batch_norm
from typer.testing import CliRunner

from pyg_dense.cli import app
from pyg_dense.io import ModelCard, load_model, save_model
from pyg_dense.nn import DRNetSegmenter
from pyg_dense.nn.models.base import PointModel
from pyg_dense.predict.export import export_onnx
from pyg_dense.transforms import Preprocessing

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
pytest.importorskip("onnxscript", reason="needs the onnx extra")


@pytest.mark.slow
def test_export_writes_one_self_contained_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = randomize_batch_norm(DRNetSegmenter(3, 2, in_channels=1, k=4, max_dilation=2, merge="fr"))
    card = ModelCard("segmentation", ["é", "b", "c"], {"A": [0], "B": [1, 2]}, Preprocessing(32, up="y"))
    save_model(model, "parts.safetensors", card)
    result = CliRunner().invoke(app, ["export", "parts.safetensors"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["parts.onnx", "parts.safetensors"]
    session = onnxruntime.InferenceSession("parts.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert ModelCard.from_dict(metadata) == card
    inputs = {"pos": torch.rand(1, 32, 3) / 2, "x": torch.rand(1, 32, 1), "category": torch.tensor([1])}
    (output,) = session.run(["output"], {name: value.numpy() for name, value in inputs.items()})
    expected = load_model("parts.safetensors")(inputs.pop("pos"), **inputs)
    torch.testing.assert_close(torch.from_numpy(output), expected, atol=1e-4, rtol=1e-4)
    for options in ([], ["--out=parts.safetensors"]):
        assert CliRunner().invoke(app, ["export", "parts.safetensors", *options]).exit_code == 1


class OffsetWhenExported(PointModel):
    def __init__(self, offset):
        super().__init__()
        self.offset, self.out = offset, torch.nn.Linear(3, 2)
        self.card = ModelCard("classification", ["a", "b"], preprocessing=Preprocessing(8))

    def forward(self, pos):
        return self.out(pos).amax(1) * (1 + self.offset * torch.compiler.is_exporting())


def test_export_is_checked_before_it_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"differ from the model's by a relative 5\.0e-02"):
        export_onnx(OffsetWhenExported(0.05), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert export_onnx(OffsetWhenExported(0), tmp_path / "model.onnx") < 1e-6
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["a", "b"]
