"""Stage 01's inputs: the named sets, and the way to the readers of .npz files and folders."""

import argparse
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path

import numpy as np

import common
from folders import tables
from folders.arrays import load_npz
from folders.dataset import load_files
from folders.scale import White
from support.dataset import Dataset
from support.errors import Refusal
from support.storage import digest, md5

MEDMNIST_SIZES = [28, 64, 128, 224]
NO_UP = {"bloodmnist", "pathmnist", "dermamnist", "tissuemnist"}  # cells, tissue and skin

Reading = Callable[[], AbstractContextManager[None]]  # turns a failure into advice


def as_dataset(
    name: str, splits: dict[str, common.Split], names: list[str], checksum: str, reading: Reading
) -> Dataset:
    @lru_cache(1)  # one split stays in memory
    def images(split: str) -> np.ndarray:
        images.cache_clear()
        with reading():
            found = splits[split].images()
            if found.dtype != np.uint8 or len(found) != len(splits[split].labels):
                raise ValueError("not in MedMNIST's layout")
        return found

    labels = {split: own.labels for split, own in splits.items()}
    _, height, width, _ = images("train").shape
    return Dataset(name, labels, images, names, checksum, [width, height])


def load_digits() -> Dataset:
    splits = common.load_digits()
    # The checksum is of the images in scikit-learn's order.
    images = np.concatenate([own.images() for own in splits.values()])
    checksum = digest(images[np.random.default_rng(0).permutation(len(images)).argsort()].tobytes())
    return as_dataset("digits", splits, [str(digit) for digit in range(10)], checksum, nullcontext)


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

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError):
            raise Refusal(
                f"{path} is truncated, or no MedMNIST file: delete it and repeat the command, "
                f"fetch {url} (MD5 {checksum}) in its place, or give its path as the dataset"
            ) from None

    with reading():
        splits = common.load_medmnist(path)
    if set(map(str, splits["train"].labels)) != set(info["label"]):
        raise Refusal(f"{path} lacks the classes of {flag}: give its path as the dataset instead")
    data = as_dataset(flag, splits, list(info["label"].values()), md5(path), reading)
    data.official = data.md5 == checksum
    data.any_orientation = flag in NO_UP
    if not data.official:
        print(f"note: {path} is not the official MedMNIST file (its MD5 is {data.md5})")
    return data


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
    name = args.dataset
    path = Path(os.path.abspath(os.path.expanduser(args.dataset)))
    if own_files(name):
        return load_files(path, args.work, size, channels, white, split_by_name)
    if path.is_dir():
        print(f"note: {name} is a dataset's name. For the folder, type {name}/")
    if name.lower() == "digits":
        return load_digits()
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise Refusal(f"{path} is a workbook: save its sheet as CSV UTF-8, and give that")
    return load_npz(path, white) if path.is_file() else load_medmnist(name, args.data_dir, size)
