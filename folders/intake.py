"""Stage 01's bookkeeping: whether the command starts a run, repeats one or replaces one."""

import argparse
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from folders import datasets, predict, review
from support import devices, ledger, lock, options, storage
from support.dataset import Dataset, without_copies
from support.errors import Refusal
from support.method import Kit
from support.workdir import CHUNK, Run, check_task

Cut = Callable[[list[int], list[int]], list[list[int]]]


class Intake(NamedTuple):
    data: Dataset  # its labels are the run's class ids
    tasks: list[int]  # that it fills
    entry: dict[str, Any]  # of it in run.json


def take(data: Dataset, tasks: list[int], entry: dict[str, Any]) -> Intake:
    return Intake(without_copies(data) if entry.get("distinct") else data, tasks, entry)


# ---- The dataset and the settings ----


def choose_settings(
    args: argparse.Namespace, kit: Kit, repeated: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """repeated is the run.json of a run that the command repeats, or else empty."""
    typed = options.given(args)
    unasked = {"preset": "paper" if device.type == "cuda" else "small"}
    if datasets.own_files(args.dataset):
        unasked["method"] = kit.for_own_images
    settings = options.complete(kit.methods, (unasked | typed)["preset"], unasked | typed)
    if repeated:  # defaults differ between machines and releases, and a run keeps its own
        own, chosen = repeated["settings"], repeated["chosen"]
        kept = {name: value for name, value in own.items() if name not in chosen | typed}
        if old := [f"{n} {value}" for n, value in kept.items() if value != settings.get(n, value)]:
            print(f"note: without --overwrite, the run keeps its {', '.join(old[:4])}")
        if typed.get("pretrained") is True and chosen.get("pretrained"):
            kept["pretrained"] = own["pretrained"]
        settings |= kept
    elif kit.methods[settings["method"]].pretrained:
        for name in (name for name in typed if name.endswith(("epochs", "lr", "batch_size"))):
            print(f"note: {settings['method']} trains no network: {options.flag(name)} is unused")
    print(
        "preset {preset}, method {method}, seed {seed}, on".format(**settings),
        devices.describe(device),
    )
    return settings


def describe(run: Run, settings: dict[str, Any], data: Dataset, cut: Cut) -> dict[str, Any]:
    """The content of a new run.json."""
    args, classes = run.args, len(data.class_names)
    if classes == 1:
        raise Refusal(
            f"{args.dataset} has the one class {data.class_names[0]!r}: a run starts with two or "
            "more, each in a folder of its own, and one alone can follow by --append"
        )
    order = args.class_order or list(range(classes))
    sizes = [classes] if data.files and not args.noise else options.default_tasks(classes)
    if sum(settings.get("tasks", [])) == classes:  # as typed, or as the run has them
        sizes = settings["tasks"]
    sizes = args.tasks or sizes
    if sorted(order) != list(range(classes)):
        raise Refusal(f"--class-order must list each class from 0 to {classes - 1} exactly once")
    if sum(sizes) != classes or min(sizes) < 2:
        raise Refusal(f"--tasks must add up to {classes} classes, with at least 2 in each task")
    options.check(run.methods, settings, classes)
    any_orientation = bool(args.any_orientation or data.any_orientation)
    return {
        "program": "dscnl",
        "format": ledger.FORMAT,
        "dataset": data.provenance(),
        "noise": args.noise,
        "appended": [],
        "channels": data.images("train").shape[3],
        "white": data.white,
        "class_names": data.class_names,
        "tasks": cut(order, sizes),
        "settings": settings
        | {"class_order": order, "tasks": sizes, "any_orientation": any_orientation},
        "chosen": options.given(args),
        "device": args.device,
        "began_on": run.device.type,
        "versions": {name: version(name) for name in ["torch", "numpy", "scikit-learn"]},
        "mirrored": 0,
        "steps": {},
        "written": {},
        "last_seen": {},
    }


def differences(run: Run, new: dict[str, Any]) -> list[str]:
    was = {"noise": run.info["noise"], **run.settings}
    now = {"noise": new["noise"], **new["settings"]}
    found = [f"{n} {was[n]}, not {now[n]}" for n in now if was.get(n, now[n]) != now[n]]
    copy = run.work / "pretrained.pt"
    if not found and copy.exists() and run.kit.weights_have_changed(now, new["channels"], copy):
        found.append(f"other weights than {now['pretrained']} now has")
    if not found and run.info["dataset"]["md5"] != new["dataset"]["md5"]:
        found.append("other images or labels")
    return found


def check_nothing_was_appended(args: argparse.Namespace, old: dict[str, Any]) -> None:
    if old and old["appended"] and args.overwrite:
        names = ", ".join(dict.fromkeys(entry["name"] for entry in old["appended"]))
        raise Refusal(
            f"--overwrite would drop what was appended to {args.work} ({names}): start again in "
            "another --work, and append those there"
        )


def load(run: Run, cut: Cut) -> Intake:
    """Read the dataset, and leave in run.info the run that it is to fill."""
    args, old = run.args, run.info
    check_nothing_was_appended(args, old)
    repeat = bool(old) and not args.overwrite
    settings = choose_settings(args, run.kit, old if repeat else {}, run.device)
    kept = (old["white"], old["dataset"].get("split_by_name", False)) if repeat else ()
    data = datasets.load(args, settings["size"], 3, *kept)
    info = describe(run, settings, data, cut)
    check_task(getattr(args, "task", None), len(info["tasks"]))
    if not repeat:
        run.info = info
    elif changes := differences(run, info):
        last = "" if old["appended"] else ", or --overwrite to replace it"
        raise Refusal(
            f"{run.work} holds a run with {'; '.join(changes[:3])}: choose another --work, "
            f"--append new classes{last}"
        )
    return take(data, list(range(1, len(info["tasks"]) + 1)), run.info["dataset"])


# ---- Writing ----


def resize(images: np.ndarray, size: int) -> np.ndarray:
    if images.shape[1:3] == (size, size):
        return images
    grey = images.shape[3] == 1
    resized = [
        Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC)
        for image in (images[..., 0] if grey else images)
    ]
    return np.stack([np.asarray(image) for image in resized]).reshape(len(images), size, size, -1)


