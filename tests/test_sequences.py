"""Random sequences of commands, deletions, edits and kills, on stages that only hash their inputs.

Whatever happens, a step counts as finished only if its files are what its inputs give today, the
last model is never lost, and neither is an edit.
"""

import argparse
import random
from contextlib import suppress
from pathlib import Path

import pytest

from collection.start import hold
from folders import predict
from support import ledger, options, storage, workdir
from support.errors import Refusal

TASKS = [1, 2, 3]
WRITES = {1: ["labels.npy", "images.npy"], 2: ["clean.npy", "expert.pt"], 3: ["memory.pt"]}
WRITES[4] = ["model.pt"]
READS = {2: ["labels.npy"], 3: ["labels.npy", "clean.npy", "expert.pt", "^memory.pt"]}
READS[4] = ["labels.npy", "clean.npy", "^memory.pt", "^model.pt"]  # ^ is the task before
SETTING = {2: "expert_epochs", 3: "memory", 4: "epochs"}


class Killed(BaseException):
    pass


def arguments(work, **more):
    plain = {"device": "cpu", "task": None, "run_all": False, "append": False}
    return argparse.Namespace(work=work, **plain | more)


def names_read(stage, task):
    return [
        f"task{task - (n[0] == '^')}/{n.lstrip('^')}" for n in READS[stage] if task > (n[0] == "^")
    ]


def put(run, stage, task, content):
    for name in WRITES[stage]:
        with storage.atomic(run.draft(f"task{task}/{name}")) as file:
            file.write(content)


class World:
    def __init__(self, work, rng):
        self.work, self.rng, self.edits = work, rng, set()
        self.made = {}  # each content that a stage wrote: its settings and the files that it read
        info = {
            "program": "dscnl",
            "format": ledger.FORMAT,
            "device": None,
            "chosen": {},
            "class_names": [],
        }
        info |= {"steps": {}, "written": {}, "last_seen": {}, "tasks": [[0], [1], [2]]}
        info["settings"] = dict.fromkeys(options.SETTINGS) | options.complete("small", {})
        run = workdir.Run(arguments(work), info | {"channels": 3, "white": 0})
        for task in TASKS:
            put(run, 1, task, b"given")
        run.commit([(1, task) for task in TASKS])

    def stage(self, stage, **more):
        with hold(arguments(self.work, **more)) as run:
            for task in run.todo(stage):
                read = {name: (self.work / name).read_bytes() for name in names_read(stage, task)}
                used = {SETTING[s]: run.settings[SETTING[s]] for s in range(2, stage + 1)}
                content = storage.digest(
                    repr([read, used, self.rng.randrange(2)]).encode()
                ).encode()
                self.made[content] = used, read  # as on a GPU, the same inputs may give other bytes
                put(run, stage, task, content)

    def act(self):
        rng, stage, task = self.rng, self.rng.choice([2, 3, 4]), self.rng.choice(TASKS)
        action = rng.choice(["all"] * 5 + ["stage", "stage", "task", "setting", "edit", "delete"])
        if action == "all":
            for each in 2, 3, 4:
                self.stage(each, run_all=True)
        elif action in ("edit", "delete"):
            name = rng.choice(["labels.npy", "clean.npy", "memory.pt", "images.npy"])
            path = self.work / f"task{task}" / name
            if path.exists() and (action == "delete" or name != "images.npy"):
                self.edits.discard(path.read_bytes())
                path.unlink()
                if action == "edit":
                    path.write_bytes(edit := b"edit %d" % rng.getrandbits(32))
                    self.edits.add(edit)
        else:
            more = {"task": {"task": task}, "setting": {SETTING[stage]: rng.choice([8, 9])}}
            self.stage(stage, **more.get(action, {}))

    def check(self, had_model):
        contents = {path: path.read_bytes() for path in self.work.glob("task*/*")}
        assert self.edits <= set(contents.values())
        with hold(arguments(self.work)) as run:
            for stage, task in (step for step in run.finished() if step[0] > 1):
                own = {contents.get(run.path(task, name)) for name in WRITES[stage]} - self.edits
                assert len(own) <= 1, "the files of one step are from two"
                for used, read in (self.made[content] for content in own):
                    assert used.items() <= run.settings.items()
                    assert all(contents.get(self.work / n, was) == was for n, was in read.items())
            if had_model:
                assert predict.last_model(run)[0]["path"] == run.path(TASKS[-1], "model.pt")
            return run.last_learnt() == TASKS[-1]


@pytest.mark.parametrize("seed", range(25))
def test_nothing_is_stale_or_lost(tmp_path, monkeypatch, seed):
    rng, fuse, replace = random.Random(seed), [0], Path.replace

    def mortal_replace(source, target):
        fuse[0] -= 1
        if fuse[0] == 0:
            raise Killed
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", mortal_replace)
    monkeypatch.setattr(storage.os, "fsync", lambda _: None)
    monkeypatch.setattr(ledger, "code", lambda *_: "the same")
    monkeypatch.setattr(workdir.Run, "load", lambda run, *name: {"path": run.path(*name)})
    world, had_model = World(tmp_path, rng), False
    for step in range(30):
        fuse[0] = rng.randrange(1, 12) if step > 2 and rng.random() < 0.3 else 0
        with suppress(Refusal, Killed):
            world.act()
        had_model |= world.check(had_model)

    fuse[0] = 0
    if all((tmp_path / f"task{task}" / name).exists() for task in TASKS for name in WRITES[1]):
        for stage in 2, 3, 4:
            world.stage(stage, run_all=True)
        assert world.check(had_model), "run_all.sh must finish whatever can be finished"
