from pathlib import Path

import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_max_pool, global_mean_pool

from pyg_dense.datasets import BuiltInShapes, ShapeNet
from pyg_dense.nn import ADPGConv, LinearNorm, MultiResolution
from pyg_dense.transforms import RandomScaleShift


class DRNet(nn.Module):
    """The network of ``pyg_dense.nn.DRNetSegmenter``, with its weights in the same order."""

    def __init__(self, num_classes: int = 50, num_categories: int = 16, k: int = 20) -> None:
        super().__init__()
        self.num_categories = num_categories
        self.convs = nn.ModuleList(
            ADPGConv(in_channels, channels, k, depth=depth, return_error=True)
            for in_channels, channels, depth in [(3, 64, 2), (64, 64, 2), (64, 128, 1), (128, 256, 1)]
        )
        self.full = LinearNorm(64 + 64 + 128 + 256, 1024)  # Linear, BatchNorm1d and LeakyReLU.
        self.multi = MultiResolution(64, k)
        self.gate = nn.Sequential(
            LinearNorm(1024, 128, slope=0), LinearNorm(128, 1024, slope=1), nn.Sigmoid()
        )
        self.post = LinearNorm(1024, 1024)
        self.category = LinearNorm(num_categories, 64)
        self.head = nn.Sequential(
            LinearNorm(2 * 1024 + 64, 1024), LinearNorm(1024, 128), nn.Dropout(), nn.Linear(128, num_classes)
        )

    def forward(self, data: Data) -> tuple[Tensor, Tensor]:
        """The logits of each point, and the weighted error term to add to the loss."""
        x, batch, outputs, total_error = data.pos, data.batch, [], 0
        for conv, weight in zip(self.convs, [0.1, 0.01, 0.01, 0.01], strict=True):
            x, error = conv(x, batch)
            outputs.append(x)
            total_error += weight * error
        full = self.full(torch.cat(outputs, dim=1))
        multi = self.multi(outputs[0], data.pos, batch)
        x = self.post(full * (1 + self.gate(global_mean_pool(multi, batch))[batch]))
        category = self.category(F.one_hot(data.category, self.num_categories).to(x.dtype))
        context = torch.cat([global_max_pool(x, batch), category], dim=1)
        return self.head(torch.cat([x, context[batch]], dim=1)), total_error


def main(
    data: Path | None = None, epochs: int | None = None, num_points: int | None = None, batch_size: int = 16
) -> None:
    """Train DRNet, assembled from layers, on the ShapeNet in --data, or else on the built-in shapes."""
    if data is None:
        train = BuiltInShapes(train=True, num_points=num_points or 128, parts=True)
        test = BuiltInShapes(train=False, size=48, num_points=num_points or 128, parts=True)
    else:  # PyG's `ShapeNet`, sampled and normalized as in the paper.
        train = ShapeNet(data, split="trainval", num_points=num_points or 2048)
        test = ShapeNet(data, split="test", num_points=num_points or 2048)
    epochs = epochs or (200 if data else 8)
    print(f"Training on {'ShapeNet' if data else 'built-in shapes'}")
    train_loader = DataLoader(train, min(batch_size, len(train)), shuffle=True, drop_last=True)
    test_loader = DataLoader(test, batch_size)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, augment = DRNet().to(device), RandomScaleShift()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    for epoch in range(1, epochs + 1):
        model.train()
        total_loss = 0.0
        for batch in train_loader:
            batch = augment(batch.to(device))
            optimizer.zero_grad()
            logits, error = model(batch)
            loss = F.cross_entropy(logits, batch.y) + error
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
        scheduler.step()

        model.eval()
        with torch.no_grad():
            is_correct = torch.cat([model(batch.to(device))[0].argmax(1) == batch.y for batch in test_loader])
        accuracy = is_correct.float().mean()
        print(f"Epoch {epoch}: loss {total_loss / len(train_loader):.4f}, test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    typer.run(main)
