"""Image files as uint8 (N, H, W, C). Training and prediction read them alike."""

import copy
import os
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from tqdm import tqdm

from folders.scale import Limits, White, fit_white, limits_of, note_misfits, to_bytes
from support.errors import first_few

FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF"]
MAX_PIXELS = 100_000_000
LARGE = 25_000_000  # pixels, above which only one image is decoded at a time
NAMED = 100  # unreadable files of each cause
ONE_AT_A_TIME = threading.Lock()

GREY = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow weighs red, green and blue

SAMPLE_FORMAT = 339  # TIFF's tag, which is 1 for unsigned integers
PROFILE = 2**26  # bytes of a PNG's text chunk: room for a scanner's colour profile
TOO_LARGE = f"over {MAX_PIXELS:,} pixels, so it must be shrunk or tiled"


class Picture(NamedTuple):
    pixels: np.ndarray  # (size, size, channels): uint8, or float32 if deep
    limits: Limits | None  # of a deep image's values
    whole: bool  # its values are integers
    native: tuple[int, int]  # width and height
    pages: int


# ---- One file ----


def deep_values(file: Any, path: Path) -> np.ndarray | None:
    """A deep image's values as (H, W, 1 or 3), not yet upright. None for any other image."""
    if file is None or (file.format == "TIFF" and not is_plain_tiff(file.tag_v2)):
        return tiff_values(path)
    if file.mode[0] in "IF":
        return np.asarray(file)[..., None]
    if file.format == "PNG" and ";16" in file.tile[0][3]:  # Pillow would keep the upper 8 bits
        values = np.asarray(imagecodecs.png_decode(path.read_bytes()))
        return values[..., : 3 if values.shape[2] > 2 else 1]  # less any alpha
    return None


def is_plain_tiff(tags: Any) -> bool:
    """Whether it holds unsigned bytes, in the usual channels. Pillow misreads many others."""
    bits = tags.get(ExifTags.Base.BitsPerSample, [1])
    kinds = tags.get(SAMPLE_FORMAT, [1])
    unspecified = 0 in tags.get(ExifTags.Base.ExtraSamples, [])
    return bool(max(bits) <= 8 and max(kinds) == 1 and not unspecified)


