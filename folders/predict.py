"""--predict: label new images with the last model that the run finished."""

import json
from pathlib import Path
from typing import Any

import torch

import common
from folders import find_images, tables
from folders.pixels import Spool
from support import storage
from support.errors import Refusal
from support.ledger import PREVIOUS
from support.workdir import Run

AT_ONCE = 2048  # images in memory


def reading(info: dict[str, Any]) -> dict[str, Any]:
    """What a model needs of run.json to read files and to name its classes."""
    names = ["class_names", "channels", "white"]
    return {name: info[name] for name in names} | {"size": info["settings"]["size"]}


def last_model(run: Run) -> tuple[dict[str, Any], str] | None:
    """The checkpoint with all that is needed to use it, and what to say if it is not current."""
    learnt = run.last_learnt()
    if learnt < run.tasks[-1] and (run.work / PREVIOUS).exists():
        return storage.load(run.work / PREVIOUS), "this is the model from before --overwrite"
    task = max((t for t in run.tasks if run.exists(4, t) and run.record(4, t)), default=0)
    if not task:
        return None
    notes = []
    if task > learnt:
        notes.append(f"task {task}'s model is out of date")
    if task < run.tasks[-1]:
        notes.append(f"task {task + 1} is not learnt, so is not predicted")
    return run.load(task, "model.pt") | reading(run.info), ", and ".join(notes)


def keep_last_model(run: Run) -> None:
    """Before --overwrite gives the run other classes or images."""
    if found := last_model(run):
        storage.save(run.work / PREVIOUS, found[0])


def with_last_model(run: Run, source: Path) -> None:
    if not (found := last_model(run)):
        raise Refusal(f"{run.work} has no model yet: finish the run with run_all.sh")
    model, note = found
    if note:
        print(f"note: {note}. run_all.sh finishes the run")
    predict(model, source, run.work, run.device)


def predict(model: dict[str, Any], source: Path, work: Path, device: torch.device) -> None:
    source = source.expanduser().absolute()
    paths = tables.read_paths(source) if tables.is_table(source) else find_images(source)
    images = Spool(paths, model["size"], model["channels"], work)
    images.scale(model["white"])
    parts = []
    unknown: list[str] = []
    for start in range(0, len(paths), AT_ONCE):
        part = torch.from_numpy(images[start : start + AT_ONCE]).to(device)
        scores, strange = common.answer(model, part)
        parts.append(scores)
        unknown += [""] * len(part) if strange is None else map(json.dumps, strange.tolist())
    confidence, best = torch.cat(parts).max(1)
    rows = [
        [str(path), model["class_names"][model["classes"][k]], f"{p:.4f}", flag]
        for path, k, p, flag in zip(paths, best.tolist(), confidence.tolist(), unknown, strict=True)
    ]
    storage.save(work / "predictions.csv", [["path", "label", "confidence", "unknown"], *rows])
    strangers = unknown.count("true")
    note = f", {strangers} of them unlike anything learnt" if strangers else ""
    print(f"wrote {work / 'predictions.csv'}: {len(rows)} image(s){note}")
