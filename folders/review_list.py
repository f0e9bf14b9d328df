"""An experiment's suspects.csv and suspects.png: every labelled image, the worst first."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import common
from folders.held_out import HeldOut, scores_of
from support import sheets, storage
from support.ledger import PREFIXES
from support.workdir import Run

WORST = 34  # images on the sheet, before those on each side of the cut
DOUBT = 0.05  # the model's probability of a held-out label, below which the label is rejected


class Opinion(NamedTuple):
    kept: bool
    confidence: float
    task: int
    split: str
    row: int
    path: str
    label: int
    other: int  # the likeliest class but its label, or -1


def opinions(run: Run, task: int, split: str, *columns: Tensor) -> list[Opinion]:
    """The columns are kept, confidence, label and other."""
    prefix, count = PREFIXES[split], len(columns[0])
    paths = [f"task{task}/{prefix}images.npy[{row}]" for row in range(count)]
    if run.has(task, f"{prefix}paths.json"):
        paths = run.load(task, f"{prefix}paths.json")
    if task > len(run.settings["tasks"]):  # train_images[7] could be of any appended .npz
        paths = [f"task{task}/{path}" if path.startswith("train_") else path for path in paths]
    rows = zip(paths, *(column.tolist() for column in columns), strict=True)
    return [
        Opinion(kept, confidence, task, split, row, path, label, other)
        for row, (path, kept, confidence, label, other) in enumerate(rows)
    ]


def likeliest_other(model: dict[str, Any], scores: Tensor, labels: Tensor) -> Tensor:
    classes = torch.tensor(model["classes"])
    return classes[scores.masked_fill(classes == labels[:, None], -1).argmax(1)]


def of_training(run: Run, task: int, model: dict[str, Any] | None) -> list[Opinion]:
    """What stage 02 made of a task's labels when they came."""
    labels, clean = run.labels(task), run.clean(task)
    other = torch.full_like(labels, -1)
    if model and run.has(task, "images.npy") and not clean.all():
        scores = scores_of(run, model, task, "train", ~clean)
        other[~clean] = likeliest_other(model, scores, labels[~clean])
    return opinions(run, task, "train", clean, run.load(task, "confidence.npy"), labels, other)


def of_held_out(held_out: HeldOut, model: dict[str, Any]) -> list[Opinion]:
    found = []
    for task, labels in held_out.labels.items():
        scores = held_out.scores(held_out.learnt, task)
        confidence = common.of_label(scores, common.positions(labels, model["classes"]))
        columns = confidence >= DOUBT, confidence, labels, likeliest_other(model, scores, labels)
        found += opinions(held_out.run, task, held_out.split, *columns)
    return found


def draw(run: Run, listed: list[Opinion], cut: int) -> None:
    names, tiles = [*run.info["class_names"], ""], []
    shown = {*range(WORST), *range(cut - sheets.NEAR_CUT, cut + sheets.NEAR_CUT)}
    for index in sorted(shown & {*range(len(listed))}):
        own, image = listed[index], None
        if run.has(own.task, name := f"{PREFIXES[own.split]}images.npy"):
            image = run.mapped(own.task, name)[own.row]
        tiles.append(sheets.Tile(image, index + 2, names[own.label], names[own.other], own.kept))
    title = f"The worst of the {cut} rejected labels, then those at the cut"
    sheets.draw(tiles, title, run.work / "suspects.png")


def write(run: Run, filtered: list[int], tested: HeldOut) -> None:
    model = run.load(tested.learnt, "model.pt") if tested.learnt else None
    listed = []
    for task in filtered:
        if run.has(task, "labels.npy", "confidence.npy"):
            listed += of_training(run, task, model)
    if model and filtered:
        listed += of_held_out(HeldOut(run, "val"), model) + of_held_out(tested, model)
    if not listed:
        (run.work / "suspects.png").unlink(missing_ok=True)  # it may show deleted images
        return
    listed.sort()

    names = [*run.info["class_names"], ""]
    rows = [["path", "label", "suggested", "confidence", "kept"]]
    for own in listed:
        suggested, kept = (own.label, "yes") if own.kept else (own.other, "no")
        rows.append([own.path, names[own.label], names[suggested], f"{own.confidence:.6f}", kept])
    storage.save(run.draft("suspects.csv"), rows)
    run.set_aside("suspects.csv")
    run.publish(["suspects.csv"])
    run.save_info()
    cut = sum(not own.kept for own in listed)
    draw(run, listed, cut)
    print(f"\n{cut} of {len(listed)} labels are rejected.", end=" ")
    print(f"See suspects.png and suspects.csv in {run.work}")
