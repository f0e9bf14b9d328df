"""The table of a collection, with a row for each image, and the way back from its last change."""

from typing import Any, NamedTuple


class Word(NamedTuple):
    """What a folder, a table or one copy of a review list said of an image."""

    speaker: str
    label: str
    kept: str = ""


class Row(NamedTuple):
    id: str
    checksum: str  # of its pixels. Empty if they were gone before they had one
    path: str  # where it was last seen
    stamp: str  # that file's size and time, which spare reading it again
    group: str
    split: str
    first: str  # the label that it came with, under the class's present name
    label: str
    verdict: bool | None  # a person's: keep it with this label, or leave it out
    words: tuple[Word, ...]  # the oldest first
    summed: bool = False  # its features were deleted, and it counts through the model's sums

    @property
    def source(self) -> str:
        return self.words[0].speaker

    @property
    def labels(self) -> set[str]:
        """All that it has had."""
        return {self.first, self.label, *(word.label for word in self.words)}

    @property
    def trains(self) -> bool:
        return self.split == "train" and self.verdict is not False


class Table(NamedTuple):
    rows: tuple[Row, ...] = ()
    removed: tuple[str, ...] = ()  # checksums, so that no folder brings those images back
    summed: tuple[str, ...] = ()  # the class of each column of the sums that stand for lost images

    def names(self) -> set[str]:
        return {row.label for row in self.rows} | set(self.summed)

    @staticmethod
    def from_json(saved: list[Any]) -> "Table":
        rows, removed, summed = saved
        rows = [Row(*values) for values in rows]
        rows = [row._replace(words=tuple(Word(*word) for word in row.words)) for row in rows]
        return Table(tuple(rows), tuple(removed), tuple(summed))


class Change(NamedTuple):
    """The state before an append, as its difference from the state after. It has no erased row."""

    source: str
    added: list[str]  # ids
    before: Table  # with only the rows that changed


def difference(source: str, before: Table, after: Table) -> Change:
    old = {row.id: row for row in before.rows}
    added = [row.id for row in after.rows if row.id not in old]
    changed = [old[row.id] for row in after.rows if old.get(row.id, row) != row]
    return Change(source, added, before._replace(rows=tuple(changed)))


def undo(table: Table, change: Change) -> Table:
    old = {row.id: row for row in change.before.rows}
    added = set(change.added)
    rows = [old.get(row.id, row) for row in table.rows if row.id not in added]
    removed = sorted({*table.removed, *change.before.removed})
    return Table(tuple(rows), tuple(removed), change.before.summed)
