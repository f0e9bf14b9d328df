"""Compute the features of the new images, check every label, and fit the head."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from collection.state import Opinion, State
from collection.table import Row
from common import rows_of
from folders import splits
from folders.files import Entry
from methods import backbones, copies, label_check, ridge
from methods.label_check import KEPT, LEFT_OUT, OPEN, Labels
from support.dataset import MAX_CLASSES
from support.errors import Refusal

UNCHECKED = Opinion(1, True, "", "", unchecked=True)
VERDICTS = {None: OPEN, True: KEPT, False: LEFT_OUT}


def add_features(state: State, device: torch.device) -> None:
    rows = [row for row in state.table.rows if row.id not in state.features and not row.summed]
    if rows := [row for row in rows if state.has_picture(row)]:
        size = state.info["settings"]["size"]
        channels = state.info["channels"]
        extract = backbones.Extractor(state.model["network"], size, channels, device)

        def read(part: slice) -> np.ndarray:
            return np.stack([state.picture(row) for row in rows[part]])

        features = extract(len(rows), read)
        state.features |= zip((row.id for row in rows), features, strict=True)


def find_copies(state: State, free: Collection[str]) -> Tensor:
    """Gives the possible copies. Images whose split was ours to choose join their likely ones."""
    rows = [row for row in state.table.rows if row.id in state.features]
    if state.near is not None and [row.id for row in rows] == state.saved:
        return state.near
    # Many exact copies would pass for an image's ordinary neighbours.
    firsts: dict[str, int] = {}
    same = torch.tensor([firsts.setdefault(r.checksum or r.id, n) for n, r in enumerate(rows)])
    distinct, places = same.long().unique(return_inverse=True)
    near = copies.neighbours(state.stacked(rows[n] for n in distinct))
    state.near = F.pad(distinct, (0, 1), value=-1)[near.possible[places]]

    families = defaultdict[int, list[Row]](list)
    for row, family in zip(rows, copies.families(near.likely)[places].tolist(), strict=True):
        families[family].append(row)
    if len(families) < len(rows):
        exact = len(rows) - len(distinct)
        close = len(distinct) - len(families)
        print(f"{exact} image(s) are exact copies, and about {close} are near copies of another")
    if free and len(families) < len(distinct):
        split_again(state, [*families.values()], free)
    return state.near


def split_again(state: State, families: list[list[Row]], free: Collection[str]) -> None:
    """As the merge did, but with one checksum for each family of copies."""
    marks = {row.id: min(own.checksum for own in family) for family in families for row in family}
    new = [row for row in state.table.rows if row.id in free]
    old = [row for row in state.table.rows if row.id not in free]
    entries = [
        Entry(Path(), r.label, None, r.group, checksum=marks[r.id] or r.checksum) for r in new
    ]
    known = [(marks.get(row.id, row.checksum), row.group, row.split) for row in old]
    with suppress(Refusal):  # a family with groups on both sides cannot be kept together
        sides = dict(zip((row.id for row in new), splits.choose(entries, known), strict=True))
        rows = (row._replace(split=sides.get(row.id, row.split)) for row in state.table.rows)
        state.table = state.table._replace(rows=tuple(rows))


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


def labels_of(rows: list[Row], names: list[str], check: bool) -> Labels:
    columns = {name: column for column, name in enumerate(names)}
    now = [columns[row.label] for row in rows]
    first = [columns.get(row.first, columns[row.label]) for row in rows]
    verdicts = [VERDICTS[row.verdict if check else row.trains] for row in rows]
    return Labels(*torch.tensor([now, first, verdicts], dtype=torch.int64))


def learn(state: State, device: torch.device, free: Collection[str] = ()) -> None:
    """Bring the state's model, opinions and classes up to date with its table."""
    add_features(state, device)
    near = find_copies(state, free)
    featured = [row for row in state.table.rows if row.id in state.features]
    names = classes_of(state, [row for row in featured if row.trains])
    # The images that people left out teach nothing, but they show how labels go wrong.
    checked = torch.tensor([row.split == "train" and row.label in names for row in featured]).bool()
    training = [row for row, own in zip(featured, checked.tolist(), strict=True) if own]
    others = [row for row, own in zip(featured, checked.tolist(), strict=True) if not own]
    features = state.stacked(training)

    earlier = ridge.no_sums(features.shape[1], len(names))
    if sums := state.model.get("earlier"):
        columns = one_hot(list(state.table.summed), names).double()
        earlier = ridge.Sums(sums["xx"], sums["xy"] @ columns)
    labels = labels_of(training, names, state.info["settings"]["filter"])
    near = copies.among(near, rows_of(checked))
    beliefs, head = label_check.check_labels(features, labels, earlier, near)
    for caution in label_check.cautions(head, names):
        print(f"note: {caution}")

    # A held-out label is weighed in as a training label is, but the prediction never sees it.
    scores = label_check.probabilities(head, state.stacked(others))
    chances = one_hot([row.label for row in others], names) @ head["transition"].T
    weighed = F.normalize(scores * (chances + 1e-30), p=1, eps=1e-38)

    # An image whose features are gone keeps the opinion that it had.
    state.opinions = {row.id: state.opinions.get(row.id, UNCHECKED) for row in state.table.rows}
    state.opinions |= opinions_of(training, beliefs, beliefs, names)
    state.opinions |= opinions_of(others, weighed, scores, names)
    small = {names[k] for k in head["unlearnt"]}
    for row in (row for row in featured if row.label in small):
        state.opinions[row.id] = state.opinions[row.id]._replace(kept=True, unchecked=True)
    classes = list(range(len(names)))
    state.model = {"network": state.model["network"], "earlier": sums, "head": head}
    state.model["classes"] = classes
    state.info |= {"class_names": names, "tasks": [classes]}
