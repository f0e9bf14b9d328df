"""An experiment's test or val images, and a model's scores of a task's stored images."""

from typing import Any

import torch
from torch import Tensor

import common
from support.ledger import PREFIXES
from support.workdir import Run


def scores_of(run: Run, model: dict[str, Any], task: int, split: str, rows: Tensor) -> Tensor:
    """The model's class probabilities for the images in a mask."""
    if run.method.scores:
        scores: Tensor | None = run.kit.load(run.method.scores)(run, model, task, split, rows)
        if scores is not None:
            return scores
    images = run.images(task, name=f"{PREFIXES[split]}images.npy")
    return common.class_probabilities(model, images if rows.all() else images[rows])


class HeldOut:
    """One split of the tasks that are learnt and still have it. Nothing out of date is scored."""

    def __init__(self, run: Run, split: str) -> None:
        self.run, self.split = run, split
        self.models = sorted(task for stage, task in run.finished() if stage == 4)
        self.learnt = max(self.models, default=0)
        self.labels: dict[int, Tensor] = {}
        for task in range(1, self.learnt + 1):
            stored = run.has(task, f"{split}_images.npy") or run.has(task, f"{split}_features.npy")
            if stored and run.has(task, f"{split}_labels.npy"):
                labels = run.load(task, f"{split}_labels.npy")
                self.labels |= {task: labels} if len(labels) else {}
        self.is_complete = len(self.labels) == len(run.tasks)
        self.known: dict[tuple[int, int], Tensor] = {}

    def scores(self, after: int, task: int) -> Tensor:
        """What the model after one task makes of another task's images."""
        if (after, task) not in self.known:
            model = self.run.load(after, "model.pt")
            for own in (own for own in self.labels if own <= after):
                rows = torch.ones_like(self.labels[own], dtype=torch.bool)
                self.known[after, own] = scores_of(self.run, model, own, self.split, rows)
        return self.known[after, task]

    def predicted(self, after: int, task: int) -> Tensor:
        return torch.tensor(self.run.seen(after))[self.scores(after, task).argmax(1)]

    def hits(self, after: int, task: int) -> Tensor:
        """Empty, if that model or those images are not there."""
        if after not in self.models or task not in self.labels:
            return torch.empty(0, dtype=torch.bool)
        return self.predicted(after, task) == self.labels[task]
