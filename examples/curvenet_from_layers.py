from pathlib import Path

import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_max_pool, global_mean_pool

from pyg_dense.datasets import load_splits
from pyg_dense.nn import BallMaxPool, CurveConv, LinearNorm, LPFAConv, knn_graph
from pyg_dense.transforms import RandomScaleShift


class CurveNet(nn.Module):
    """The network of ``pyg_dense.nn.CurveNetClassifier``, with its weights in the same order."""

    def __init__(self, num_classes: int, k: int = 20) -> None:
        super().__init__()
        self.k = k
        self.stem = LPFAConv(0, 32, stem=True)
        self.stages = nn.ModuleList()
        for in_channels, channels, num_points, radius, num_curves in [
            (32, 64, 1024, 0.05, 100),
            (64, 128, 1024, 0.05, 100),
            (128, 256, 256, 0.1, 0),
            (256, 512, 64, 0.2, 0),
        ]:
            pool = BallMaxPool(num_points, radius, k)
            conv1 = CurveConv(in_channels, channels, k, num_curves, bottleneck=2)
            conv2 = CurveConv(channels, channels, k, num_curves, bottleneck=4)
            self.stages.append(nn.ModuleList([pool, conv1, conv2]))
        self.embed = LinearNorm(512, 1024, slope=0)  # Linear, BatchNorm1d and ReLU.
        self.head = nn.Sequential(LinearNorm(2048, 512, slope=0), nn.Dropout(), nn.Linear(512, num_classes))

    def forward(self, data: Data) -> Tensor:
        pos, batch = data.pos, data.batch
        x = self.stem(None, pos, knn_graph(pos, self.k, batch, loop=True))
        for pool, conv1, conv2 in self.stages:
            x, pos, batch = pool(x, pos, batch)
            x = conv2(conv1(x, pos, batch), pos, batch)
        x = self.embed(x)
        return self.head(torch.cat([global_max_pool(x, batch), global_mean_pool(x, batch)], dim=1))


def main(
    data: Path | None = None, epochs: int | None = None, num_points: int | None = None, batch_size: int = 16
) -> None:
    """Train CurveNet, assembled from layers, on the ModelNet in --data, or else on the built-in shapes."""
    # The splits are PyG's `ModelNet` (10 or 40 classes), sampled and normalized as in the paper.
    splits = load_splits(data, "classification", num_points, published="ModelNet40" if data else None)
    epochs = epochs or (200 if data else 8)
    print(f"Training on {splits.name}")
    batch_size = min(batch_size, len(splits.train))
    train_loader = DataLoader(splits.train, batch_size, shuffle=True, drop_last=True)
    test_loader = DataLoader(splits.test, batch_size)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, augment = CurveNet(splits.num_classes).to(device), RandomScaleShift()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    for epoch in range(1, epochs + 1):
        model.train()
        total_loss = 0.0
        for batch in train_loader:
            batch = augment(batch.to(device))
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch), batch.y, label_smoothing=0.2)
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
        scheduler.step()

        model.eval()
        with torch.no_grad():
            is_correct = torch.cat([model(batch.to(device)).argmax(1) == batch.y for batch in test_loader])
        accuracy = is_correct.float().mean()
        print(f"Epoch {epoch}: loss {total_loss / len(train_loader):.4f}, test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    typer.run(main)
