"""--append under --method frozen: make the run agree with a folder or a table.

It may bring new classes, more images of known classes, and new labels for known images. An image
is known by its path or, where it has moved, by its pixels.
"""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from folders import catalogue, dataset, files, review
from folders.catalogue import Record
from folders.files import Entry, class_key
from folders.pixels import Spool
from methods.label_check import KEEP
from support.dataset import Dataset, fingerprints, hold_out
from support.errors import Refusal
from support.workdir import Run


class Changes(NamedTuple):
    data: Dataset  # the new images, with the run's class ids, and the new classes' names
    known: list[Record]  # the catalogue, as corrected
    corrections: list[list[int]]  # task, row, label and kept, of training images
    news: list[str]  # for the user


def name_key(name: str) -> str | float:
    """A spreadsheet saves the class 01 as 1."""
    with suppress(ValueError):
        if name.replace(".", "", 1).isdecimal():
            return float(name)
    return class_key(name)


def number_classes(entries: list[Entry], old: list[str]) -> tuple[list[int], list[str]]:
    """Each entry's class id, and the names of the new classes."""
    loose = {name_key(name): label for label, name in enumerate(old)}
    exact = {class_key(name): label for label, name in enumerate(old)}
    ids = {
        name: exact.get(class_key(name), loose.get(name_key(name)))
        for name in {e.name for e in entries}
    }
    new = sorted(name for name, label in ids.items() if label is None)
    found = {
        name: len(old) + new.index(name) if label is None else label for name, label in ids.items()
    }
    return [found[entry.name] for entry in entries], new


def match_by_path(entries: list[Entry], known: list[Record], folder: Path) -> dict[int, Record]:
    """The entries that name a known image, unless its file has changed and its pixels can tell."""
    by_path, found = {os.path.join(folder, record.path): record for record in known}, {}
    for row, entry in enumerate(entries):
        record = by_path.get(str(entry.path))
        if record and (files.stamp(entry.path) in ("", record.stamp) or record.fingerprint is None):
            found[row] = record
    return found


def match_by_pixels(
    prints: dict[int, float], entries: list[Entry], labels: list[int], free: list[Record]
) -> dict[int, Record]:
    """Of several copies, a file takes the one with its path, or else with its label."""
    copies, found = defaultdict(list), dict[int, Record]()
    for record in free:
        copies[record.fingerprint].append(record)
    for likeness in "path", "label", None:
        for row in (row for row in prints if row not in found):
            alike = {"path": str(entries[row].path), "label": labels[row]}
            for record in copies[prints[row]]:
                if not likeness or getattr(record, likeness) == alike[likeness]:
                    copies[prints[row]].remove(record)
                    found[row] = record
                    break
    return found


def verdict_of(entry: Entry, said: bool) -> bool | None:
    """kept, where a person changed it. Its row's confidence shows what the run had written."""
    if entry.confidence is not None and abs(entry.confidence - KEEP) > 0.006:
        said = entry.confidence > KEEP
    return None if entry.kept == said else entry.kept


def take_word(record: Record, entry: Entry, label: int, rejected: set[str]) -> str | None:
    """Bring a record up to date, and say what changed.

    A folder or a plain table that gives the label it gave before does not undo a correction.
    """
    verdict = verdict_of(entry, said=record.path not in rejected)
    relabelled = label != record.label and (entry.reviewed or label != record.listed)
    record.listed = record.listed if entry.reviewed else label
    if stamp := files.stamp(entry.path):
        record.path, record.stamp = str(entry.path), stamp
    record.group = entry.group or record.group
    if relabelled:
        record.label, record.verdict = label, verdict is not False
        return "relabelled"
    if verdict in (None, record.verdict):
        return None
    record.verdict = verdict
    return "confirmed" if verdict else "left out"


def choose_splits(
    entries: list[Entry], labels: np.ndarray, prints: np.ndarray, known: list[Record]
) -> np.ndarray:
    """The sides of the new images. Each joins any known copy of it, and its group."""
    splits = np.array([entry.split or "train" for entry in entries], "U5")
    groups = [entry.group for entry in entries]
    units, train = dataset.units_of(prints, groups), splits == "train"
    if train.any() and "test" not in splits:
        splits[np.flatnonzero(train)[hold_out(units[train], labels[train])]] = "test"
        sides = {key: r.split for r in known for key in (r.fingerprint, r.group) if key}
        keys = [*zip(units, prints, strict=True), *zip(units, groups, strict=True)]
        joined = {unit: sides[key] for unit, key in keys if key in sides}
        splits[train] = [
            joined.get(unit, side) for unit, side in zip(units[train], splits[train], strict=True)
        ]
    theirs = [(record.group, record.split) for record in known]
    if mixed := dataset.groups_on_both_sides(theirs):
        print(
            f"note: {len(mixed)} group(s) were split before the run knew of them, so its accuracy "
            "is optimistic: a new run from the table keeps them together"
        )
    sides_now = [*theirs, *zip(groups, splits.tolist(), strict=True)]
    dataset.check_groups([side for side in sides_now if side[0] not in mixed])
    return splits


def compare(run: Run, source: Path, task: int) -> Changes:
    """What the source adds to the tasks before this one."""
    entries, known = dataset.read_entries(source), catalogue.load(run, task - 1, True)
    labels, names = number_classes(entries, run.info["class_names"][: len(run.seen(task - 1))])
    matched = match_by_path(entries, known, source.parent)
    unread = [row for row in range(len(entries)) if row not in matched]
    images = Spool(
        [entries[row].path for row in unread], run.settings["size"], run.info["channels"], run.work
    )
    images.scale(run.info["white"] or images.fit_white())
    prints, taken = fingerprints(images), set(map(id, matched.values()))
    free = [record for record in known if id(record) not in taken]
    matched |= match_by_pixels(
        dict(zip(unread, prints.tolist(), strict=True)), entries, labels, free
    )

    counts, corrections, rejected = defaultdict[str, int](int), [], review.last_rejected(run)
    for row, record in matched.items():
        if change := take_word(record, entries[row], labels[row], rejected):
            counts[change] += 1
            if record.split == "train":
                corrections.append(
                    [record.task, record.row, record.label, int(bool(record.verdict))]
                )

    fresh = [
        k
        for k, row in enumerate(unread)
        if row not in matched and verdict_of(entries[row], True) is not False
    ]
    added = [entries[unread[k]] for k in fresh]
    ids = np.array([labels[unread[k]] for k in fresh], int)
    splits = choose_splits(added, ids, prints[fresh], known)
    taught = {*ids[splits == "train"].tolist(), *(r.label for r in known if r.split == "train")}
    for label, name in enumerate(names, len(run.seen(task - 1))):
        if label not in taught:
            raise Refusal(
                f"the new class {name!r} has no training image: add some, or mend its name"
            )
    data = dataset.assemble(
        source, added, names, ids, splits, images.subset(np.array(fresh, int)), prints[fresh]
    )

    held = sum(splits != "train")
    news = [f"added {len(added)} image(s), of which {held} are held out"] if added else []
    news += [f"added the class(es) {', '.join(map(repr, names))}"] * bool(names)
    news += [f"{change} {count} known image(s)" for change, count in sorted(counts.items())]
    return Changes(replace(data, held_out=data.held_out and bool(added)), known, corrections, news)
