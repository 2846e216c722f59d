from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MLP, SAGEConv, Sequential, global_max_pool

from pyg_dense.nn import ADPGConv, BallMaxPool, CurveConv, knn_graph
from pyg_dense.train import Run, script


class Mixed(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.layers = Sequential(
            "pos, batch",
            [
                (ADPGConv(3, 32, k=16, max_dilation=3), "pos, batch -> x"),
                (CurveConv(32, 64, k=16, num_curves=32), "x, pos, batch -> x"),
                (BallMaxPool(64, radius=0.3), "x, pos, batch -> x, pos, batch"),
                (lambda pos, batch: knn_graph(pos, 8, batch), "pos, batch -> edge_index"),
                (SAGEConv(64, 128, aggr="max"), "x, edge_index -> x"),
                nn.ReLU(),
                (global_max_pool, "x, batch -> x"),
                MLP([128, 64, num_classes]),
            ],
        )

    def forward(self, data: Data) -> Tensor:
        return self.layers(data.pos, data.batch)


def main(run: Run) -> None:
    """Train a classifier that mixes ADPGConv and CurveConv with PyG's own layers."""
    data = run.load_data("classification", "ModelNet10")
    run.fit(Mixed(data.num_classes), data)


if __name__ == "__main__":
    script(main)
