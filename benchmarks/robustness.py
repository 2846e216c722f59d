"""A classifier's accuracy through ``predict`` on a test split that is corrupted as real scans are."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks.measure import DEVICE
from pyg_dense.datasets import load_splits
from pyg_dense.diagnostics.timing import format_table
from pyg_dense.io import load_model
from pyg_dense.predict import predict
from pyg_dense.transforms import RandomRotation


def draw_direction() -> Tensor:
    return torch.nn.functional.normalize(torch.randn(1, 3))


# Each takes a shape of radius 1, with z up.
CORRUPTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Clean": lambda pos: pos,
    "One stray point, four radii away": lambda pos: torch.cat([pos, 4 * draw_direction()]),
    "15 outliers within ±1.5": lambda pos: torch.cat([pos, torch.empty(15, 3).uniform_(-1.5, 1.5)]),
    "Gaussian noise of 0.04": lambda pos: pos + 0.04 * torch.randn_like(pos),
    "160 points": lambda pos: pos[torch.randperm(len(pos))[:160]],
    "One half, cut by any plane": lambda pos: pos[(pos @ draw_direction()[0]).argsort()[: len(pos) // 2]],
    "Rotated about the up axis": lambda pos: RandomRotation("z")(Data(pos=pos)).pos,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.robustness", description=__doc__)
    parser.add_argument("model", help="a shipped name, a model file or a run directory")
    parser.add_argument("--data", type=Path, required=True, help="ModelNet40 as HDF5, with z up")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th shape")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(CORRUPTIONS)), help="from 0")
    options = parser.parse_args()
    model, splits = load_model(options.model).to(DEVICE), load_splits(options.data, "classification")
    clouds, rows = list(splits.test)[:: options.stride], []
    for name, corrupt in [list(CORRUPTIONS.items())[row] for row in options.rows]:
        torch.manual_seed(0)
        correct_count = 0
        for cloud in clouds:
            label_index = int(predict(model, Data(pos=corrupt(cloud.pos)), up="z").values.argmax())
            correct_count += model.card.labels[label_index] == splits.card.labels[int(cloud.y)]
        rows.append(
            {"Input": name, f"Accuracy on {len(clouds):,} shapes, %": 100 * correct_count / len(clouds)}
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
