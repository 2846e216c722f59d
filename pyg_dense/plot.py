"""Plots of clouds, curves, dilation factors and training runs. Each function returns a figure."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from pyg_dense.transforms.geometry import Axis, convert_up_axis

_MAX_POINTS = 20_000
_MAX_SCAN_POINTS = 200_000
_MAX_LEGEND_ENTRIES = 60
_MAX_LEGEND_CHARACTERS = 40
_LEGEND_ROW_INCHES = 0.22
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_PALETTE = np.array(
    [colormaps[name](i)[:3] for name, n in (("tab10", 10), ("Set2", 7), ("Dark2", 6)) for i in range(n)]
)


def label_colors(labels: Tensor) -> np.ndarray:
    """``[N, 3]`` in 0 to 1; black for a negative label."""
    values = labels.long().cpu().numpy()
    # Labels beyond the palette get hues a golden angle apart, so that no legend entry repeats a colour.
    hsv = np.column_stack([values * _GOLDEN_RATIO % 1, 0.9 - 0.2 * (values % 3), 0.95 - 0.3 * (values % 2)])
    colors = np.where((values < len(_PALETTE))[:, None], _PALETTE[values % len(_PALETTE)], hsv_to_rgb(hsv))
    return colors * (values >= 0)[:, None]


def plot_clouds(
    clouds: Sequence[tuple[str, Tensor, Tensor | None]],
    up: Axis = "z",
    columns: int = 4,
    title: str = "",
    label_names: Sequence[str] | None = None,
) -> Figure:
    """A panel for each ``(caption, pos, values)``. Values are labels, normals or ``None``.

    The legend lists the labels that occur: label ``i`` as ``label_names[i]``, or else as its number.
    """
    figure, panels = _create_panels(len(clouds), columns, title)
    for axes, (caption, pos, values) in zip(panels, clouds, strict=True):
        if values is None:
            colors = convert_up_axis(pos, up, "z")[:, 2].detach().cpu().numpy()
        else:
            colors = (
                label_colors(values) if values.dim() == 1 else values.abs().clamp(0, 1).detach().cpu().numpy()
            )
        _draw_points(axes, pos, up, caption, colors)
    labels = [values.long().cpu() for *_, values in clouds if values is not None and values.dim() == 1]
    if labels:
        _add_legend(figure, torch.cat(labels), label_names or ())
    return figure


def plot_scans(
    scans: Sequence[tuple[str, Tensor, Tensor]],
    columns: int = 3,
    title: str = "",
    label_names: Sequence[str] | None = None,
) -> Figure:
    """A view from above for each ``(caption, pos, labels)`` with z up, and a legend as in ``plot_clouds``."""
    figure, panels = _create_panels(len(scans), columns, title, is_3d=False)
    for axes, (caption, pos, labels) in zip(panels, scans, strict=True):
        stride = math.ceil(len(pos) / _MAX_SCAN_POINTS) or 1
        pos, labels = pos.detach().cpu()[::stride], labels.cpu()[::stride]
        order = pos[:, 2].argsort()  # Higher points cover lower ones.
        size = float(np.clip(300_000 / max(len(pos), 1), 1, 30))
        axes.scatter(
            *pos[order, :2].numpy().T, c=label_colors(labels[order]), s=size, marker="s", linewidths=0
        )
        axes.set_aspect("equal", adjustable="datalim")
        axes.set_axis_off()
        axes.set_title(caption, fontsize=10, parse_math=False)
    if len(all_labels := torch.cat([labels.long().cpu() for *_, labels in scans])):
        _add_legend(figure, all_labels, label_names or ())
    return figure


def plot_dilations(pos: Tensor, dilations: Sequence[Tensor], max_dilation: int = 5, up: Axis = "z") -> Figure:
    """One cloud, coloured by the factors ``[N]`` of each ADPG module."""
    figure, panels = _create_panels(len(dilations), 4, "")
    color_scale = {
        "cmap": colormaps["viridis"].resampled(max_dilation),
        "vmin": 0.5,
        "vmax": max_dilation + 0.5,
    }
    for number, (axes, factors) in enumerate(zip(panels, dilations, strict=True), 1):
        collection = _draw_points(axes, pos, up, f"Module {number}", factors.cpu().numpy(), **color_scale)
    figure.colorbar(
        collection, ax=panels, ticks=range(1, max_dilation + 1), label="Dilation factor", shrink=0.7
    )
    return figure


def plot_curves(traces: Mapping[str, tuple[Tensor, Tensor]], up: Axis = "z", max_curves: int = 30) -> Figure:
    """One cloud's ``return_curves``: all start points, and up to ``max_curves`` curves per block."""
    figure, panels = _create_panels(len(traces), 4, "")
    for axes, (name, (path, pos)) in zip(panels, traces.items(), strict=True):
        if path.size(0) != 1:
            raise ValueError(f"'traces' must be of one cloud, but has the batch size {path.size(0)}")
        _draw_points(axes, pos, up, name, np.full((len(pos), 3), 0.78))
        curves = convert_up_axis(pos, up, "z")[path[0][path[0, :, 0] >= 0]].detach().cpu().numpy()
        axes.scatter(*curves[:, 0].T, color="black", s=7, depthshade=False, zorder=3)
        for curve in curves[:: math.ceil(len(curves) / max_curves)]:
            axes.plot(*curve.T, linewidth=1.6, zorder=2)
    return figure


