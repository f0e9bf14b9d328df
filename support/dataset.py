"""What every reader gives stage 01, and the test split for data that has none."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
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
    # For a folder or a table, each split's files: path, stamp, fingerprint and group.
    files: dict[str, list[tuple[str, str, float, str]]] = field(default_factory=dict)

    def provenance(self) -> dict[str, Any]:
        grouped = any(group for files in self.files.values() for *_, group in files)
        keys = ["name", "md5", "official", "held_out", "native_size"]
        return {key: getattr(self, key) for key in keys} | {"grouped": grouped}


def check_classes(path: Path, count: int) -> None:
    if not 1 <= count <= MAX_CLASSES:
        raise Refusal(f"{path} has {count} training classes: give it 2 to {MAX_CLASSES:,}")


def fingerprints(images: Iterable[np.ndarray]) -> np.ndarray:
    """A number from 0 to 1 for each image, drawn by its pixels alone."""
    digests = (hashlib.blake2b(image.tobytes(), digest_size=6).digest() for image in images)
    return np.array([int.from_bytes(digest, "big") / 2**48 for digest in digests])


def hold_out(prints: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which images to test on. Copies stay together, and no file decides another's side.

    But where chance would leave a small class without test or training images, one moves over.
    """
    test = {*prints[prints < HELD_OUT]}
    classes = [prints[labels == label] for label in np.unique(labels)]
    test |= {own.min() for own in classes if len(own) > 5}
    test -= {own.max() for own in classes}
    print("note: about a tenth is held out for testing. Its labels are no better than the rest")
    return np.isin(prints, list(test))
