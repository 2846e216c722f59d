"""A unit normal for each point."""

from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data

from pyg_dense.config.model_card import ModelCard
from pyg_dense.nn import knn
from pyg_dense.ops.numerics import promote_to_float32
from pyg_dense.tasks.base import Report, Statistics, Task


class Normals(Task):
    name = "normals"
    target_key = "normal"
    has_labels = False
    missing_value = 0
    higher_is_better = False

    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        self.main_metric = "signed_normal_error" if card.signed_normals else "normal_error"

    @property
    def num_outputs(self) -> int:
        return 3

    @staticmethod
    def get_target_mask(target: Tensor) -> Tensor:
        return (target != 0).any(1)

    def check_votes(self, votes: int) -> None:
        if votes != 1:
            raise ValueError(f"'votes' must be 1 for normals, which the votes' scaling changes, not {votes}")

    def compute_loss(self, out: Tensor, batch: Data, smoothing: float) -> Tensor:
        cosine, mask = self._compute_cosine(out.float(), batch), self.get_target_mask(batch.normal)
        error = 1 - (cosine if self.card.signed_normals else cosine.abs())
        return (error * mask).sum() / mask.sum().clamp(min=1)

    def compute_scores(self, out: Tensor, batch: Data) -> Tensor:
        return F.normalize(promote_to_float32(out), dim=1)

    def compute_prediction(self, scores: Tensor) -> Tensor:
        return scores.float()

    def interpolate_prediction(self, scores: Tensor, sample_pos: Tensor, pos: Tensor) -> Tensor:
        # Neighbors' signs may differ, so the nearest normal is copied and none are averaged.
        return self.compute_prediction(scores)[knn(sample_pos, pos, 1)[1]]

    def compute_statistics(self, prediction: Tensor, batch: Data) -> Statistics:
        signed = self._compute_cosine(prediction, batch).clamp(-1, 1)
        cosine = signed if self.card.is_normal_error_signed else signed.abs()
        errors = {"normal_error": 1 - cosine, "angle_degrees": cosine.acos().rad2deg()}
        if self.card.signed_normals:
            errors["signed_normal_error"] = 1 - signed
        mask = self.get_target_mask(batch.normal).float()
        means = {name: batch.clouds.mean(error * mask) for name, error in errors.items()}
        return means | {"target_fraction": batch.clouds.mean(mask)}

    def create_report(self, statistics: Statistics) -> Report:
        means = {name: values.double() for name, values in statistics.items()}
        fraction = means.pop("target_fraction")
        return Report({name: float((mean / fraction)[fraction > 0].mean()) for name, mean in means.items()})

    @staticmethod
    def _compute_cosine(out: Tensor, batch: Data) -> Tensor:
        return F.cosine_similarity(out, promote_to_float32(batch.normal), dim=1)
