"""--method frozen in an experiment: a pretrained network, never trained, under a linear head.

Stage 02 computes the features of the task's images, and checks every label so far on them.
Reads   a task's images.npy and labels.npy; the previous task's features.pt
Writes  features.pt  every training image's features, label and beliefs so far, and the head
        clean.npy, confidence.npy, filter.json and suspects.csv, for the task's own images

Stage 04 writes model.pt: the network, the head, and the sums that the head was fitted to. Where
features.pt was deleted, the next task goes on from those sums.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import common
from methods import label_check, ridge
from methods.backbones import Extractor, Network, as_network
from methods.label_check import KEEP, KEPT, LEFT_OUT, OPEN, Labels
from support import storage

if TYPE_CHECKING:
    from support.workdir import Run

TASK = 2**32  # an image's id is its task times this, plus its row

Bank = dict[str, Any]  # features.pt. Its labels are positions among the classes seen


def network_of(run: Run) -> Network:
    return as_network(storage.load(run.work / "pretrained.pt"), run.settings["any_orientation"])


def features_of(run: Run, network: Network, task: int, name: str) -> Tensor:
    if not (count := len(run.mapped(task, name))):
        return torch.empty(0, dtype=torch.float16)
    extract = Extractor(network, run.settings["size"], run.info["channels"], run.device)
    return extract(count, lambda rows: run.mapped(task, name)[rows])  # so few pages are held


def judge(bank: Bank, classes: int, check: bool) -> Bank:
    """The bank with a new head, and each image's confidence."""
    labels = bank["labels"]
    verdicts = bank["verdicts"]
    earlier = ridge.no_sums(bank["features"].shape[1], classes)
    if len(bank["xx"]):
        earlier.xx.copy_(bank["xx"])
        earlier.xy[:, : bank["xy"].shape[1]] = bank["xy"]
    if not check:
        verdicts = verdicts.clamp(min=KEPT)
    beliefs, head = label_check.check_labels(
        bank["features"], Labels(labels, labels, verdicts), earlier
    )
    kept = label_check.kept(beliefs, labels, head)  # also where a class is too small to check
    confidence = common.of_label(beliefs, labels).clamp(min=KEEP * kept)
    confidence[verdicts == LEFT_OUT] = 0
    return bank | {"head": head, "confidence": confidence}


def load_bank(run: Run, task: int) -> tuple[Bank, bool]:
    """A task's features.pt, and whether edits to its clean.npy have added verdicts."""
    bank = run.load(task, "features.pt")
    if not run.has(task, "clean.npy", "labels.npy"):
        return bank, False
    clean = run.clean(task)
    own = common.rows_of(bank["ids"] // TASK == task)
    edited = clean != (bank["confidence"][own] >= KEEP)
    bank["verdicts"][own[edited]] = torch.where(clean[edited], KEPT, LEFT_OUT)
    return bank, bool(edited.any())


def carried(run: Run, task: int) -> Bank:
    """What the task before hands on."""
    if run.has(task - 1, "features.pt"):
        return load_bank(run, task - 1)[0]
    nothing = torch.empty(0, dtype=torch.int64)
    sums = run.load(task - 1, "model.pt")["head"] if task > 1 else {"xx": nothing, "xy": nothing}
    rows = dict.fromkeys(["ids", "labels", "verdicts"], nothing) | {"features": nothing.half()}
    return rows | {"xx": sums["xx"], "xy": sums["xy"]}


def check_task(run: Run, task: int) -> None:
    bank = carried(run, task)
    seen = run.seen(task)
    labels = common.positions(run.labels(task), seen)
    new = {
        "features": features_of(run, network_of(run), task, "images.npy"),
        "ids": task * TASK + torch.arange(len(labels)),
        "labels": labels,
        "verdicts": torch.full_like(labels, OPEN),
    }
    for name in list(new):
        bank[name] = torch.cat([bank[name], new.pop(name)])
    bank = judge(bank, len(seen), run.settings["filter"])

    confidence = bank["confidence"][bank["ids"] // TASK == task]
    run.save(task, "features.pt", bank)
    run.save(task, "clean.npy", confidence >= KEEP)
    run.save(task, "confidence.npy", confidence)
    run.save(task, "filter.json", {"mixtures": []})
    for caution in label_check.cautions(bank["head"], [run.info["class_names"][k] for k in seen]):
        print(f"task {task}: {caution}")


def learn_task(run: Run, task: int) -> None:
    bank, edited = load_bank(run, task)
    if edited:
        bank = judge(bank, len(run.seen(task)), run.settings["filter"])
    model = {"network": network_of(run), "head": bank["head"], "classes": run.seen(task)}
    run.save(task, "model.pt", model)


# ---- Using the model ----


def answer(checkpoint: dict[str, Any], images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's class probabilities, and whether it is unlike anything learnt."""
    head = checkpoint["head"]
    count, size, _, channels = images.shape
    extract = Extractor(checkpoint["network"], size, channels, images.device)
    features = extract(count, images.__getitem__)
    return label_check.probabilities(head, features), ridge.unknown(head, features)


def stored_scores(
    run: Run, model: dict[str, Any], task: int, split: str, rows: Tensor
) -> Tensor | None:
    """Class probabilities from features, which are computed once: every model has one network."""
    if "weight" not in model["head"] or (split == "train" and not run.has(task, "features.pt")):
        return None
    if split == "train":
        bank = run.load(task, "features.pt")
        features = bank["features"][bank["ids"] // TASK == task]
    elif run.has(task, f"{split}_features.npy"):
        features = run.load(task, f"{split}_features.npy")
    else:
        features = features_of(run, model["network"], task, f"{split}_images.npy")
        storage.save(run.path(task, f"{split}_features.npy"), features)
    return label_check.probabilities(model["head"], features[rows])
