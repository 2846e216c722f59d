"""One label for each cloud."""

from torch import Tensor
from torch_geometric.data import Data

from pyg_dense.tasks.base import Report, Statistics, Task, average_by_group, average_over_classes


class Classification(Task):
    name = "classification"
    is_per_point = False
    main_metric = "accuracy"

    def compute_statistics(self, prediction: Tensor, batch: Data) -> Statistics:
        return {"target": batch.y, "prediction": prediction}

    def create_report(self, statistics: Statistics) -> Report:
        mask, num_classes = self.get_target_mask(statistics["target"]), self.num_outputs
        target, prediction = statistics["target"][mask], statistics["prediction"][mask]
        is_correct = (target == prediction).double()
        per_class = average_by_group(is_correct, target, self.card.labels)
        confusion = (target * num_classes + prediction).bincount(minlength=num_classes**2)
        metrics = {"accuracy": float(is_correct.mean()), "class_accuracy": average_over_classes(per_class)}
        return Report(metrics, per_class, confusion.view(num_classes, num_classes))
