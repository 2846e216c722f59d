"""A file for each task: its target, its loss and its metrics."""

from pyg_dense.config.model_card import ModelCard
from pyg_dense.tasks.base import ClassScore, LabelScore, Report, Statistics, Task
from pyg_dense.tasks.classification import Classification
from pyg_dense.tasks.normals import Normals
from pyg_dense.tasks.scan_segmentation import ScanSegmentation
from pyg_dense.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Segmentation, Normals)}


def create_task(card: ModelCard) -> Task:
    if card.task not in TASKS:
        raise ValueError(
            f"'card.task' must be one of {', '.join(TASKS)}, not {card.task!r}; an encoder alone has no task"
        )
    return ScanSegmentation(card) if card.scan else TASKS[card.task](card)


__all__ = [
    "TASKS",
    "ClassScore",
    "Classification",
    "LabelScore",
    "Normals",
    "Report",
    "Segmentation",
    "Statistics",
    "Task",
    "create_task",
]
