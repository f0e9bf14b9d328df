"""Stage 01's inputs: each kind of dataset as uint8 (N, H, W, C), and pretrained weights."""

import hashlib
import os
import runpy
import shlex
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib.metadata import distribution
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from PIL import Image
from torch import Tensor

import folders
import options
from common import ResNet18
from storage import Refusal, md5

MEDMNIST_SIZES = [28, 64, 128, 224]
NO_UP = {"bloodmnist", "pathmnist", "dermamnist", "tissuemnist"}  # cells, tissue and skin
MAX_CLASSES = 1000
HELD_OUT = 0.1  # of each class, where a folder has no test split


@dataclass
class Dataset:
    name: str
    labels: dict[str, np.ndarray]  # int64 (N,) from 0, for train, test and perhaps val
    images: Callable[[str], np.ndarray]  # of a split, on request: together they can fill the RAM
    class_names: list[str]
    md5: str
    official: bool | None = None  # for MedMNIST sets: is this the published file?
    any_orientation: bool = False
    paths: list[str] | None = None  # of the training images, if they are files
    white: int = 0  # the level by which 16-bit files were scaled
    held_out: bool = False  # the test images were taken from the training folders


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


def check_classes(path: Path, count: int) -> None:
    if not 1 <= count <= MAX_CLASSES:
        raise Refusal(f"{path} has {count} training classes: give it 2 to {MAX_CLASSES:,}")


def load_npz(path: Path) -> Dataset:
    with open_npz(path) as file:
        keys = list(file)
    splits = ["val"] * ("val_images" in keys or "val_labels" in keys) + ["test", "train"]
    for key in (f"{split}_{part}" for split in splits for part in ["images", "labels"]):
        if key not in keys:
            advice = "unzip it, and give the folder" if path.suffix == ".zip" else "add it"
            raise Refusal(f"{path} has no {key}, but {', '.join(keys[:6])}: {advice}")
    labels = {split: read_labels(path, f"{split}_labels") for split in splits}
    ids = np.unique(labels["train"])
    check_classes(path, len(ids))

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


def hold_out(train: folders.Classes) -> tuple[folders.Classes, folders.Classes]:
    """Training and test files. One split for every seed."""
    rest, test = {}, {}
    for name, paths in train.items():
        held = np.random.default_rng(0).permutation(len(paths)) < round(HELD_OUT * len(paths))
        rest[name], test[name] = list(compress(paths, ~held)), list(compress(paths, held))
    return rest, test


def load_folder(root: Path, size: int, channels: int, white: int) -> Dataset:
    splits = folders.find_classes(root)
    names, held_out = sorted(splits["train"]), "test" not in splits
    check_classes(root, len(names))
    if held_out:
        splits["train"], splits["test"] = hold_out(splits["train"])
        print("note: a tenth is held out for testing. Its labels are only as good as the folder's")
    labels, paths = {}, {}
    for split, classes in sorted(splits.items()):
        if strays := sorted(classes.keys() - names):
            raise Refusal(f"{split} class {strays[0]!r} has no training image in {root}: add some")
        files = [classes.get(name, []) for name in names]
        labels[split] = np.arange(len(names)).repeat(list(map(len, files)))
        paths[split] = list(chain(*files))
    everything, white = folders.read_images(list(chain(*paths.values())), size, channels, white)
    ends = np.cumsum(list(map(len, paths.values())))
    images = dict(zip(paths, np.split(everything, ends[:-1]), strict=True))

    # Of what was read, so that the same images are the same dataset wherever the folder lies.
    digest = hashlib.md5(everything.data, usedforsecurity=False)
    digest.update(repr([names, {split: ids.tolist() for split, ids in labels.items()}]).encode())
    data = Dataset(root.name, labels, images.__getitem__, names, digest.hexdigest())
    return replace(data, paths=list(map(str, paths["train"])), white=white, held_out=held_out)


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


