"""Image files as uint8 (N, H, W, C). Training and prediction both read through read_images.

A "deep" image has more than 8 bits, or signed or float values, and so needs a scale. A run takes
one from its first deep training images, and keeps it as "white" in run.json.
"""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from tqdm import tqdm

FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF"]
MAX_PIXELS = 100_000_000
LARGE = 25_000_000  # pixels, above which only one image is decoded at a time
ONE_AT_A_TIME = threading.Lock()

Image.MAX_IMAGE_PIXELS = None  # we check MAX_PIXELS instead, and name the file
PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # room for a scanner's colour profile

White = float | list[float]  # the value shown as white; [black, white] where black is below 0
Limits = tuple[float, float]


class Picture(NamedTuple):
    pixels: np.ndarray  # (size, size, channels): uint8, or float32 if deep
    limits: Limits | None  # of a deep image's values
    whole: bool  # its values are integers
    native: tuple[int, int]  # width and height
    pages: int


# ---- The scale ----


def limits_of(values: np.ndarray) -> Limits:
    """The lowest and highest values, less the thousandth of each end that may be hot pixels."""
    flat = values.reshape(-1)
    flat = flat[:: 2 * (flat.size // 2**21) + 1]
    flat = np.sort(flat[np.isfinite(flat)])
    spare = min(values.shape[-1] + flat.size // 1000, (flat.size - 1) // 2)
    return (float(flat[spare]), float(flat[-1 - spare])) if flat.size else (0, 0)


def fit_white(limits: Sequence[Limits], whole: bool) -> White:
    """One scale for all these images, so that a dark one stays dark: their depth, if it shows."""
    low, high = min(low for low, _ in limits), max(high for _, high in limits)
    if low < -0.01 * high:
        return [low, max(high, low + 1e-9)]
    if whole:  # a 16-bit file often holds a camera's 10, 12 or 14 bits
        return next(2**bits - 1 for bits in range(8, 66, 2) if high < 2**bits)
    return next((white for white in (1, 255) if white / 4 < high < 1.01 * white), high or 1)


def ends(white: White) -> Limits:
    return (white[0], white[1]) if isinstance(white, list) else (0, white)


def to_bytes(values: np.ndarray, white: White) -> np.ndarray:
    low, high = ends(white)
    scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.asarray(np.nan_to_num(scaled).round().clip(0, 255), np.uint8)


def note_misfits(limits: dict[Any, Limits], white: White) -> None:
    low, high = ends(white)
    room, scale = 0.05 * (high - low), f"the run's scale of {low:g} to {high:g}"
    if beyond := [name for name, (a, b) in limits.items() if a < low - room or b > high + room]:
        print(
            f"note: {len(beyond)} image(s) go beyond {scale} and are clipped, such as {beyond[0]}"
        )
    elif max(b for _, b in limits.values()) < low + 2 * room:
        print(f"note: all the images of over 8 bits are nearly black on {scale}")


# ---- Decoding ----


def deep_values(file: Any, path: Path) -> np.ndarray | None:
    """A deep image's values as (H, W, C), not yet upright. None for any other image."""
    if file is None or (file.format == "TIFF" and max(file.tag_v2.get(258, [1])) > 8):
        return tiff_values(file, path)
    if file.mode[0] in "IF":
        return np.asarray(file)[..., None]
    if file.format == "PNG" and ";16" in file.tile[0][3]:  # Pillow would keep the upper 8 bits
        from torchvision.io import decode_image  # slow to import

        return np.asarray(decode_image(str(path)).permute(1, 2, 0))
    return None


def tiff_values(file: Any, path: Path) -> np.ndarray:
    """Pillow misreads many deep TIFFs. It is left what tifffile lacks the codec for, such as LZW."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        readable = page.compression in tifffile.TIFF.DECOMPRESSORS
        if (readable and page.predictor in tifffile.TIFF.UNPREDICTORS) or file is None:
            values = page.asarray(squeeze=False)[:, 0]  # (planes, H, W, samples): one of them is 1
            values = values.transpose(1, 2, 0, 3).reshape(*values.shape[1:3], -1)
        else:
            file.getexif().pop(ExifTags.Base.Orientation, None)  # or Pillow would turn it
            values = np.atleast_3d(np.asarray(file))
            values = values * np.uint16(257) if values.dtype == np.uint8 else values
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            values = (1 if values.dtype.kind == "f" else 2**page.bitspersample - 1) - values
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            raise ValueError("CMYK of over 8 bits, which must be saved as RGB")
    return values


def square(image: Image.Image, orientation: Any, size: int) -> Image.Image:
    """Upright, and squeezed to a square."""
    image.info.clear()  # Pillow would write the other tags anew, and fail on odd ones
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image.resize((size, size), Image.Resampling.BICUBIC)


def plain_pixels(file: Image.Image, size: int, channels: int) -> np.ndarray:
    file.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a smaller scale
    file.load()  # a TIFF is upright from here on, and has lost its tag
    orientation, image = file.getexif().get(ExifTags.Base.Orientation), file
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
    pixels = np.dstack([square(Image.fromarray(plane), orientation, size) for plane in planes])
    return (
        pixels @ np.float32([[0.299], [0.587], [0.114]]) if pixels.shape[2] > channels else pixels
    )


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
                native, orientation = (page.imagewidth, page.imagelength), page.tags.valueof(274)
        if native[0] * native[1] > MAX_PIXELS:
            raise ValueError(f"over {MAX_PIXELS:,} pixels, so it must be shrunk or tiled")

        with ONE_AT_A_TIME if native[0] * native[1] > LARGE else nullcontext():
            if (values := deep_values(file, path)) is None:
                assert file is not None
                return Picture(plain_pixels(file, size, channels), None, True, native, pages)
            if file is not None and not is_tiff:
                orientation = file.getexif().get(ExifTags.Base.Orientation)
            values = values[..., : 3 if values.shape[2] > 2 else 1]  # less any alpha
            pixels = deep_pixels(values, orientation, size, channels)
            return Picture(pixels, limits_of(values), values.dtype.kind != "f", native, pages)


def decode_or_blame(path: Path, size: int, channels: int) -> Picture | str:
    try:
        return decode(path, size, channels)
    except UnidentifiedImageError:
        return f"not {', '.join(FORMATS)}" if path.stat().st_size else "empty"
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        return getattr(error, "strerror", None) or str(error).partition("\n")[0] or "damaged"


def decode_all(
    paths: Sequence[Path], size: int, channels: int
) -> tuple[np.ndarray, dict[int, Picture], list[int]]:
    """The 8-bit images, the deep ones by row, and the commonest width and height."""
    images, deep = np.empty((len(paths), size, size, channels), np.uint8), {}
    failed, paged, natives = dict[str, list[str]](), [], Counter[tuple[int, int]]()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # on odd tags
        decoded = threads.map(partial(decode_or_blame, size=size, channels=channels), paths)
        bar = tqdm(decoded, "reading", len(paths), leave=False, unit="image", disable=None)
        for row, picture in enumerate(bar):
            if isinstance(picture, str):
                failed.setdefault(picture, []).append(str(paths[row]))
                continue
            natives[picture.native] += 1
            paged += [f"{paths[row]}, which has {picture.pages}"] * (picture.pages > 1)
            if picture.limits is None:
                images[row] = picture.pixels
            else:
                deep[row] = picture
    if failed:
        causes = "; ".join(f"{', '.join(names)} ({cause})" for cause, names in failed.items())
        raise OSError(f"cannot read {causes}: replace or remove each")
    if paged:
        print(
            f"note: only the first page is read of {len(paged)} file(s), such as {paged[0]} pages"
        )
    return images, deep, list(max(natives, key=natives.__getitem__, default=()))


def fit_pictures(pictures: Sequence[Picture]) -> White:
    limits = [picture.limits for picture in pictures if picture.limits]
    return fit_white(limits, all(picture.whole for picture in pictures)) if limits else 0


def fill_in(
    images: np.ndarray, deep: dict[int, Picture], paths: Sequence[Path], white: White
) -> None:
    """Scale the deep pictures into their rows of images. With no scale, each takes its own."""
    for row, picture in deep.items():
        images[row] = to_bytes(picture.pixels, white or fit_pictures([picture]))
    if deep and white:
        note_misfits({paths[row]: p.limits for row, p in deep.items() if p.limits}, white)
    elif deep:
        print(
            f"note: the run learnt from 8-bit images, so {len(deep)} deeper are each scaled alone"
        )


def read_images(
    paths: Sequence[Path], size: int, channels: int = 3, white: White | None = None
) -> tuple[np.ndarray, White]:
    """The images, and the scale of the deep ones. Give a run's "white" to read as it does."""
    images, deep, _ = decode_all(paths, size, channels)
    white = fit_pictures(list(deep.values())) if white is None else white
    fill_in(images, deep, paths, white)
    return images, white
