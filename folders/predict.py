"""--predict: label new images with the last model that the run finished."""

from pathlib import Path
from typing import Any

import torch

import common
from folders import find_images
from folders.pixels import Spool
from methods import frozen
from support import storage
from support.errors import Refusal
from support.workdir import PREVIOUS, Run

AT_ONCE = 4096  # images in memory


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
    images = Spool(paths, model["size"], model["channels"], run.work)
    images.scale(model["white"])
    if "network" in model:
        scores, strange = frozen.answer(model, images, run.device)
        unknown = ["true" if flag else "false" for flag in strange.tolist()]
    else:  # a ResNet18 cannot tell
        parts = (torch.from_numpy(images[n : n + AT_ONCE]) for n in range(0, len(paths), AT_ONCE))
        scores = torch.cat(
            [common.class_probabilities(model, part.to(run.device)) for part in parts]
        )
        unknown = [""] * len(paths)
    confidence, best = scores.max(1)
    rows = [
        [str(path), model["class_names"][model["classes"][k]], f"{p:.4f}", flag]
        for path, k, p, flag in zip(paths, best.tolist(), confidence.tolist(), unknown, strict=True)
    ]
    storage.save(run.work / "predictions.csv", [["path", "label", "confidence", "unknown"], *rows])
    strangers = f", {unknown.count('true')} of them unlike anything learnt" * ("true" in unknown)
    print(f"wrote {run.work / 'predictions.csv'}: {len(rows)} image(s){strangers}")
