"""Exports a model to one ONNX file, and checks the file against the model."""

import copy
import json
import math
from pathlib import Path

import torch
from torch import Tensor

from pyg_dense.io.atomic import write_atomically
from pyg_dense.io.model_difference import draw_inputs
from pyg_dense.nn.models.base import PointModel

_NUM_CHECK_CLOUDS = 5
# Rounding can swap two almost equally distant neighbours, which changes a cloud's outputs slightly.
_MAX_RELATIVE_ERROR = 1e-2


def export_onnx(
    model: PointModel, path: str | Path, num_points: int | None = None, batch_size: int = 1
) -> float:
    """Writes ``model`` to ``path``, with each field of its card as JSON in the metadata.

    The inputs are ``pos`` ``[batch_size, num_points, 3]``, and ``x`` and ``category`` if the model takes
    them. Returns the median relative error of ONNX Runtime's ``output`` on random clouds. If that is too
    large, raises ``ValueError`` and writes nothing.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(f'export needs {error.name}: pip install ".[onnx]"') from error
    if model.card is None or model.card.task is None:
        raise ValueError("export needs a model whose 'card' has a task, such as one from load_model")
    model = copy.deepcopy(model).cpu().float().eval()
    num_points = num_points or model.card.preprocessing.num_points
    generator = torch.Generator().manual_seed(0)
    example, *check_inputs = (
        draw_inputs(model, batch_size, num_points, generator)
        for _ in range(1 + math.ceil(_NUM_CHECK_CLOUDS / batch_size))
    )
    program = torch.onnx.export(
        _PositionalInputs(model, list(example)).eval(),
        tuple(example.values()),
        input_names=list(example),
        output_names=["output"],
        verbose=False,
    )
    assert program is not None
    card = model.card.to_dict()
    card["preprocessing"]["num_points"] = num_points
    program.model.metadata_props.update({name: json.dumps(value) for name, value in card.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    payload = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(payload, providers=["CPUExecutionProvider"])
    errors = []
    for inputs in check_inputs:
        (output,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        with torch.no_grad():
            expected = _PositionalInputs(model, list(inputs))(*inputs.values()).flatten(1)
        distance = (torch.from_numpy(output).flatten(1) - expected).norm(dim=1)
        errors.append(distance / expected.norm(dim=1).clamp(min=1e-12))
    relative_error = float(torch.cat(errors).median())
    if not relative_error <= _MAX_RELATIVE_ERROR:
        raise ValueError(
            f"the exported model's outputs differ from the model's by a relative {relative_error:.1e}, "
            f"above the limit of {_MAX_RELATIVE_ERROR:.0e}, so {path} was not written"
        )
    write_atomically(path, payload)
    return relative_error


class _PositionalInputs(torch.nn.Module):
    """Passes ONNX's positional inputs to ``model`` by name, and drops an auxiliary loss from its output."""

    def __init__(self, model: PointModel, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, pos: Tensor, *others: Tensor) -> Tensor:
        output = self.model(pos, **dict(zip(self.input_names[1:], others, strict=True)))
        return output[0] if isinstance(output, tuple) else output
