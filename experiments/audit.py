"""The label check of --method frozen beside cleanlab, on the same features.

    python -m experiments.audit blood --labels clean 0.3 0.6 look-alike --out audit.csv
    python -m experiments.audit true.npz --labels worst.npz --strangers blood --out audit.csv

The dataset's own training labels count as true. --labels names the labels to check: clean, a rate
of symmetric noise, look-alike, or an .npz with other train_labels for the same images. Needs
cleanlab, which reads five-fold logistic regression, at the strength that validation prefers.
"""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from common import of_label
from experiments.tables import publish
from methods import METHODS, backbones, label_check
from support import arrays, datasets, devices, intake, storage
from support.errors import Refusal, one_line_errors

noise = import_module("01_make_noisy")

LOOK_ALIKE = 0.2  # of the images get the label of the other class that they most look like
STRENGTHS = [1e-4, 1e-3, 1e-2, 1e-1]  # logistic regression's C
HEADER = ["labels", "check", "flagged", "F1", "suggestion right", "test accuracy"]
HEADER += ["calibration error"]

Splits = dict[str, tuple[Tensor, Tensor]]  # features and labels


def embed(name: str, args: argparse.Namespace, splits: list[str]) -> Splits:
    """Features are kept in --cache, by the dataset's checksum."""
    data = datasets.load(
        argparse.Namespace(dataset=name, data_dir=args.data_dir, work=None), args.size
    )
    if missing := set(splits) - data.labels.keys():
        raise Refusal(f"{name} has no {missing.pop()} split: give a dataset that has one")
    found = {}
    for split in splits:
        path = args.cache / f"{data.md5}-{args.size}-{split}.npy"
        if not path.exists():
            images, device = data.images(split), devices.pick(None)
            network = backbones.describe(str(METHODS["frozen"].pretrained), args.size)
            extract = backbones.Extractor(network, args.size, images.shape[3], device)
            storage.save(
                path,
                extract(
                    images.shape[0], lambda rows, own=images: intake.resize(own[rows], args.size)
                ),
            )
        found[split] = storage.load(path), torch.from_numpy(data.labels[split])
    return found


def labels_named(name: str, features: Tensor, true: Tensor, seed: int) -> Tensor:
    rng, targets = np.random.default_rng(seed), F.one_hot(true).float()
    if name == "look-alike":
        scores, _ = label_check.Ridge(
            features, label_check.no_sums(features.shape[1], targets.shape[1])
        ).fit(targets)
        wrong = torch.from_numpy(rng.random(len(true)) < LOOK_ALIKE)
        return torch.where(wrong, (scores - 9 * targets).argmax(1), true)
    if name.endswith(".npz"):
        return torch.from_numpy(arrays.load_npz(Path(name), None).labels["train"])
    transition = noise.transition_matrix(targets.shape[1], 0 if name == "clean" else float(name))
    return torch.from_numpy(noise.corrupt(true.numpy(), transition, rng))


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """The mean gap between confidence and accuracy, over 15 bins of confidence."""
    confidence, predicted = probabilities.float().max(1)
    bins, gaps = (15 * confidence).long().clamp(max=14), confidence - (predicted == labels).float()
    return float(torch.zeros(15).index_add_(0, bins, gaps).abs().sum() / len(labels))


def ours(data: Splits, labels: Tensor, check: bool) -> tuple[Tensor, Tensor, label_check.Head]:
    features, certain = data["train"][0], torch.full_like(labels, not check, dtype=torch.bool)
    beliefs, head = label_check.check_labels(
        features, labels, certain, label_check.no_sums(features.shape[1], int(labels.max()) + 1)
    )
    return of_label(beliefs, labels) < label_check.KEEP, beliefs, head


def peer(data: Splits, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its flags, its held-out probabilities, and the test probabilities without what it flagged."""
    from cleanlab.filter import find_label_issues

    scaler, y = StandardScaler().fit(data["train"][0].float()), labels.numpy()
    x = {split: scaler.transform(data[split][0].float()).astype(np.float32) for split in data}
    models = [LogisticRegression(C=strength, max_iter=200) for strength in STRENGTHS]
    model = max(models, key=lambda m: m.fit(x["train"], y).score(x["val"], data["val"][1]))
    held_out = cross_val_predict(model, x["train"], y, cv=5, method="predict_proba")
    flagged = find_label_issues(y, held_out, n_jobs=1)
    test = model.fit(x["train"][~flagged], y[~flagged]).predict_proba(x["test"])
    return torch.tensor(flagged), torch.tensor(held_out), torch.tensor(test)


def cells(data: Splits, labels: Tensor, flagged: Tensor, scores: Tensor, test: Tensor) -> list[str]:
    true, wrong = data["train"][1], data["train"][1] != labels
    right = (scores.scatter(1, labels[:, None], -1).argmax(1) == true)[wrong & flagged]
    return [
        f"{100 * flagged.float().mean():.1f}",
        f"{f1_score(wrong, flagged):.3f}" if flagged.any() and wrong.any() else "",
        f"{100 * right.float().mean():.1f}" if len(right) else "",
        f"{100 * (test.argmax(1) == data['test'][1]).float().mean():.1f}",
        f"{calibration_error(test, data['test'][1]):.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("dataset")
    parser.add_argument("--labels", nargs="+", default=["clean"])
    parser.add_argument("--strangers", help="a dataset whose test images should all be unknown")
    parser.add_argument("--out", type=Path, required=True, help="the .csv to write")
    parser.add_argument("--cache", type=Path, default=Path("runs/features"))
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    data = embed(args.dataset, args, ["train", "val", "test"])
    shown = [data, embed(args.strangers, args, ["test"])] if args.strangers else []
    rows: list[list[Any]] = [HEADER + ["unknown: own", "unknown: strangers"] * bool(shown)]
    for name in args.labels:
        labels = labels_named(name, *data["train"], args.seed)
        title = Path(name).name.removesuffix(".npz")
        for check in "ours", "none":
            flagged, beliefs, head = ours(data, labels, check == "ours")
            test = label_check.probabilities(head, data["test"][0])
            unknown = [label_check.unknown(head, own["test"][0]).float().mean() for own in shown]
            row = cells(data, labels, flagged, beliefs, test) + [f"{100 * u:.1f}" for u in unknown]
            rows.append([title, check, *row])
        row = cells(data, labels, *peer(data, labels)) + [""] * len(shown)
        rows.append([title, "cleanlab", *row])
    publish(args.out, rows)


if __name__ == "__main__":
    devices.tune_process()
    with one_line_errors(2):
        main()
