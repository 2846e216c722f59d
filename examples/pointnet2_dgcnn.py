from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MLP, EdgeConv, PointNetConv, global_max_pool
from typer import Option

# The only change from PyG's own functions, which need pyg-lib, is this import.
from pyg_dense.nn import fps, knn, knn_graph, knn_interpolate, radius, radius_graph
from pyg_dense.train import Options, Run, script


class PointNet2(nn.Module):
    """Two set abstractions, feature propagation back to the points, and a last convolution among them."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.down1 = PointNetConv(MLP([3 + 3, 32, 64]), add_self_loops=False)
        self.down2 = PointNetConv(MLP([64 + 3, 64, 128]), add_self_loops=False)
        self.up1, self.up0 = MLP([128 + 64, 128, 64]), MLP([64 + 3, 64, 32])
        self.refine = PointNetConv(MLP([32 + 3, 32]), add_self_loops=False)
        self.head = MLP([32 + 32, 64, num_classes])

    def forward(self, data: Data) -> Tensor:
        pos0, batch0 = data.pos, data.batch
        rows = fps(pos0, batch0, ratio=0.5, random_start=self.training)
        pos1, batch1 = pos0[rows], batch0[rows]
        x1 = self.down1((pos0, None), (pos0, pos1), radius(pos0, pos1, 0.25, batch0, batch1).flip(0))
        rows = fps(pos1, batch1, ratio=0.25, random_start=self.training)
        pos2, batch2 = pos1[rows], batch1[rows]
        x2 = self.down2((x1, None), (pos1, pos2), knn(pos1, pos2, 32, batch1, batch2).flip(0))
        x1 = self.up1(torch.cat([knn_interpolate(x2, pos2, pos1, batch2, batch1), x1], 1))
        x0 = self.up0(torch.cat([knn_interpolate(x1, pos1, pos0, batch1, batch0), pos0], 1))
        near = self.refine(x0, pos0, radius_graph(pos0, 0.15, batch0, loop=True, max_num_neighbors=8))
        return self.head(torch.cat([x0, near], 1))


class DGCNN(nn.Module):
    """Edge convolutions, each on the graph of its own input."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv1 = EdgeConv(MLP([2 * 3, 32, 64]))
        self.conv2 = EdgeConv(MLP([2 * 64, 64, 64]), flow="target_to_source")
        self.head = MLP([3 * 64, 128, num_classes])

    def forward(self, data: Data) -> Tensor:
        x1 = self.conv1(data.pos, knn_graph(data.pos, 16, data.batch))
        x2 = self.conv2(x1, knn_graph(x1, 16, data.batch, flow="target_to_source", cosine=True))
        return self.head(torch.cat([x1, x2, global_max_pool(x2, data.batch)[data.batch]], 1))


@dataclass(frozen=True)
class Choice(Options):
    network: Annotated[Literal["pointnet2", "dgcnn"], Option(help="The network to train.")] = "pointnet2"


def main(run: Run) -> None:
    """Segment parts with PointNet++ or DGCNN, built from PyG's layers on our six search functions."""
    data = run.load_data("segmentation", "ShapeNet")
    run.fit({"pointnet2": PointNet2, "dgcnn": DGCNN}[run.options.network](data.num_classes), data)


if __name__ == "__main__":
    script(main, Choice)
