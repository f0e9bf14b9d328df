"""What each ingredient of plus adds, on top of those before it.

    python -m experiments.ablate_plus runs/blood-0.3-plus

Retrains stage 04 in a copy of a finished plus run, with the later ingredients taken out, and
writes the table to ablation.csv in the run.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from experiments.tables import publish
from methods import plus
from methods.plus import relabel
from support import devices, workdir
from support.errors import Refusal, one_line_errors

replay, evaluate = import_module("04_replay_train"), import_module("05_eval")


def no_relabelling(beliefs: Tensor, opinion: Tensor) -> Tensor:
    """Every outsider counts as a class still to come."""
    return relabel(beliefs, F.pad(torch.ones_like(opinion[:, :1]), (opinion.shape[1] - 1, 0)))


# Each row's training, and how it relabels. None of them distils.
ROWS = {
    "its filter, with the paper's replay": (replay.train_task, relabel),
    "with balanced replay": (plus.train_task, no_relabelling),
    "with relabelling": (plus.train_task, relabel),
}


def scores(run: workdir.Run) -> list[str]:
    checkpoint, cells = run.load(run.tasks[-1], "model.pt"), []
    for split in "val", "test":
        hits = [
            common.classify(checkpoint, run.images(task, name=f"{split}_images.npy"))[0]
            == run.load(task, f"{split}_labels.npy")
            for task in run.tasks
        ]
        cells.append(f"{evaluate.mean(map(evaluate.percent, hits)):.1f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    source = parser.parse_args().work
    devices.tune_process()
    with one_line_errors(4), tempfile.TemporaryDirectory(dir=".") as folder:
        work = shutil.copytree(source, Path(folder, "copy"))
        args = argparse.Namespace(work=work, device=None, task=None, run_all=False)
        with workdir.hold(args) as run:
            if run.settings["method"] != "plus" or run.last_learnt() < run.tasks[-1]:
                raise Refusal(f"{source} is no finished run of plus: use --method plus")
            rows, whole = [["", "validation FAA", "test FAA"]], scores(run)
            for name, (train, relabelling) in ROWS.items():
                with (
                    patch.multiple(plus, DISTILLATION=0, relabel=relabelling),
                    contextlib.redirect_stdout(io.StringIO()),
                ):
                    for task in run.todo(4):
                        torch.manual_seed(run.seed(4, task))
                        train(run, task)
                rows.append([name, *scores(run)])
        publish(
            source / "ablation.csv", [*rows, ["with distillation, which is all of plus", *whole]]
        )


if __name__ == "__main__":
    main()
