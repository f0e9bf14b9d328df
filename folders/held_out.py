"""An experiment's test or val images, and a model's scores of a task's stored images."""

from typing import Any

import torch
from torch import Tensor

import common
import methods
from support.ledger import PREFIXES
from support.workdir import Run


def scores_of(run: Run, model: dict[str, Any], task: int, split: str, rows: Tensor) -> Tensor:
    """The model's class probabilities for the images in a mask."""
    if run.method.scores:
        scores: Tensor | None = methods.load(run.method.scores)(run, model, task, split, rows)
        if scores is not None:
            return scores
    images = run.images(task, name=f"{PREFIXES[split]}images.npy")
    return common.class_probabilities(model, images[rows])


class HeldOut:
    def __init__(self, run: Run, last: int, split: str) -> None:
        """Of the tasks up to last that still have them."""
        self.run, self.split = run, split
        labels = {
            task: run.load(task, f"{split}_labels.npy")
            for task in range(1, last + 1)
            if run.has(task, f"{split}_labels.npy")
            and (run.has(task, f"{split}_images.npy") or run.has(task, f"{split}_features.npy"))
        }
        self.sizes = {task: len(own) for task, own in labels.items() if len(own)}
        self.labels = torch.cat([torch.empty(0, dtype=torch.int64), *labels.values()])

    def by_task(self, values: Tensor) -> dict[int, Tensor]:
        return dict(zip(self.sizes, torch.split(values, [*self.sizes.values()]), strict=True))

    def classify(self, task: int) -> Tensor:
        """That task's model's class id for each image of a class that it knows, else -1."""
        model, predicted = self.run.load(task, "model.pt"), torch.full_like(self.labels, -1)
        for source, part in self.by_task(predicted).items():
            if source <= task:
                scores = scores_of(self.run, model, source, self.split, part < 0)
                part[:] = torch.tensor(model["classes"])[scores.argmax(1)]
        return predicted
