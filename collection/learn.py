"""Compute the features of the new images, check every label, and fit the head."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from collection.state import Opinion, State
from collection.table import Row
from methods import backbones, label_check
from support.dataset import MAX_CLASSES
from support.errors import Refusal

UNCHECKED = Opinion(1, True, "", "")


def add_features(state: State, device: torch.device) -> None:
    rows = [row for row in state.table.rows if row.id not in state.features and not row.summed]
    if rows := [row for row in rows if state.has_picture(row)]:
        size, channels = state.info["settings"]["size"], state.info["channels"]
        extract = backbones.Extractor(state.model["network"], size, channels, device)

        def read(part: slice) -> np.ndarray:
            return np.stack([state.picture(row) for row in rows[part]])

        features = extract(len(rows), read)
        state.features |= zip((row.id for row in rows), features, strict=True)


def classes_of(state: State, rows: list[Row]) -> list[str]:
    """Those that the head can learn. The known ones keep their order."""
    taught = {row.label for row in rows} | set(state.table.summed)
    known = [name for name in state.info["class_names"] if name in taught]
    if not 2 <= len(taught) <= MAX_CLASSES:
        raise Refusal(
            f"that leaves {len(taught)} class(es) with an image to train on, and nothing was "
            f"changed: a run needs two or more, up to {MAX_CLASSES:,}, so add or keep more"
        )
    return known + sorted(taught - set(known))


def one_hot(labels: list[str], names: list[str]) -> Tensor:
    """A label that is not among the names gets a row of zeros."""
    columns = {name: column for column, name in enumerate(names)}
    found = torch.tensor([columns.get(label, len(names)) for label in labels], dtype=torch.int64)
    return F.one_hot(found, len(names) + 1)[:, :-1].float()


def opinions_of(
    rows: list[Row], beliefs: Tensor, scores: Tensor, names: list[str]
) -> dict[str, Opinion]:
    given = one_hot([row.label for row in rows], names)
    confidences = (beliefs * given).sum(1).tolist()
    others = (beliefs - 2 * given).argmax(1).tolist()
    predictions = scores.argmax(1).tolist()
    return {
        row.id: Opinion(round(p, 6), p >= label_check.KEEP, names[other], names[predicted])
        for row, p, other, predicted in zip(rows, confidences, others, predictions, strict=True)
    }


def learn(state: State, device: torch.device) -> None:
    """Bring the state's model, opinions and classes up to date with its table."""
    add_features(state, device)
    featured = [row for row in state.table.rows if row.id in state.features]
    training = [row for row in featured if row.trains]
    names = classes_of(state, training)
    features = state.stacked(training)

    earlier = label_check.no_sums(features.shape[1], len(names))
    if sums := state.model.get("earlier"):
        columns = one_hot(list(state.table.summed), names).double()
        earlier = label_check.Sums(sums["xx"], sums["xy"] @ columns)
    labels = one_hot([row.label for row in training], names).argmax(1)
    check = state.info["settings"]["filter"]
    certain = torch.tensor([bool(row.verdict) or not check for row in training], dtype=torch.bool)
    beliefs, head = label_check.check_labels(features, labels, certain, earlier)
    for caution in label_check.cautions(head, names):
        print(f"note: {caution}")

    # A held-out label is weighed in as a training label is, but the prediction never sees it.
    others = [row for row in featured if not row.trains]
    scores = label_check.probabilities(head, state.stacked(others))
    chances = one_hot([row.label for row in others], names) @ head["transition"].T
    weighed = F.normalize(scores * (chances + 1e-30), p=1, eps=1e-38)

    # An image whose features are gone keeps the opinion that it had.
    state.opinions = {row.id: state.opinions.get(row.id, UNCHECKED) for row in state.table.rows}
    state.opinions |= opinions_of(training, beliefs, beliefs, names)
    state.opinions |= opinions_of(others, weighed, scores, names)
    classes = list(range(len(names)))
    state.model = {"network": state.model["network"], "earlier": sums, "head": head}
    state.model["classes"] = classes
    state.info |= {"class_names": names, "tasks": [classes]}
