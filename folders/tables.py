"""A label table, as a spreadsheet saves it: path and label, and perhaps group, split and kept."""

import codecs
import csv
import io
import os
import re
from pathlib import Path

from folders.files import Entry, class_key, split_of
from support.errors import Refusal

SUFFIXES = {".csv", ".tsv", ".txt"}
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows from the top
MISSING = {"NA", "N/A", "#N/A", "NaN", "nan"}  # how R, Excel and pandas write an empty cell
WORDS = dict.fromkeys(["yes", "y", "true", "1", "1.0", "keep"], True)
WORDS |= dict.fromkeys(["no", "n", "false", "0", "0.0", "drop"], False)


def read_text(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} of {path} is not UTF-8: save it as CSV UTF-8") from None


def read_rows(path: Path) -> list[tuple[int, dict[str, str]]]:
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
                if {"path", "label"} <= set(header):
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
        f"{path} needs the columns path and label, and has {', '.join(found[:12]) or 'none'}: "
        "name them so in its header"
    )


def as_typed(cell: str) -> str:
    """Less the ' that we put before a name that would be taken for a formula."""
    return re.sub("^'(?=[=+@-])", "", cell)


def locate(cell: str, folder: Path) -> Path:
    path = os.path.join(folder, os.path.expanduser(as_typed(cell)))
    if "\\" in cell and not os.path.exists(path):  # typed on Windows
        path = path.replace("\\", "/")
    return Path(os.path.abspath(path))


def confidence_in(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").removesuffix("%")) / (100 if "%" in cell else 1)
    except ValueError:
        return None


def read_table(path: Path) -> list[Entry]:
    entries, blank = dict[Path, Entry](), 0
    for line, row in read_rows(path):
        row = {name: cell for name, cell in row.items() if cell not in MISSING}
        where, split, kept = f"line {line} of {path}", row.get("split", ""), row.get("kept", "")
        if not row.get("path") or not row.get("label"):
            blank += 1
            continue
        if "\n" in row["path"] + row["label"]:
            raise Refusal(f"{where} ends a cell of several lines: check the quotes above it")
        if split and not split_of(split):
            raise Refusal(f"{where} has the split {split!r}: write train, val or test")
        if kept and kept.lower() not in WORDS:
            raise Refusal(f"{where} has {kept!r} under kept: write yes or no")
        entry = Entry(
            locate(row["path"], path.parent),
            as_typed(row["label"]),
            split_of(split),
            class_key(row.get("group", "")),
            reviewed="suggested" in row or "kept" in row,
            kept=WORDS.get(kept.lower()),
            confidence=confidence_in(row.get("confidence", "")),
        )
        first = entries.setdefault(entry.path, entry)
        if (class_key(first.name), first.split) != (class_key(entry.name), entry.split):
            raise Refusal(f"{where} gives {entry.path} a second label or split: keep one row of it")
    if not entries:
        raise Refusal(f"{path} has no row with both a path and a label: add some")
    if blank:
        print(f"note: skipped {blank} row(s) of {path} with no path or no label")
    return list(entries.values())
