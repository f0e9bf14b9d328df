"""Where images come from: MedMNIST, .npz files and digits, all as uint8 (N, H, W, C)."""

import hashlib
import runpy
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from PIL import Image

from workdir import Refusal, md5

MEDMNIST_SIZES = [28, 64, 128, 224]
NO_UP = {"bloodmnist", "pathmnist", "dermamnist", "tissuemnist"}  # cells, tissue and skin
MAX_CLASSES = 1000


@dataclass
class Dataset:
    name: str
    labels: dict[str, np.ndarray]  # int64 (N,) from 0, for train, test and perhaps val
    images: Callable[[str], np.ndarray]  # of a split, on request: together they can fill the RAM
    class_names: list[str]
    md5: str
    official: bool | None = None  # for MedMNIST sets: is this the published file?
    any_orientation: bool = False


def resize(images: np.ndarray, size: int) -> np.ndarray:
    if images.shape[1:3] == (size, size):
        return images
    grey = images.shape[3] == 1
    resized = [
        Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC)
        for image in (images[..., 0] if grey else images)
    ]
    return np.stack([np.asarray(image) for image in resized]).reshape(len(images), size, size, -1)


@contextmanager
def open_npz(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as raw, NpzFile(raw, allow_pickle=False) as file:
            yield file
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise Refusal(
            f"{path} is truncated, or not an .npz of plain arrays ({error}): fetch or save it anew"
        ) from error


def read_labels(path: Path, key: str) -> np.ndarray:
    with open_npz(path) as file:
        labels: np.ndarray = file[key]
    if labels.shape[1:] not in [(), (1,)] or labels.ndim == 0:
        raise Refusal(f"{path} is multi-label or one-hot: give {key} one class id an image")
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels % 1 == 0)).all():
        raise Refusal(f"{key} in {path} must be whole numbers")
    return labels.reshape(-1).astype(np.int64)


def read_images(path: Path, split: str) -> np.ndarray:
    key = f"{split}_images"
    with open_npz(path) as file:
        images: np.ndarray = file[key]
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in images.shape[1:]:
        raise Refusal(
            f"{key} in {path} has shape {images.shape}, as 3D, RGBA or channels-first images do: "
            "save it as (N, H, W) or (N, H, W, 3)"
        )
    if images.dtype != np.uint8:
        raise Refusal(f"{key} in {path} is {images.dtype}: save it as uint8, from 0 to 255")
    return images


def load_npz(path: Path) -> Dataset:
    with open_npz(path) as file:
        keys = list(file)
    splits = ["val"] * ("val_images" in keys or "val_labels" in keys) + ["test", "train"]
    for key in (f"{split}_{part}" for split in splits for part in ["images", "labels"]):
        if key not in keys:
            raise Refusal(f"{path} has no {key}: add it (the file has {', '.join(keys)})")
    labels = {split: read_labels(path, f"{split}_labels") for split in splits}
    ids = np.unique(labels["train"])
    if not 2 <= len(ids) <= MAX_CLASSES:
        raise Refusal(f"{path} has {len(ids)} training classes: give it 2 to {MAX_CLASSES:,}")

    # One split stays in memory. Train is checked last and written first, so it is read once.
    images, channels = lru_cache(1)(partial(read_images, path)), set()
    for split in splits:
        if strays := np.setdiff1d(labels[split], ids).tolist():
            raise Refusal(f"{split} class {strays[0]} has no training image in {path}: add some")
        if len(images(split)) != len(labels[split]):
            raise Refusal(f"{path} has unequal numbers of {split} images and labels: match them")
        channels.add(images(split).shape[3])
        labels[split] = np.searchsorted(ids, labels[split])
    if len(channels) > 1:
        raise Refusal(f"{path} mixes grey and RGB splits: save them all alike")
    return Dataset(path.stem, labels, images, [str(label) for label in ids], md5(path))


def load_digits() -> Dataset:
    from sklearn import datasets  # slow to import

    digits = datasets.load_digits()
    images = (digits.images[..., None] * 255 / 16).round().astype(np.uint8)
    # One split for every seed, 7:1:2 as in MedMNIST.
    order = np.random.default_rng(0).permutation(len(images))
    parts = np.split(order, [int(0.7 * len(order)), int(0.8 * len(order))])
    rows = dict(zip(["train", "val", "test"], parts, strict=True))
    labels = {split: digits.target[rows[split]].astype(np.int64) for split in rows}
    checksum = hashlib.md5(images.tobytes(), usedforsecurity=False).hexdigest()
    names = [str(digit) for digit in range(10)]
    return Dataset("digits", labels, lambda split: images[rows[split]], names, checksum)


def download(url: str, checksum: str, path: Path) -> None:
    from torchvision.datasets.utils import download_url  # the call that medmnist itself makes

    print(f"downloading {url}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Apart from the real name, so that a broken download is never taken for the user's own file.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        try:
            download_url(url, folder, path.name, checksum)
        except Exception as error:
            raise Refusal(
                f"the download failed ({error}): fetch {url} (MD5 {checksum}) and save it as "
                f"{path}, or try the dataset digits, which needs no download"
            ) from error
        Path(folder, path.name).replace(path)


def load_medmnist(name: str, data_dir: Path | None, size: int) -> Dataset:
    # medmnist's table of its sets, read alone: importing the whole package takes seconds.
    medmnist = runpy.run_path(str(distribution("medmnist").locate_file("medmnist/info.py")))
    sets = medmnist["INFO"]
    usable = [flag for flag in sets if "3d" not in flag and "multi-label" not in sets[flag]["task"]]
    short = name.lower().replace("mnist", "")
    flag = next((flag for flag in sets if flag.replace("mnist", "") == short), None)
    if flag is None or flag not in usable:
        kind = "a 3D set" if "3d" in short else "a multi-label set"
        choices = ", ".join(flag.removesuffix("mnist") for flag in usable)
        raise Refusal(
            f"{name!r} is {kind if flag else 'neither a known dataset nor a file'}: "
            f"choose digits, {choices}, or the path of an .npz"
        )
    if size not in MEDMNIST_SIZES:
        raise Refusal(f"MedMNIST has no {size} px images: choose a --size from {MEDMNIST_SIZES}")
    if not (root := data_dir or medmnist["DEFAULT_ROOT"]):
        raise Refusal("~/.medmnist cannot be made: name another folder with --data-dir")

    info, suffix = sets[flag], "" if size == 28 else f"_{size}"
    path = Path(root, f"{flag}{suffix}.npz").expanduser()
    if not path.exists():
        download(info[f"url{suffix}"], info[f"MD5{suffix}"], path)
    data = load_npz(path)
    if data.class_names != list(info["label"]):
        raise Refusal(f"{path} lacks the classes of {flag}: give its path as the dataset instead")
    official = data.md5 == info[f"MD5{suffix}"]
    if not official:
        print(f"note: {path} is not the official MedMNIST file (its MD5 is {data.md5})")
    names = list(info["label"].values())
    return Dataset(flag, data.labels, data.images, names, data.md5, official, flag in NO_UP)


def load(name: str, data_dir: Path | None, size: int) -> Dataset:
    if name.lower() == "digits":
        return load_digits()
    path = Path(name).expanduser()
    return load_npz(path) if path.is_file() else load_medmnist(name, data_dir, size)
