"""A collection's files. The whole new state replaces the old at once.

run.json         the settings and the classes' names
table.json       the table, the way back from its last change, and the check's opinions
features.npy     in the table's order
near.npy         each image's possible copies, which take long to find in a large set
images/          each image at the run's size, named by its checksum
task1/model.pt   the network and the head, which are all that a prediction needs
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from collection.table import Change, Row, Table
from support import storage

MODEL = "task1/model.pt"


class Opinion(NamedTuple):
    """What the check made of an image's label."""

    confidence: float
    kept: bool
    other: str  # the likeliest class but its label
    predicted: str  # for a held-out image that could be scored
    unchecked: bool = False  # its class is too small to judge, so it is kept


@dataclass
class State:
    work: Path
    info: dict[str, Any]  # run.json
    model: dict[str, Any]
    table: Table = field(default_factory=Table)
    change: Change | None = None
    opinions: dict[str, Opinion] = field(default_factory=dict)  # by id, as are the features
    features: dict[str, Tensor] = field(default_factory=dict)
    saved: list[str] = field(default_factory=list)  # the ids of the rows of features.npy
    near: Tensor | None = None  # their possible copies, as methods/copies.py finds them
    unsaved: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)  # pixels by checksum

    def has_picture(self, row: Row) -> bool:
        return row.checksum in self.unsaved or (self.work / picture_name(row.checksum)).exists()

    def picture(self, row: Row) -> np.ndarray:
        if row.checksum in self.unsaved:
            return self.unsaved[row.checksum]()
        with Image.open(self.work / picture_name(row.checksum), formats=["BMP"]) as image:
            return np.atleast_3d(np.asarray(image))

    def stacked(self, rows: Iterable[Row]) -> Tensor:
        features = [self.features[row.id] for row in rows]
        if features:
            return torch.stack(features)
        return torch.empty(0, len(self.model["head"]["xx"]) - 1, dtype=torch.float16)

    def go_on_from_sums(self) -> None:
        """For when the training images are gone: the model's sums stand for all that it learnt."""
        self.model["earlier"] = {name: self.model["head"][name] for name in ["xx", "xy"]}
        rows = tuple(row._replace(summed=row.split == "train") for row in self.table.rows)
        self.table = self.table._replace(rows=rows, summed=tuple(self.info["class_names"]))
        self.change = None


def picture_name(checksum: str) -> str:
    return f"images/{checksum}.bmp"  # uncompressed, so that thousands are read in a moment


def load(work: Path, info: dict[str, Any]) -> State:
    """People may have deleted the table, the features or the images."""
    state = State(work, info, storage.load(work / MODEL))
    if not (work / "table.json").exists():
        state.go_on_from_sums()
        return state
    table, change, opinions, saved = storage.load(work / "table.json")
    state.table = Table.from_json(table)
    state.opinions = {key: Opinion(*values) for key, values in opinions.items()}
    if change:
        state.change = Change(change[0], change[1], Table.from_json(change[2]))
    if (work / "features.npy").exists():
        state.features = dict(zip(saved, storage.load(work / "features.npy"), strict=True))
        state.saved = saved
        if (work / "near.npy").exists():
            state.near = storage.load(work / "near.npy")
    elif not all(
        state.has_picture(row) for row in state.table.rows if row.trains and not row.summed
    ):
        state.go_on_from_sums()
    return state


def pictures(work: Path) -> set[Path]:
    return set(work.glob(picture_name("?" * 12)))


def save(state: State, drafts: Path) -> None:
    featured = [row for row in state.table.rows if row.id in state.features]
    ids = [row.id for row in featured]
    if ids != state.saved or not ids:
        storage.save(drafts / "features.npy", state.stacked(featured))
    if state.near is not None:
        storage.save(drafts / "near.npy", state.near)
    for checksum in state.unsaved.keys() & {row.checksum for row in state.table.rows}:
        image = state.unsaved[checksum]()
        with storage.writing(path := drafts / picture_name(checksum)):
            Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(path)
    storage.save(drafts / "table.json", [state.table, state.change, state.opinions, ids])
    storage.save(drafts / MODEL, state.model)
    storage.save(drafts / "run.json", state.info)
