"""Which of a folder's or a table's images are held out. Copies and groups stay on one side."""

from collections.abc import Sequence

import numpy as np

from folders.files import Entry
from support.dataset import checksum, hold_out
from support.errors import Refusal, first_few

NAMED = 10  # sets of copies in a note

Known = tuple[str, str, str]  # an earlier image's checksum, group and split


def note_copies(
    checksums: list[str], sides: Sequence[object], paths: list[str], where: str
) -> None:
    """Name the images with equal pixels that are on different sides."""
    firsts: dict[str, dict[object, str]] = {}
    for own, side, path in zip(checksums, sides, paths, strict=True):
        firsts.setdefault(own, {}).setdefault(side, path)
    copies = [" = ".join(same.values()) for own, same in firsts.items() if own and len(same) > 1]
    if copies:
        print(f"note: {len(copies)} image(s) are in {where}: {first_few(copies, NAMED, '; ')}")


def units_of(entries: list[Entry]) -> list[str]:
    """Like the checksums, but equal for all that must stay together: copies, and each group."""
    checksums = [entry.checksum for entry in entries]
    groups = {name: checksum(np.array(name)) for name in sorted({e.group for e in entries} - {""})}
    if not groups:
        return checksums
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    together = DisjointSet([*checksums, *groups.values()])
    for entry in entries:
        together.merge(entry.checksum, groups.get(entry.group, entry.checksum))
    first: dict[str, str] = {}
    for key in [*groups.values(), *sorted(checksums)]:
        first.setdefault(together[key], key)
    return [first[together[own]] for own in checksums]


def on_both_sides(images: Sequence[Known]) -> set[str]:
    training = {group for _, group, split in images if group and split == "train"}
    return training & {group for _, group, split in images if split != "train"}


def choose(entries: list[Entry], known: Sequence[Known] = ()) -> list[str]:
    """Each entry's split. If none is for testing, some are held out of those for training."""
    splits = [entry.split or "train" for entry in entries]
    free = [index for index, split in enumerate(splits) if split == "train"]
    if "test" not in splits:
        units = units_of(entries)
        held = hold_out([units[n] for n in free], np.array([entries[n].name for n in free]))
        # An image joins any known copy of it, and its group.
        sides = {key: split for *keys, split in known for key in keys if key}
        joined = {
            unit: sides[key]
            for unit, entry in zip(units, entries, strict=True)
            for key in (entry.checksum, entry.group)
            if key in sides
        }
        for index, out in zip(free, held, strict=True):
            splits[index] = joined.get(units[index], "test" if out else "train")

    new = [(e.checksum, e.group, split) for e, split in zip(entries, splits, strict=True)]
    if both := on_both_sides([*known, *new]) - on_both_sides(known):
        raise Refusal(
            f"the group {min(both)!r} is in training and held out too: give all its rows one "
            "split, or leave the split column out"
        )
    return splits
