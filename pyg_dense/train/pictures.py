"""The plots of a finished run."""

from collections.abc import Iterator, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_dense import plot
from pyg_dense.nn.evaluation_mode import set_evaluation_mode
from pyg_dense.predict.model import get_main_output
from pyg_dense.tasks import Report, Task
from pyg_dense.train.packed import PackedClouds

_NUM_SAMPLES = 4


@torch.no_grad()
def plot_run(
    model: nn.Module, test: Sequence[Data] | PackedClouds, task: Task, report: Report, title: str
) -> Iterator[tuple[str, Figure]]:
    """File names and figures. The samples are evenly spaced over the split, not chosen by their score."""
    labels, up = task.card.format_labels(), task.card.preprocessing.up
    if report.confusion is not None:
        yield "confusion.png", plot.plot_confusion(report.confusion, labels, title)
    if not isinstance(test, PackedClouds):
        if report.panels:
            yield (
                "samples.png",
                plot.plot_scans(report.panels, max(len(report.panels) // 2, 2), title, labels),
            )
        return
    batch = test.batch(torch.linspace(0, len(test) - 1, min(_NUM_SAMPLES, len(test))).long())
    with set_evaluation_mode(model):
        prediction = task.compute_prediction(task.compute_scores(get_main_output(model(batch)), batch))
        compute_plot_inputs = getattr(model, "compute_plot_inputs", None)
        plot_inputs = compute_plot_inputs(test.batch(torch.tensor([0]))) if compute_plot_inputs else {}
    target, sizes = batch[task.target_key], batch.clouds.sizes
    positions = batch.pos.split(sizes)
    panels: list[tuple[str, Tensor, Tensor | None]]
    if task.is_per_point:
        panels = [
            (caption, pos, values)
            for caption, packed_values in (("Truth", target), ("Prediction", prediction))
            for pos, values in zip(positions, packed_values.split(sizes), strict=True)
        ]
    else:
        panels = [
            (f"{labels[predicted]} (truth: {labels[expected] if expected >= 0 else 'no label'})", pos, None)
            for predicted, expected, pos in zip(prediction.tolist(), target.tolist(), positions, strict=True)
        ]
    yield "samples.png", plot.plot_clouds(panels, up, len(positions), title, labels or None)
    for name, arguments in plot_inputs.items():
        yield f"{name}.png", getattr(plot, f"plot_{name}")(*arguments, up=up)
