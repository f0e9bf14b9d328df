"""Stage 03: uncertainty votes fill the class-balanced replay memory (paper 3.2.2).

Reads   a task's images.npy, labels.npy, clean.npy and expert.pt; the previous task's memory.pt
Writes  uncertainty.npy  Eq. 10 for each of the task's images
        memory.pt        the whole memory after this task: "images", "labels", and "rows",
                         each image's row in the images.npy of its own task
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import workdir
from common import ResNet18, Transform

VIEWS = 8  # S
STRENGTH = 0.3  # of the colour and intensity transforms: three times that of training

Memory = dict[str, Tensor]  # each class's samples stand together, from robust to fragile


def transforms(any_orientation: bool) -> list[Transform]:
    """The functions f_s of Eq. 7."""
    return [
        partial(common.colour, strength=STRENGTH),
        partial(common.intensity, strength=STRENGTH),
        partial(common.spatial, any_orientation=any_orientation),
        common.cut_out,
    ]


def random_view(x: Tensor, choices: list[Transform]) -> Tensor:
    """Eq. 7-8: each image goes through one transform, chosen at random."""
    view = torch.empty_like(x)
    shares = torch.randperm(len(x), device=x.device).tensor_split(len(choices))
    for rows, choice in zip(shares, torch.randperm(len(choices)).tolist(), strict=True):
        if len(rows):
            view[rows] = choices[choice](x[rows])
    return view


def view_probabilities(
    expert: nn.Module, images: Tensor, choices: list[Transform], views: int = VIEWS
) -> Tensor:
    """The expert's probabilities for S views of each image, as (S, N, classes)."""
    view = partial(random_view, choices=choices)
    return torch.stack([common.predict(expert, images, view).softmax(1) for _ in range(views)])


def uncertainty(probabilities: Tensor) -> Tensor:
    views, _, classes = probabilities.shape
    votes = F.one_hot(probabilities.argmax(2), classes).sum(0)  # Eq. 9
    return 1 - votes.amax(1) / views  # Eq. 10


def rank(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Sample indices from robust to fragile. Most votes tie, and Eq. 6 breaks the ties."""
    mean = probabilities.mean(0).gather(1, labels[:, None])[:, 0]  # Eq. 6
    order = mean.argsort(descending=True, stable=True)
    return order[uncertainty(probabilities)[order].argsort(stable=True)]


def interval_sample(ranked: Tensor, quota: int) -> Tensor:
    """The middle of each of quota equal intervals, so that the whole spectrum is covered."""
    quota = min(quota, len(ranked))
    return ranked[(2 * torch.arange(quota) + 1) * len(ranked) // (2 * quota)]


def fill_quotas(labels: Tensor, quota: int) -> Tensor:
    """Which of these ranked samples to keep, class by class."""
    members = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    return torch.cat([interval_sample(ranked, quota) for ranked in members])


def update_memory(
    old: Memory | None, images: Tensor, labels: Tensor, ranked: Tensor, quota: int
) -> Memory:
    """Shrink each old class to the quota, and add as many ranked rows of each new class."""
    rows = ranked[fill_quotas(labels[ranked], quota)]
    new = {"images": images[rows].cpu(), "labels": labels[rows], "rows": rows}
    if old is None:
        return new
    kept = fill_quotas(old["labels"], quota)
    return {name: torch.cat([old[name][kept], new[name]]) for name in new}


def sample_task(run: workdir.Run, task: int) -> None:
    images, labels, clean = run.images(task), run.labels(task), run.clean(task)
    expert = ResNet18.restore(run.load(task, "expert.pt")).to(run.device)
    old = run.load(task - 1, "memory.pt") if task > 1 else None

    choices = transforms(run.settings["any_orientation"])
    probabilities = view_probabilities(expert, images, choices).cpu()
    ranked = rank(probabilities, common.positions(labels, run.classes(task)))
    quota = run.settings["memory"] // len(run.seen(task))
    memory = update_memory(old, images, labels, ranked[clean[ranked]], quota)

    run.save(task, "uncertainty.npy", uncertainty(probabilities))
    run.save(task, "memory.pt", memory)
    print(f"task {task}: the memory holds {len(memory['labels'])} images, up to {quota} a class")


if __name__ == "__main__":
    workdir.launch(3, __doc__, sample_task)
