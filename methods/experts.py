"""The experts of our own filters: where they start from, and a training that is left to settle."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Recipe, ResNet18

if TYPE_CHECKING:
    from support.workdir import Run

sieve: Any = import_module("02_filter")

NewExpert = Callable[[int], ResNet18]


def experts(run: Run, task: int) -> NewExpert:
    """Makes a task's experts. A warm method's go on from the last expert, or else model."""
    names = [name for name in ["expert.pt", "model.pt"] if run.has(task - 1, name)]
    if not (run.method.warm and names):
        return run.network

    def warm(outputs: int) -> ResNet18:
        expert = ResNet18.restore(run.load(task - 1, names[0]))
        expert.head = nn.Linear(expert.head.in_features, outputs)
        return expert.to(run.device)

    return warm


def train_to_the_end(
    expert: ResNet18,
    images: Tensor,
    labels: Tensor,
    pool: Tensor,
    recipe: Recipe,
    steps: int,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
) -> None:
    """The paper's loop on the rows in pool, but with a rate that falls to zero."""
    trainer = recipe.trainer(expert, recipe.lr, steps, "expert")
    batches = common.batches(pool, recipe.batch_size, steps)
    sieve.train_epoch(expert, trainer, images, labels, batches, recipe, loss)
