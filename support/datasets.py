"""Stage 01's inputs: the named sets, and the way to the readers of .npz files and folders."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from folders import tables
from folders.dataset import load_files
from folders.scale import White
from support.arrays import Damaged, load_npz
from support.dataset import Dataset
from support.errors import Refusal
from support.storage import digest

MEDMNIST_SIZES = [28, 64, 128, 224]
NO_UP = {"bloodmnist", "pathmnist", "dermamnist", "tissuemnist"}  # cells, tissue and skin


def load_digits() -> Dataset:
    from sklearn import datasets  # slow to import

    digits = datasets.load_digits()
    images = (digits.images[..., None] * 255 / 16).round().astype(np.uint8)
    # One split for every seed, 7:1:2 as in MedMNIST.
    order = np.random.default_rng(0).permutation(len(images))
    parts = np.split(order, [int(0.7 * len(order)), int(0.8 * len(order))])
    rows = dict(zip(["train", "val", "test"], parts, strict=True))
    labels = {split: digits.target[rows[split]].astype(np.int64) for split in rows}
    checksum = digest(images.tobytes())
    names = [str(digit) for digit in range(10)]
    return Dataset("digits", labels, lambda split: images[rows[split]], names, checksum, [8, 8])


def medmnist_flag(name: str) -> str | None:
    from medmnist import INFO  # slow to import

    flags = {flag.replace("mnist", ""): flag for flag in INFO}
    return flags.get(name.lower().replace("mnist", ""))


def load_medmnist(name: str, data_dir: Path | None, size: int) -> Dataset:
    from medmnist.info import DEFAULT_ROOT, INFO

    from support.download import download  # slow to import

    flag = medmnist_flag(name)
    usable = [flag for flag in INFO if "3d" not in flag and "multi-label" not in INFO[flag]["task"]]
    if flag is None or flag not in usable:
        kind = "a 3D set" if "3d" in name.lower() else "a multi-label set"
        choices = ", ".join(flag.removesuffix("mnist") for flag in usable)
        raise Refusal(
            f"{name!r} is {kind if flag else 'neither a known dataset nor a path'}: "
            f"choose digits, {choices}, or the path of a folder, a table or an .npz"
        )
    size = next((own for own in MEDMNIST_SIZES if own >= size), MEDMNIST_SIZES[-1])  # then resized
    if not (root := data_dir or DEFAULT_ROOT):
        raise Refusal("~/.medmnist cannot be made: name another folder with --data-dir")

    info, suffix = INFO[flag], "" if size == 28 else f"_{size}"
    path = Path(root, f"{flag}{suffix}.npz").expanduser()
    url, checksum = info[f"url{suffix}"], info[f"MD5{suffix}"]
    if not path.exists():
        download(url, checksum, path)
    try:
        data = load_npz(path, None)
    except Damaged:
        raise Refusal(
            f"{path} is truncated or damaged: delete it and repeat the command, or fetch {url} "
            f"(MD5 {checksum}) in its place"
        ) from None
    if data.class_names != list(info["label"]):
        raise Refusal(f"{path} lacks the classes of {flag}: give its path as the dataset instead")
    official = data.md5 == checksum
    if not official:
        print(f"note: {path} is not the official MedMNIST file (its MD5 is {data.md5})")
    names = list(info["label"].values())
    return replace(
        data, name=flag, class_names=names, official=official, any_orientation=flag in NO_UP
    )


def is_named(name: str) -> bool:
    """A set's name comes before a folder's: `blood` is MedMNIST's, and `blood/` is the folder."""
    return name.lower() == "digits" or bool(name.isalnum() and medmnist_flag(name))


def own_files(name: str) -> Path | None:
    """The path, if this is a folder of images or a table of them."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return path if tables.is_table(path) or (path.is_dir() and not is_named(name)) else None


def load(
    args: argparse.Namespace,
    size: int,
    channels: int = 3,
    white: White | None = None,
    split_by_name: bool = False,
) -> Dataset:
    name, path = args.dataset, Path(os.path.abspath(os.path.expanduser(args.dataset)))
    if own_files(name):
        return load_files(path, args.work, size, channels, white, split_by_name)
    if path.is_dir():
        print(f"note: {name} is a dataset's name. For the folder, type {name}/")
    if name.lower() == "digits":
        return load_digits()
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise Refusal(f"{path} is a workbook: save its sheet as CSV UTF-8, and give that")
    return load_npz(path, white) if path.is_file() else load_medmnist(name, args.data_dir, size)
