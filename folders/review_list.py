"""suspects.csv and suspects.png in a run's root: every labelled image, the worst first."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from folders import catalogue
from folders.held_out import HeldOut
from methods import frozen, label_check
from support import figures, storage
from support.workdir import Run

WORST, NEAR_CUT = 32, 8  # images on the sheet: from the top, and on each side of the cut
DOUBT = 0.05  # a ResNet18's probability of a held-out label, below which the label is rejected

Key = tuple[int, str, int]  # an image's task, split and row


class Opinion(NamedTuple):
    label: int
    other: int  # the likeliest class but its label, or -1
    confidence: float
    kept: bool


def opinions(keys: list[Key], *columns: Tensor) -> dict[Key, Opinion]:
    return dict(zip(keys, map(Opinion, *(column.tolist() for column in columns)), strict=True))


def likeliest_other(model: dict[str, Any], scores: Tensor, labels: Tensor) -> Tensor:
    classes = torch.tensor(model["classes"])
    return classes[scores.masked_fill(classes == labels[:, None], -1).argmax(1)]


def of_training(run: Run, task: int, model: dict[str, Any] | None) -> dict[Key, Opinion]:
    """What stage 02 made of a task's labels when they came."""
    labels, clean = run.labels(task), run.clean(task)
    other = torch.full_like(labels, -1)
    if model and "network" not in model and run.has(task, "images.npy") and not clean.all():
        rejects = torch.from_numpy(run.mapped(task)[~clean.numpy()]).to(run.device)
        scores = common.class_probabilities(model, rejects)
        other[~clean] = likeliest_other(model, scores, labels[~clean])
    keys = [(task, "train", row) for row in range(len(labels))]
    return opinions(keys, labels, other, run.load(task, "confidence.npy"), clean)


def of_bank(run: Run, task: int) -> dict[Key, Opinion]:
    """What frozen makes of every training label, now that it knows the later classes."""
    bank, seen = frozen.current_bank(run, task), torch.tensor(run.seen(task))
    keys = [(n // frozen.TASK, "train", n % frozen.TASK) for n in bank["ids"].tolist()]
    kept = bank["confidence"] >= label_check.KEEP
    return opinions(keys, seen[bank["labels"]], seen[bank["other"]], bank["confidence"], kept)


def of_held_out(held_out: HeldOut, model: dict[str, Any]) -> dict[Key, Opinion]:
    labels, least = held_out.labels, DOUBT
    scores = held_out.scores(model, torch.ones_like(held_out.counted))
    given = common.positions(labels, model["classes"])
    if "head" in model:  # weigh in the label itself, as for a training image
        scores = F.normalize(scores * model["head"]["transition"].T[given], p=1, eps=1e-30)
        least = label_check.KEEP
    keys = [(t, held_out.split, row) for t, size in held_out.sizes.items() for row in range(size)]
    confidence = common.of_label(scores, given)
    other = likeliest_other(model, scores, labels)
    return opinions(keys, labels, other, confidence, confidence >= least)


def gather(run: Run, filtered: list[int], learnt: int) -> dict[Key, Opinion]:
    model, found = run.load(learnt, "model.pt") if learnt else None, dict[Key, Opinion]()
    banked = max((task for task in filtered if run.has(task, "features.pt")), default=0)
    found |= of_bank(run, banked) if banked else {}
    covered = {task for task, _, _ in found}
    for task in filtered:
        if task not in covered and run.has(task, "labels.npy", "confidence.npy"):
            found |= of_training(run, task, model)
    for split in "val", "test":
        if model and len((held_out := HeldOut(run, learnt, split)).labels):
            found |= of_held_out(held_out, model)
    return found


def draw(run: Run, listed: list[tuple[catalogue.Record, Opinion]]) -> None:
    cut, names, tiles = sum(not opinion.kept for _, opinion in listed), run.info["class_names"], []
    shown = {*range(WORST), *range(cut - NEAR_CUT, cut + NEAR_CUT)} & {*range(len(listed))}
    for index in sorted(shown):
        (record, opinion), image = listed[index], None
        if run.has(record.task, name := f"{catalogue.PREFIXES[record.split]}images.npy"):
            image = run.mapped(record.task, name)[record.row]
        lines = [f"row {index + 2}: {figures.short(Path(record.path).name)}"]
        lines.append(figures.caption(opinion.label, names[opinion.label]))
        if opinion.other >= 0 and not opinion.kept:
            lines.append(f"→ {figures.caption(opinion.other, names[opinion.other])}")
        tiles.append((image, "\n".join(lines), opinion.kept))
    title = f"The worst of the {cut} rejected labels, then those at the cut, with their rows in "
    figures.save(figures.suspects(tiles, f"{title}suspects.csv"), run.work / "suspects.png")


def write(run: Run, filtered: list[int], learnt: int) -> None:
    found, listed = gather(run, filtered, learnt) if filtered else {}, []
    for record in catalogue.load(run, max(filtered, default=0)):
        if opinion := found.get((record.task, record.split, record.row)):
            if record.verdict is not None:
                opinion = opinion._replace(
                    label=record.label, confidence=float(record.verdict), kept=record.verdict
                )
            listed.append((record, opinion))
    if not listed:
        (run.work / "suspects.png").unlink(missing_ok=True)  # it may show deleted images
        return
    listed.sort(key=lambda pair: (pair[1].kept, pair[1].confidence))

    names = [*run.info["class_names"], ""]
    rows = [
        [r.path, names[label], names[label if kept else other], f"{p:.6f}", "yes" if kept else "no"]
        for r, (label, other, p, kept) in listed
    ]
    header = ["path", "label", "suggested", "confidence", "kept"]
    storage.save(run.draft("suspects.csv"), [header, *rows])
    run.set_aside("suspects.csv")
    run.publish(["suspects.csv"])
    run.save_info()
    rejected = [record.path for record, opinion in listed if not opinion.kept]
    storage.save(run.work / "rejected.json", rejected)
    draw(run, listed)
    print(
        f"\n{len(rejected)} of {len(rows)} labels are rejected.",
        f"See suspects.png and suspects.csv in {run.work}",
    )
