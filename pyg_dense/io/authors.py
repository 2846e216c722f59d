"""Opens checkpoints in the key format of the papers' authors."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyg_dense.nn import CurveNetClassifier, CurveNetNormalEstimator, CurveNetSegmenter
from pyg_dense.nn.models.base import PointModel

# The path of our module to the path of theirs. A LinearNorm is their "<name>.0" and "<name>.1", unless
# two names are given.
KeyMap = Mapping[str, str | tuple[str, str]]

_BLOCK: KeyMap = {
    "reduce": "conv1",
    "expand": "conv2",
    "shortcut": "shortcut",
    "mlp.0": "lpfa.xyz2feature",
    "mlp.1": "lpfa.mlp.0",
    "mlp.2": "lpfa.mlp.1",
    "grouping.gate": "curvegrouping.att",
    "grouping.policy": "curvegrouping.walk.agent_mlp",
    "grouping.momentum": "curvegrouping.walk.momentum_mlp",
    "aggregation.score": "curveaggregation.line_conv_att",
    "aggregation.key_curve": "curveaggregation.conva",
    "aggregation.key_step": "curveaggregation.convb",
    "aggregation.query": "curveaggregation.convc",
    "aggregation.value_curve": "curveaggregation.convn",
    "aggregation.value_step": "curveaggregation.convl",
    "aggregation.merge": "curveaggregation.convd",
}
_PROPAGATION: KeyMap = {
    "att_coarse": "att.W_g",
    "att_skip": "att.W_x",
    "att_out": "att.psi",
    "mlp1": ("mlp_convs.0", "mlp_bns.0"),
    "mlp2": ("mlp_convs.1", "mlp_bns.1"),
}
_HEADS: dict[type, KeyMap] = {
    CurveNetClassifier: {"embed": "conv0", "fc": ("conv1", "bn1"), "out": "conv2"},
    CurveNetSegmenter: {
        "summaries.0": "global_conv1",
        "summaries.1": "global_conv2",
        "embed": ("conv1", "bn1"),
        "squeeze": ("se.1", "se.2"),
        "excite": "se.4",
        "out": "conv2",
    },
    CurveNetNormalEstimator: {"out": "conv1"},
}


def import_checkpoint(path: str | Path, **options: Any) -> PointModel:
    """The CurveNet in one of its authors' checkpoints, in evaluation mode. No pickled code is run.

    The model, its classes, width and curve setting are read from the weights. ``options`` go to its
    constructor: give ``k`` if it was not the paper's. ``sampling`` defaults to the authors' ``"index"``.
    """
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
    ) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint of plain tensors") from error
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise ValueError(f"{path} is not a state dictionary")
    state = {str(key).removeprefix("module."): value for key, value in stored.items()}
    if "conv_op1.0.weight" in state:
        raise ValueError(
            f"{path} holds the authors' DRNet. Their lower branch reads another cloud's values, and weights "
            "trained with it have learned around that fault, so they would give wrong results here"
        )
    try:
        model_class, model_args = _infer_model(state)
    except KeyError as error:
        raise ValueError(f"{path} is not a checkpoint of the authors' CurveNet: it lacks {error}") from error
    model = model_class(**{**model_args, "sampling": "index", **options})
    if state["lpfa.mlp.0.0.weight"].dtype == torch.float64:
        model.double()
    try:
        load_renamed(
            model, {k: v for k, v in state.items() if not k.startswith("point_conv.")}, _build_key_map(model)
        )
    except ValueError as error:
        raise ValueError(f"{path} does not fit {model_class.__name__}: {error}") from error
    return model.eval()


def _infer_model(state: Mapping[str, Tensor]) -> tuple[type[PointModel], dict[str, Any]]:
    if "conv0.0.weight" in state:
        curves = "default" if "cic21.curvegrouping.att.weight" in state else "long"
        return CurveNetClassifier, {"num_classes": len(state["conv2.weight"]), "curves": curves}
    if "se.1.weight" in state:
        categories = state["up_cic2.conv1.0.weight"].size(1) - (3 + 64 + 64 + 128)
        return CurveNetSegmenter, {"num_classes": len(state["conv2.weight"]), "num_categories": categories}
    return CurveNetNormalEstimator, {"width": len(state["cic41.conv2.0.weight"]) / 1024}


def _build_key_map(model: PointModel) -> KeyMap:
    key_map = {"encoder.stem.mlp.0": "lpfa.mlp.0", **_HEADS[type(model)]}

    def add_submodule(prefix: str, source_key: str, inner: KeyMap) -> None:
        for name, source_name in inner.items():
            pair = (f"{source_key}.{source_name[0]}", f"{source_key}.{source_name[1]}")
            key_map[f"{prefix}.{name}"] = (
                f"{source_key}.{source_name}" if isinstance(source_name, str) else pair
            )

    for level in range(5):
        for block in range(3):
            add_submodule(f"encoder.stages.{level}.blocks.{block}", f"cic{level + 1}{block + 1}", _BLOCK)
        add_submodule(f"decoder.up.{level}", f"fp{level + 1}", _PROPAGATION)
        add_submodule(f"decoder.blocks.{level}", f"up_cic{level + 3}", _BLOCK)
    add_submodule("decoder.final.0", "up_cic2", _BLOCK)
    add_submodule("decoder.final.1", "up_cic1", _BLOCK)
    return key_map


def load_renamed(model: torch.nn.Module, state: Mapping[str, Tensor], key_map: KeyMap) -> None:
    """Fills every tensor of ``model`` from ``state``, which must hold nothing else."""
    renamed, unused = {}, {key for key in state if not key.endswith("num_batches_tracked")}
    for key, target in model.state_dict().items():
        match = re.fullmatch(r"(.+?)(?:\.(lin|norm))?\.(\w+)", key)
        assert match is not None
        module, part, field = match.groups()
        names = key_map.get(module, module)
        if part is not None:
            names = ((f"{names}.0", f"{names}.1") if isinstance(names, str) else names)[part == "norm"]
        source_key = f"{names}.{field}"
        if field == "num_batches_tracked":
            renamed[key] = state.get(source_key, target)
            continue
        if source_key not in state:
            raise ValueError(f"it lacks {source_key}")
        if state[source_key].numel() != target.numel() or len(state[source_key]) != len(target):
            raise ValueError(
                f"{source_key} has the shape {list(state[source_key].shape)}, not {list(target.shape)}"
            )
        renamed[key] = state[source_key].reshape(target.shape)
        unused.discard(source_key)
    if unused:
        raise ValueError(f"the model has no tensor for the key {min(unused)}")
    model.load_state_dict(renamed)
