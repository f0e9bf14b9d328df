"""Opening a working directory, of this format or an earlier one. No other file knows of those.

2  run.json records each step in place of what it had read
3  mirroring
4  a lab's own images are a collection, and an experiment has no catalogue.json
"""

import csv
import json
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
from collection import commands, learn
from collection.state import State
from collection.table import Row, Table, Word
from folders import pixels
from methods import FOR_OWN_IMAGES, METHODS, backbones, frozen, label_check
from support import devices, ledger, sources, storage
from support.dataset import checksum
from support.errors import Refusal
from support.ledger import FORMAT, PREFIXES, Ledger

Key = tuple[int, str, int]  # an image's task, split and row


def read(work: Path, device: str | None = None) -> dict[str, Any]:
    storage.settle(work)
    info: dict[str, Any] = storage.load(work / "run.json")
    if info["format"] > FORMAT:
        raise Refusal(f"{work} was written by a later release: upgrade dscnl")
    if info["format"] == FORMAT:
        return info
    run = Ledger(work, info, METHODS)
    if info["format"] < 3:
        info["settings"]["mirror"], info["mirrored"] = True, 0  # no task of it was ever mirrored
    if info["format"] < 2:
        record_steps(run)
    info["format"] = FORMAT
    if is_a_labs(run):
        return as_collection(run, devices.pick(device or info["device"]))
    return as_experiment(run)


def stored(run: Ledger, task: int, name: str) -> Any:
    """A task's file, or None: people may delete nearly any."""
    path = run.work / f"task{task}" / name
    if not path.exists():
        return None
    return np.load(path, mmap_mode="r") if name.endswith("images.npy") else storage.load(path)


# ---- Format 1 ----


def record_steps(run: Ledger) -> None:
    """Format 1 deleted what a new setting outdated, so all that it recorded has today's settings.

    Its code is taken for today's too, so that the upgrade itself retrains nothing.
    """
    info = run.info
    read = info.pop("read")
    info |= {"steps": {}, "written": {}, "last_seen": {}}
    for checksums in read.values():
        info["last_seen"] |= checksums
    for stage, task in run.steps():
        name = ledger.stamp(stage, task)
        if stage == 1 or name in read:
            inputs = run.inputs(stage, task) | read.get(name, {})
            code = {"code": sources.checksum(stage)} if stage > 1 else {}
            info["steps"][name] = {"inputs": inputs, "dscnl": "0.1.0"} | code
        # Whether a file was edited is unknown. People edit the labels and the mask: keep those.
        for name in ledger.outputs(stage, task):
            if not name.endswith(ledger.BULK) and (run.work / name).exists():
                info["last_seen"][name] = storage.md5(run.work / name)
                if not name.endswith(("/labels.npy", "/clean.npy")):
                    info["written"][name] = info["last_seen"][name]
    for entry in info["dataset"], *info["appended"]:
        entry["split_by_name"] = entry["held_out"]
    if not info["white"] and has_deep_colour(run.work):
        info["white"] = 2**16 - 1


def has_deep_colour(work: Path) -> bool:
    """Format 1 took the upper 8 bits of 16-bit colour, and recorded no level for it."""
    with suppress(Exception):  # the files may be gone, or be no files
        first = Path(storage.load(min(work.glob("task*/paths.json")))[0])
        return pixels.decode(first, 8, 3).limits is not None
    return False


def with_sums(model: dict[str, Any]) -> dict[str, Any]:
    """Format 1's frozen model was a ResNet18, with each class's count and mean and their scatter.

    It goes on predicting as it did, and gains what the next head is fitted from.
    """
    if "scatter" not in model:
        return model
    means = F.pad(model["means"], (0, 1), value=1)
    xy = means.T * torch.tensor(model["prior"])
    xx = xy @ means + F.pad(model["scatter"], (0, 1, 0, 1)) / model["turns"]
    body = {n.removeprefix("body."): v for n, v in model["state"].items() if n.startswith("body.")}
    return model | {
        "head": {"xx": xx, "xy": xy},
        "network": {"state": body, "turns": model["turns"]},
    }


# ---- An experiment ----


def catalogue(run: Ledger) -> dict[Key, list[Any]]:
    """Each file's label, label as last listed, path, stamp, fingerprint, group and verdict."""
    for task in reversed(run.tasks):
        if records := stored(run, task, "catalogue.json"):
            return {(record[0], record[1], record[2]): record[3:] for record in records}
    return {}


