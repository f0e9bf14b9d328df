"""--method frozen: a pretrained network that is never trained, under a linear head.

Stage 02 computes the features of the task's images, and checks every label so far on them.
Reads   a task's images.npy, labels.npy and corrections.json; the previous task's features.pt
Writes  features.pt  every training image's features, label and beliefs so far, and the head
        clean.npy, confidence.npy, filter.json and suspects.csv, for the task's own images

Stage 04 writes model.pt: the network, the head, and the sums that the head was fitted to. Where
features.pt was deleted, the next task goes on from those sums.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from folders import review
from methods import label_check
from methods.backbones import Extractor, Network
from methods.label_check import KEEP, Sums
from support import storage
from support.workdir import Run

OPEN, KEPT, DROPPED = 0, 1, 2  # a person's verdict on a label
TASK = 2**32  # an image's id is its task times this, plus its row

Bank = dict[str, Any]  # features.pt. Its labels are positions among the classes seen


def network_of(run: Run) -> Network:
    saved: Network = storage.load(run.work / "pretrained.pt")
    return saved if "name" in saved else {"state": saved, "turns": run.recipe(1).turns}


def features_of(run: Run, network: Network, task: int, name: str) -> Tensor:
    if not (count := len(run.mapped(task, name))):
        return torch.empty(0, dtype=torch.float16)
    extract = Extractor(network, run.settings["size"], run.info["channels"], run.device)
    return extract(count, lambda rows: run.mapped(task, name)[rows])  # so few pages are held


def sums_in(checkpoint: dict[str, Any]) -> Sums:
    if "head" in checkpoint:
        return Sums(checkpoint["head"]["xx"], checkpoint["head"]["xy"])
    # Format 1 kept each class's count and mean, and the scatter about the means over all turns.
    means = F.pad(checkpoint["means"], (0, 1), value=1)
    xy = means.T * torch.tensor(checkpoint["prior"])
    return Sums(xy @ means + F.pad(checkpoint["scatter"], (0, 1, 0, 1)) / checkpoint["turns"], xy)


def judge(bank: Bank, classes: int, check: bool) -> Bank:
    """The bank with a new head, and each image's confidence and likeliest other class."""
    features, labels, used = bank["features"], bank["labels"], bank["verdicts"] != DROPPED
    width = len(bank["xx"]) - 1 if len(bank["xx"]) else features.shape[1]
    earlier = label_check.no_sums(width, classes)
    if len(bank["xx"]):
        earlier = Sums(bank["xx"], bank["xy"]).plus(earlier)
    features, certain = features.view(len(labels), width), (bank["verdicts"] == KEPT) | (not check)
    chosen = features if used.all() else features[used]
    beliefs = torch.empty(len(labels), classes)
    beliefs[used], head = label_check.check_labels(chosen, labels[used], certain[used], earlier)
    beliefs[~used] = label_check.probabilities(head, features[~used])
    confidence = common.of_label(beliefs, labels) * used
    other = beliefs.scatter(1, labels[:, None], -1).argmax(1)
    return bank | {"head": head, "confidence": confidence, "other": other}


