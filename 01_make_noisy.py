"""Stage 01: load a dataset, corrupt its labels, and cut it into tasks (paper 4.1).

Reads   a MedMNIST set or scikit-learn's digits (see common.py), an .npz, a folder or a table
Writes  run.json, and in each task's folder images.npy, labels.npy, true_labels.npy, paths.json,
        val_images.npy, val_labels.npy, test_images.npy and test_labels.npy

With --append, the dataset becomes one more task of an existing run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from support.workdir import Run


def transition_matrix(classes: int, rate: float, noise_type: str = "symmetric") -> np.ndarray:
    """T[i, j] is the probability that an image of class i is labelled j."""
    stay = np.eye(classes)
    if classes == 1:
        return stay
    to_the_next = np.roll(stay, 1, axis=1)
    to_any_other = (1 - stay) / (classes - 1)
    flip = to_the_next if noise_type == "pair" else to_any_other
    return (1 - rate) * stay + rate * flip


def corrupt(labels: np.ndarray, transition: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw each image's noisy label from its class's row of the transition matrix."""
    noisy = labels.copy()
    for label, row in enumerate(transition):
        members = labels == label
        noisy[members] = rng.choice(len(row), size=members.sum(), p=row)
    return noisy


def cut_tasks(order: list[int], sizes: list[int]) -> list[list[int]]:
    """The classes of each task: [0, 1, 2, 3] by [2, 2] gives [[0, 1], [2, 3]]."""
    ends = np.cumsum(sizes)
    return [task.tolist() for task in np.split(order, ends[:-1])]


# ---- The stage ----


def main(run: Run) -> None:
    from folders import append, intake

    # Load. That also settles the run's settings and, by cut_tasks, the classes of each task.
    loaded = append.load(run) if run.args.append else intake.load(run, cut_tasks)
    data = loaded.data
    true = data.labels["train"]

    # Corrupt. The classes of an appended dataset do not count from 0, so take their ranks.
    classes, ranks = np.unique(true, return_inverse=True)
    transition = transition_matrix(len(classes), run.args.noise, run.settings["noise_type"])
    rng = np.random.default_rng(run.settings["seed"])
    noisy = classes[corrupt(ranks, transition, rng)]

    # Cut and save. The noisy label decides, so most wrong labels are on images of other tasks.
    with intake.saving(run, loaded, noisy) as tasks:
        for task in tasks:
            rows = np.isin(noisy, run.classes(task))
            intake.save_images(run, task, "images.npy", data.images("train"), rows)
            run.save(task, "labels.npy", noisy[rows])
            if run.args.noise > 0:
                run.save(task, "true_labels.npy", true[rows])

        # The validation and test labels stay clean.
        for split in data.labels.keys() - {"train"}:
            for task in tasks:
                rows = np.isin(data.labels[split], run.classes(task))
                intake.save_images(run, task, f"{split}_images.npy", data.images(split), rows)
                run.save(task, f"{split}_labels.npy", data.labels[split][rows])


if __name__ == "__main__":
    from collection.start import start

    start(1, __doc__, main)
