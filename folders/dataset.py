"""A folder of images, or a table of them, as a Dataset."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from folders import files, splits, tables
from folders.files import Entry
from folders.pixels import Spool
from folders.scale import White
from support.dataset import HELD_OUT, Dataset, check_classes, checksum
from support.errors import Refusal


def read_entries(source: Path, known: Collection[str] = ()) -> list[Entry]:
    """Each class has one spelling: a known class's, or else that of its first training image."""
    entries = files.find_entries(source) if source.is_dir() else tables.read_table(source, known)
    entries.sort(key=lambda entry: entry.split not in ("train", None))
    names = [entry.name for entry in entries]
    names += [entry.issued.label for entry in entries if entry.issued]
    spelt = files.spellings(names, known, cells=not source.is_dir())
    for entry in entries:
        entry.name = spelt[entry.name]
        if entry.issued:
            entry.issued = entry.issued._replace(label=spelt[entry.issued.label])
    return entries


def split_by_position(labels: np.ndarray) -> np.ndarray:
    """Which files to hold out, for a run that began by drawing them from each class's list."""
    draws = [np.random.default_rng(0).permutation(count) for count in np.bincount(labels)]
    return np.concatenate([draw < round(HELD_OUT * len(draw)) for draw in draws])


def load_files(
    source: Path, scratch: Path, size: int, channels: int, white: White | None, split_by_name: bool
) -> Dataset:
    entries = [entry for entry in read_entries(source) if entry.kept != "remove"]
    entries.sort(key=lambda entry: entry.name)
    train = np.array([entry.split in ("train", None) for entry in entries])
    names = sorted({entry.name for entry, trains in zip(entries, train, strict=True) if trains})
    check_classes(source, len(names))
    ids = {name: label for label, name in enumerate(names)}
    if stray := next((entry for entry in entries if entry.name not in ids), None):
        raise Refusal(
            f"{stray.split} class {stray.name!r} has no training image in {source}: add some"
        )
    if any(entry.kept == "no" for entry in entries):
        print("note: only a collection heeds kept=no, so those rows are read too")
    labels = np.array([ids[entry.name] for entry in entries])

    images = Spool([entry.path for entry in entries], size, channels, scratch)
    images.scale(white or images.subset(np.flatnonzero(train)).fit_white())
    for entry, image in zip(entries, images, strict=True):
        entry.checksum = checksum(image)
    held_out = not any(entry.split == "test" for entry in entries)
    sides = np.array(splits.choose(entries), "U5")
    if held_out and split_by_name:
        sides[train] = np.where(split_by_position(labels[train]), "test", "train")
    checksums = [e.checksum for e in entries]
    paths = [str(e.path) for e in entries]
    splits.note_copies(checksums, labels.tolist(), paths, "two classes")
    splits.note_copies(checksums, (sides == "train").tolist(), paths, "training and held out too")

    rows = {split: np.flatnonzero(sides == split) for split in sorted({*sides.tolist(), "test"})}
    by_split = {split: labels[own] for split, own in rows.items()}
    # Of what was read, so that the same images are the same dataset wherever the folder lies.
    md5 = hashlib.md5(usedforsecurity=False)
    for image in images.subset(np.concatenate(list(rows.values()))):
        md5.update(image.tobytes())
    md5.update(repr([names, {split: own.tolist() for split, own in by_split.items()}]).encode())
    return Dataset(
        source.name if source.is_dir() else source.stem,
        by_split,
        lambda split: images.subset(rows[split]),
        names,
        md5.hexdigest(),
        images.native_size,
        path=lambda row: paths[rows["train"][row]],
        white=images.white,
        held_out=held_out,
        files={split: [paths[row] for row in own] for split, own in rows.items()},
        grouped=any(entry.group for entry in entries),
    )