def load_bank(run: Run, task: int) -> tuple[Bank, bool]:
    """A task's features.pt, and whether edits to its clean.npy have added verdicts."""
    bank = run.load(task, "features.pt")
    if not run.has(task, "clean.npy", "labels.npy"):
        return bank, False
    clean, own = run.clean(task), (bank["ids"] // TASK == task).nonzero()[:, 0]
    edited = clean != (bank["confidence"][own] >= KEEP)
    bank["verdicts"][own[edited]] = torch.where(clean[edited], KEPT, DROPPED)
    return bank, bool(edited.any())


def carried(run: Run, task: int) -> Bank:
    """What the task before hands on."""
    if run.has(task - 1, "features.pt"):
        return load_bank(run, task - 1)[0]
    nothing = torch.empty(0, dtype=torch.int64)
    xx, xy = sums_in(run.load(task - 1, "model.pt")) if task > 1 else (nothing, nothing)
    rows = dict.fromkeys(["ids", "labels", "verdicts"], nothing) | {"features": nothing.half()}
    return rows | {"xx": xx, "xy": xy}


def correct(run: Run, task: int, bank: Bank) -> None:
    """Take a person's word on labels, of this task or an earlier one."""
    rows = {image: row for row, image in enumerate(bank["ids"].tolist())}
    places, lost = {label: k for k, label in enumerate(run.seen(task))}, 0
    for source, image, label, kept in run.load(task, "corrections.json"):
        if (row := rows.get(source * TASK + image)) is None:
            lost += 1
        else:
            bank["labels"][row], bank["verdicts"][row] = places[label], KEPT if kept else DROPPED
    if lost:
        print(f"note: {lost} correction(s) cannot reach the model: those images' features are gone")


def check_task(run: Run, task: int) -> None:
    bank, seen = carried(run, task), run.seen(task)
    labels = common.positions(run.labels(task), seen)
    new = {
        "features": features_of(run, network_of(run), task, "images.npy"),
        "ids": task * TASK + torch.arange(len(labels)),
        "labels": labels,
        "verdicts": torch.full_like(labels, OPEN),
    }
    bank |= {name: torch.cat([bank[name], new.pop(name)]) for name in list(new)}
    if run.has(task, "corrections.json"):
        correct(run, task, bank)
    bank = judge(bank, len(seen), run.settings["filter"])

    confidence = bank["confidence"][bank["ids"] // TASK == task]
    clean = confidence >= KEEP
    noise = 1 - clean.float().mean().item() if run.settings["filter"] and len(clean) else None
    run.save(task, "features.pt", bank)
    run.save(task, "clean.npy", clean)
    run.save(task, "confidence.npy", confidence)
    run.save(task, "filter.json", {"estimated_noise": noise, "mixtures": []})
    run.save(task, "suspects.csv", review.suspects(run, task, confidence, clean))
    if bank["head"]["overlap"]:
        print(f"task {task}: the classes overlap too much to tell wrong labels from hard images")
    for k in bank["head"]["unlearnt"]:
        name = run.info["class_names"][seen[k]]
        print(f"task {task}: {name!r} has too few images to be checked, so its labels are kept")
    kept = bank["confidence"] >= KEEP
    print(f"task {task}: kept {int(kept.sum())} of the {len(kept)} labels so far")


def current_bank(run: Run, task: int) -> Bank:
    bank, edited = load_bank(run, task)
    return judge(bank, len(run.seen(task)), run.settings["filter"]) if edited else bank


def learn_task(run: Run, task: int) -> None:
    head = current_bank(run, task)["head"]
    run.save(
        task, "model.pt", {"network": network_of(run), "head": head, "classes": run.seen(task)}
    )


# ---- Using the model ----


def answer(checkpoint: dict[str, Any], images: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each image's class probabilities, and whether it is unlike anything learnt."""
    head, (count, size, _, channels) = checkpoint["head"], images.shape
    features = Extractor(checkpoint["network"], size, channels, device)(count, images.__getitem__)
    parts = features.split(label_check.CHUNK)
    return (
        torch.cat([label_check.probabilities(head, part) for part in parts]),
        torch.cat([label_check.unknown(head, part) for part in parts]),
    )


def held_out_features(run: Run, checkpoint: dict[str, Any], split: str, task: int) -> Tensor:
    """Computed once, since every model of the run has the same network."""
    if not run.has(task, f"{split}_features.npy"):
        features = features_of(run, checkpoint["network"], task, f"{split}_images.npy")
        storage.save(run.path(task, f"{split}_features.npy"), features)
    return torch.as_tensor(run.load(task, f"{split}_features.npy"))


def score_held_out(run: Run, checkpoint: dict[str, Any], split: str, tasks: list[int]) -> Tensor:
    features = torch.cat(list(map(partial(held_out_features, run, checkpoint, split), tasks)))
    return label_check.probabilities(checkpoint["head"], features)
