"""Sheets of suspect labels. Pillow draws them, since a collection can need thousands of tiles."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from support import storage
from support.figures import FONTS, NOISY, short

COLUMNS = 10
TILES = 80  # on a sheet
NEAR_CUT = 8  # kept images that are shown after the rejected
SIDE = 112  # of a picture, in pixels
LINE = 14
WIDTH = SIDE + 28
HEIGHT = SIDE + 3 * LINE + 8
TITLE = 2 * LINE


class Tile(NamedTuple):
    image: np.ndarray | None  # uint8 (H, W, C), unless it was deleted
    line: int  # of suspects.csv
    label: str
    suggested: str
    kept: bool


@cache
def font(wide: bool) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont(FONTS[-1 if wide else 0]), 11)


@cache
def lettering(text: str) -> Image.Image:
    """A mask of one line. Drawing text is slow, and the names and digits recur."""
    own = font(wide=any(letter >= "\u2e80" for letter in text))
    text = " ".join(text.encode(errors="replace").decode().splitlines())
    mask = Image.new("L", (round(own.getlength(text)) + 1, LINE))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=own)
    return mask


def write(sheet: Image.Image, left: int, top: int, *pieces: str) -> None:
    for mask in map(lettering, pieces):
        sheet.paste("black", (left, top), mask)
        left += mask.width - 1


def draw(tiles: Sequence[Tile], title: str, path: Path) -> None:
    rows = -(-len(tiles) // COLUMNS)
    sheet = Image.new("RGB", (COLUMNS * WIDTH + 8, TITLE + rows * HEIGHT), "white")
    write(
        sheet, 8, 6, f"{title}, with their rows in suspects.csv. A red frame marks a rejected label"
    )
    for index, tile in enumerate(tiles):
        left = 8 + index % COLUMNS * WIDTH
        top = TITLE + index // COLUMNS * HEIGHT
        if not tile.kept:
            sheet.paste(NOISY, (left - 3, top - 3, left + SIDE + 3, top + SIDE + 3))
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        if tile.image is not None:
            grey = tile.image.shape[2] == 1
            picture = Image.fromarray(tile.image[..., 0] if grey else tile.image)
        sheet.paste(picture.resize((SIDE, SIDE)), (left, top))
        top += SIDE + 3
        write(sheet, left, top, "row ", *str(tile.line))
        write(sheet, left, top + LINE, short(tile.label))
        if tile.suggested and not tile.kept:
            write(sheet, left, top + 2 * LINE, "→ ", short(tile.suggested))
    with storage.atomic(path) as file:
        # One fixed filter is several times quicker than Pillow's search for the best.
        file.write(imagecodecs.png_encode(np.asarray(sheet), 1, filter=imagecodecs.PNG.FILTER.SUB))
