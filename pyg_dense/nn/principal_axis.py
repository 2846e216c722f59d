import torch
from torch import Tensor, nn

from pyg_dense.ops.numerics import promote_to_float32

_NUM_SQUARINGS = 5  # The ratio of two eigenvalues is raised to the power 32.


class PrincipalAxisHead(nn.Module):
    """Maps ``[..., in_channels]`` to directions ``[..., 3]`` whose sign and length mean nothing.

    No continuous function picks a sign for every direction, so a linear head has to learn a jump. This one
    predicts a matrix ``A``, and returns the principal eigenvector of ``A Aᵀ``.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, 9)

    def forward(self, x: Tensor) -> Tensor:
        matrix = promote_to_float32(self.lin(x)).unflatten(-1, (3, 3))
        # Unlike `eigh`, repeated squaring has a finite gradient, and runs in CUDA graphs and ONNX.
        for _ in range(1 + _NUM_SQUARINGS):
            squared_norm = matrix.square().sum((-2, -1), keepdim=True).clamp(min=1e-12)
            matrix = (matrix.unsqueeze(-2) * matrix.unsqueeze(-3)).sum(-1) / squared_norm
        longest_row = matrix.square().sum(-1, keepdim=True).argmax(-2, keepdim=True)
        return torch.take_along_dim(matrix, longest_row, -2).squeeze(-2)
