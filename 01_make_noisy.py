"""Stage 01: load a dataset, corrupt its labels, and cut it into tasks (paper 4.1).

Reads   a MedMNIST set, a MedMNIST-format .npz, a folder of images, or scikit-learn's digits
Writes  run.json, and in each task's folder images.npy, labels.npy, true_labels.npy, paths.json,
        val_images.npy, val_labels.npy, test_images.npy and test_labels.npy

With --append, the dataset's classes become one more task of an existing run.
"""

import argparse
import shutil
from importlib.metadata import version
from typing import Any

import numpy as np

import options
import sources
import storage
import workdir
from sources import Dataset
from storage import Refusal
from workdir import Run

# ---- The algorithm ----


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


# ---- Settings and files ----


def choose_settings(args: argparse.Namespace) -> dict[str, Any]:
    on_cuda = workdir.pick_device(args.device).type == "cuda"
    preset = args.preset or ("paper" if on_cuda else "small")
    settings = options.complete(preset, options.given(args))
    print(f"preset {preset}, method {settings['method']}, seed {settings['seed']}", flush=True)
    return settings


def provenance(data: Dataset) -> dict[str, Any]:
    return {name: getattr(data, name) for name in ["name", "md5", "official", "held_out"]}


def describe(args: argparse.Namespace, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
    """The content of run.json."""
    classes = len(data.class_names)
    if classes == 1:
        raise Refusal(
            f"{args.dataset} has the one class {data.class_names[0]!r}: a run starts with two or "
            "more, each in a folder of its own, and one alone can follow by --append"
        )
    order = args.class_order or list(range(classes))
    sizes = args.tasks or options.default_tasks(classes)
    if sorted(order) != list(range(classes)):
        raise Refusal(f"--class-order must list each class from 0 to {classes - 1} exactly once")
    if sum(sizes) != classes or min(sizes) < 2:
        raise Refusal(f"--tasks must add up to {classes} classes, with at least 2 in each task")
    workdir.check_settings(settings, classes)
    any_orientation = bool(args.any_orientation or data.any_orientation)
    return {
        "program": "dscnl",
        "format": workdir.FORMAT,
        "dataset": provenance(data),
        "noise": args.noise,
        "appended": [],
        "channels": data.images("train").shape[3],
        "white": data.white,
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
    with storage.atomic(run.path(task, name)) as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(rows), workdir.CHUNK):
            file.write(sources.resize(images[rows[start : start + workdir.CHUNK]], size).tobytes())


def write_tasks(run: Run, tasks: range, data: Dataset, noisy: np.ndarray) -> None:
    # Tasks are cut by the noisy label, so most wrong labels sit on images from other tasks.
    rows = {task: np.flatnonzero(np.isin(noisy, run.classes(task))) for task in tasks}
    paths = data.paths or [f"train_images[{row}]" for row in range(len(noisy))]
    for task in tasks:
        run.path(task, "").mkdir(exist_ok=True)
        write_images(run, task, "images.npy", data.images("train"), rows[task])
        run.save(task, "paths.json", [paths[row] for row in rows[task]])
        if run.args.noise > 0:
            run.save(task, "true_labels.npy", data.labels["train"][rows[task]])
    for split in data.labels.keys() - {"train"}:
        for task in tasks:
            held_out = np.flatnonzero(np.isin(data.labels[split], run.classes(task)))
            write_images(run, task, f"{split}_images.npy", data.images(split), held_out)
            run.save(task, f"{split}_labels.npy", data.labels[split][held_out])
    for task in tasks:
        run.save(task, "labels.npy", noisy[rows[task]])  # last: it marks the task as finished


def check_disk(run: Run, data: Dataset, replaced: int = 0) -> None:
    """Say what the images will cost, and stop while the earlier files are still whole."""
    image_bytes = run.settings["size"] ** 2 * data.images("train").shape[3]
    needed = image_bytes * sum(map(len, data.labels.values()))
    free = shutil.disk_usage(run.work).free + replaced
    if needed > free:
        raise Refusal(
            f"the images need {needed / 1e6:,.0f} MB and {run.work} has {free / 1e6:,.0f} MB: "
            "free some disk space or choose another --work"
        )
    print(f"writing {needed / 1e6:,.0f} MB of images to {run.work}")


def print_table_1(run: Run, tasks: range, labels: np.ndarray, noisy: np.ndarray) -> None:
    print(f"realised noise rate {np.mean(labels != noisy):.3f}, on top of the dataset's own")
    print("Table 1: training images before and after the noise")
    print("task  class  before   after  clean %  name")
    for task in tasks:
        for label in run.classes(task):
            before, after = labels == label, noisy == label
            counts = f"{before.sum():6}  {after.sum():6}  {100 * before[after].mean():7.1f}"
            print(f"{task:4}  {label:5}  {counts}  {run.info['class_names'][label]}")


def noisy_labels(data: Dataset, rate: float, settings: dict[str, Any]) -> np.ndarray:
    labels = data.labels["train"]
    transition = transition_matrix(len(data.class_names), rate, settings["noise_type"])
    noisy = corrupt(labels, transition, np.random.default_rng(settings["seed"]))
    if empty := np.setdiff1d(labels, noisy).tolist():
        raise Refusal(f"the noise leaves class {empty[0]} empty: lower it, or try another --seed")
    return noisy


def start(args: argparse.Namespace) -> None:
    settings = choose_settings(args)
    data = sources.load(args.dataset, args.data_dir, settings["size"])
    run = Run(args, describe(args, settings, data))
    workdir.check_task(getattr(args, "task", None), len(run.tasks))
    noisy = noisy_labels(data, args.noise, settings)

    with workdir.claim(run.work) as old:
        if old and not args.overwrite:
            changes = differences(old, run.info)
            whole = all(run.has(task, "labels.npy") for task in run.tasks)
            if args.run_all and not changes and (whole or old["appended"]):
                print(f"{run.work}: already done")
                return
            if changes or old["appended"]:
                raise Refusal(
                    f"{run.work} holds a run with {'; '.join(changes[:3]) or 'appended tasks'}: "
                    "choose another --work, --append new classes, or --overwrite to replace it"
                )
        source = settings["pretrained"]
        weights = sources.load_weights(source, run.info["channels"]) if source else None
        check_disk(run, data, sum(p.stat().st_size for p in run.work.glob("task*/*images.npy")))
        if old:
            Run(args, old).clear()
        storage.save(run.work / "run.json", run.info)
        if weights:
            storage.save(run.work / "pretrained.pt", weights)
        write_tasks(run, run.tasks, data, noisy)
    print_table_1(run, run.tasks, data.labels["train"], noisy)
    run.print_next(1, None)


# ---- --append ----


def task_to_append(run: Run, data: Dataset) -> int:
    """The next task, or the last one again if it was appended with some of the same classes."""
    names, last = run.info["class_names"], run.tasks[-1]
    again = run.info["appended"] and {names[k] for k in run.classes(last)} & {*data.class_names}
    task = last if again and (run.args.overwrite or not run.has(last, "model.pt")) else last + 1
    if known := sorted({names[k] for k in run.seen(task - 1)} & {*data.class_names}):
        redo = ", or add --overwrite to redo the last task" if again and task > last else ""
        raise Refusal(
            f"{run.work} has already learnt the class {known[0]!r}, and --append takes only new "
            f"classes: leave that one out{redo}"
        )
    if workdir.last_learnt(run.finished()) < task - 1:
        raise Refusal(f"{run.work} has not learnt task {task - 1} yet: finish that run first")
    if task == last and not run.has(task - 1, "model.pt"):
        raise Refusal(f"task {task} cannot be redone: restore {run.path(task - 1, 'model.pt')}")
    if not run.stand_in and not run.has(task - 1, "memory.pt"):
        raise Refusal(f"a new task needs {run.path(task - 1, 'memory.pt')}: restore it")
    return task


def append(run: Run) -> None:
    args, info, settings = run.args, run.info, run.settings
    if run.stand_in == "baselines":
        raise Refusal("a baseline's head cannot grow: --append needs dscnl, plus or frozen")
    for name, value in options.given(args).items():
        if value != settings[name]:
            raise Refusal(f"--append keeps the run's settings: leave out {options.flag(name)}")
    data = sources.load(
        args.dataset, args.data_dir, settings["size"], info["channels"], info["white"]
    )
    entry = provenance(data) | {"noise": args.noise}
    earlier = [info["dataset"] | {"noise": info["noise"]}, *info["appended"]]
    repeated = any((e["md5"], e["noise"]) == (data.md5, args.noise) for e in earlier)
    if repeated and not args.overwrite:
        print(f"{run.work} already has {args.dataset}")
        return
    if data.images("train").shape[3] != info["channels"]:
        raise Refusal(f"{args.dataset} and the run are not both grey or both RGB: convert it")
    if len(data.class_names) == 1 and args.noise:
        raise Refusal("one class has no other to flip to: give the noise rate as 0")
    task = task_to_append(run, data)
    first, count = len(run.seen(task - 1)), len(data.class_names)
    workdir.check_settings(settings, first + count)
    noisy = first + noisy_labels(data, args.noise, settings)
    data.labels = {split: first + labels for split, labels in data.labels.items()}
    check_disk(run, data)

    # run.json names the task only once its files are whole, so a failure leaves the run as it was.
    if task in run.tasks:
        run.remove({(stage, task) for stage in range(2, 5)})
        del info["tasks"][-1], info["appended"][-1], info["class_names"][first:]
        storage.save(run.work / "run.json", info)
    run.remove({(1, task)})
    info["tasks"].append(list(range(first, first + count)))
    info["class_names"] += data.class_names
    info["appended"].append(entry)
    info["white"] = data.white or info["white"]
    write_tasks(run, range(task, task + 1), data, noisy)
    if count == 1 and not run.stand_in:  # stage 02 needs something to tell the class from
        run.save(task, "decoys.npy", run.load(task - 1, "memory.pt")["images"])
    storage.save(run.work / "run.json", info)
    print_table_1(run, range(task, task + 1), data.labels["train"], noisy)
    run.print_next(1, task)


def main() -> None:
    args = options.parse(1, __doc__)
    with workdir.one_line_errors(1):
        if args.append:
            with workdir.hold(args) as run:
                append(run)
        else:
            start(args)


if __name__ == "__main__":
    main()
