"""A folder of images, or a table of them, as a Dataset."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from folders import files, tables
from folders.files import Entry
from folders.pixels import Spool
from folders.scale import White
from support import formats
from support.dataset import Dataset, check_classes, fingerprints, hold_out
from support.errors import Refusal

NAMED = 10  # sets of copies in a note


def read_entries(source: Path) -> list[Entry]:
    """Each class has one spelling, which is that of its first training image."""
    entries = files.find_entries(source) if source.is_dir() else tables.read_table(source)
    entries.sort(key=lambda entry: entry.split not in ("train", None))
    names = files.spellings(entry.name for entry in entries)
    return [replace(entry, name=names[entry.name]) for entry in entries]


def note_copies(prints: np.ndarray, sides: np.ndarray, paths: list[Path], where: str) -> None:
    """Name the images with equal pixels that are on different sides."""
    firsts: dict[float, dict[int, Path]] = {}
    for fingerprint, side, path in zip(prints.tolist(), sides.tolist(), paths, strict=True):
        firsts.setdefault(fingerprint, {}).setdefault(side, path)
    if copies := [" = ".join(map(str, same.values())) for same in firsts.values() if len(same) > 1]:
        more = "; ..." * (len(copies) > NAMED)
        print(f"note: {len(copies)} image(s) are in {where}: {'; '.join(copies[:NAMED])}{more}")


def units_of(prints: np.ndarray, groups: list[str]) -> np.ndarray:
    """Like the fingerprints, but equal for all that must stay together: copies, and each group."""
    if not any(groups):
        return prints
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    names = np.unique(groups)
    own = dict(zip(names, fingerprints([np.array(str(name)) for name in names]), strict=True))
    together, first = DisjointSet([*prints, *own.values()]), dict[float, float]()
    for fingerprint, group in zip(prints, groups, strict=True):
        together.merge(fingerprint, own[group] if group else fingerprint)
    for key in [*(own[name] for name in names if name), *sorted(prints)]:
        first.setdefault(together[key], key)
    return np.array([first[together[fingerprint]] for fingerprint in prints])


def groups_on_both_sides(sides: list[tuple[str, str]]) -> set[str]:
    """sides holds each image's group and split."""
    training = {group for group, split in sides if group and split == "train"}
    return training & {group for group, split in sides if split != "train"}


def check_groups(sides: list[tuple[str, str]]) -> None:
    if both := sorted(groups_on_both_sides(sides)):
        raise Refusal(
            f"the group {both[0]!r} is in training and held out too: give all its rows one split, "
            "or leave the split column out"
        )


def assemble(
    source: Path,
    entries: list[Entry],
    names: list[str],
    labels: np.ndarray,
    splits: np.ndarray,
    images: Spool,
    prints: np.ndarray,
) -> Dataset:
    """Each argument but the source and the class names has an item for each image."""
    paths = [entry.path for entry in entries]
    note_copies(prints, labels, paths, "two classes")
    note_copies(prints, splits == "train", paths, "training and held out too")
    rows = {
        split: np.flatnonzero(splits == split)
        for split in sorted({*splits.tolist(), "train", "test"})
    }
    by_split = {split: labels[own] for split, own in rows.items()}
    # Of what was read, so that the same images are the same dataset wherever the folder lies.
    checksum = hashlib.md5(usedforsecurity=False)
    for image in images.subset(np.concatenate(list(rows.values()))):
        checksum.update(image.tobytes())
    checksum.update(
        repr([names, {split: ids.tolist() for split, ids in by_split.items()}]).encode()
    )

    known = [
        (str(e.path), files.stamp(e.path), p, e.group)
        for e, p in zip(entries, prints.tolist(), strict=True)
    ]
    return Dataset(
        source.name if source.is_dir() else source.stem,
        by_split,
        lambda split: images.subset(rows[split]),
        names,
        checksum.hexdigest(),
        images.native_size,
        path=lambda row: str(paths[rows["train"][row]]),
        white=images.white,
        held_out=not any(entry.split == "test" for entry in entries),
        files={split: [known[row] for row in own] for split, own in rows.items()},
    )


def load_files(
    source: Path, scratch: Path, size: int, channels: int, white: White | None, split_by_name: bool
) -> Dataset:
    entries = sorted(read_entries(source), key=lambda entry: entry.name)
    splits = np.array([entry.split or "train" for entry in entries], "U5")
    train = splits == "train"
    names = sorted({entry.name for entry, trains in zip(entries, train, strict=True) if trains})
    check_classes(source, len(names))
    ids = {name: label for label, name in enumerate(names)}
    if stray := next((entry for entry in entries if entry.name not in ids), None):
        raise Refusal(
            f"{stray.split} class {stray.name!r} has no training image in {source}: add some"
        )
    if any(entry.kept is False for entry in entries):
        print("note: the column kept counts only with --append, so all the rows are read")
    labels, groups = np.array([ids[entry.name] for entry in entries]), [e.group for e in entries]
    check_groups(list(zip(groups, splits.tolist(), strict=True)))

    images = Spool([entry.path for entry in entries], size, channels, scratch)
    images.scale(white or images.subset(np.flatnonzero(train)).fit_white())
    prints = fingerprints(images)
    if "test" not in splits:
        units = units_of(prints, groups)[train]
        held = (
            formats.split_by_name(labels[train])
            if split_by_name
            else hold_out(units, labels[train])
        )
        splits[np.flatnonzero(train)[held]] = "test"
    return assemble(source, entries, names, labels, splits, images, prints)
