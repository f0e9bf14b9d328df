"""--predict: label new images with the last model that the run finished."""

from pathlib import Path
from typing import Any

import torch

import common
from folders import find_images, read_images
from support import storage
from support.errors import Refusal
from support.workdir import PREVIOUS, Run


def last_model(run: Run) -> tuple[dict[str, Any], str] | None:
    """The checkpoint with all that is needed to use it, and what to say if it is not current."""
    learnt = run.last_learnt()
    if learnt < run.tasks[-1] and (run.work / PREVIOUS).exists():
        return storage.load(run.work / PREVIOUS), "this is the model from before --overwrite"
    task = max((t for t in run.tasks if run.exists(4, t) and run.record(4, t)), default=0)
    if not task:
        return None
    notes = [f"task {task}'s model is out of date"] * (task > learnt)
    notes += [f"task {task + 1} is not learnt, so is not predicted"] * (task < run.tasks[-1])
    reading = {name: run.info[name] for name in ["class_names", "channels", "white"]}
    return run.load(task, "model.pt") | reading | {"size": run.settings["size"]}, ", and ".join(
        notes
    )


def keep_last_model(run: Run) -> None:
    """Before --overwrite gives the run other classes or images."""
    if found := last_model(run):
        storage.save(run.work / PREVIOUS, found[0])


def predict(run: Run, source: Path) -> None:
    if not (found := last_model(run)):
        raise Refusal(f"{run.work} has no model yet: finish the run with run_all.sh")
    model, note = found
    if note:
        print(f"note: {note}. run_all.sh finishes the run")
    paths = find_images(source.expanduser().absolute())
    images, _ = read_images(paths, model["size"], model["channels"], model["white"])
    ids, confidence = common.classify(model, torch.from_numpy(images).to(run.device))
    rows = [
        [str(path), model["class_names"][label], f"{p:.4f}"]
        for path, label, p in zip(paths, ids.tolist(), confidence.tolist(), strict=True)
    ]
    storage.save(run.work / "predictions.csv", [["path", "label", "confidence"], *rows])
    print(f"wrote {run.work / 'predictions.csv'}: {len(rows)} image(s)")
