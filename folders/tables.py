"""A label table, as a spreadsheet saves it: path and label, and perhaps group, split and kept."""

import codecs
import csv
import io
import os
import re
from collections.abc import Collection
from pathlib import Path

from folders.files import Entry, Issued, class_key, split_of
from support.errors import Refusal

SUFFIXES = {".csv", ".tsv", ".txt"}
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows from the top
MISSING = {"NA", "N/A", "#N/A", "NaN", "nan"}  # how R, Excel and pandas write an empty cell
WORDS = dict.fromkeys(["yes", "y", "true", "1", "1.0", "keep"], "yes") | {"remove": "remove"}
WORDS |= dict.fromkeys(["no", "n", "false", "0", "0.0", "drop"], "no") | {"": ""}


def read_text(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} of {path} is not UTF-8: save it as CSV UTF-8") from None


def read_rows(path: Path, needed: list[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row below the header that is not empty, with its line number."""
    text, found = read_text(path), list[str]()
    for separator in sorted(SEPARATORS, key=text.count, reverse=True):
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        try:
            for _, cells in zip(range(HEADER_WITHIN), reader, strict=False):
                header = [cell.strip().lower() for cell in cells]
                found = max(found, list(filter(None, header)), key=len)
                if set(needed) <= set(header):
                    break
            else:
                continue
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise Refusal(f"line {reader.line_num} of {path} ({error}): check its quotes") from None
        if long := [line for line, cells in rows if any(cells[len(header) :])]:
            raise Refusal(
                f"line {long[0]} of {path} has more cells than the header: quote its text"
            )
        if twice := [n for n in ["path", "label", "group", "split", "kept"] if header.count(n) > 1]:
            raise Refusal(f"{path} has two columns called {twice[0]}: rename one")
        return [
            (line, dict(zip(header, cells, strict=False))) for line, cells in rows if any(cells)
        ]
    raise Refusal(
        f"{path} needs the column(s) {' and '.join(needed)}, and has "
        f"{', '.join(found[:12]) or 'none'}: name them so in its header"
    )


def as_typed(cell: str) -> str:
    """Less the ' that we put before a name that would be taken for a formula."""
    return re.sub("^'(?=[=+@-])", "", cell)


def locate(cell: str, folder: Path) -> Path:
    path = os.path.join(folder, os.path.expanduser(as_typed(cell)))
    if "\\" in cell and not os.path.exists(path):  # typed on Windows
        path = path.replace("\\", "/")
    return Path(os.path.abspath(path))


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in SUFFIXES


def read_paths(path: Path) -> list[Path]:
    """The images that a table lists, with labels or without."""
    cells = [row["path"] for _, row in read_rows(path, ["path"]) if row.get("path")]
    if not cells:
        raise Refusal(f"{path} has no row with a path: add some")
    return [locate(cell, path.parent) for cell in cells]


def word(row: dict[str, str], column: str, where: str) -> str:
    if (cell := row.get(column, "").lower()) not in WORDS:
        raise Refusal(f"{where} has {row[column]!r} under {column}: write yes, no or remove")
    return WORDS[cell]


def read_entry(row: dict[str, str], folder: Path, where: str) -> Entry:
    label, split = as_typed(row.get("label", "")), row.get("split", "")
    if "\n" in row["path"] + label:
        raise Refusal(f"{where} ends a cell of several lines: check the quotes above it")
    if split and not split_of(split):
        raise Refusal(f"{where} has the split {split!r}: write train, val or test")
    entry = Entry(locate(row["path"], folder), label, split_of(split))
    entry.group = class_key(as_typed(row.get("group", "")))
    entry.kept = word(row, "kept", where)
    entry.from_list = "kept" in row and bool({"suggested", "confidence"} & row.keys())
    if row.get("id") and row.get("issued_kept"):
        ruled = word(row, "ruled", where) == "yes"
        issued_label = as_typed(row.get("issued_label", ""))
        entry.issued = Issued(row["id"], issued_label, word(row, "issued_kept", where), ruled)
        entry.name = label or issued_label  # a cell that was cleared says nothing
        entry.kept = entry.kept or entry.issued.kept
        entry.from_list = True
    return entry


def read_table(path: Path, classes: Collection[str] = ()) -> list[Entry]:
    """A cell such as NA is empty, unless one of these classes is called so."""
    entries, blank = dict[Path | str, Entry](), 0
    for line, cells in read_rows(path, ["path", "label"]):
        row = {column: "" if cell in MISSING else cell for column, cell in cells.items()}
        for column in {"label", "issued_label"} & cells.keys():
            if cells[column] in classes or cells[column] == cells.get("issued_label"):
                row[column] = cells[column]
        where = f"line {line} of {path}"
        entry = read_entry(row, path.parent, where) if row.get("path") else None
        if not entry or not (entry.name or entry.kept == "remove"):
            blank += 1
            continue
        first = entries.setdefault(entry.issued.id if entry.issued else entry.path, entry)
        if (class_key(first.name), first.split) != (class_key(entry.name), entry.split):
            raise Refusal(f"{where} gives {entry.path} a second label or split: keep one row of it")
    if not entries:
        raise Refusal(f"{path} has no row with both a path and a label: add some")
    if blank:
        print(f"note: skipped {blank} row(s) of {path} with no path or no label")
    return list(entries.values())
