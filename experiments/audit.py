"""The label check of --method frozen beside cleanlab, on the same features.

    python -m experiments.audit blood --labels clean 0.3 0.6 look-alike --out audit.csv
    python -m experiments.audit true.npz --labels worst.npz --strangers blood --out audit.csv
    python -m experiments.audit blood --study copies --labels 0.15 --images 500 --out copies.csv

The dataset's own training labels count as true. --labels names the labels to check: clean, a rate
of symmetric noise, look-alike, or an .npz with other train_labels for the same images. A cell is
the mean over --seeds, which draw the noise. Needs cleanlab, which reads five-fold logistic
regression, at the strength that validation prefers.

  labels   each set of labels as it is
  copies   with each image twice, with a JPEG of it, and with two crops of it
  review   after the worse half of the rejected labels is corrected
  rare     with the first class cut to 15 images, beside class-balanced logistic regression
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from common import of_label
from experiments.audit_data import Features, labels_named
from experiments.tables import publish
from methods import label_check, ridge
from methods.label_check import Labels
from support import devices
from support.errors import one_line_errors

STRENGTHS = [1e-4, 1e-3, 1e-2, 1e-1]  # logistic regression's C
RARE = 15  # images
COPIES = {
    "once": [],
    "twice": ["same"],
    "and a JPEG": ["jpeg"],
    "and two crops": ["crop 1", "crop 2"],
}

Cells = dict[str, float]


class Case(NamedTuple):
    """One draw of labels to check."""

    features: Tensor
    true: Tensor
    labels: Tensor
    rows: Tensor  # of the dataset's training images
    data: Features
    args: argparse.Namespace


def percent(hits: Tensor) -> float:
    return 100 * float(hits.float().mean())


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """The mean gap between confidence and accuracy, over 15 bins of confidence."""
    confidence, predicted = probabilities.float().max(1)
    bins = (15 * confidence).long().clamp(max=14)
    gaps = confidence - (predicted == labels).float()
    return float(torch.zeros(15).index_add_(0, bins, gaps).abs().sum() / len(labels))


def measure(case: Case, flagged: Tensor, beliefs: Tensor, scores: Tensor) -> Cells:
    wrong = case.labels != case.true
    truth = case.data.split(case.args.split)[1]
    suggested = beliefs.scatter(1, case.labels[:, None], -1).argmax(1)
    worst = of_label(beliefs, case.labels).argsort()[: len(wrong) // 10]
    found = 2 * (wrong & flagged).sum() / (wrong.sum() + flagged.sum())
    return {
        "flagged": percent(flagged),
        "F1": float(found) if wrong.any() else math.nan,
        "wrong in the worst tenth": percent(wrong[worst]) if wrong.any() else math.nan,
        "suggestion right": percent((suggested == case.true)[wrong & flagged]),
        "accuracy": percent(scores.argmax(1) == truth),
        "calibration error": calibration_error(scores, truth),
    }


# ---- The two checks ----


def check(case: Case, labels: Labels | None = None) -> tuple[Tensor, Tensor, ridge.Head]:
    labels = labels or Labels.given(case.labels)
    nothing = ridge.no_sums(case.features.shape[1], int(case.true.max()) + 1)
    beliefs, head = label_check.check_labels(case.features, labels, nothing)
    return ~label_check.kept(beliefs, labels.now, head), beliefs, head


def ours(case: Case) -> Cells:
    flagged, beliefs, head = check(case)
    unseen, _ = case.data.split(case.args.split)
    cells = measure(case, flagged, beliefs, label_check.probabilities(head, unseen))
    cells["unknown: own"] = percent(ridge.unknown(head, unseen))
    if case.args.strangers:
        strangers, _ = case.args.strangers.split(case.args.split)
        cells["unknown: strangers"] = percent(ridge.unknown(head, strangers))
    return cells


def logistic(case: Case, **more: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """The model that validation prefers, and the scaled training and scored features."""
    scaler = StandardScaler().fit(case.features.float())
    val, val_labels = case.data.split("val")
    scaled = [case.features, val, case.data.split(case.args.split)[0]]
    x, val, unseen = (scaler.transform(own.float()).astype(np.float32) for own in scaled)
    models = [LogisticRegression(C=strength, max_iter=200, **more) for strength in STRENGTHS]
    return max(models, key=lambda m: m.fit(x, case.labels).score(val, val_labels)), x, unseen


def cleanlab(case: Case) -> Cells:
    from cleanlab.filter import find_label_issues

    (model, x, unseen), y = logistic(case), case.labels.numpy()
    held_out = cross_val_predict(model, x, y, cv=5, method="predict_proba")
    flagged = find_label_issues(y, held_out, n_jobs=1)
    scores = model.fit(x[~flagged], y[~flagged]).predict_proba(unseen)
    return measure(case, *map(torch.tensor, [flagged, held_out, scores]))


# ---- The studies. Each gives named rows ----


def as_they_are(case: Case) -> Iterator[tuple[str, Cells]]:
    yield "ours", ours(case)
    yield "cleanlab", cleanlab(case)


def with_copies(case: Case) -> Iterator[tuple[str, Cells]]:
    for name, kinds in COPIES.items():
        more = [case.features if k == "same" else case.data.copies(case.rows, k) for k in kinds]
        true, labels = (own.repeat(1 + len(more)) for own in (case.true, case.labels))
        copied = case._replace(features=torch.cat([case.features, *more]), true=true, labels=labels)
        for who, cells in as_they_are(copied):
            shown = ["F1", "accuracy", "unknown: own"]
            yield f"{who}, {name}", {key: cells[key] for key in shown if key in cells}


def after_a_review(case: Case) -> Iterator[tuple[str, Cells]]:
    before, beliefs, _ = check(case)
    ruled = torch.zeros_like(before)
    ruled[of_label(beliefs, case.labels).argsort()[: int(before.sum()) // 2]] = True
    now = torch.where(ruled, case.true, case.labels)
    after, beliefs, _ = check(case, Labels(now, case.labels, label_check.KEPT * ruled.long()))
    wrong = now != case.true
    cells = {
        "wrong, flagged before": (wrong & before).sum(),
        "still flagged": (wrong & before & after).sum(),
    }
    cells |= {"wrong in all": wrong.sum(), "estimated": (1 - of_label(beliefs, now)).sum()}
    yield "ours", {name: float(count) for name, count in cells.items()}


def with_a_rare_class(case: Case) -> Iterator[tuple[str, Cells]]:
    rare = case.labels == 0
    rows = ~rare | (rare.cumsum(0) <= RARE)
    case = case._replace(
        features=case.features[rows], true=case.true[rows], labels=case.labels[rows]
    )
    unseen, truth = case.data.split(case.args.split)
    model, _, scaled = logistic(case, class_weight="balanced")
    predictions = {"ours": label_check.probabilities(check(case)[2], unseen).argmax(1)}
    predictions["balanced logistic regression"] = torch.tensor(model.predict(scaled))
    for who, own in predictions.items():
        yield who, {"its recall": percent(own[truth == 0] == 0), "accuracy": percent(own == truth)}


STUDIES = {
    "labels": as_they_are,
    "copies": with_copies,
    "review": after_a_review,
    "rare": with_a_rare_class,
}


def cases(name: str, data: Features, args: argparse.Namespace) -> Iterator[Case]:
    features, true = data.split("train")
    drawn = name != "clean" and not name.endswith(".npz")
    for seed in args.seeds if drawn or args.study in ("review", "rare") else args.seeds[:1]:
        # The copies are of one sample, so that their features are computed once.
        rng = np.random.default_rng(0 if args.study == "copies" else seed)
        rows = torch.from_numpy(rng.permutation(len(true))[: args.images])
        labels = labels_named(name, features, true, seed)
        yield Case(features[rows], true[rows], labels[rows], rows, data, args)


def cell(column: str, values: list[float]) -> str:
    mean = sum(values) / len(values) if values else math.nan
    return (
        "" if math.isnan(mean) else f"{mean:.{3 if column in ('F1', 'calibration error') else 1}f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("dataset")
    parser.add_argument("--study", choices=list(STUDIES), default="labels")
    parser.add_argument("--labels", nargs="+", default=["clean"])
    parser.add_argument("--images", type=int, help="training images to draw (all)")
    parser.add_argument("--strangers", help="a dataset whose images should all be unknown")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="to score")
    parser.add_argument("--out", type=Path, required=True, help="the .csv to write")
    parser.add_argument("--cache", type=Path, default=Path("runs/features"))
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()

    args.strangers = args.strangers and Features(args.strangers, args)
    data = Features(args.dataset, args)
    rows = defaultdict[tuple[str, str], list[Cells]](list)
    for name in args.labels:
        for case in cases(name, data, args):
            for who, cells in STUDIES[args.study](case):
                rows[Path(name).name.removesuffix(".npz"), who].append(cells)
    columns = list(dict.fromkeys(key for seeds in rows.values() for key in seeds[0]))
    table = [
        [*names, *(cell(key, [own[key] for own in seeds if key in own]) for key in columns)]
        for names, seeds in rows.items()
    ]
    publish(args.out, [["labels", "check", *columns], *table])


if __name__ == "__main__":
    devices.tune_process()
    with one_line_errors(2):
        main()
