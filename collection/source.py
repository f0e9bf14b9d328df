"""Read a folder or a table for the merge, decoding only the files that are new or have changed."""

from functools import partial
from pathlib import Path

from collection.merge import Source
from collection.state import State
from collection.table import Row
from folders import dataset, files, pixels
from folders.files import Entry
from support.dataset import checksum


def as_plain(entry: Entry) -> None:
    """A review list can start a run. Its kept column then counts only where a person set it."""
    issued = entry.issued
    theirs = issued is not None and (issued.ruled or entry.kept != issued.kept)
    if entry.from_list and not theirs and entry.kept != "remove":
        entry.kept = ""
    entry.from_list, entry.issued = False, None


def is_still_there(row: Row, state: State) -> bool:
    stamp = files.stamp(Path(row.path))
    if stamp in ("", row.stamp):
        return bool(stamp)
    size, info = state.info["settings"]["size"], state.info
    try:
        images, _ = pixels.read_images([Path(row.path)], size, info["channels"], info["white"])
    except OSError:
        return False
    return checksum(images[0]) == row.checksum


def decode(entries: list[Entry], state: State) -> None:
    """Give each entry its checksum, and the state a way to its pixels."""
    info, paths = state.info, [entry.path for entry in entries]
    images = pixels.Spool(paths, info["settings"]["size"], info["channels"], state.work)
    training = [index for index, entry in enumerate(entries) if entry.split in ("train", None)]
    info["white"] = info["white"] or images.subset(training).fit_white()
    images.scale(info["white"])
    for entry, item in zip(entries, images.items, strict=True):
        entry.checksum = checksum(images.read(item))
        state.unsaved[entry.checksum] = partial(images.read, item)


def read(path: Path, state: State, first: bool) -> Source:
    rows = state.table.rows
    entries = dataset.read_entries(path, sorted(state.table.names()))
    if first:
        for entry in entries:
            as_plain(entry)
    unsure = [e for e in entries if e.from_list and not e.issued and e.kept != "remove"]
    for entry in unsure:
        entry.kept = ""
    if unsure:
        print(
            f"note: {path} lacks the columns id and issued_kept, so only its labels are read: "
            f"change kept in a whole copy of {state.work / 'suspects.csv'}"
        )

    checksums = {(row.path, row.stamp): row.checksum for row in rows}
    seen = {row.path for row in rows}
    unread = []
    for entry in (entry for entry in entries if not entry.from_list):
        entry.stamp = files.stamp(entry.path)
        if entry.stamp and (str(entry.path), entry.stamp) in checksums:
            entry.checksum = checksums[str(entry.path), entry.stamp]
        elif entry.stamp or str(entry.path) not in seen:  # a known image's file may be gone
            unread.append(entry)
    decode(unread, state)

    here = {(str(entry.path), entry.checksum) for entry in entries}
    arriving = {entry.checksum for entry in unread}
    away = [r for r in rows if r.checksum in arriving and (r.path, r.checksum) not in here]
    return Source(str(path), entries, {row.id for row in away if not is_still_there(row, state)})
