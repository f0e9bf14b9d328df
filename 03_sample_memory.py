"""Stage 03: uncertainty votes fill the class-balanced replay memory (paper 3.2.2).

Reads   a task's images.npy, labels.npy, clean.npy and expert.pt; the previous task's memory.pt
Writes  uncertainty.npy  Eq. 10 for each of the task's images, unless --sampler takes no votes
        memory.pt        the whole memory after this task: "images", "labels", and "rows",
                         each image's row in the images.npy of its own task
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import ResNet18, Transform

if TYPE_CHECKING:
    from support.workdir import Run

VIEWS = 8  # S
STRENGTH = 0.3  # of the colour and intensity transforms: three times that of training

Memory = dict[str, Tensor]  # each class's samples stand together, from robust to fragile


def transforms(any_orientation: bool, views: str = "mix") -> list[Transform]:
    """The functions f_s of Eq. 7, in the three sets of Table 12."""
    pixel: list[Transform] = [
        partial(common.colour, strength=STRENGTH),
        partial(common.intensity, strength=STRENGTH),
    ]
    affine: list[Transform] = [partial(common.spatial, any_orientation=any_orientation)]
    return {"pixel": pixel, "affine": affine, "mix": [*pixel, *affine, common.cut_out]}[views]


def random_view(x: Tensor, choices: list[Transform]) -> Tensor:
    """Eq. 7-8: each image goes through one transform, chosen at random."""
    view = torch.empty_like(x)
    # Deal the images out at random, and give each share a transform of its own.
    shares = torch.randperm(len(x), device=x.device).tensor_split(len(choices))
    order = torch.randperm(len(choices)).tolist()
    for rows, choice in zip(shares, order, strict=True):
        if len(rows):
            view[rows] = choices[choice](x[rows])
    return view


def view_probabilities(
    expert: nn.Module, images: Tensor, choices: list[Transform], views: int = VIEWS
) -> Tensor:
    """The expert's probabilities for S views of each image, as (S, N, classes)."""
    images = common.as_images(images)
    view = partial(random_view, choices=choices)
    return torch.stack([common.predict(expert, images, view).softmax(1) for _ in range(views)])


def uncertainty(probabilities: Tensor) -> Tensor:
    views, _, classes = probabilities.shape
    votes = F.one_hot(probabilities.argmax(2), classes).sum(0)  # Eq. 9
    return 1 - votes.amax(1) / views  # Eq. 10


def rank(probabilities: Tensor, labels: Tensor, clean: Tensor | None = None) -> Tensor:
    """The clean samples' rows, from robust to fragile. Most votes tie, and Eq. 6 breaks ties."""
    mean = probabilities.mean(0)  # Eq. 6
    confidence = common.of_label(mean, common.as_columns(labels, mean))
    by_confidence = confidence.argsort(descending=True, stable=True)
    by_uncertainty = uncertainty(probabilities)[by_confidence].argsort(stable=True)
    ranked = by_confidence[by_uncertainty].cpu()
    if clean is None:
        return ranked
    is_clean = torch.as_tensor(clean).cpu().bool()
    return ranked[is_clean[ranked]]


def interval_sample(ranked: Tensor, quota: int) -> Tensor:
    """The middle of each of quota equal intervals, so that the whole spectrum is covered."""
    quota = min(quota, len(ranked))
    middles = (2 * torch.arange(quota) + 1) * len(ranked) // (2 * quota)
    return ranked[middles]


def fill_quotas(labels: Tensor, quota: int) -> Tensor:
    """Which of these ranked samples to keep, class by class."""
    members = [common.rows_of(labels == label) for label in labels.unique()]
    return torch.cat([interval_sample(ranked, quota) for ranked in members])


def join(old: Memory | None, kept: Tensor, images: Tensor, labels: Tensor, rows: Tensor) -> Memory:
    """The kept entries of the old memory, followed by these rows of the task."""
    new = {"images": images[rows].cpu(), "labels": labels[rows], "rows": rows}
    if not old:
        return new
    return {name: torch.cat([old[name][kept], new[name]]) for name in new}


def update_memory(
    old: Memory | None, images: Tensor, labels: Tensor, ranked: Tensor, quota: int
) -> Memory:
    """Shrink each old class to the quota, and add as many ranked rows of each new class."""
    images = common.as_images(images)
    labels = common.as_labels(labels, images).cpu()
    ranked = ranked.cpu()
    if old and torch.isin(labels, old["labels"]).any():
        raise ValueError("the memory already has these labels: number new classes after the old")
    rows = ranked[fill_quotas(labels[ranked], quota)]
    kept = fill_quotas(old["labels"], quota) if old else rows[:0]
    return join(old, kept, images, labels, rows)


def random_memory(
    old: Memory | None, images: Tensor, labels: Tensor, rows: Tensor, size: int
) -> Memory:
    """Section 4.5's random sampling: one draw from these rows and the memory, blind to class."""
    stored = len(old["labels"]) if old else 0
    drawn = torch.randperm(len(rows) + stored)[:size]
    is_new = drawn < len(rows)
    kept = drawn[~is_new] - len(rows)
    return join(old, kept, images, labels, rows[drawn[is_new]])


# ---- The stage ----


def rank_by_votes(run: Run, task: int, images: Tensor) -> Tensor:
    expert = ResNet18.restore(run.load(task, "expert.pt")).to(run.device)
    choices = transforms(run.settings["any_orientation"], run.settings["views"])
    probabilities = view_probabilities(expert, images, choices).cpu()
    run.save(task, "uncertainty.npy", uncertainty(probabilities))
    columns = common.positions(run.labels(task), run.classes(task))
    return rank(probabilities, columns, run.clean(task))


def sample_task(run: Run, task: int) -> None:
    images = run.images(task)
    labels = run.labels(task)
    old = run.load(task - 1, "memory.pt") if task > 1 else None

    if run.settings["sampler"] == "uncertainty":
        ranked = rank_by_votes(run, task, images)
    else:  # in a random order, the quotas make a reservoir for each class
        clean = common.rows_of(run.clean(task))
        ranked = clean[torch.randperm(len(clean))]

    size = run.settings["memory"]
    quota = size // len(run.seen(task))
    if run.settings["sampler"] == "random":
        memory = random_memory(old, images, labels, ranked, size)
    else:
        memory = update_memory(old, images, labels, ranked, quota)

    run.save(task, "memory.pt", memory)
    counts = memory["labels"].bincount()
    print(f"task {task}: the memory holds {counts.sum()} images, up to {counts.max()} a class")


def main(run: Run) -> None:
    sample = run.in_place_of(sample_task, 3)  # --method may have its own
    for task in run.todo(3):
        torch.manual_seed(run.seed(3, task))
        sample(run, task)


if __name__ == "__main__":
    from collection.start import start

    start(3, __doc__, main)
