"""The one path from a raw cloud or mesh to a model's input, for training, evaluation and prediction."""

import copy
from dataclasses import asdict

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_dense.config.literals import Axis
from pyg_dense.config.model_card import PreprocessingConfig
from pyg_dense.ops.clouds import Clouds
from pyg_dense.transforms.features import AddFeatures, UpdateFeatures
from pyg_dense.transforms.geometry import NormalizeUnitBall, center_positions, convert_cloud_up_axis
from pyg_dense.transforms.outliers import RemoveOutliers
from pyg_dense.transforms.sampling import FarthestPoints, RandomPoints, SampleSurface
from pyg_dense.transforms.storage import take_rows

_OVERSAMPLING = 4


class Preprocessing(PreprocessingConfig, BaseTransform):
    """Any cloud or mesh to at most ``num_points`` float32 points in the unit ball, deterministically.

    ``PreprocessingConfig`` describes the arguments.
    """

    @staticmethod
    def from_config(config: PreprocessingConfig) -> "Preprocessing":
        return Preprocessing(**asdict(config))

    def forward(self, data: Data) -> Data:
        return self.normalize(self.sample(data))

    def sample(self, data: Data, device: torch.device | None = None) -> Data:
        """The sample, in the coordinates and on the device of ``data``. The searches run on ``device``."""
        is_farthest = self.sampler == "farthest"
        if data.get("face") is not None and data.face.numel() > 0:
            data = SampleSurface(self.num_points * (_OVERSAMPLING if is_farthest else 1))(data)
        clouds, device = Clouds.from_data(data), device or data.pos.device
        centered = Data(
            pos=torch.cat([center_positions(pos) for pos in data.pos.split(clouds.sizes)]).to(device),
            row=torch.arange(clouds.num_points, device=device),
            clouds=clouds.to(device),
        )
        if self.remove_outliers:
            centered = RemoveOutliers()(centered)
        sampler = FarthestPoints(self.num_points) if is_farthest else RandomPoints(self.num_points, seed=0)
        sample = sampler(centered).to(data.pos.device)
        return take_rows(copy.copy(data), sample.row, sample.clouds.to(data.pos.device))

    def normalize(self, sample: Data, up: Axis | None = None) -> Data:
        """``sample``, whose up axis is ``up``, rotated to the model's axis and scaled to the unit ball."""
        rotated = convert_cloud_up_axis(sample, up or self.default_input_up, self.up)
        data = NormalizeUnitBall(torch.float32)(self.add_features(rotated))
        if "normal" in data:
            data.normal = data.normal.float()
        return UpdateFeatures(self.features, self.up)(data)

    def add_features(self, cloud: Data) -> Data:
        """``cloud``, whose up axis is the model's, with ``x`` replaced if there are ``features``."""
        if self.features:
            cloud = copy.copy(cloud)
            cloud.x = None
        return AddFeatures(self.features, self.up)(cloud) if self.features else cloud


def get_input_mask(cloud: Data) -> Tensor:
    """The points of a raw cloud that a model may see: finite, and not flagged as withheld."""
    is_finite = cloud.pos.isfinite().all(1)
    return is_finite & ~cloud.withheld if "withheld" in cloud else is_finite