def save_images(run: Run, task: int, name: str, images: np.ndarray, mask: np.ndarray) -> None:
    """Save images[mask] at the run's size, a chunk at a time: a task can be gigabytes."""
    rows = np.flatnonzero(mask)
    size = run.settings["size"]
    shape = (len(rows), size, size, images.shape[3])
    with storage.atomic(run.draft(f"task{task}/{name}")) as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(rows), CHUNK):
            file.write(resize(images[rows[start : start + CHUNK]], size).tobytes())


def rows_in(run: Run, task: int, labels: np.ndarray) -> np.ndarray:
    """Which of a dataset's images belong to a task."""
    return np.flatnonzero(np.isin(labels, run.classes(task)))


def paths_of(run: Run, task: int, data: Dataset, noisy: np.ndarray) -> dict[str, list[str]]:
    """Where a task's images came from, by the name of the file that says so."""
    found = {"paths.json": [data.path(row) for row in rows_in(run, task, noisy)]}
    for split in data.files.keys() - {"train"}:
        rows = rows_in(run, task, data.labels[split])
        found[f"{split}_paths.json"] = [data.files[split][row] for row in rows]
    return found


def check_disk(run: Run, data: Dataset, tasks: list[int]) -> None:
    count = sum(len(rows_in(run, t, own)) for t in tasks for own in data.labels.values())
    needed = count * run.settings["size"] ** 2 * run.info["channels"]
    if needed > (free := shutil.disk_usage(run.work).free):
        raise Refusal(
            f"the images need {needed / 1e6:,.0f} MB and {run.work} has {free / 1e6:,.0f} MB: "
            "free some disk space or choose another --work"
        )
    print(f"writing {needed / 1e6:,.0f} MB of images to {run.work}")


def choose_mirroring(run: Run, tasks: list[int]) -> None:
    """Training mirrors the images of every task before the first that has a handed class."""
    if run.settings["any_orientation"] or run.method.pretrained or not run.settings["mirror"]:
        return
    run.info["mirrored"] = min(run.info["mirrored"], tasks[0] - 1)
    for task in tasks:
        drafts = [run.draft(f"task{task}/{name}.npy") for name in ["images", "labels"]]
        images, labels = (np.load(path, mmap_mode="r") for path in drafts)
        if run.info["mirrored"] < task - 1 or not run.kit.may_mirror(images, labels):
            break
        run.info["mirrored"] = task
    if (last := run.info["mirrored"]) >= tasks[0]:
        print(f"no class up to task {last} has a left or right, so training mirrors those images")


