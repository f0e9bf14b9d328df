"""Stage 04: soft replay with Mixup trains the model, task after task (paper 3.2.3).

Reads   a task's images.npy, labels.npy and clean.npy; the previous task's memory.pt and model.pt
Writes  model.pt  one network, with one head over all the classes seen so far

Each task trains, under the preset
  paper  for 50 epochs at a peak rate of 0.001, with AdamW
  small  for 9 epochs at a peak rate of 0.003, with Muon

The functions take the task's images followed by the memory's, and number the classes as the head
does, in the order in which they came.
"""

from __future__ import annotations

import copy
import time
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Recipe, ResNet18

if TYPE_CHECKING:
    from support.workdir import Run

ALPHA = 1.0  # of Mixup's Beta(alpha, alpha)


def grow(previous: ResNet18, old: int, outputs: int) -> ResNet18:
    """A copy of the model with a wider head, whose first rows are the old classes'."""
    model = copy.deepcopy(previous)
    model.head = nn.Linear(previous.head.in_features, outputs).to(previous.head.weight.device)
    with torch.no_grad():
        model.head.weight[:old] = previous.head.weight[:old]
        model.head.bias[:old] = previous.head.bias[:old]
    return model


def draw_lambda(count: int, alpha: float, device: torch.device) -> Tensor:
    """lambda' = max(lambda, 1 - lambda), with lambda ~ Beta(alpha, alpha)."""
    concentration = torch.full((count,), alpha, device=device)
    # Validating the arguments would wait for the GPU.
    lam = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    return torch.maximum(lam, 1 - lam)


def mixup(x: Tensor, y: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    """The batch is shuffled, so each sample's neighbour is a random partner."""
    partner = torch.arange(len(x), device=x.device).roll(1)

    def mix(v: Tensor, lam: Tensor) -> Tensor:
        return lam * v + (1 - lam) * v[partner]  # Eq. 11

    return mix(x, lam[:, None, None, None]), mix(y, lam[:, None])


def soft_replay_loss(model: nn.Module, x: Tensor, y: Tensor, lam: Tensor, beta: float) -> Tensor:
    """y is one-hot."""
    if beta == 0:
        return F.cross_entropy(model(x), y)
    x_mix, y_mix = mixup(x, y, lam)
    logits, logits_mix = model(torch.cat([x, x_mix])).chunk(2)
    loss_plain = F.cross_entropy(logits, y)
    loss_mix = F.cross_entropy(logits_mix, y_mix)  # Eq. 12
    return loss_plain + beta * loss_mix  # Eq. 14


def soft_replay(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    pool: Tensor,
    recipe: Recipe,
    beta: float = 1.0,
) -> int:
    """Eq. 13: train on the rows in pool, the clean subset and the memory. Returns the steps."""
    images = common.as_images(images)
    labels = common.as_labels(labels, images)
    outputs = common.predict(model, images[:1]).shape[1]
    if labels.max() >= outputs:
        raise ValueError(f"the label {int(labels.max())} needs more than the {outputs} outputs")
    targets = F.one_hot(labels, outputs).float()
    pool = torch.arange(len(images), device=images.device)[pool]  # rows, also if it is a mask

    steps = recipe.epochs * recipe.epoch_steps(len(pool))
    trainer = recipe.trainer(model, recipe.lr, steps, "model")
    for batch in common.batches(pool, recipe.batch_size, steps):
        x = common.augment(images[batch], recipe.any_orientation, recipe.mirror)
        lam = draw_lambda(len(batch), ALPHA, x.device)
        trainer.step(soft_replay_loss(model, x, targets[batch], lam, beta))
    return steps


# ---- The stage ----


def train_task(run: Run, task: int) -> None:
    seen = run.seen(task)
    labels = run.labels(task)
    clean = run.clean(task)
    if task == 1:
        images = run.images(task)
        model = run.network(len(seen))
    else:
        memory = run.load(task - 1, "memory.pt")
        images = run.images(task, extra=memory["images"])
        labels = torch.cat([labels, memory["labels"]])
        clean = torch.cat([clean, torch.ones_like(memory["labels"], dtype=torch.bool)])
        previous = ResNet18.restore(run.load(task - 1, "model.pt")).to(run.device)
        model = grow(previous, len(run.seen(task - 1)), len(seen))

    columns = common.positions(labels, seen)
    pool = common.rows_of(clean)
    soft_replay(model, images, columns, pool, run.recipe(task), run.settings["beta"])
    run.save(task, "model.pt", model.checkpoint(seen))


def main(run: Run) -> None:
    train = run.in_place_of(train_task, 4)  # --method may have its own
    for task in run.todo(4):
        torch.manual_seed(run.seed(4, task))
        began = time.perf_counter()
        train(run, task)
        seconds = time.perf_counter() - began
        print(f"task {task}: {len(run.seen(task))} classes in {seconds:.1f} s")


if __name__ == "__main__":
    from collection.start import start

    start(4, __doc__, main)