def plot_history(rows: Sequence[Mapping[str, float]], title: str = "") -> Figure:
    """A panel for each column of a run's log."""
    names = [name for name in rows[0] if name not in ("epoch", "seconds")]
    figure = Figure(figsize=(3.4 * len(names), 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], marker=".")
        axes.set(xlabel="epoch", title=name.replace("_", " "))
        axes.locator_params(axis="x", integer=True)
    return figure


def plot_confusion(counts: Tensor, labels: Sequence[str], title: str = "") -> Figure:
    """``counts[truth, prediction]``, as fractions of each true class."""
    side_inches = min(4 + 0.16 * len(labels), 20)
    figure = Figure(figsize=(side_inches + 1, side_inches), layout="constrained")
    axes = figure.subplots()
    fractions = (counts / counts.sum(1, keepdim=True).clamp(min=1)).cpu().numpy()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(labels)), labels, rotation=90, parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel="Prediction", ylabel="Truth")
    axes.set_title(title, parse_math=False)
    figure.colorbar(image, shrink=0.7)
    return figure


def _create_panels(count: int, columns: int, title: str, is_3d: bool = True) -> tuple[Figure, list[Any]]:
    if count == 0:
        raise ValueError("the input is empty, so the figure would have no panel")
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    inches = 3.2 if is_3d else 4.5
    figure = Figure(figsize=(inches * columns, inches * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)
    options = {"projection": "3d", "computed_zorder": False} if is_3d else {}
    return figure, [figure.add_subplot(rows, columns, index + 1, **options) for index in range(count)]


def _add_legend(figure: Figure, labels: Tensor, label_names: Sequence[str]) -> None:
    """Add a legend below the panels, and enlarge `figure` by its size."""
    unique_labels, counts = labels.clamp(min=-1).unique(return_counts=True)
    listed = unique_labels[counts.argsort(descending=True, stable=True)[:_MAX_LEGEND_ENTRIES]].sort().values
    names = {-1: "no label", **dict(enumerate(label_names))}
    texts = [names.get(label, str(label)) for label in listed.tolist()]
    texts = [
        text if len(text) <= _MAX_LEGEND_CHARACTERS else text[: _MAX_LEGEND_CHARACTERS - 1] + "…"
        for text in texts
    ]
    width, height = figure.get_size_inches()
    column_inches = 0.7 + 0.08 * max(map(len, texts))
    column_count = max(1, int(width / column_inches))
    legend = figure.legend(
        [Patch(color=color) for color in label_colors(listed)],
        [""] * len(texts),  # Set below: some matplotlib versions drop a name that starts with "_".
        title=f"The {len(listed)} most frequent of {len(unique_labels)}"
        if len(listed) < len(unique_labels)
        else None,
        loc="outside lower center",
        ncols=column_count,
        fontsize=9,
        frameon=False,
    )
    for entry, text in zip(legend.get_texts(), texts, strict=True):
        entry.set(text=text, parse_math=False)
    row_count = math.ceil(len(texts) / column_count) + 1
    figure.set_size_inches(max(width, column_inches), height + _LEGEND_ROW_INCHES * row_count)


def _draw_points(
    axes: Any, pos: Tensor, up: Axis, caption: str, colors: np.ndarray, **color_scale: Any
) -> Any:
    subset = slice(None, None, math.ceil(len(pos) / _MAX_POINTS))
    points = convert_up_axis(pos.detach(), up, "z").cpu().numpy()[subset]
    size = float(np.clip(8000 / len(points), 1, 14))
    collection = axes.scatter(
        *points.T, c=colors[subset], s=size, linewidths=0, depthshade=False, zorder=1, **color_scale
    )
    center, half_extent = (points.max(0) + points.min(0)) / 2, np.ptp(points, axis=0).max() / 2 or 1
    axes.set(
        **{
            f"{name}lim": (midpoint - half_extent, midpoint + half_extent)
            for name, midpoint in zip("xyz", center, strict=True)
        }
    )
    axes.set_box_aspect((1, 1, 1), zoom=1.25)
    axes.view_init(elev=22, azim=-55)
    axes.set_axis_off()
    axes.set_title(caption, fontsize=10, parse_math=False)
    return collection
