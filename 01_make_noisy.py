"""Stage 01: load a dataset, corrupt its labels, and cut it into tasks (paper 4.1).

Reads   a MedMNIST set, a MedMNIST-format .npz, or scikit-learn's digits
Writes  run.json, and in each task's folder images.npy, labels.npy, true_labels.npy,
        val_images.npy, val_labels.npy, test_images.npy and test_labels.npy
"""

import argparse
import shutil
from importlib.metadata import version
from typing import Any

import numpy as np

import options
import sources
import workdir
from sources import Dataset
from workdir import Refusal, Run

# ---- The algorithm ----


def transition_matrix(classes: int, rate: float, noise_type: str = "symmetric") -> np.ndarray:
    """T[i, j] is the probability that an image of class i is labelled j."""
    stay = np.eye(classes)
    flip = np.roll(stay, 1, axis=1) if noise_type == "pair" else (1 - stay) / (classes - 1)
    return (1 - rate) * stay + rate * flip


def corrupt(labels: np.ndarray, transition: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw each image's noisy label from its class's row of the transition matrix."""
    noisy = labels.copy()
    for label, row in enumerate(transition):
        members = labels == label
        noisy[members] = rng.choice(len(row), size=members.sum(), p=row)
    return noisy


def default_task_sizes(classes: int) -> list[int]:
    """Pairs, with an odd class joining the last."""
    return [2] * (classes // 2 - 1) + [2 + classes % 2]


def cut_tasks(order: list[int], sizes: list[int]) -> list[list[int]]:
    return [task.tolist() for task in np.split(order, np.cumsum(sizes)[:-1])]


# ---- Settings and files ----


def choose_settings(args: argparse.Namespace) -> dict[str, Any]:
    on_cuda = workdir.pick_device(args.device).type == "cuda"
    preset = args.preset or ("paper" if on_cuda else "small")
    settings = options.defaults(preset, args.method or "dscnl") | options.given(args)
    print(f"preset {preset}, method {settings['method']}, seed {settings['seed']}", flush=True)
    return settings | {"preset": preset}


def describe(args: argparse.Namespace, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
    """The content of run.json."""
    classes = len(data.class_names)
    order = args.class_order or list(range(classes))
    sizes = args.tasks or default_task_sizes(classes)
    if sorted(order) != list(range(classes)):
        raise Refusal(f"--class-order must list each class from 0 to {classes - 1} exactly once")
    if sum(sizes) != classes or min(sizes) < 2:
        raise Refusal(f"--tasks must add up to {classes} classes, with at least 2 in each task")
    workdir.check_settings(settings, classes)
    any_orientation = bool(args.any_orientation or data.any_orientation)
    return {
        "program": "dscnl",
        "format": workdir.FORMAT,
        "dataset": {"name": data.name, "md5": data.md5, "official": data.official},
        "noise": args.noise,
        "class_names": data.class_names,
        "tasks": cut_tasks(order, sizes),
        "settings": settings
        | {"class_order": order, "tasks": sizes, "any_orientation": any_orientation},
        "chosen": options.given(args),
        "device": args.device,
        "versions": {name: version(name) for name in ["torch", "numpy", "scikit-learn"]},
        "read": {},
    }


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    was, now = (
        {"data MD5": run["dataset"]["md5"], "noise": run["noise"], **run["settings"]}
        for run in (old, new)
    )
    return [f"{name} {was[name]}, not {now[name]}" for name in now if was[name] != now[name]]


def write_images(run: Run, task: int, name: str, images: np.ndarray, rows: np.ndarray) -> None:
    """Save images[rows] at the run's size, a chunk at a time: a task can be gigabytes."""
    size = run.settings["size"]
    shape = (len(rows), size, size, images.shape[3])
    with workdir.atomic(run.path(task, name)) as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(rows), workdir.CHUNK):
            file.write(sources.resize(images[rows[start : start + workdir.CHUNK]], size).tobytes())


def write_tasks(run: Run, data: Dataset, noisy: np.ndarray) -> None:
    # Tasks are cut by the noisy label, so most wrong labels sit on images from other tasks.
    rows = {task: np.flatnonzero(np.isin(noisy, run.classes(task))) for task in run.tasks}
    for task in run.tasks:
        run.path(task, "").mkdir(exist_ok=True)
        write_images(run, task, "images.npy", data.images("train"), rows[task])
        if run.args.noise > 0:
            run.save(task, "true_labels.npy", data.labels["train"][rows[task]])
    for split in data.labels.keys() - {"train"}:
        for task in run.tasks:
            held_out = np.flatnonzero(np.isin(data.labels[split], run.classes(task)))
            write_images(run, task, f"{split}_images.npy", data.images(split), held_out)
            run.save(task, f"{split}_labels.npy", data.labels[split][held_out])
    for task in run.tasks:
        run.save(task, "labels.npy", noisy[rows[task]])  # last: it marks the task as finished


def check_disk(run: Run, data: Dataset) -> None:
    """Say what the images will cost, and stop while the earlier files are still whole."""
    image_bytes = run.settings["size"] ** 2 * data.images("train").shape[3]
    needed = image_bytes * sum(map(len, data.labels.values()))
    replaced = sum(path.stat().st_size for path in run.work.glob("task*/*images.npy"))
    free = shutil.disk_usage(run.work).free + replaced
    if needed > free:
        raise Refusal(
            f"the images need {needed / 1e6:,.0f} MB and {run.work} has {free / 1e6:,.0f} MB: "
            "free some disk space or choose another --work"
        )
    print(f"writing {needed / 1e6:,.0f} MB of images to {run.work}")


def print_table_1(run: Run, labels: np.ndarray, noisy: np.ndarray) -> None:
    print(f"realised noise rate {np.mean(labels != noisy):.3f}")
    print("Table 1: training images before and after the noise")
    print("task  class  before   after  clean %  name")
    for task in run.tasks:
        for label in run.classes(task):
            before, after = labels == label, noisy == label
            counts = f"{before.sum():6}  {after.sum():6}  {100 * before[after].mean():7.1f}"
            print(f"{task:4}  {label:5}  {counts}  {run.info['class_names'][label]}")


def main() -> None:
    args = options.parse(1, __doc__)
    settings = choose_settings(args)
    data = sources.load(args.dataset, args.data_dir, settings["size"])
    run = Run(args, describe(args, settings, data))
    workdir.check_task(getattr(args, "task", None), len(run.tasks))

    labels = data.labels["train"]
    transition = transition_matrix(len(data.class_names), args.noise, settings["noise_type"])
    noisy = corrupt(labels, transition, np.random.default_rng(settings["seed"]))
    if empty := np.setdiff1d(labels, noisy).tolist():
        raise Refusal(f"the noise leaves class {empty[0]} empty: lower it, or try another --seed")

    with workdir.claim(run.work) as old:
        if old and not args.overwrite:
            if changes := differences(old, run.info):
                raise Refusal(
                    f"{run.work} holds a run with {'; '.join(changes[:3])}: "
                    "choose another --work, or add --overwrite to replace it"
                )
            if args.run_all and all(run.has(task, "labels.npy") for task in run.tasks):
                print(f"{run.work}: already done")
                return
        check_disk(run, data)
        if old:
            Run(args, old).clear()
        workdir.save(run.work / "run.json", run.info)
        write_tasks(run, data, noisy)
    print_table_1(run, labels, noisy)
    run.print_next(1)


if __name__ == "__main__":
    with workdir.one_line_errors(1):
        main()
