"""Image folders: which files are images, of which class, and their pixels as uint8 (N, H, W, C).

Training and prediction both read through read_images. This file needs only numpy, Pillow and
tqdm. What cannot be read raises OSError, with a message for the user.
"""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF"]
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
MAX_PIXELS = 100_000_000
WHITES = [2**8 - 1, 2**12 - 1, 2**16 - 1]  # a 16-bit file often holds a camera's 12 bits

Image.MAX_IMAGE_PIXELS = None  # decode checks MAX_PIXELS instead, and names the file

Classes = dict[str, list[Path]]


# ---- Finding the files ----


def entries(folder: Path) -> list[Path]:
    """What a person put in a folder: no hidden files, clutter, or dscnl's own runs."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if "run.json" in names and "task1" in names:
        return []
    return [folder / name for name in names if name.lower() not in CLUTTER]


def walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file under a path, following links unless they lead in a circle."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in entries(path):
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


def check_not_nested_classes(root: Path, files: list[tuple[str, ...]]) -> None:
    """Refuse to take for one class a folder that more likely holds several."""
    inside: dict[str, set[str]] = {parts[0]: set() for parts in files if len(parts) > 1}
    for top, folder, *_ in (parts for parts in files if len(parts) > 2):
        inside[top].add(folder.lower())
    for top, below in inside.items():
        if len(inside) == 1 and len(below) > 1 and (top == root.name or "train" in below):
            raise OSError(f"{root} only wraps another folder: give {root / top} as the dataset")
        if len(below) > 1 and top.lower() in SPLITS:
            raise OSError(
                f"{root / top} could be a split or a class: keep only train, val and test in "
                f"{root}, or rename it"
            )


def find_classes(root: Path) -> dict[str, Classes]:
    """Each split's files by class, from root/<class>/ or root/<split>/<class>/."""
    images = {path: path.relative_to(root).parts for path in find_images(root)}
    tops = {parts[0].lower() for parts in images.values() if len(parts) > 1}
    nested = {SPLITS.get(parts[0].lower()) for parts in images.values() if len(parts) > 2}
    # A folder called train beside car and ship is a class.
    has_splits = tops <= SPLITS.keys() or ("train" in nested and bool(nested & {"val", "test"}))

    splits: dict[str, Classes] = {}
    loose = []
    for path, parts in images.items():
        split, parts = (SPLITS.get(parts[0].lower()), parts[1:]) if has_splits else ("train", parts)
        if split and len(parts) > 1:
            # One spelling of an accent, whichever system named the folder.
            name = unicodedata.normalize("NFC", os.fsencode(parts[0]).decode(errors="replace"))
            splits.setdefault(split, {}).setdefault(name, []).append(path)
        else:
            loose.append(path)
    if "train" not in splits:
        raise OSError(
            f"{root} has no class folders to train on: arrange the images as "
            "DIR/<class>/* or DIR/train/<class>/*"
        )
    if not has_splits:
        check_not_nested_classes(root, list(images.values()))
    note_skipped(loose, "outside any class folder")
    return splits


# ---- Reading them ----


def decode(path: Path, size: int, channels: int) -> tuple[np.ndarray, int]:
    """An image, upright and squeezed to a square. For 16-bit grey, floats and their white level."""
    # Given a name, Pillow maps an uncompressed TIFF, and then scrambles a rotated one.
    with open(path, "rb") as raw, Image.open(raw, formats=FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels, so shrink or tile it")
        file.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a smaller scale
        image, white = ImageOps.exif_transpose(file), 0
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > WHITES[-1]:
            raise ValueError("its values have no set range, so save it with 8 or 16 unsigned bits")
        white = next(level for level in WHITES if values.max() <= level)
        image = Image.fromarray(values.astype(np.float32))
    else:
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB" if channels == 3 else "L")
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
    return pixels.reshape(size, size, -1), white


def decode_or_name(path: Path, size: int, channels: int) -> tuple[np.ndarray, int]:
    try:
        return decode(path, size, channels)
    except Exception as error:  # each decoder has its own ways to fail
        cause = "it is empty, or no image" if isinstance(error, UnidentifiedImageError) else error
        raise OSError(f"cannot read {path} ({cause}): replace or remove it") from error


def read_images(
    paths: Sequence[Path], size: int, channels: int = 3, white: int = 0
) -> tuple[np.ndarray, int]:
    """The images, and the white level by which the 16-bit ones among them were scaled.

    They share one level, the lowest that clips none, so that a dark image stays dark. Give the
    level of an earlier call to read new images alike.
    """
    images, deep = np.empty((len(paths), size, size, channels), np.uint8), {}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        decoded = threads.map(partial(decode_or_name, size=size, channels=channels), paths)
        bar = tqdm(decoded, "reading", len(paths), leave=False, unit="image", disable=None)
        for row, (pixels, level) in enumerate(bar):
            if level:
                deep[row], white = pixels, max(white, level)
            else:
                images[row] = pixels
    for row, pixels in deep.items():
        images[row] = (pixels * (255 / white)).round().clip(0, 255)
    return images, white
