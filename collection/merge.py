"""Merge a folder or a table into the collection's table. Nothing here reads or writes a file."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from collection import words
from collection.table import Row, Table, Word
from folders import splits
from folders.files import Entry


class Source(NamedTuple):
    name: str  # its path
    entries: list[Entry]
    vacated: set[str]  # the ids of the images that are no longer where they were last seen


class Report(NamedTuple):
    changes: list[str]  # to the images, their labels or the classes
    notes: list[str]


def match(rows: tuple[Row, ...], source: Source) -> tuple[list[tuple[Entry, Row]], list[Entry]]:
    """The entries that are known images, each with its row, and the others."""
    by_id = {row.id: row for row in rows}
    by_file = {(row.path, row.checksum): row for row in rows}
    last_at = {row.path: row for row in rows}
    first_at = {row.path: row for row in reversed(rows)}

    def find(entry: Entry) -> Row | None:
        path = str(entry.path)
        if entry.issued:
            return by_id.get(entry.issued.id)
        if entry.from_list:  # with no ids, it is no newer than any second image of that name
            return first_at.get(path)
        if not entry.checksum:  # its file is gone
            return last_at.get(path)
        return by_file.get((path, entry.checksum)) or by_file.get((path, ""))

    found = [find(entry) for entry in source.entries]
    moved = defaultdict[str, list[Row]](list)
    for key in sorted(source.vacated - {row.id for row in found if row}):
        moved[by_id[key].checksum].append(by_id[key])
    for any_label in False, True:  # of several copies, a file takes one with its label first
        for index, entry in enumerate(source.entries):
            fitting = [
                row for row in moved[entry.checksum] if any_label or entry.name in row.labels
            ]
            if fitting and not found[index]:
                found[index] = fitting[0]
                moved[entry.checksum].remove(fitting[0])
    pairs = list(zip(source.entries, found, strict=True))
    return [(e, row) for e, row in pairs if row], [e for e, row in pairs if not row]


def follow_file(row: Row, entry: Entry) -> Row:
    if entry.from_list:  # it repeats what the run knew at the time
        return row
    if entry.checksum:
        row = row._replace(path=str(entry.path), stamp=entry.stamp)
    return row._replace(group=entry.group or row.group)


def new_rows(entries: list[Entry], source: str, known: list[Row], names: words.Names) -> list[Row]:
    sides = splits.choose(
        [replace(entry, name=names.meant(entry.name)) for entry in entries],
        [(row.checksum, row.group, row.split) for row in known],
    )
    taken, rows = {row.id for row in known}, []
    copies = Counter[str]()
    for entry, side in zip(entries, sides, strict=True):
        key = f"i{entry.checksum}"  # with a letter, so that no spreadsheet takes it for a number
        while key in taken:
            copies[entry.checksum] += 1
            key = f"i{entry.checksum}-{copies[entry.checksum]}"
        taken.add(key)
        label = names.meant(entry.name)
        verdict = False if entry.kept == "no" else None
        word = Word(source, entry.name, entry.kept)
        file = entry.checksum, str(entry.path), entry.stamp
        rows.append(Row(key, *file, entry.group, side, label, label, verdict, (word,)))
    return rows


def why_skipped(entry: Entry, had: dict[str, set[str]], removed: set[str]) -> str:
    """The reason not to add an entry that matches no row, if there is one."""
    if entry.from_list:
        return "row(s) that name no image of this run"
    if entry.kept == "remove" or (entry.checksum in removed and entry.kept != "yes"):
        return "image(s) that were removed"
    if entry.name in had[entry.checksum]:
        return "copies of known images"
    return ""


def merge(table: Table, source: Source, rejected: set[str]) -> tuple[Table, Report]:
    """rejected holds the ids that the run's present list does not keep."""
    pairs, unknown = match(table.rows, source)
    doomed = [row for entry, row in pairs if entry.kept == "remove"]
    # An image is its pixels, so its copies go with it.
    removed = {*table.removed, *(row.checksum for row in doomed)}
    removed |= {entry.checksum for entry in unknown if entry.kept == "remove"}
    removed -= {""}
    erased = {row.id for row in doomed} | {row.id for row in table.rows if row.checksum in removed}

    # ---- The images that it has ----
    claims = words.claims_of(pairs, source.name, rejected)
    names = words.find_names(claims, table, source.name)

    def renamed(name: str) -> str:
        return names.renames.get(name, name)

    rows = {row.id: row for row in table.rows if row.id not in erased}
    if names.renames:
        for key, row in rows.items():
            rows[key] = row._replace(first=renamed(row.first), label=renamed(row.label))
    done = Counter({"removed": len(erased)})
    skipped = Counter[str]()
    for claim in claims:
        if claim.row.id in rows:
            row, change = words.hear(claim, rows[claim.row.id], names)
            rows[row.id] = follow_file(row, claim.entry)
            done[change] += 1
            done["found the new place of"] += rows[row.id].path != row.path
            outdated = names.meant(claim.now.label) != row.label and not claim.entry.from_list
            skipped["label(s) that have since been corrected"] += outdated

    # ---- The images that it lacks ----
    had = defaultdict[str, set[str]](set)
    for row in rows.values():
        had[row.checksum] |= row.labels
    fresh = []
    for entry in unknown:
        if not (reason := why_skipped(entry, had, removed)):
            fresh.append(entry)
        elif entry.edited or not entry.issued:
            skipped[reason] += 1
    added = new_rows(fresh, source.name, list(rows.values()), names)
    removed -= {row.checksum for row in added}

    summed = tuple(map(renamed, table.summed))
    merged = Table((*rows.values(), *added), tuple(sorted(removed)), summed)
    changes = describe(table, merged, names.renames, added)
    changes += [
        f"{what} {count} known image(s)" for what, count in sorted(done.items()) if what and count
    ]
    notes = [f"skipped {count} {what}" for what, count in sorted(skipped.items()) if count]
    return merged, Report(changes, notes)


def describe(old: Table, new: Table, renames: dict[str, str], added: list[Row]) -> list[str]:
    changes = []
    if added:
        held = sum(row.split != "train" for row in added)
        changes.append(f"added {len(added)} image(s), of which {held} are held out")
    staying = old.names() - renames.keys()
    for name, target in sorted(renames.items()):
        changes.append(
            f"merged {name!r} into {target!r}"
            if target in staying
            else f"renamed {name!r} to {target!r}"
        )
    if born := new.names() - staying - set(renames.values()):
        changes.append(f"added the class(es) {', '.join(map(repr, sorted(born)))}")
    if ended := staying - new.names():
        changes.append(f"emptied the class(es) {', '.join(map(repr, sorted(ended)))}")
    return changes