@cache
def medmnist_info() -> dict[str, Any]:
    """medmnist's table of its sets, read alone: importing the whole package takes seconds."""
    return runpy.run_path(str(distribution("medmnist").locate_file("medmnist/info.py")))


def medmnist_flag(name: str) -> str | None:
    flags = {flag.replace("mnist", ""): flag for flag in medmnist_info()["INFO"]}
    return flags.get(name.lower().replace("mnist", ""))


def load_medmnist(name: str, data_dir: Path | None, size: int) -> Dataset:
    sets, flag = medmnist_info()["INFO"], medmnist_flag(name)
    usable = [flag for flag in sets if "3d" not in flag and "multi-label" not in sets[flag]["task"]]
    if flag is None or flag not in usable:
        kind = "a 3D set" if "3d" in name.lower() else "a multi-label set"
        choices = ", ".join(flag.removesuffix("mnist") for flag in usable)
        raise Refusal(
            f"{name!r} is {kind if flag else 'neither a known dataset nor a path'}: "
            f"choose digits, {choices}, or the path of an .npz or a folder"
        )
    if size not in MEDMNIST_SIZES:
        raise Refusal(f"MedMNIST has no {size} px images: choose a --size from {MEDMNIST_SIZES}")
    if not (root := data_dir or medmnist_info()["DEFAULT_ROOT"]):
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


def load(name: str, data_dir: Path | None, size: int, channels: int = 3, white: int = 0) -> Dataset:
    """A set's name comes before a folder's: `blood` is MedMNIST's, and `blood/` is the folder."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    known = name.lower() == "digits" or medmnist_flag(name)
    if known and path.is_dir():
        print(f"note: {name} is a dataset's name. For the folder, type {name}/")
    if name.lower() == "digits":
        return load_digits()
    if path.is_dir() and not known:
        return load_folder(path, size, channels, white)
    return load_npz(path) if path.is_file() else load_medmnist(name, data_dir, size)


def load_weights(source: str, channels: int) -> dict[str, Tensor]:
    """A ResNet18 in torchvision's or timm's layout, as the state of our network's body."""
    try:
        if source == options.HUB_WEIGHTS:
            from huggingface_hub import hf_hub_download

            source = hf_hub_download(source, "model.safetensors")
        if source.endswith(".safetensors"):
            from safetensors.torch import load_file

            theirs = load_file(source)
        else:
            theirs = torch.load(source, map_location="cpu", weights_only=True)
    except ImportError as error:
        install = shlex.join(
            [sys.executable, "-m", "pip", "install", "huggingface_hub", "safetensors"]
        )
        raise Refusal(f"these weights need {error.name}: run {install}") from error
    except Exception as error:  # the network's, or a reader's
        cause = str(error).partition("\n")[0][:120]
        raise Refusal(
            f"cannot load {source} ({cause}): give --pretrained the .safetensors or .pth file "
            "of a ResNet18"
        ) from error

    body = ResNet18(1, slim=False).body
    state = body.state_dict()
    try:
        for name in (name for name in state if not name.endswith("num_batches_tracked")):
            state[name] = theirs[their_name(name)]
        body.load_state_dict(state)
    except (KeyError, TypeError, IndexError, RuntimeError) as error:
        raise Refusal(
            f"{source} is no ResNet18 in torchvision's or timm's layout: give --pretrained one"
        ) from error
    if channels == 1:  # grey is the same value in each channel
        state["0.0.weight"] = state["0.0.weight"].sum(1, keepdim=True)
    return state


def their_name(name: str) -> str:
    """torchvision's name for a tensor of our body: 5.first.1.bias is layer2.0.bn1.bias."""
    index, *part, member, tensor = name.split(".")
    kind = ["conv", "bn"][int(member)]
    if not part:
        return f"{kind}1.{tensor}"
    layer, block = divmod(int(index) - 3, 2)
    module = {"first": f"{kind}1", "second": f"{kind}2", "shortcut": f"downsample.{member}"}
    return f"layer{layer + 1}.{block}.{module[part[0]]}.{tensor}"