def tiff_values(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        values = page.asarray(squeeze=False)[:, 0]  # (planes, H, W, samples): one of them is 1
        values = values.transpose(1, 2, 0, 3).reshape(*values.shape[1:3], -1)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        values = (1 if values.dtype.kind == "f" else 2**page.bitspersample - 1) - values
    if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
        raise ValueError("CMYK of over 8 bits, which must be saved as RGB")
    alphas = sum(kind != tifffile.EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples)
    channels = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB else values.shape[2] - alphas
    if channels > 3:
        raise ValueError(f"{channels} channels, of which up to three must be saved")
    if channels == 2:  # red and green, as a microscope's software shows them
        return np.dstack([values[..., :2], np.zeros_like(values[..., 0])])
    return values[..., :channels]


def square(image: Image.Image, orientation: Any, size: int) -> Image.Image:
    """Upright, and squeezed to a square."""
    for tags in "exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp":
        image.info.pop(tags, None)  # Pillow would write them anew, and fail on odd ones
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image.resize((size, size), Image.Resampling.BICUBIC)


def plain_pixels(file: Image.Image, size: int, channels: int) -> np.ndarray:
    file.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a smaller scale
    file.load()  # a TIFF is upright from here on, and has lost its tag
    orientation = file.getexif().get(ExifTags.Base.Orientation)
    image = file
    if file.has_transparency_data:
        layer = file if file.mode == "RGBA" else file.convert("RGBA")
        image = Image.new("RGB", file.size, "white")
        image.paste(layer, mask=layer)
    mode = "RGB" if channels == 3 else "L"
    image = image if image.mode in (mode, "L") else image.convert(mode)
    return np.asarray(square(image, orientation, size).convert(mode)).reshape(size, size, -1)


def deep_pixels(values: np.ndarray, orientation: Any, size: int, channels: int) -> np.ndarray:
    planes = (
        np.nan_to_num(plane.astype(np.float32), copy=False) for plane in values.transpose(2, 0, 1)
    )
    pixels = np.dstack([np.array(square(Image.fromarray(p), orientation, size)) for p in planes])
    return pixels @ GREY if pixels.shape[2] > channels else pixels


def decode(path: Path, size: int, channels: int) -> Picture:
    # Given a name, Pillow maps an uncompressed TIFF, and then scrambles a rotated one.
    with open(path, "rb") as raw:
        is_tiff, file = raw.read(2) in (b"II", b"MM"), None
        try:
            file = Image.open(raw, formats=FORMATS)
            native, orientation = file.size, None
            pages = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
        except UnidentifiedImageError:
            if not is_tiff:
                raise
        if is_tiff:  # Pillow cannot even open some, such as colour in floats
            with tifffile.TiffFile(path) as tiff:
                page, pages = tiff.pages.first, len(tiff.pages)
                native = (page.imagewidth, page.imagelength)
                orientation = page.tags.valueof(274)
        if native[0] * native[1] > MAX_PIXELS:
            raise ValueError(TOO_LARGE)

        with ONE_AT_A_TIME if native[0] * native[1] > LARGE else nullcontext():
            if (values := deep_values(file, path)) is None:
                assert file is not None
                return Picture(plain_pixels(file, size, channels), None, True, native, pages)
            if file is not None and not is_tiff:
                orientation = file.getexif().get(ExifTags.Base.Orientation)
            pixels = deep_pixels(values, orientation, size, channels)
            return Picture(pixels, limits_of(values), values.dtype.kind != "f", native, pages)


def decode_or_blame(path: Path, size: int, channels: int) -> Picture | str:
    try:
        return decode(path, size, channels)
    except UnidentifiedImageError:
        return f"not {', '.join(FORMATS)}" if path.stat().st_size else "empty"
    except Image.DecompressionBombError:
        return TOO_LARGE
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        return getattr(error, "strerror", None) or str(error).partition("\n")[0] or "damaged"


# ---- Many files ----


def decode_each(paths: Sequence[Path], size: int, channels: int) -> Iterator[Picture]:
    """Raises at the end, so that every file that cannot be read is named at once."""
    if len(paths) > 1 and not any(map(os.path.lexists, paths)):
        raise OSError(
            f"none of the {len(paths)} files was found, such as {paths[0]}: a table's paths must "
            "be absolute, or lead from its own folder"
        )
    failed, paged = dict[str, list[str]](), []
    work = partial(decode_or_blame, size=size, channels=channels)
    with (
        mock.patch.object(PngImagePlugin, "MAX_TEXT_CHUNK", PROFILE),  # only while we read
        warnings.catch_warnings(),
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads,
    ):
        warnings.simplefilter("ignore")  # on odd tags, and on sizes that MAX_PIXELS judges
        parts = (threads.map(work, paths[n : n + 256]) for n in range(0, len(paths), 256))
        bar = tqdm(chain.from_iterable(parts), "reading", len(paths), leave=False, disable=None)
        for path, picture in zip(paths, bar, strict=True):
            if isinstance(picture, str):
                failed.setdefault(picture, []).append(str(path))
            else:
                if picture.pages > 1:
                    paged.append(f"{path}, which has {picture.pages}")
                yield picture
    if failed:
        causes = "; ".join(
            f"{first_few(names, NAMED)} ({cause})" for cause, names in failed.items()
        )
        raise OSError(f"cannot read {causes}: replace or remove each")
    if paged:
        print(
            f"note: only the first page is read of {len(paged)} file(s), such as {paged[0]} pages"
        )


class Stored(NamedTuple):
    path: Path
    offset: int
    depth: int  # its channels in the file
    limits: Limits | None
    whole: bool


class Spool:
    """Decoded images that wait in a nameless file, and so take no RAM. Indexed like an array."""

    def __init__(
        self, paths: Sequence[Path], size: int, channels: int, folder: Path | None = None
    ) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.size = size
        self.channels = channels
        self.items = list[Stored]()
        self.white: White = 0
        natives = Counter[tuple[int, int]]()
        for row, picture in enumerate(decode_each(paths, size, channels)):
            depth = picture.pixels.shape[2]
            self.items.append(
                Stored(paths[row], self.file.tell(), depth, picture.limits, picture.whole)
            )
            self.file.write(picture.pixels.tobytes())
            natives[picture.native] += 1
        self.native_size = list(max(natives, key=natives.__getitem__, default=()))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.items), self.size, self.size, self.channels

    def subset(self, rows: Iterable[int]) -> "Spool":
        part = copy.copy(self)
        part.items = [self.items[row] for row in rows]
        return part

    def fit_white(self) -> White:
        deep = [item for item in self.items if item.limits]
        limits = [item.limits for item in deep if item.limits]
        return fit_white(limits, all(item.whole for item in deep)) if deep else 0

    def scale(self, white: White) -> None:
        """Set the scale of the deep images. With 0, each takes its own."""
        self.white = white
        deep = {item.path: item.limits for item in self.items if item.limits}
        if deep and white:
            note_misfits(deep, white)
        elif deep:
            print(
                f"note: the run has 8-bit images, so {len(deep)} deeper ones are each scaled alone"
            )

    def read(self, item: Stored) -> np.ndarray:
        pixels = np.empty(
            (self.size, self.size, item.depth), np.float32 if item.limits else np.uint8
        )
        self.file.seek(item.offset)
        self.file.readinto(pixels.data)
        if item.limits:
            pixels = to_bytes(pixels, self.white or fit_white([item.limits], item.whole))
        return np.broadcast_to(pixels, self.shape[1:])

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read, self.items)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        items = self.items[rows] if isinstance(rows, slice) else [self.items[row] for row in rows]
        images = np.empty((len(items), *self.shape[1:]), np.uint8)
        for image, item in zip(images, items, strict=True):
            image[:] = self.read(item)
        return images


def read_images(
    paths: Sequence[Path], size: int, channels: int = 3, white: White | None = None
) -> tuple[np.ndarray, White]:
    """The images, and the scale of the deep ones. Give a run's "white" to read as it does."""
    images = Spool(paths, size, channels)
    with images.file:
        images.scale(images.fit_white() if white is None else white)
        return images[:], images.white
