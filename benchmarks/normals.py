"""A normal estimator's error beside that of local PCA, on a test split as it is, rotated and with noise."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import Compose

from benchmarks.measure import DEVICE
from pyg_dense.datasets import load_splits
from pyg_dense.diagnostics.timing import Row, format_table
from pyg_dense.io import load_model
from pyg_dense.nn import knn_graph
from pyg_dense.train import evaluate
from pyg_dense.transforms import RandomOrientation

PCA_NEIGHBOR_COUNTS = (4, 5, 6, 8, 10, 12, 16, 24, 32)
TRANSFORMS: dict[str, Callable[[Data], Data]] = {
    "Clean": Compose([]),
    "Rotated about any axis": RandomOrientation(),
    "Gaussian noise of 0.01": lambda data: Data(
        pos=data.pos + 0.01 * torch.randn_like(data.pos), normal=data.normal
    ),
}


def compute_pca_errors(cloud: Data) -> Tensor:
    """The mean of 1 − |cos| for each of ``PCA_NEIGHBOR_COUNTS``, over the points that have a normal."""
    nearest = knn_graph(cloud.pos, max(PCA_NEIGHBOR_COUNTS), loop=True)[0].view(len(cloud.pos), -1)
    errors = []
    for k in PCA_NEIGHBOR_COUNTS:
        points = cloud.pos[nearest[:, :k]]
        centered = points - points.mean(1, keepdim=True)
        normal = torch.linalg.eigh(centered.mT @ centered).eigenvectors[..., 0]
        errors.append(1 - torch.cosine_similarity(normal, cloud.normal).abs())
    return torch.stack(errors)[:, cloud.normal.any(1)].mean(1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.normals", description=__doc__)
    parser.add_argument("model", help="a shipped name, a model file or a run directory")
    parser.add_argument("--data", type=Path, required=True, help="a data set with normals")
    options = parser.parse_args()
    model, splits = load_model(options.model).to(DEVICE), load_splits(options.data, "normals")
    rows: list[Row] = []
    for name, transform in TRANSFORMS.items():
        torch.manual_seed(0)
        clouds = [transform(cloud) for cloud in splits.test]
        pca_error, index = torch.stack([compute_pca_errors(cloud) for cloud in clouds]).mean(0).min(0)
        row: Row = {"Input": name, "Model": evaluate(model, clouds).metrics["normal_error"]}
        rows.append(row | {"Local PCA": float(pca_error), "Its best k": PCA_NEIGHBOR_COUNTS[index]})
    print(format_table(rows))


if __name__ == "__main__":
    main()
