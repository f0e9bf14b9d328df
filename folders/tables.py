"""A label table, as a spreadsheet saves it or a dataset publishes it, as entries."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from folders import files
from folders.cells import Row, read_rows
from folders.files import Entry, Issued, class_key, split_of
from support.errors import Refusal

SUFFIXES = {".csv", ".tsv", ".txt"}
MISSING = {"NA", "N/A", "#N/A", "NaN", "nan"}  # how R, Excel and pandas write an empty cell
MARK = r"[01]([.,]0*)?([eE][+-]?0+)?"
WORDS = dict.fromkeys(["yes", "y", "true", "1", "1.0", "keep"], "yes") | {"remove": "remove"}
WORDS |= dict.fromkeys(["no", "n", "false", "0", "0.0", "drop"], "no") | {"": ""}


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in SUFFIXES


def as_typed(cell: str) -> str:
    """Less the ' that we put before a name that would be taken for a formula."""
    return re.sub("^'(?=[=+@-])", "", cell)


# ---- Paths ----


def locate(cell: str, folder: Path) -> Path:
    path = os.path.join(folder, os.path.expanduser(as_typed(cell)))
    if "\\" in cell and not os.path.exists(path):  # typed on Windows
        path = path.replace("\\", "/")
    return Path(os.path.abspath(path))


def locate_all(cells: list[str], table: Path) -> list[Path]:
    """If no file is where its cell says, they may lie deeper, or the cells may lack the suffix."""
    paths = [locate(cell, table.parent) for cell in cells]
    if any(map(os.path.isabs, cells)) or any(map(os.path.isfile, paths)):
        return paths
    endings = defaultdict[Path, list[Path]](list)
    for image in files.without_masks(
        table.parent, [*filter(files.is_image, files.walk(table.parent))]
    ):
        parts = image.relative_to(table.parent).parts
        for ending in (table.parent.joinpath(*parts[start:]) for start in range(len(parts))):
            endings[ending].append(image)
            endings[ending.with_suffix("")].append(image)
    for path in paths:
        if len(found := endings[path]) > 1:
            raise Refusal(
                f"{path.name} in {table} could be {found[0]} or {found[1]}: give its path"
            )
    if endings[paths[0]]:
        print(
            f"note: the files of {table} are found by their names, such as {endings[paths[0]][0]}"
        )
    return [(endings[path] or [path])[0] for path in paths]


def read_paths(path: Path) -> list[Path]:
    """The images that a table lists, with labels or without."""
    rows, _ = read_rows(path, ["path"])
    if not (cells := [row["path"] for _, row in rows if row.get("path")]):
        raise Refusal(f"{path} has no row with a path: add some")
    return locate_all(cells, path)


# ---- Labels ----


def label_from_marks(rows: list[tuple[int, Row]], titles: dict[str, str], path: Path) -> None:
    """With no label column, each class may have a column of 0 and 1. An empty cell is a 0."""
    classes = []
    for name in (name for name in titles if name not in ("path", "group", "split", "kept", "")):
        cells = [(line, row[name]) for line, row in rows if row.get(name) and row.get("path")]
        odd = [(line, cell) for line, cell in cells if not re.fullmatch(MARK, cell)]
        if len(odd) >= len(cells) / 2:
            continue
        if odd:
            line, cell = odd[0]
            raise Refusal(f"line {line} of {path} has {cell!r} under {titles[name]}: write 0 or 1")
        classes.append(name)
    if len(classes) < 2:
        found = ", ".join([*titles.values()][:12])
        raise Refusal(f"{path} needs a column label, and has {found}: name it so in its header")
    print(f"note: the label is taken from the columns {', '.join(titles[k] for k in classes)}")
    for _, row in rows:
        row["label"] = "|".join(titles[k] for k in classes if row.get(k, "").startswith("1"))


def clear_unlabelled(rows: list[Row], classes: Collection[str]) -> None:
    """NA and -1 stand for no label, unless a class is called so, as in a set of -1 and 1."""
    labels = {as_typed(row.get("label", "")) for row in rows}
    minus = {"-1", "-1.0"}
    empty = MISSING if labels <= {*minus, "1", "1.0", "+1", ""} else MISSING | minus
    empty = empty - {*classes, *(as_typed(row.get("issued_label", "")) for row in rows)}
    for row in rows:
        row |= {
            column: ""
            for column in ("path", "group", "split", "kept")
            if row.get(column) in MISSING
        }
        if as_typed(row.get("label", "")) in empty:
            row["label"] = ""


def check_one_label_each(entries: list[Entry], classes: Collection[str], path: Path) -> None:
    names = {entry.name for entry in entries if not entry.from_list}
    for name in sorted(names - {*classes}):
        parts = {part.strip() for part in re.split("[,;]", name)}
        if "|" in name or (len(parts) > 1 and parts <= names):
            raise Refusal(
                f"{path} gives an image several labels, {name!r}: keep the rows that have one, or "
                "make each combination a class under a name of its own"
            )


# ---- Entries ----


def word(row: Row, column: str, where: str) -> str:
    if (cell := row.get(column, "").lower()) not in WORDS:
        raise Refusal(f"{where} has {row[column]!r} under {column}: write yes, no or remove")
    return WORDS[cell]


def read_entry(row: Row, path: Path, where: str) -> Entry:
    label = as_typed(row.get("label", ""))
    split = row.get("split", "")
    if "\n" in row["path"] + label:
        raise Refusal(f"{where} ends a cell of several lines: check the quotes above it")
    if split and not split_of(split):
        raise Refusal(f"{where} has the split {split!r}: write train, val or test")
    entry = Entry(path, label, split_of(split))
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
    """classes are those that the run already has."""
    rows, titles = read_rows(path, ["path", "label", "group"])
    if "label" not in titles:
        label_from_marks(rows, titles, path)
    clear_unlabelled([row for _, row in rows], classes)
    listed = [(line, row) for line, row in rows if row.get("path")]
    paths = locate_all([row["path"] for _, row in listed], path) if listed else []

    entries: dict[Path | str, Entry] = {}
    read = 0
    for (line, row), image in zip(listed, paths, strict=True):
        where = f"line {line} of {path}"
        entry = read_entry(row, image, where)
        if entry.name or entry.kept == "remove":
            read += 1
            first = entries.setdefault(entry.issued.id if entry.issued else image, entry)
            if (class_key(first.name), first.split) != (class_key(entry.name), entry.split):
                raise Refusal(f"{where} gives {image} a second label or split: keep one row of it")
    if not entries:
        raise Refusal(f"{path} has no row with both a path and a label: add some")
    check_one_label_each([*entries.values()], classes, path)
    if read < len(rows):
        print(f"note: skipped {len(rows) - read} row(s) of {path} with no path or no label")
    return list(entries.values())
