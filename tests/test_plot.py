import io

import numpy as np
import torch

from pyg_dense.plot import label_colors, plot_clouds


def get_legend_texts(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_legend_names_the_labels_of_all_panels():
    pos, names = torch.rand(3, 3), [r"$\invalid{$", "absent", "_underscore"]
    panels = [("truth", pos, torch.tensor([0, 0, -1])), ("prediction", pos, torch.tensor([2, 0, 7]))]
    figure = plot_clouds(panels, label_names=names)
    figure.savefig(io.BytesIO(), dpi=20)  # Raises if the first name is parsed as mathtext.
    assert get_legend_texts(figure) == ["no label", names[0], names[2], "7"]
    colors = [patch.get_facecolor()[:3] for patch in figure.legends[0].get_patches()]
    np.testing.assert_allclose(colors, label_colors(torch.tensor([-1, 0, 2, 7])))


def test_legend_is_limited_to_the_most_frequent_labels():
    labels = torch.cat([torch.arange(200), torch.tensor([199])])
    texts = get_legend_texts(plot_clouds([("", torch.rand(201, 3), labels)]))
    assert len(texts) == 60 and texts[-1] == "199"


def test_no_legend_without_labels():
    pos = torch.rand(3, 3)
    assert not plot_clouds([("height", pos, None), ("normals", pos, pos)]).legends


def test_label_colors_are_distinct():
    assert len(np.unique(label_colors(torch.arange(-1, 100)).round(2), axis=0)) == 101
