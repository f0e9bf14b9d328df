"""Stage 01: load a dataset, corrupt its labels, and cut it into tasks (paper 4.1).

Reads   a MedMNIST set, an .npz, a folder or a table of images, or scikit-learn's digits
Writes  run.json, and in each task's folder images.npy, labels.npy, true_labels.npy, paths.json,
        val_images.npy, val_labels.npy, test_images.npy and test_labels.npy

With --append, the dataset becomes one more task of an existing run.
"""

from itertools import product

import numpy as np
import pandas as pd

from folders import append
from support import intake, workdir
from support.dataset import Dataset
from support.errors import Refusal


def transition_matrix(classes: int, rate: float, noise_type: str = "symmetric") -> np.ndarray:
    """T[i, j] is the probability that an image of class i is labelled j."""
    stay = np.eye(classes)
    if classes == 1:
        return stay
    flip = np.roll(stay, 1, axis=1) if noise_type == "pair" else (1 - stay) / (classes - 1)
    return (1 - rate) * stay + rate * flip


def corrupt(labels: np.ndarray, transition: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw each image's noisy label from its class's row of the transition matrix."""
    noisy = labels.copy()
    for label, row in enumerate(transition):
        members = labels == label
        noisy[members] = rng.choice(len(row), size=members.sum(), p=row)
    return noisy


def cut_tasks(order: list[int], sizes: list[int]) -> list[list[int]]:
    return [task.tolist() for task in np.split(order, np.cumsum(sizes)[:-1])]


def write_tasks(run: workdir.Run, tasks: list[int], data: Dataset, noisy: np.ndarray) -> None:
    for task in tasks:
        # Tasks are cut by the noisy label, so most wrong labels sit on images from other tasks.
        rows = run.rows(task, noisy)
        intake.save_images(run, task, "images.npy", data.images("train"), rows)
        run.save(task, "labels.npy", noisy[rows])
        if run.args.noise > 0:
            run.save(task, "true_labels.npy", data.labels["train"][rows])
    for split, task in product(data.labels.keys() - {"train"}, tasks):
        rows = run.rows(task, data.labels[split])
        intake.save_images(run, task, f"{split}_images.npy", data.images(split), rows)
        run.save(task, f"{split}_labels.npy", data.labels[split][rows])


def print_table_1(
    run: workdir.Run, tasks: list[int], labels: np.ndarray, noisy: np.ndarray
) -> None:
    table = pd.DataFrame([(t, k) for t in tasks for k in run.classes(t)], columns=["task", "class"])
    counted = {"images": labels}
    if run.args.noise > 0:
        print(f"realised noise rate {np.mean(labels != noisy):.3f}, on top of the dataset's own")
        counted = {"images": labels, "after noise": noisy, "not flipped": noisy[labels == noisy]}
    for name, column in counted.items():
        table[name] = [np.sum(column == label) for label in table["class"]]
    table["name"] = [run.info["class_names"][label][:40] for label in table["class"]]
    print("Table 1: each class's training images", table.to_string(index=False), sep="\n")


def main(run: workdir.Run) -> None:
    # Either one reads the dataset, and notes the settings and each task's classes in run.info.
    read = append.read_dataset(run) if run.args.append else intake.read_dataset(run, cut_tasks)
    classes, labels = np.unique(read.data.labels["train"], return_inverse=True)

    transition = transition_matrix(len(classes), run.args.noise, run.settings["noise_type"])
    noisy = classes[corrupt(labels, transition, np.random.default_rng(run.settings["seed"]))]
    if empty := np.setdiff1d(classes, noisy).tolist():
        raise Refusal(f"the noise leaves class {empty[0]} empty: lower it, or change --seed")

    with intake.drafting(run, read, noisy) as tasks:
        write_tasks(run, tasks, read.data, noisy)
    if tasks:
        print_table_1(run, tasks, classes[labels], noisy)
    run.print_next()


if __name__ == "__main__":
    from collection.start import start

    start(1, __doc__, main)
