"""The pure merge, against a simple model of a lab: its disk, its lists, and what people said."""

import copy
import random
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from collection import table
from collection.merge import Source, merge
from folders.files import Entry, Issued


@dataclass
class Truth:
    """What the lab expects of one image."""

    label: str
    had: set
    path: str
    verdict: bool | None = None


class Lab:
    """Each action changes the disk or a list, appends it, and notes what should come of that."""

    def __init__(self, rng):
        self.rng, self.serial = rng, 0
        self.disk = {}  # path: (checksum, its class folder)
        self.truth = {}  # by checksum and copy
        self.removed, self.lists, self.tables = set(), [], []
        self.table, self.change, self.earlier = table.Table(), None, None
        for name in ["a", "b", "c"] * 12:
            self.add(name)
        self.append_folder()

    def fresh(self):
        self.serial += 1
        return self.serial

    def add(self, name, path=None):
        checksum, path = f"{self.rng.getrandbits(48):012x}", path or f"/{self.fresh()}"
        self.disk[path] = checksum, name
        self.truth[f"i{checksum}"] = Truth(name, {name}, path)

    def classes(self):
        return sorted({own.label for own in self.truth.values()})

    def append(self, name, entries):
        places = {(path, checksum) for path, (checksum, _) in self.disk.items()}
        vacated = {row.id for row in self.table.rows if (row.path, row.checksum) not in places}
        rejected = {row.id for row in self.table.rows if row.verdict is False}
        before, source = self.table, Source(name, entries, vacated)
        self.table, report = merge(before, source, rejected)
        if self.table != before:
            self.change = table.difference(name, before, self.table)
        return report

    def append_folder(self):
        files = self.disk.items()
        entries = [Entry(Path(path), name, None, checksum=own) for path, (own, name) in files]
        return self.append("folder", entries)

    def on_disk(self):
        """An image whose file is still there."""
        keys = [k for k, own in self.truth.items() if self.disk.get(own.path, " ")[0] == k[1:13]]
        return self.rng.choice(sorted(keys))

    def new_class_for(self, key):
        """A class that the image and its copies have never had, if there is one."""
        had = {name for k, own in self.truth.items() if k[:13] == key[:13] for name in own.had}
        return self.rng.choice([n for n in self.classes() if n not in had] or [None])

    # ---- Actions ----

    def new_images(self):
        for _ in range(self.rng.randint(1, 3)):
            self.add(self.rng.choice(self.classes()))
        self.append_folder()

    def refill_a_path(self):
        self.add(self.rng.choice(self.classes()), self.truth[self.on_disk()].path)
        self.append_folder()

    def rename_a_file(self):
        own = self.truth[self.on_disk()]
        self.disk[new := f"/{self.fresh()}"] = self.disk.pop(own.path)
        own.path = new
        self.append_folder()

    def move_to_another_class(self):
        own = self.truth[key := self.on_disk()]
        if name := self.new_class_for(key):
            self.disk[new := f"/{self.fresh()}"] = self.disk.pop(own.path)[0], name
            own.path, own.label, own.verdict = new, name, True
            own.had.add(name)
            self.append_folder()

    def copy_to_another_class(self):
        key = self.on_disk()
        if (name := self.new_class_for(key)) and f"{key[:13]}-1" not in self.truth:
            self.disk[path := f"/{self.fresh()}"] = key[1:13], name
            self.truth[f"{key[:13]}-1"] = Truth(name, {name}, path)
            self.append_folder()

    def issue_a_list(self):
        entries = []
        for row in self.table.rows:
            kept = (
                "yes" if row.verdict or (row.verdict is None and self.rng.random() < 0.8) else "no"
            )
            issued = Issued(row.id, row.label, kept, row.verdict is not None)
            entries.append(Entry(Path(row.path), row.label, None, "", kept, True, issued))
        self.lists.append(entries)
        return copy.deepcopy(entries)

    def edit_a_list(self):
        """A copy of any list, however old. Only its one edited row may count."""
        self.issue_a_list()
        entries = copy.deepcopy(self.rng.choice(self.lists))
        entry = self.rng.choice(entries)
        own = self.truth.get(entry.issued.id)
        if not own or entry.name not in self.classes():
            return
        kind = self.rng.choice(["label", "kept", "remove"])
        if kind == "label":
            entry.name = self.rng.choice([name for name in self.classes() if name != entry.name])
            own.label, own.verdict = entry.name, True
        elif kind == "kept":
            entry.kept = {"yes": "no", "no": "yes"}[entry.kept]
            own.verdict = entry.kept == "yes"
            own.label = entry.name if own.verdict else own.label
        else:
            entry.kept = "remove"
            self.removed.add(entry.issued.id[:13])
            self.truth = {k: own for k, own in self.truth.items() if k[:13] not in self.removed}
        own.had.add(own.label)
        self.tables.append((f"copy {self.fresh()}", entries))
        self.append(*self.tables[-1])

    def correct_by_a_plain_table(self):
        own = self.truth[key := self.on_disk()]
        if name := self.new_class_for(key):
            own.label, own.verdict = name, True
            own.had.add(name)
            entry = Entry(Path(own.path), name, None, checksum=key[1:13])
            self.append(f"table {self.fresh()}", [entry])

    def rename_a_class(self):
        """By its folder, where every folder has its class's name. Or else by a list."""
        old, new = self.rng.choice(self.classes()), f"class {self.fresh()}"
        if len(self.classes()) > 2 and self.rng.random() < 0.2:
            new = self.rng.choice([name for name in self.classes() if name != old])
        entries = self.issue_a_list()
        for own in self.truth.values():
            own.label = new if own.label == old else own.label
            own.had |= {new} if old in own.had else set()
        named = {name for _, name in self.disk.values()}
        if new.startswith("class") and named <= {old, *self.classes()} and old in named:
            for path, (checksum, name) in self.disk.items():
                self.disk[path] = checksum, new if name == old else name
            self.append_folder()
        else:
            entries = [replace(e, name=new) if e.name == old else e for e in entries]
            self.append(f"copy {self.fresh()}", entries)

    def repeat_something(self):
        """An untouched list, a list that was appended before, or the folder, says nothing."""
        before = self.table
        if self.lists:
            self.append(f"copy {self.fresh()}", self.rng.choice(self.lists))
        if self.tables:
            self.append(*self.rng.choice(self.tables))
        assert self.append_folder().changes == [] and self.table == before

    def undo(self):
        self.table = table.undo(self.table, self.change)
        self.disk, self.truth, count = self.earlier
        self.truth = {k: own for k, own in self.truth.items() if k[:13] not in self.removed}
        del self.tables[count:]
        self.change = None

    def step(self):
        actions = "new_images refill_a_path rename_a_file move_to_another_class edit_a_list "
        actions += "copy_to_another_class correct_by_a_plain_table rename_a_class edit_a_list "
        actions += "repeat_something" + " undo" * bool(self.change and self.earlier)
        action = self.rng.choice(actions.split())
        before, state = self.table, (dict(self.disk), copy.deepcopy(self.truth), len(self.tables))
        getattr(self, action)()
        if self.table != before:
            self.earlier = state
        return action


@pytest.mark.parametrize("hundred", range(3))
def test_random_sequences_leave_just_what_people_said(hundred):
    played = Counter()
    for seed in range(100 * hundred, 100 * hundred + 100):
        lab, actions, sides = Lab(random.Random(seed)), [], {}
        for _ in range(12):
            actions.append(lab.step())
            rows = {row.id: (row.label, row.verdict, row.path) for row in lab.table.rows}
            truth = {key: (own.label, own.verdict, own.path) for key, own in lab.truth.items()}
            assert rows == truth and len(rows) == len(lab.table.rows), (seed, actions)
            assert all(sides.setdefault(r.checksum, r.split) == r.split for r in lab.table.rows)
            assert not any(f"'{key}" in repr(lab.change) for key in lab.removed)
        played.update(actions)
    assert len(played) == 10 and min(played.values()) > 40
