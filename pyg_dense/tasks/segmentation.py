"""One label for each point."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.tasks.base import (
    ClassScore,
    LabelScore,
    Report,
    Statistics,
    Task,
    average_by_group,
    average_over_classes,
)


class Segmentation(Task):
    name = "segmentation"
    default_num_points = 2048
    main_metric = "instance_miou"

    def compute_scores(self, out: Tensor, batch: Data) -> Tensor:
        if self.card.restrict_parts and self.card.categories:
            part_mask = batch.clouds.broadcast_to_points(self._get_part_mask(batch.category))
            out = out.masked_fill(~part_mask, -torch.inf)
        return super().compute_scores(out, batch)

    def compute_statistics(self, prediction: Tensor, batch: Data) -> Statistics:
        clouds, num_labels, is_labelled = batch.clouds, self.num_outputs, self.get_target_mask(batch.y)

        def count_labels(labels: Tensor, mask: Tensor) -> Tensor:
            bins = (clouds.batch * num_labels + labels)[mask]
            return bins.bincount(minlength=len(clouds) * num_labels).view(-1, num_labels)

        statistics = {
            "intersection": count_labels(prediction, prediction == batch.y),
            "target": count_labels(batch.y, is_labelled),
            "prediction": count_labels(prediction, is_labelled),
        }
        return statistics | ({"category": batch.category} if self.card.categories else {})

    def create_report(self, statistics: Statistics) -> Report:
        has_target = statistics["target"].any(1)
        statistics = {key: value[has_target] for key, value in statistics.items()}
        intersection, target = statistics["intersection"].double(), statistics["target"]
        union = target + statistics["prediction"] - intersection
        iou = torch.where(union > 0, intersection / union, 1.0)  # The papers score an absent part as 1.
        per_label = self._score_labels(statistics)
        # Without categories, scoring every absent label as 1 would inflate the mean.
        part_mask = self._get_part_mask(statistics["category"]) if self.card.categories else union > 0
        instance_iou = (iou * part_mask).sum(1) / part_mask.sum(1)
        if self.card.categories:
            per_class = average_by_group(instance_iou, statistics["category"], list(self.card.categories))
        else:
            cloud_counts = zip(self.card.labels, (target > 0).sum(0).tolist(), strict=True)
            per_class = {
                name: ClassScore(count, per_label[name].iou) for name, count in cloud_counts if count
            }
        metrics = {
            "accuracy": float(intersection.sum() / target.sum()),
            "instance_miou": float(instance_iou.mean()),
            "class_miou": average_over_classes(per_class),
        }
        return Report(metrics, per_class, per_label=per_label)

    def _score_labels(self, statistics: Statistics) -> dict[str, LabelScore]:
        """The labels that occur in the target or in the prediction."""
        totals = (statistics[key].sum(0).tolist() for key in ("intersection", "target", "prediction"))
        return {
            name: LabelScore(
                num_points=target,
                iou=intersection / (target + prediction - intersection),
                precision=intersection / max(prediction, 1),
                recall=intersection / max(target, 1),
            )
            for name, intersection, target, prediction in zip(self.card.labels, *totals, strict=True)
            if target or prediction
        }

    def _get_part_mask(self, category: Tensor) -> Tensor:
        """``[B, labels]``, whether each label is a part of each cloud's category."""
        labels = range(self.num_outputs)
        mask = [[label in parts for label in labels] for parts in self.card.categories.values()]
        return torch.tensor(mask, device=category.device)[category]
