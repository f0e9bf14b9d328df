"""A folder of images as a Dataset."""

import hashlib
from pathlib import Path

import numpy as np

from folders import files, pixels
from support import formats
from support.dataset import Dataset, check_classes, fingerprints, hold_out
from support.errors import Refusal

NAMED = 10  # sets of copies in a note


def note_copies(prints: np.ndarray, groups: np.ndarray, paths: list[Path], where: str) -> None:
    """Name the images with equal pixels that are in different groups."""
    firsts: dict[float, dict[int, Path]] = {}
    for fingerprint, group, path in zip(prints.tolist(), groups.tolist(), paths, strict=True):
        firsts.setdefault(fingerprint, {}).setdefault(group, path)
    if copies := [" = ".join(map(str, same.values())) for same in firsts.values() if len(same) > 1]:
        more = "; ..." * (len(copies) > NAMED)
        print(f"note: {len(copies)} image(s) are in {where}: {'; '.join(copies[:NAMED])}{more}")


def load_folder(
    root: Path, size: int, channels: int, white: pixels.White | None, split_by_name: bool
) -> Dataset:
    found = files.find_classes(root)
    names = sorted(found["train"])
    check_classes(root, len(names))
    for split, classes in found.items():
        if strays := sorted(classes.keys() - names):
            raise Refusal(f"{split} class {strays[0]!r} has no training image in {root}: add some")
    listed = [
        (path, label, split)
        for split, classes in found.items()
        for label, name in enumerate(names)
        for path in classes.get(name, [])
    ]
    paths = [path for path, _, _ in listed]
    labels = np.array([label for _, label, _ in listed])
    splits = np.array([split for _, _, split in listed])

    images, deep, native_size = pixels.decode_all(paths, size, channels)
    train = splits == "train"
    white = white or pixels.fit_pictures([picture for row, picture in deep.items() if train[row]])
    pixels.fill_in(images, deep, paths, white)

    prints, held_out = fingerprints(images), "test" not in found
    if held_out:
        held = (
            formats.split_by_name(labels[train])
            if split_by_name
            else hold_out(prints[train], labels[train])
        )
        splits[np.flatnonzero(train)[held]] = "test"
    note_copies(prints, labels, paths, "two classes")
    note_copies(prints, splits == "train", paths, "training and held out too")

    rows = {split: np.flatnonzero(splits == split) for split in sorted({*found, "test"})}
    by_split = {split: labels[own] for split, own in rows.items()}
    # Of what was read, so that the same images are the same dataset wherever the folder lies.
    checksum = hashlib.md5(usedforsecurity=False)
    for row in np.concatenate(list(rows.values())):
        checksum.update(images[row].data)
    checksum.update(
        repr([names, {split: ids.tolist() for split, ids in by_split.items()}]).encode()
    )
    arrays = {split: images[own] for split, own in rows.items()}
    return Dataset(
        root.name,
        by_split,
        arrays.__getitem__,
        names,
        checksum.hexdigest(),
        native_size,
        path=lambda row: str(paths[rows["train"][row]]),
        white=white,
        held_out=held_out,
    )