def dropped_files(run: Ledger) -> list[Path]:
    names = ["rejected.json", "task*/catalogue.json", "task*/corrections.json"]
    return [path for name in names for path in run.work.glob(name)]


def as_experiment(run: Ledger) -> dict[str, Any]:
    paths: dict[str, list[str]] = {}
    for (task, split, _), record in sorted(catalogue(run).items()):
        if split != "train":
            paths.setdefault(f"task{task}/{split}_paths.json", []).append(record[2])
    with storage.together(run.work, dropped_files(run)) as drafts:
        for name, own in paths.items():
            storage.save(drafts / name, own)
            run.info["written"][name] = storage.md5(drafts / name)
        text = json.dumps(run.info)
        for task in run.tasks if run.method.pretrained else []:
            name = f"task{task}/model.pt"
            model = stored(run, task, "model.pt") or {}
            if "scatter" in model:  # what was built on it stays current
                storage.save(drafts / name, with_sums(model))
                text = text.replace(storage.md5(run.work / name), storage.md5(drafts / name))
        info: dict[str, Any] = json.loads(text)
        storage.save(drafts / "run.json", info)
    return info


# ---- A collection ----


def is_a_labs(run: Ledger) -> bool:
    """Whether it would be a collection today, or has taken what only a collection takes."""
    info = run.info
    if info["settings"]["method"] != FOR_OWN_IMAGES:
        return False
    if any(name.endswith("corrections.json") for name in info["written"]):
        return True
    paths = stored(run, 1, "paths.json") or [""]
    arrays = info["dataset"]["official"] is not None or paths[0].startswith("train_images[")
    return not (arrays or info["noise"] or "tasks" in info["chosen"])


def edited_masks(run: Ledger, task: int) -> dict[int, bool]:
    """The rows of a task's clean.npy that a person changed."""
    clean = stored(run, task, "clean.npy")
    paths = stored(run, task, "paths.json")
    listed = run.work / f"task{task}/suspects.csv"
    if clean is None or paths is None or not listed.exists():
        return {}
    if storage.md5(listed.with_name("clean.npy")) == run.info["written"].get(
        f"task{task}/clean.npy"
    ):
        return {}
    with listed.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        kept = {row.get("path"): row.get("kept") == "yes" for row in csv.DictReader(file)}
    now = enumerate(zip(paths, clean.bool().tolist(), strict=False))
    return {row: own for row, (path, own) in now if kept.get(path, own) != own}


def gather_rows(run: Ledger, state: State) -> dict[Key, Row]:
    """The catalogue's images, and those of tasks that it lacks. Their pixels go to the state."""
    names = run.info["class_names"]
    records = catalogue(run)
    copies = Counter[str]()
    first_labels = dict[Key, int]()
    pictures = {}
    verdicts = dict[Key, bool]()
    for task in run.tasks:
        verdicts |= {(task, "train", row): own for row, own in edited_masks(run, task).items()}
        for split, prefix in PREFIXES.items():
            labels = stored(run, task, f"{prefix}labels.npy")
            paths = stored(run, task, f"{prefix}paths.json")
            pictures[task, split] = stored(run, task, f"{prefix}images.npy")
            for row, label in enumerate([] if labels is None else labels.tolist()):
                path = paths[row] if paths else f"task{task}/{prefix}images.npy[{row}]"
                records.setdefault((task, split, row), [label, label, path, "", None, "", None])
                first_labels[task, split, row] = label

    rows = {}
    for key, (label, listed, path, stamp, fingerprint, group, verdict) in sorted(records.items()):
        task, split, row = key
        own = "" if fingerprint is None else f"{round(fingerprint * 2**48):012x}"
        if (images := pictures[task, split]) is not None:
            own = checksum(images[row])
            state.unsaved[own] = partial(images.__getitem__, row)
        first = first_labels.get(key, listed)
        if verdict is None:  # labels.npy may have been corrected by hand
            label, verdict = first, verdicts.get(key)
        stem = own or storage.digest(repr(key).encode())[:12]
        name = f"i{stem}-{copies[stem]}" if copies[stem] else f"i{stem}"
        copies[stem] += 1
        words = (Word(f"task{task}", names[listed]),)
        labels = names[first], names[label]
        rows[key] = Row(name, own, path, stamp, group, split, *labels, verdict, words)
    return rows


