"""A run's test or val images, with their labels as people have corrected them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import common
from folders import catalogue
from methods import frozen
from support.workdir import Run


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
        self.counted = torch.ones_like(self.labels, dtype=torch.bool)  # not left out by a person
        rows = self.by_task(torch.arange(len(self.labels)))
        for record in catalogue.load(run, catalogue.latest(run, last)):
            if record.split == split and record.verdict is not None and record.task in rows:
                row = rows[record.task][record.row]
                self.labels[row], self.counted[row] = record.label, record.verdict

    def by_task(self, values: Tensor) -> dict[int, Tensor]:
        return dict(zip(self.sizes, torch.split(values, [*self.sizes.values()]), strict=True))

    @cached_property
    def images(self) -> Tensor:
        return self.run.images(*self.sizes, name=f"{self.split}_images.npy")

    def scores(self, checkpoint: dict[str, Any], rows: Tensor) -> Tensor:
        """The model's class probabilities for the images in a mask."""
        if "network" in checkpoint:
            return frozen.score_held_out(self.run, checkpoint, self.split, [*self.sizes])[rows]
        return common.class_probabilities(checkpoint, self.images[rows])

    def classify(self, task: int) -> Tensor:
        """That task's model's class id for each image of a class that it knows, else -1."""
        checkpoint, predicted = self.run.load(task, "model.pt"), torch.full_like(self.labels, -1)
        classes = torch.tensor(checkpoint["classes"])
        if (known := torch.isin(self.labels, classes)).any():
            predicted[known] = classes[self.scores(checkpoint, known).argmax(1)]
        return predicted
