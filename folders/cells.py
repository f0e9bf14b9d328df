"""A table's file as rows of cells, under our names for its columns."""

import codecs
import csv
import io
import re
from itertools import islice
from pathlib import Path

from folders.files import is_image
from support.errors import Refusal

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows from the top

# What each column is called. A name in an earlier string wins, and two in one are ambiguous.
NAMES = {
    "path": [
        "path",
        "file filename file_name filepath file_path image image_id image_name image_path "
        "image_file image_index img img_path id_code isic_id",
        "id name",
    ],
    "label": [
        "label",
        "labels class class_name classname class_id category diagnosis dx finding_labels target "
        "species breed level grade",
    ],
    "group": [
        "group",
        "patient patient_id patientid subject subject_id case_id slide slide_id",
        "lesion_id",
    ],
}

Row = dict[str, str]
Lines = list[tuple[int, list[str]]]  # cells, with their line's number


def read_text(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} of {path} is not UTF-8: save it as CSV UTF-8") from None


def split_lines(text: str, separator: str, path: Path, most: int | None = None) -> Lines:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [c.strip() for c in cells]) for cells in islice(reader, most)]
    except csv.Error as error:
        raise Refusal(f"line {reader.line_num} of {path} ({error}): check its quotes") from None


def key(title: str) -> str:
    return re.sub("[ -]+", "_", title.lower())


def candidates(header: list[str], column: str) -> list[str]:
    for names in NAMES[column]:
        if found := [title for title in header if key(title) in names.split()]:
            return found
    return []


def find_header(text: str, path: Path) -> tuple[str, int] | None:
    """The separator and the header's place: the first row that names most of our columns."""
    best, found = 0, None
    for separator in sorted(SEPARATORS, key=text.count, reverse=True):
        for index, (_, cells) in enumerate(split_lines(text, separator, path, HEADER_WITHIN)):
            if any(is_image(Path(cell)) for cell in cells):  # the images have begun
                break
            named = bool(candidates(cells, "path")) * (1 + bool(candidates(cells, "label")))
            if named > best:
                best, found = named, (separator, index)
    return found


def without_header(text: str, path: Path) -> list[tuple[int, Row]]:
    """A list as Caffe takes it: on each line an image's path, and perhaps its label."""
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        match = re.fullmatch(r"(.+\.\w+)(?:[\s,;]+([^,;\t]+))?", line.strip())
        if match and is_image(Path(match[1])):
            rows.append((number, {"path": match[1], "label": match[2] or ""}))
        elif line.strip():
            raise Refusal(
                f"{path} needs the columns path and label, and line {number} has {line[:100]!r}: "
                "name them so in its header"
            )
    return rows


def read_rows(path: Path, wanted: list[str]) -> tuple[list[tuple[int, Row]], dict[str, str]]:
    """Each row that is not empty, with its line number, and each column's title in the file."""
    text = read_text(path)
    if not (found := find_header(text, path)):
        return without_header(text, path), {"path": "path", "label": "label"}
    separator, index = found
    (_, titles), *lines = split_lines(text, separator, path)[index:]
    if long := [line for line, cells in lines if any(cells[len(titles) :])]:
        raise Refusal(f"line {long[0]} of {path} has more cells than the header: quote its text")

    header = list(map(key, titles))
    for column in wanted:
        if len(own := candidates(titles, column)) > 1:
            raise Refusal(
                f"the {column} in {path} could be the column {own[0]} or {own[1]}: call the one "
                f"that you mean {column}"
            )
        if own and key(own[0]) != column:
            print(f"note: the {column} is taken from the column {own[0]} of {path}")
            header[titles.index(own[0])] = column
    if twice := [name for name in ["split", "kept"] if header.count(name) > 1]:
        raise Refusal(f"{path} has two columns called {twice[0]}: rename one")
    rows = [(line, dict(zip(header, cells, strict=False))) for line, cells in lines if any(cells)]
    return rows, dict(zip(header, titles, strict=True))