def take_bank(run: Ledger, bank: dict[str, Any], rows: dict[Key, Row]) -> dict[Key, Tensor]:
    """The features in a features.pt. It also has the verdicts of earlier edits to clean.npy."""
    names = [run.info["class_names"][label] for label in run.seen(run.tasks[-1])]
    features = {}
    for place, number in enumerate(bank["ids"].tolist()):
        task, row = divmod(number, frozen.TASK)
        key = (task, "train", row)
        name = names[bank["labels"][place]]
        if key not in rows:  # the bank alone is left of it
            file = "", f"task{task}/images.npy[{row}]", ""
            words = (Word(f"task{task}", name),)
            rows[key] = Row(f"i{number}", *file, "", "train", name, name, None, words)
        if rows[key].verdict is None and bank["verdicts"][place] != label_check.OPEN:
            rows[key] = rows[key]._replace(
                verdict=bool(bank["verdicts"][place] == label_check.KEPT)
            )
        features[key] = bank["features"][place]
    return features


def fill(state: State, run: Ledger, learnt: int) -> bool:
    """Give the state its table and features. Says whether the last model missed a correction."""
    rows = gather_rows(run, state)
    bank = stored(run, learnt, "features.pt")
    features = take_bank(run, bank, rows) if bank else {}
    unbanked = range(1, min((task for task, _, _ in features), default=learnt + 1))
    outside = [key for key in rows if key[0] in unbanked and key[1] == "train"]

    # Those count through sums. If they are all still there, their features take the sums' place.
    sums, summed = bank or state.model.get("head"), list[str]()
    needed = [run.work / f"task{t}/{name}.npy" for t in unbanked for name in ["images", "labels"]]
    if sums and len(sums["xx"]) and not all(map(Path.exists, needed)):
        state.model["earlier"] = {"xx": sums["xx"], "xy": sums["xy"]}
        summed = state.info["class_names"][: sums["xy"].shape[1]]
        rows |= {key: rows[key]._replace(summed=True) for key in outside}

    for task in run.tasks:
        for split in "val", "test":
            if (own := stored(run, task, f"{split}_features.npy")) is not None:
                features |= {(task, split, row): x for row, x in enumerate(own)}
    state.features = {rows[key].id: own for key, own in features.items() if key in rows}
    state.table = Table(tuple(rows.values()), summed=tuple(summed))
    return bool(bank) and not summed and any(rows[key].verdict is not None for key in outside)


def keep_model(state: State, model: dict[str, Any], names: list[str], device: torch.device) -> None:
    """The stored model serves until the next change, so it also scores the held-out images."""
    classes = list(range(len(names)))
    state.model = model | {"earlier": state.model.get("earlier"), "classes": classes}
    state.info |= {"class_names": names, "tasks": [classes]}
    rows = [row for row in state.table.rows if row.split != "train" and row.id in state.features]
    if not rows:
        return
    if "scatter" in model:
        images = torch.tensor(np.stack([state.picture(row) for row in rows]))
        scores = common.class_probabilities(model, images.to(device))
    else:
        scores = label_check.probabilities(model["head"], state.stacked(rows))
    for row, own in zip(rows, scores, strict=True):
        state.opinions[row.id] = state.opinions[row.id]._replace(predicted=names[own.argmax()])


def as_collection(run: Ledger, device: torch.device) -> dict[str, Any]:
    print(f"converting {run.work} to a collection, once", flush=True)
    for record in run.info["steps"].values():
        for task in run.tasks:
            (record["inputs"] or {}).pop(f"task{task}/corrections.json", None)
    learnt = max((t for t in run.tasks if run.exists(4, t) and run.record(4, t)), default=0)
    model = with_sums(stored(run, learnt, "model.pt") or {})
    if not model:
        weights = storage.load(run.work / "pretrained.pt")
        model = {"network": backbones.as_network(weights, run.settings["any_orientation"])}
    kept = "program format dataset appended channels white settings device written"
    names = [run.info["class_names"][label] for label in run.seen(learnt)]
    info = {name: run.info[name] for name in kept.split()}
    state = State(run.work, info | {"collection": True, "class_names": names}, dict(model))

    missed = fill(state, run, learnt)
    current = run.last_learnt() == run.tasks[-1] and not missed
    try:
        learn.learn(state, device)
    except Refusal:  # people left out nearly every image, and must be able to put them back
        state.opinions = dict.fromkeys((row.id for row in state.table.rows), learn.UNCHECKED)
        current = True
    if current:
        keep_model(state, model, names, device)
    commands.commit(state, run.give_up() + dropped_files(run))
    return state.info
