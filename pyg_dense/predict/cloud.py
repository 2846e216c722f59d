"""Applies a trained model to one raw cloud or mesh."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_dense.config.literals import Axis
from pyg_dense.datasets.scans.files import ScanFile
from pyg_dense.nn.evaluation_mode import set_evaluation_mode
from pyg_dense.ops.clouds import Clouds
from pyg_dense.predict.model import get_card, get_main_output, require_finite_scores
from pyg_dense.predict.scan import ScanPredictor
from pyg_dense.tasks import Task, create_task
from pyg_dense.transforms.geometry import center_positions, convert_up_axis
from pyg_dense.transforms.preprocessing import Preprocessing, get_input_mask
from pyg_dense.transforms.sampling import keep_points
from pyg_dense.transforms.storage import move_to_device

_CHUNK_SIZE = 1 << 18


class Prediction(NamedTuple):
    """``values`` are class probabilities ``[classes]``, labels ``[N]`` or unit normals ``[N, 3]``.

    A withheld point, or one with a NaN coordinate, gets label -1 or a zero normal. ``sample`` is the model's
    input, in the cloud's coordinates.
    """

    values: Tensor
    sample: Tensor


@torch.no_grad()
def predict(model: nn.Module, cloud: Data, up: Axis | None = None, category: str | None = None) -> Prediction:
    """Preprocesses ``cloud`` as the model's card says, and interpolates the result to all its points.

    ``up`` is the cloud's up axis, by default that of the model's training data.
    """
    card, device = get_card(model), next(model.parameters()).device
    if card.scan:
        return _predict_scan(model, copy.copy(cloud).cpu(), up)
    task, preprocessing = (
        create_task(replace(card, restrict_parts=True)),
        Preprocessing.from_config(card.preprocessing),
    )
    up, category_index = up or preprocessing.default_input_up, get_category_index(model, category)
    cloud = copy.copy(cloud).cpu()
    input_mask = get_input_mask(cloud)
    cloud = keep_points(cloud, input_mask)
    sample = preprocessing.sample(cloud, device)
    batch = preprocessing.normalize(sample, up)
    batch.category = None if category_index is None else torch.tensor([category_index])
    batch.apply(lambda value: move_to_device(value, device) if isinstance(value, Tensor) else value)
    batch.clouds = Clouds.from_sizes([len(batch.pos)], device)
    batch.batch = batch.clouds.batch
    with set_evaluation_mode(model):
        scores = task.compute_scores(get_main_output(model(batch)), batch)
    require_finite_scores(scores)
    if not task.is_per_point:
        return Prediction(scores[0].cpu(), sample.pos)

    prediction = interpolate_in_chunks(
        task, scores, center_positions(sample.pos), center_positions(cloud.pos, sample.pos)
    )
    if not task.has_labels:
        prediction = convert_up_axis(prediction, preprocessing.up, up)
    values = prediction.new_full((len(input_mask), *prediction.shape[1:]), task.missing_value)
    values[input_mask] = prediction
    return Prediction(values, sample.pos)


def _predict_scan(model: nn.Module, cloud: Data, up: Axis | None) -> Prediction:
    """The ``sample`` is every point that is not withheld or NaN."""
    file = ScanFile.from_card(Path("the cloud"), get_card(model), up=up, cloud=cloud)
    labels = torch.full((len(cloud.pos),), -1)
    for records in ScanPredictor(model, get_card(model), [file]).predict_file(file).read_records():
        labels.numpy()[records["row"]] = records["label"]
    return Prediction(labels, cloud.pos[labels >= 0])


def interpolate_in_chunks(task: Task, scores: Tensor, sample_pos: Tensor, pos: Tensor) -> Tensor:
    """``task.interpolate_prediction`` on the device of ``scores`` in bounded memory, returned on the CPU."""
    sample_pos = sample_pos.to(scores.device)
    chunks = (chunk.to(scores.device) for chunk in pos.split(_CHUNK_SIZE))
    return torch.cat([task.interpolate_prediction(scores, sample_pos, chunk).cpu() for chunk in chunks])


def get_category_index(model: nn.Module, name: str | None) -> int | None:
    """The model's input for the category ``name``, or ``None`` if the model takes no category."""
    categories = get_card(model).categories
    num_categories = getattr(model, "num_categories", 0) or len(categories)
    if not num_categories:
        return None
    names = list(categories) or [str(index) for index in range(num_categories)]
    lowercase_names = [known.lower() for known in names]
    if name is None or name.lower() not in lowercase_names:
        raise ValueError(
            f"this model needs the shape's category; give --category as one of {', '.join(names)}"
        )
    return lowercase_names.index(name.lower())
