"""What each ingredient of plus adds, on top of those before it.

    python -m experiments.ablate_plus runs/blood-0.3-plus

Retrains stage 04 in a copy of a finished plus run, with the later ingredients taken out.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from support import formats
from support import devices
from support.errors import one_line_errors
from support.errors import Refusal
from support import storage
import torch
import torch.nn.functional as F
from support import workdir
from torch import Tensor

import common

replay, evaluate = import_module("04_replay_train"), import_module("05_eval")
relabel = replay.relabel


def no_relabelling(beliefs: Tensor, opinion: Tensor) -> Tensor:
    """Every outsider counts as a class still to come."""
    targets: Tensor = relabel(
        beliefs, F.pad(torch.ones_like(opinion[:, :1]), (opinion.shape[1] - 1, 0))
    )
    return targets


# Each row's replay method, and what it replaces in stage 04.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "the filter": ("dscnl", {"relabel": relabel}),
    "+ balanced replay": ("plus", {"DISTILLATION": 0, "relabel": no_relabelling}),
    "+ relabelling": ("plus", {"DISTILLATION": 0}),
}


def report(name: str, run: workdir.Run) -> None:
    checkpoint, cells = run.load(run.tasks[-1], "model.pt"), []
    for split in "val", "test":
        hits = [
            common.classify(checkpoint, run.images(task, f"{split}_images.npy"))[0]
            == run.load(task, f"{split}_labels.npy")
            for task in run.tasks
        ]
        cells.append(f"{split} FAA {evaluate.mean(map(evaluate.percent, hits)):.1f}")
    print(f"{name:20}", *cells, sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    source = parser.parse_args().work
    devices.tune_process()
    with one_line_errors(4), tempfile.TemporaryDirectory(dir=".") as folder:
        info = formats.read(source)
        work = Path(shutil.copytree(source, Path(folder, "copy")))
        run = workdir.Run(
            argparse.Namespace(work=work, device=None, task=None, run_all=False), info
        )
        if run.settings["method"] != "plus" or (4, run.tasks[-1]) not in run.finished():
            raise Refusal(f"{source} is no finished run of plus: use --method plus")
        report("all of plus", run)
        for name, (method, replacements) in ROWS.items():
            run.settings["method"] = method
            with patch.multiple(replay, **replacements), contextlib.redirect_stdout(io.StringIO()):
                for task in run.todo(4):
                    replay.train_task(run, task)
            report(name, run)


if __name__ == "__main__":
    main()
