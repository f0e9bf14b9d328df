"""Random sequences of commands, appends, deletions, edits and kills, on stages that only hash.

Whatever happens, a step counts as finished only if its files are what its inputs give today, the
last model is never lost, and neither is an edit.
"""

import argparse
import random
from contextlib import suppress
from pathlib import Path

import pytest

from collection.start import hold, look_at
from folders import append, predict
from methods.kit import KIT
from support import ledger, options, sources, storage, workdir
from support.errors import Refusal

WRITES = {1: ["labels.npy", "images.npy"], 2: ["clean.npy", "expert.pt"], 3: ["memory.pt"]}
WRITES[4] = ["model.pt"]
READS = {2: ["labels.npy"], 3: ["labels.npy", "clean.npy", "expert.pt", "^memory.pt"]}
READS[4] = ["labels.npy", "clean.npy", "^memory.pt", "^model.pt"]  # ^ is the task before
ACTIONS = ["all"] * 5 + ["stage", "stage", "task", "setting", "edit", "delete", "append"]
SETTING = {2: "expert_epochs", 3: "memory", 4: "epochs"}


class Killed(BaseException):
    pass


def names_read(method, stage, task):
    names = READS[stage] + ["^expert.pt"] * (method == "plus" and stage == 2)
    earlier = [f"task{task - 1}/{name[1:]}" for name in names if name[0] == "^" and task > 1]
    return [f"task{task}/{name}" for name in names if name[0] != "^"] + earlier


def put(run, stage, task, content):
    for name in WRITES[stage]:
        with storage.atomic(run.draft(f"task{task}/{name}")) as file:
            file.write(content)


class World:
    def __init__(self, work, rng, method):
        self.work, self.rng, self.method, self.edits = work, rng, method, set()
        self.made = {}  # each content that a stage wrote: its settings and the files that it read
        info = {
            "program": "dscnl",
            "format": ledger.FORMAT,
            "device": None,
            "chosen": {},
            "class_names": [],
        }
        info |= {"steps": {}, "written": {}, "last_seen": {}, "tasks": [[0], [1], [2]]}
        settings = options.complete(KIT.methods, "small", {"method": method})
        info["settings"] = dict.fromkeys(options.SETTINGS) | settings
        run = workdir.Run(argparse.Namespace(work=work), info | {"channels": 3, "white": 0}, KIT)
        for task in run.tasks:
            put(run, 1, task, b"given")
        run.commit([(1, task) for task in run.tasks])

    @property
    def tasks(self):
        return look_at(self.work).tasks

    def append(self):
        with hold(self.work) as run:
            task = run.tasks[-1] + 1
            append.check_ready(run, task)
            run.info["tasks"].append([task - 1])
            put(run, 1, task, b"given")
            run.commit([(1, task)])
        for stage in 2, 3, 4:
            self.stage(stage, run_all=True, append=True)

    def stage(self, stage, append=False, **more):
        with hold(self.work, device="cpu", append=append, **more) as run:
            for task in run.todo(stage):
                names = names_read(self.method, stage, task)
                read = {name: (self.work / name).read_bytes() for name in names}
                used = {SETTING[s]: run.settings[SETTING[s]] for s in range(2, stage + 1)}
                content = storage.digest(
                    repr([read, used, self.rng.randrange(2)]).encode()
                ).encode()
                self.made[content] = used, read  # as on a GPU, the same inputs may give other bytes
                put(run, stage, task, content)

    def act(self):
        rng, stage, task = self.rng, self.rng.choice([2, 3, 4]), self.rng.choice(self.tasks)
        action = rng.choice(ACTIONS)
        if action == "append":
            self.append()
        elif action == "all":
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
            typed = {SETTING[stage]: rng.choice([8, 9])}
            more = {"task": {"task": task}, "setting": {"typed": typed}}
            self.stage(stage, **more.get(action, {}))

    def check(self, had_model):
        """had_model is the last task that was ever learnt, or 0. Gives the same for next time."""
        contents = {path: path.read_bytes() for path in self.work.glob("task*/*")}
        assert self.edits <= set(contents.values())
        with hold(self.work) as run:
            for stage, task in (step for step in run.finished() if step[0] > 1):
                own = {contents.get(run.path(task, name)) for name in WRITES[stage]} - self.edits
                assert len(own) <= 1, "the files of one step are from two"
                for used, read in (self.made[content] for content in own):
                    assert used.items() <= run.settings.items()
                    assert all(contents.get(self.work / n, was) == was for n, was in read.items())
            if had_model:
                found = predict.last_model(run)[0]["path"]
                assert found in [run.path(task, "model.pt") for task in run.tasks[had_model - 1 :]]
            return run.tasks[-1] if run.last_learnt() == run.tasks[-1] else had_model


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_nothing_is_stale_or_lost(tmp_path, monkeypatch, seed, method):
    rng, fuse, replace = random.Random(seed), [0], Path.replace

    def mortal_replace(source, target):
        fuse[0] -= 1
        if fuse[0] == 0:
            raise Killed
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", mortal_replace)
    monkeypatch.setattr(storage.os, "fsync", lambda _: None)
    monkeypatch.setattr(sources, "checksum", lambda *_: "the same")
    monkeypatch.setattr(workdir.Run, "load", lambda run, *name: {"path": run.path(*name)})
    world, had_model = World(tmp_path, rng, method), 0
    for step in range(30):
        fuse[0] = rng.randrange(1, 12) if step > 2 and rng.random() < 0.3 else 0
        with suppress(Refusal, Killed):
            world.act()
        had_model = world.check(had_model)

    fuse[0] = 0
    if all(
        (tmp_path / f"task{task}" / name).exists() for task in world.tasks for name in WRITES[1]
    ):
        for stage in 2, 3, 4:
            world.stage(stage, run_all=True)
        assert world.check(0) == world.tasks[-1], "run_all.sh must finish whatever can be finished"
