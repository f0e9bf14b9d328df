"""The labelled images that a run knows, held-out ones too, and what people have said of them.

Stage 01 saves the whole list as catalogue.json with the last task of each folder or table, so
that it outlasts the earlier tasks' files.
"""

import os
from dataclasses import dataclass

import numpy as np

from support.dataset import Dataset, fingerprints
from support.workdir import Run

NAME = "catalogue.json"
PREFIXES = {"train": "", "val": "val_", "test": "test_"}  # of each split's files


@dataclass(slots=True)
class Record:
    task: int
    split: str
    row: int
    label: int
    listed: int  # its label in the last folder or plain table that had it
    path: str
    stamp: str = ""  # its size and time, which spare reading it again
    fingerprint: float | None = None
    group: str = ""
    verdict: bool | None = None  # a person's word: keep it with this label, or leave it out


def rows_of(run: Run, task: int, labels: np.ndarray) -> np.ndarray:
    """A dataset's rows that belong to a task. All do, where it was appended."""
    return np.flatnonzero(np.isin(labels, run.classes(task)) | (task > len(run.settings["tasks"])))


def from_dataset(run: Run, data: Dataset, tasks: list[int], noisy: np.ndarray) -> list[Record]:
    return [
        Record(
            task,
            split,
            row,
            int(labels[source]),
            int(data.labels[split][source]),
            *data.files[split][source],
        )
        for task in tasks
        for split, labels in (data.labels | {"train": noisy}).items()
        for row, source in enumerate(rows_of(run, task, labels))
    ]


def from_task(run: Run, task: int, with_fingerprints: bool) -> list[Record]:
    """For a task that came from arrays, or from a release that kept no catalogue."""
    records = []
    for split, prefix in PREFIXES.items():
        if not run.has(task, f"{prefix}labels.npy"):
            continue
        labels, images = run.load(task, f"{prefix}labels.npy").tolist(), f"{prefix}images.npy"
        paths = [f"task{task}/{images}[{row}]" for row in range(len(labels))]
        if split == "train" and run.has(task, "paths.json"):
            # "train_images[7]" alone could be of any appended .npz
            own = f"task{task}" if task > len(run.settings["tasks"]) else ""
            paths = [os.path.join(own, path) for path in run.load(task, "paths.json")]
        prints = [None] * len(labels)
        if with_fingerprints and run.has(task, images):
            prints = fingerprints(run.mapped(task, images)).tolist()
        for row, (label, path, fingerprint) in enumerate(zip(labels, paths, prints, strict=False)):
            records.append(Record(task, split, row, label, label, path, "", fingerprint))
    return records


def latest(run: Run, last: int) -> int:
    return max((task for task in range(1, last + 1) if run.has(task, NAME)), default=0)


def load(run: Run, last: int, with_fingerprints: bool = False) -> list[Record]:
    """The images of the tasks up to last."""
    saved = latest(run, last)
    records = [Record(*row) for row in run.load(saved, NAME)] if saved else []
    for task in range(saved + 1, last + 1):
        records += from_task(run, task, with_fingerprints)
    return records


def save(run: Run, task: int, records: list[Record]) -> None:
    holders = {record.path: record for record in records}
    for record in records:
        if holders[record.path] is not record:  # a later image has taken its name
            record.path += f" (as it was in task {record.task})"
    run.save(
        task, NAME, [[getattr(record, name) for name in Record.__slots__] for record in records]
    )


def follow_renames(run: Run, now: list[Record]) -> None:
    """The same images have other names, or lie elsewhere."""
    task, names = latest(run, run.tasks[-1]), {(r.task, r.split, r.row): r for r in now}
    records, renamed = load(run, task), False
    for record in records:
        if (new := names.get((record.task, record.split, record.row), record)).path != record.path:
            record.path, record.stamp, renamed = new.path, new.stamp, True
    if renamed:
        save(run, task, records)
        run.publish([f"task{task}/{NAME}"])
        run.save_info()
