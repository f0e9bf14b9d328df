"""What every reader gives stage 01, and the test split for data that has none."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import Refusal

MAX_CLASSES = 1000
HELD_OUT = 0.1  # of the images, where there is no test split


@dataclass
class Dataset:
    name: str
    labels: dict[str, np.ndarray]  # int64 (N,) from 0, for train, test and perhaps val
    images: Callable[[str], Any]  # of a split, on request, as an array or indexed like one
    class_names: list[str]
    md5: str
    native_size: list[int]  # width and height before any resizing; for files, the commonest
    official: bool | None = None  # for MedMNIST sets: is this the published file?
    any_orientation: bool = False
    path: Callable[[Any], str] = "train_images[{}]".format  # where a training image came from
    white: Any = 0  # the scale of images with more than 8 bits
    held_out: bool = False  # the test images were taken from the training images
    files: dict[str, list[str]] = field(default_factory=dict)  # by split, of a folder or a table
    grouped: bool = False

    def provenance(self) -> dict[str, Any]:
        """distinct: copies count once. A MedMNIST set stays as it was published."""
        keys = ["name", "md5", "official", "held_out", "native_size", "grouped"]
        return {key: getattr(self, key) for key in keys} | {"distinct": self.official is None}


def check_classes(path: Path, count: int) -> None:
    if not 1 <= count <= MAX_CLASSES:
        raise Refusal(f"{path} has {count} training classes: give it 2 to {MAX_CLASSES:,}")


def checksum(image: np.ndarray) -> str:
    return hashlib.blake2b(image.tobytes(), digest_size=6).hexdigest()


def without_copies(data: Dataset) -> Dataset:
    """Each training image once under each of its labels: a copy would vouch for a wrong one."""
    images, labels = data.images("train"), data.labels["train"]
    firsts: dict[tuple[str, int], int] = {}
    for row, key in enumerate(zip(map(checksum, images), labels.tolist(), strict=True)):
        firsts.setdefault(key, row)
    if len(firsts) == len(labels):
        return data
    print(f"note: {len(labels) - len(firsts)} training image(s) are exact copies, and count once")
    rows = np.array([*firsts.values()])
    images = images[rows] if isinstance(images, np.ndarray) else images.subset(rows)
    return replace(
        data,
        labels=data.labels | {"train": labels[rows]},
        images=lambda split: images if split == "train" else data.images(split),
        path=lambda row: data.path(rows[row]),
    )


def hold_out(checksums: Iterable[str], labels: np.ndarray) -> np.ndarray:
    """Which images to test on. Copies stay together, and no file decides another's side.

    But where chance would leave a small class without test or training images, one moves over.
    """
    prints = np.array([int(own, 16) / 2**48 for own in checksums])  # from 0 to 1
    test = {*prints[prints < HELD_OUT]}
    classes = [prints[labels == label] for label in np.unique(labels)]
    test |= {own.min() for own in classes if len(own) > 5}
    test -= {own.max() for own in classes}
    return np.isin(prints, list(test))
