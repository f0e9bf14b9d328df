"""What each ingredient of plus is worth.

    python -m experiments.ablate_plus runs/blood-0.3-plus [--rows N ...]

Retrains a copy of a finished plus run with one ingredient taken out at a time, and writes the
table to ablation.csv in the run.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from collection.start import hold
from common import mean, percent
from experiments.tables import publish
from folders.held_out import HeldOut
from methods import plus
from methods.experts import NewExpert
from methods.plus import relabel
from support import devices
from support.errors import Refusal, one_line_errors
from support.workdir import Run

sieve = import_module("02_filter")
sampler = import_module("03_sample_memory")
replay = import_module("04_replay_train")
STAGES = {2: sieve, 3: sampler, 4: replay}


def no_relabelling(beliefs: Tensor, opinion: Tensor) -> Tensor:
    """Every outsider counts as a class still to come."""
    return relabel(beliefs, F.pad(torch.ones_like(opinion[:, :1]), (opinion.shape[1] - 1, 0)))


def cold_experts(run: Run, task: int) -> NewExpert:
    return run.network


# Each row's first stage that differs, and the change.
ROWS: dict[str, tuple[int, Callable[[Run], Any]]] = {
    "no limit on outsiders": (2, lambda _: patch.object(sieve, "noise_rate", lambda *_: 1)),
    "each expert from nothing": (2, lambda _: patch.object(plus, "experts", cold_experts)),
    "the paper's replay": (4, lambda _: patch.object(plus, "train_task", replay.train_task)),
    "the first model from nothing": (
        4,
        lambda _: patch.object(plus, "first_expert", lambda _: None),
    ),
    "no head start for old classes": (4, lambda _: patch.object(plus, "HEAD_START", 0)),
    "no relabelling": (4, lambda _: patch.object(plus, "relabel", no_relabelling)),
    "no distillation": (4, lambda _: patch.object(plus, "DISTILLATION", 0)),
    "no mirroring in stage 04": (4, lambda run: patch.dict(run.info, mirrored=0)),
}


def scores(run: Run) -> list[str]:
    """The FAA on both splits, and the share of the labels that was kept."""
    cells = []
    for split in "val", "test":
        scored = HeldOut(run, split)
        cells.append(mean(percent(scored.hits(scored.learnt, task)) for task in run.tasks))
    cells.append(percent(torch.cat([run.clean(task) for task in run.tasks])))
    return ["" if cell is None else f"{cell:.1f}" for cell in cells]


def measure(source: Path, first: int, change: Callable[[Run], Any]) -> list[str]:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        work = shutil.copytree(source, Path(folder, "copy"))
        with hold(work) as run, change(run), contextlib.redirect_stdout(io.StringIO()):
            if run.settings["method"] != "plus" or run.last_learnt() < run.tasks[-1]:
                raise Refusal(f"{source} is no finished run of plus: use --method plus")
            for stage in range(first, 5):
                STAGES[stage].main(run)
            return scores(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", choices=range(len(ROWS)), help="(all)")
    args = parser.parse_args()
    devices.tune_process()
    with one_line_errors(4):
        rows = [["", "validation FAA", "test FAA", "labels kept"]]
        rows.append(["as it is", *measure(args.work, 5, contextlib.nullcontext)])
        for name in (list(ROWS)[row] for row in args.rows or range(len(ROWS))):
            rows.append([name, *measure(args.work, *ROWS[name])])
        publish(args.work / "ablation.csv", rows)


if __name__ == "__main__":
    main()