def replace_tasks(run: Run, tasks: list[int], more: list[str]) -> None:
    """Commit the drafts. Of a run that they replace, the last model stays usable."""
    dropped: list[int] = []
    if run.args.overwrite and lock.is_run(run.work):
        old = Run(run.args, storage.load(run.work / "run.json"), run.kit)
        if "steps" in old.info:  # a collection hands on its own
            predict.keep_last_model(old)
        run.info["written"] = old.info["written"]
        dropped = list(old.tasks[len(run.tasks) :])
    more = more + [
        name for task in dropped for s in ledger.OUTPUTS for name in ledger.outputs(s, task)
    ]
    run.commit([(1, task) for task in tasks], *more)
    for task in dropped:
        with suppress(OSError):  # it may hold files of the user's
            run.path(task, "").rmdir()


def print_table_1(run: Run, tasks: list[int], labels: np.ndarray, noisy: np.ndarray) -> None:
    table = pd.DataFrame([(t, k) for t in tasks for k in run.classes(t)], columns=["task", "class"])
    counted = {"images": labels}
    if run.args.noise > 0:
        print(f"realised noise rate {np.mean(labels != noisy):.3f}, on top of the dataset's own")
        counted = {"images": labels, "after noise": noisy, "not flipped": noisy[labels == noisy]}
    for name, column in counted.items():
        table[name] = [np.sum(column == label) for label in table["class"]]
    table["name"] = [run.info["class_names"][label][:40] for label in table["class"]]
    print("Table 1: each class's training images", table.to_string(index=False), sep="\n")


@contextmanager
def saving(run: Run, intake: Intake, noisy: np.ndarray) -> Iterator[list[int]]:
    """Gives the tasks to save. It then puts their files in place, and prints Table 1."""
    true = intake.data.labels["train"]
    if empty := np.setdiff1d(true, noisy).tolist():
        raise Refusal(f"the noise leaves class {empty[0]} empty: lower it, or change --seed")
    with drafting(run, intake, noisy) as tasks:
        yield tasks
    if tasks:
        print_table_1(run, tasks, true, noisy)
    run.print_next()


@contextmanager
def drafting(run: Run, intake: Intake, noisy: np.ndarray) -> Iterator[list[int]]:
    """A task that the run already has gets back only its missing files, so corrections stay."""
    data, tasks, entry = intake
    valid = run.valid()
    checksum = storage.digest(noisy.tobytes())
    if entry.setdefault("labels_md5", checksum) != checksum and not run.info["appended"]:
        print("note: stage 01 now draws other labels than it did, so the run is computed again")
        entry["labels_md5"], valid = checksum, set()
    new = [task for task in tasks if (1, task) not in valid]
    lost = [task for task in tasks if task not in new]
    if run.args.run_all:  # images that were deleted on purpose stay deleted
        lost = [task for task in lost if not (run.exists(1, task) or run.info["appended"])]
    for task in (task for task in tasks if task not in new):
        review.follow_renames(run, task, paths_of(run, task, data, noisy))
    if not new + lost:
        print(f"{run.work} already has {run.args.dataset}")
        yield []
        return

    source, more = run.settings["pretrained"], []
    if source and not run.args.append and (new or not (run.work / "pretrained.pt").exists()):
        storage.save(
            run.draft("pretrained.pt"), run.kit.load_weights(run.settings, run.info["channels"])
        )
        more.append("pretrained.pt")
    check_disk(run, data, new + lost)
    yield sorted(new + lost)

    for task in new + lost:
        # Stage 02 needs something to tell a lone class from.
        if len(run.classes(task)) == 1 and run.has(task - 1, "memory.pt"):
            run.save(task, "decoys.npy", run.load(task - 1, "memory.pt")["images"])
        for name, paths in paths_of(run, task, data, noisy).items():
            run.save(task, name, paths)
    names = [name for task in lost for name in ledger.outputs(1, task)[::-1]]
    if not new:
        names += more
    run.publish([name for name in names if not (run.work / name).exists()])
    for name in names:
        run.draft(name).unlink(missing_ok=True)
    if new:
        choose_mirroring(run, new)
        replace_tasks(run, new, more)
    run.save_info()
