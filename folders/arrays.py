"""An .npz file as a Dataset, whether MedMNIST, Keras or a PyTorch user saved it."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from folders import files, scale
from support.dataset import Dataset, check_classes, checksum, hold_out
from support.errors import Refusal
from support.storage import md5

PARTS = dict.fromkeys(["images", "image", "imgs", "x", "data"], "images")
PARTS |= dict.fromkeys(["labels", "label", "y", "targets", "target"], "labels")
CHUNK = 512  # images converted at a time


@contextmanager
def open_npz(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as raw, NpzFile(raw, allow_pickle=False) as file:
            yield file
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise Refusal(
            f"{path} is truncated, or not an .npz of plain arrays ({error}): fetch or save it anew"
        ) from error


def read(path: Path, key: str) -> np.ndarray:
    with open_npz(path) as file:
        assert file.zip
        needed = file.zip.getinfo(f"{key}.npy").file_size
        try:
            if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                raise MemoryError
            return np.asarray(file[key])
        except MemoryError:
            raise Refusal(
                f"{key} in {path} needs {needed / 1e9:.1f} GB of memory, more than there is: save "
                "it as uint8, with smaller or fewer images"
            ) from None


def find_keys(path: Path) -> dict[str, dict[str, str]]:
    """The key of each split's images and labels: train_images, x_train, or just images."""
    with open_npz(path) as file:
        keys = list(file)
    found: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=lambda key: not key.endswith(("_images", "_labels"))):
        words = key.lower().split("_")
        parts = [PARTS[word] for word in words if word in PARTS]
        splits = [files.SPLITS.get(word) for word in words if word not in PARTS] or ["train"]
        if len(parts) == len(splits) == 1 and splits[0]:
            found.setdefault(splits[0], {}).setdefault(parts[0], key)
    for split in sorted({"train", *found}):
        for part in "images", "labels":
            if part not in found.get(split, {}):
                advice = "unzip it, and give the folder" if path.suffix == ".zip" else "add it"
                raise Refusal(f"{path} has no {split}_{part}, but {', '.join(keys[:6])}: {advice}")
    return found


def read_labels(path: Path, key: str) -> np.ndarray:
    """A whole number or a name for each image."""
    labels = read(path, key)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, [0, 1]).all():
        labels = labels.argmax(1) if (labels.sum(1) == 1).all() else labels  # one-hot
    if labels.shape[1:] not in [(), (1,)] or labels.ndim == 0:
        raise Refusal(f"{path} is multi-label: give {key} one class an image")
    if labels.dtype.kind in "SU":
        text = np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
        return text.reshape(-1)
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels % 1 == 0)).all():
        raise Refusal(f"{key} in {path} must be whole numbers, or names")
    return labels.reshape(-1).astype(np.int64)


def number_classes(path: Path, labels: dict[str, np.ndarray]) -> list[str]:
    """Replace each label with its class id, which is its rank. Returns the classes' names."""
    if labels["train"].dtype.kind == "U":
        spelt = files.spellings(str(name) for split in labels for name in labels[split])
        labels |= {
            split: np.array([spelt[str(n)] for n in own], str) for split, own in labels.items()
        }
    ids = np.unique(labels["train"])
    check_classes(path, len(ids))
    if ids[0] == "" or (ids.dtype.kind == "i" and ids[0] < 0 and ids.tolist() != [-1, 1]):
        raise Refusal(
            f"{path} has the label {ids.tolist()[0]!r}, which usually means unlabelled: leave "
            "those images out, or number the classes from 0"
        )
    for split, own in labels.items():
        if strays := sorted(set(own.tolist()) - set(ids.tolist())):
            raise Refusal(f"{split} class {strays[0]} has no training image in {path}: add some")
        labels[split] = np.searchsorted(ids, own)
    return [str(label) for label in ids]


def read_images(path: Path, key: str) -> np.ndarray:
    """(N, H, W, C), with the values as they were saved."""
    images = read(path, key)
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in images.shape[1:]:
        raise Refusal(
            f"{key} in {path} has shape {images.shape}, as flat, 3D or RGBA images do: "
            "save it as (N, H, W) or (N, H, W, 3)"
        )
    if images.dtype.kind not in "biuf":
        raise Refusal(f"{key} in {path} is {images.dtype}: save it as numbers")
    return images.astype(np.float16) if images.dtype == bool else images


def limits(images: np.ndarray) -> list[scale.Limits]:
    return [scale.limits_of(image) for image in images]


def load_npz(path: Path, white: scale.White | None) -> Dataset:
    keys = find_keys(path)
    keys = {"train": keys["train"]} | keys  # so a class is spelt as in training
    labels = {split: read_labels(path, keys[split]["labels"]) for split in keys}
    names = number_classes(path, labels)

    @lru_cache(1)  # one split stays in memory
    def images(split: str) -> np.ndarray:
        nonlocal white
        images.cache_clear()
        saved = read_images(path, keys[split]["images"])
        if len(saved) != len(labels[split]):
            raise Refusal(f"{path} has unequal numbers of {split} images and labels: match them")
        if saved.dtype == np.uint8 or not len(saved):
            return saved.astype(np.uint8, copy=False)
        if not white:
            train = saved if split == "train" else read_images(path, keys["train"]["images"])
            white = scale.fit_white(limits(train), train.dtype.kind != "f")
        scale.note_misfits(
            {f"{split} image {n}": own for n, own in enumerate(limits(saved))}, white
        )
        chunks = np.split(saved, range(CHUNK, len(saved), CHUNK))
        return np.concatenate([scale.to_bytes(chunk, white) for chunk in chunks])

    # Train is checked last and written first, so it is read once.
    shapes = [images(split).shape for split in reversed(keys)]
    if len({shape[3] for shape in shapes}) > 1:
        raise Refusal(f"{path} mixes grey and RGB splits: save them all alike")
    native_size = [shapes[-1][2], shapes[-1][1]]
    data = Dataset(path.stem, labels, images, names, md5(path), native_size, white=white or 0)
    return data if "test" in keys else with_test_split(data)


def with_test_split(data: Dataset) -> Dataset:
    held = hold_out(map(checksum, data.images("train")), data.labels["train"])
    rows = {"train": np.flatnonzero(~held), "test": np.flatnonzero(held)}
    arrays = {split: data.images("train")[own] for split, own in rows.items()}
    arrays |= {split: data.images(split) for split in data.labels if split not in rows}
    labels = data.labels | {split: data.labels["train"][own] for split, own in rows.items()}
    data.labels, data.images, data.held_out = labels, arrays.__getitem__, True
    data.path = lambda row: f"train_images[{rows['train'][row]}]"
    return data
