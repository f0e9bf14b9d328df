"""What each of our choices in the paper's filter is worth.

    python -m experiments.ablate_filter runs/blood-0.6 [--task N] [--rows N ...]

Repeats stage 02 of a run with injected noise, with one choice undone at a time, and writes the
table to filter-ablation.csv in the run. The run's own files stay as they are.
"""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

import common
from collection.start import hold
from experiments.tables import publish
from folders.evaluation import purity_and_recall
from support import devices, report, workdir
from support.errors import Refusal, one_line_errors

sieve = import_module("02_filter")


def free_weights(confidence: Tensor, _clean_share: float) -> tuple[Tensor, dict[str, Any]]:
    """The mixture as scikit-learn fits it."""
    values = confidence.cpu().double().numpy()[:, None]
    bgmm = GaussianMixture(2, random_state=0).fit(values)
    p = bgmm.predict_proba(values.clip(max=bgmm.means_.max()))[:, bgmm.means_.argmax()]
    return torch.from_numpy(p).logit().to(confidence.device), {}


def agreements(held_out: Tensor, labels: Tensor, _others: int) -> list[int]:
    """Count a label as clean where the held-out prediction agrees with it."""
    return [
        int(((held_out.argmax(1) == k) & (labels == k)).sum()) for k in range(held_out.shape[1])
    ]


ROWS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "as it is": nullcontext,
    "the mixture's weights left free": lambda: patch.object(sieve, "fit_bgmm", free_weights),
    "no allowance for outsiders": lambda: patch.object(sieve, "expected_clean_counts", agreements),
    "no shortest epoch": lambda: patch.object(common, "MIN_EPOCH", 1),
}


def measure(run: workdir.Run, task: int) -> tuple[float, float]:
    if (correct := report.correct_labels(run, task)) is None:
        raise Refusal(f"{run.work} has no true labels: give a run with injected noise")
    torch.manual_seed(run.seed(2, task))
    images = run.images(task)
    labels = common.positions(run.labels(task), run.classes(task))
    recipe = run.recipe(task, "expert_")
    found = sieve.dscnl_filter(images, labels, run.network, recipe, others=run.others(task))
    purity, recall = purity_and_recall(found.clean.cpu(), correct)
    return purity or 0, recall or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--task", type=int, help="(all)")
    parser.add_argument("--rows", type=int, nargs="+", choices=range(len(ROWS)), help="(all)")
    args = parser.parse_args()
    devices.tune_process()
    with one_line_errors(2), hold(args.work) as run:
        rows = [["the filter", "purity", "recall", "worst task's purity", "worst task's recall"]]
        for name in (list(ROWS)[row] for row in args.rows or range(len(ROWS))):
            with ROWS[name]():
                found = [measure(run, task) for task in run.tasks if args.task in (None, task)]
            columns = list(zip(*found, strict=True))
            rows.append([name, *(f"{f(column):.1f}" for f in (mean, min) for column in columns)])
        publish(args.work / "filter-ablation.csv", rows)


if __name__ == "__main__":
    main()
