"""Which files in a folder are images, and of which class and split.

What cannot be read raises OSError, with a message for the user.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from folders.pixels import FORMATS
from support.lock import is_run

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val", "dev": "val"}
UNLABELLED = {"no_label", "no label", "unlabeled", "unlabelled"}  # folders that are no class
NUMBER = r"-?[0-9]+(\.[0-9]+)?"

Parts = tuple[str, ...]  # of a file's path below the dataset's folder


class Issued(NamedTuple):
    """A row of a collection's review list, as the run wrote it."""

    id: str
    label: str
    kept: str
    ruled: bool


@dataclass(slots=True)
class Entry:
    """A labelled image, as a folder or a table lists it."""

    path: Path
    name: str  # of its class
    split: str | None
    group: str = ""
    kept: str = ""  # yes, no or remove
    from_list: bool = False  # the table is a copy of a suspects.csv
    issued: Issued | None = None
    checksum: str = ""  # of its pixels, once they are known
    stamp: str = ""

    @property
    def edited(self) -> bool:
        issued = self.issued
        return issued is not None and (self.name, self.kept) != (issued.label, issued.kept)


def stamp(path: Path) -> str:
    """Changes when the file does, and is empty when it is gone."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def contents(folder: Path) -> list[Path]:
    """What a person put in a folder: no hidden files, clutter, or dscnl's own runs."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if "run.json" in names and is_run(folder):
        return []
    return [folder / name for name in names if name.lower() not in CLUTTER]


def walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file under a path, following links unless they lead in a circle."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in contents(path):
            yield from walk(entry, above | {real})


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def note_skipped(paths: list[Path], reason: str) -> None:
    if paths:
        print(f"note: skipped {len(paths)} file(s) {reason}, such as {paths[0]}")


def find_images(path: Path) -> list[Path]:
    """A file itself, or the images anywhere under a folder."""
    if not path.exists():
        raise OSError(f"{path} does not exist: check the path")
    files = list(walk(path))
    images = list(filter(is_image, files)) if path.is_dir() else files
    if not images:
        raise OSError(f"{path} holds no image: dscnl reads {', '.join(FORMATS)}")
    note_skipped(sorted(set(files) - set(images)), "of other formats")
    return images


def class_key(name: str) -> str:
    """Names with one key are one class, whichever system wrote their accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def spellings(
    names: Iterable[str], known: Iterable[str] = (), cells: bool = False
) -> dict[str, str]:
    """Each name's class, spelt as a known one or else as it first was.

    Among the cells of a table, 1, 01 and 1.0 are one class too. So are 1.1 and a known 1.10, since
    a spreadsheet saves one as the other.
    """
    classes = {class_key(name): name for name in known}
    numbers = {Decimal(key): name for key, name in classes.items() if re.fullmatch(NUMBER, key)}
    spelt = {}
    for name in dict.fromkeys(names):
        key = class_key(name)
        own = unicodedata.normalize("NFC", name).strip()
        if cells and key not in classes and re.fullmatch(NUMBER, key):
            own = numbers.get(Decimal(key), own)
            if float(key).is_integer():
                numbers[Decimal(key)] = own
        spelt[name] = classes.setdefault(key, own)
    return spelt


def split_of(name: str) -> str | None:
    """The split that a name such as Train, training_set, ValData or test2017 stands for."""
    words = re.findall("[a-z]+", re.sub("(data)?set$|data$|images$", "", name.lower()))
    splits = {SPLITS[word] for word in words if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


def check_classes_are_on_top(root: Path, inside: dict[str, set[str]]) -> None:
    """Refuse to take for one class a folder that more likely holds several."""
    several = {top: frozenset(below) for top, below in inside.items() if len(below) > 1}
    siblings = Counter(several.values())
    for top, below in several.items():
        if len(inside) == 1 and (top == root.name or "train" in map(split_of, below)):
            raise OSError(f"{root} only wraps another folder: give {root / top} as the dataset")
        if top.lower() in SPLITS:
            raise OSError(
                f"{root / top} could be a split or a class: keep only train, val and test in "
                f"{root}, or rename it"
            )
        if siblings[below] > 1:
            raise OSError(
                f"{root / top} and a folder beside it both hold {', '.join(sorted(below)[:3])}, so "
                f"either level could be the classes: put the class folders in {root / 'train'}"
            )


def find_layout(root: Path, files: list[Parts]) -> tuple[int | None, int]:
    """Which part of a file's path names its split, if any does, and which its class."""
    inside: dict[str, set[str]] = {parts[0]: set() for parts in files if len(parts) > 1}
    for top, folder, *_ in (parts for parts in files if len(parts) > 2):
        inside[top].add(class_key(folder))
    nested = {split_of(top) for top, below in inside.items() if below}
    alone = len(inside) == 1 and nested == {"train"} and len(next(iter(inside.values()))) > 1
    # A folder called train beside car and ship is a class.
    if all(top.lower() in SPLITS for top in inside) or (
        "train" in nested and nested & {"val", "test"}
    ):
        return 0, 1
    if alone and "train" not in map(split_of, next(iter(inside.values()))):
        return 0, 1
    below = [set(map(split_of, names)) for names in inside.values()]
    if all("train" in splits and None not in splits for splits in below):
        return 1, 0
    check_classes_are_on_top(root, inside)
    return None, 0


def without_masks(root: Path, images: list[Path]) -> list[Path]:
    """A folder called masks beside one called images holds outlines, and no examples."""
    names = {path.relative_to(root).parent for path in images}
    folders = {Path(str(folder).lower()) for name in names for folder in [name, *name.parents]}
    masks = {f for f in folders if f.name in ("mask", "masks") and f.with_name("images") in folders}
    if not masks:
        return images
    skipped = {p for p in images if masks & {*Path(str(p.relative_to(root)).lower()).parents}}
    note_skipped(sorted(skipped), "that are masks")
    return [path for path in images if path not in skipped]


def find_entries(root: Path) -> list[Entry]:
    """The images of <class>/, <split>/<class>/ or <class>/<split>/."""
    images = {path: path.relative_to(root).parts for path in without_masks(root, find_images(root))}
    split_at, class_at = find_layout(root, list(images.values()))
    found, loose = [], []
    for path, parts in images.items():
        deep_enough = len(parts) > max(split_at or 0, class_at) + 1
        in_split = deep_enough and (split_at is None or split_of(parts[split_at]))
        if in_split and class_key(parts[class_at]) not in UNLABELLED:
            name = os.fsencode(parts[class_at]).decode(errors="replace")
            found.append(Entry(path, name, None if split_at is None else split_of(parts[split_at])))
        else:
            loose.append(path)
    if not any(entry.split in ("train", None) for entry in found):
        raise OSError(
            f"{root} has no class folders to train on: arrange the images as "
            "DIR/<class>/* or DIR/train/<class>/*"
        )
    for split in "val", "test":
        names = {class_key(entry.name) for entry in found if entry.split == split}
        if names == {"images"}:
            raise OSError(
                f"the {split} images of {root} are not sorted into classes: put each in its "
                "class's folder, or move them out"
            )
    note_skipped(loose, "outside any class folder, or unlabelled")
    return found
