"""Which of a run's files are current. A step is one stage's work on one task.

- A step's files are drafted apart, and replace the old ones only when all are whole.
- run.json records the settings that a step used and the checksums of what it read. If one of them
  changes, the step and all that is built on it are out of date. Their files stay until replaced.
- A file that was edited by hand is set aside before it is replaced.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support import options, storage
from support.errors import Refusal
from support.method import Method, Methods
from support.sources import release

# What our stages write in a task's folder. A step is finished while the first is there. Any other
# file that a step saves is noted in its record.
OUTPUTS = {
    1: "labels.npy images.npy true_labels.npy val_images.npy val_labels.npy test_images.npy "
    "test_labels.npy paths.json val_paths.json test_paths.json decoys.npy "
    "val_features.npy test_features.npy",
    2: "clean.npy expert.pt beliefs.npy confidence.npy history.npy filter.json suspects.csv "
    "features.pt",
    3: "memory.pt uncertainty.npy",
    4: "model.pt carried.pt",
}
BUILT_ON = "labels.npy clean.npy expert.pt beliefs.npy memory.pt model.pt carried.pt features.pt"
BULK = ("images.npy", "features.npy")  # too large to read at every command, and never edited
REPORTS = "results.json results_val.json confidence.png suspects.png memory.png accuracy.png "
REPORTS += "confusion.png accuracy_val.png confusion_val.png task*/predictions.npy"
PREVIOUS = "previous.pt"  # the model that --predict uses while an --overwrite is unfinished
PREFIXES = {"train": "", "val": "val_", "test": "test_"}  # of each split's files
FORMAT = 4  # of a working directory

Step = tuple[int, int]  # a stage and a task


def stamp(stage: int, task: int) -> str:
    return f"stage{stage} task{task}"


def outputs(stage: int, task: int) -> list[str]:
    return [f"task{task}/{name}" for name in OUTPUTS[stage].split()]


class Ledger:
    """A run's steps, and the record of them in info, which is run.json. Tasks count from 1."""

    def __init__(self, work: Path, info: dict[str, Any], methods: Methods) -> None:
        self.work = work
        self.info = info
        self.methods = methods
        self.drafts = work / ".drafts"

    @property
    def settings(self) -> dict[str, Any]:
        declared = {name: setting.default for name, setting in self.method.settings.items()}
        return declared | dict(self.info["settings"])  # a row may have gained one since

    @property
    def method(self) -> Method:
        if (name := self.info["settings"]["method"]) not in self.methods:
            raise Refusal(
                f"{self.work} is a run of {name}: put its row back in methods/__init__.py"
            )
        return self.methods[name]

    @property
    def tasks(self) -> range:
        return range(1, len(self.info["tasks"]) + 1)

    def classes(self, task: int) -> list[int]:
        return list(self.info["tasks"][task - 1])

    def seen(self, task: int) -> list[int]:
        return [label for classes in self.info["tasks"][:task] for label in classes]

    # ---- What depends on what ----

    def steps(self) -> list[Step]:
        """Each comes after its sources."""
        tasks = self.tasks[-1:] if self.method.at_once else self.tasks
        later = [(stage, task) for stage in self.method.stages for task in tasks]
        return [(1, task) for task in self.tasks] + later

    def sources(self, stage: int, task: int) -> list[Step]:
        """The task's earlier stages, and what the task before hands on: its memory and model."""
        if self.method.at_once and stage > 1:
            return self.steps()[:-1]
        stages = [1, *self.method.stages]
        own = [(earlier, task) for earlier in stages if earlier < stage]
        # A method with no memory hands on what its stage 02 keeps.
        first = 2 if 3 not in stages or (self.method.warm and stage == 2) else 3
        return own + [(kept, task - 1) for kept in stages if first <= kept <= stage and task > 1]

    def exists(self, stage: int, task: int) -> bool:
        return (self.work / outputs(stage, task)[0]).exists()

    def stands_in(self, source: Step, task: int) -> bool:
        """Whether an earlier task's model can serve in place of its deleted stage 02."""
        return source == (2, task - 1) and self.exists(4, task - 1)

    def checksum(self, name: str) -> str | None:
        """A file that is gone is as it last was: people delete a finished task's files."""
        path = self.work / name
        return storage.md5(path) if path.exists() else self.info["last_seen"].get(name)

    def inputs(self, stage: int, task: int) -> dict[str, Any]:
        names = [name for source in self.sources(stage, task) for name in outputs(*source)]
        if self.method.warm and stage == 2:  # an edit of one task's mask leaves the next task's be
            names = [*outputs(1, task), f"task{task - 1}/expert.pt"]
        read = {n: self.checksum(n) for n in names if n.partition("/")[2] in BUILT_ON.split()}
        for source in self.sources(stage, task):
            read |= {name: self.checksum(name) for name in self.extras(*source)}
        owners = options.owners(self.methods)
        used = {n: value for n, value in self.settings.items() if 1 < owners.get(n, 0) <= stage}
        return {name: checksum for name, checksum in read.items() if checksum} | used

    def extras(self, stage: int, task: int) -> list[str]:
        """The files that a step saved besides the usual ones."""
        return list(self.record(stage, task).get("extras", []))

    def record(self, stage: int, task: int) -> dict[str, Any]:
        return dict(self.info["steps"].get(stamp(stage, task), {}))

    def valid(self) -> set[Step]:
        """The steps that were seen through and are not out of date. Their files may be gone."""
        valid = set[Step]()
        for step in self.steps():
            read = self.record(*step).get("inputs")
            if read is not None and valid.issuperset(self.sources(*step)):
                now = self.inputs(*step)
                if all(now.get(name) == value for name, value in read.items()):
                    valid.add(step)
        return valid

    def finished(self) -> set[Step]:
        return {step for step in self.valid() if self.exists(*step)}

    def last_learnt(self) -> int:
        """The last task with a current model, or 0."""
        return max((task for stage, task in self.finished() if stage == 4), default=0)

    def sealed(self) -> dict[Step, str]:
        """The steps that must not be redone, each with the deleted file that is the reason.

        Either the step needs that file, or something built on the step does.
        """
        lacks: dict[Step, str] = {}
        for stage, task in self.steps():
            sources = [s for s in self.sources(stage, task) if not self.stands_in(s, task)]
            gone = [lacks[s] for s in sources if s in lacks and not self.exists(*s)]
            needed = [f"task{task}/{name}" for name in ["images.npy", "labels.npy"]]
            if gone := gone + [name for name in needed if not (self.work / name).exists()]:
                lacks[stage, task] = gone[0]
        # From the last step back, what exists and cannot be made again holds its sources fast.
        held = {
            step: name for step, name in lacks.items() if self.exists(*step) and self.record(*step)
        }
        for step in reversed(self.steps()):
            if step in held:
                held = dict.fromkeys(self.sources(*step), held[step]) | held
        return held | lacks

    # ---- Writing ----

    def draft(self, name: str) -> Path:
        return self.drafts / name

    def drafted(self) -> list[str]:
        paths = (path for path in self.drafts.rglob("[!.]*") if path.is_file())
        return sorted(str(path.relative_to(self.drafts)) for path in paths)

    @contextmanager
    def without_stray_drafts(self) -> Iterator[None]:
        shutil.rmtree(self.drafts, ignore_errors=True)  # a kill may have left some
        try:
            yield
        finally:
            shutil.rmtree(self.drafts, ignore_errors=True)

    def save_info(self) -> None:
        for key in "steps", "written", "last_seen":  # the same file by any route
            self.info[key] = dict(sorted(self.info[key].items()))
        storage.save(self.work / "run.json", self.info)

    def remove_reports(self) -> None:
        for pattern in REPORTS.split():
            for path in self.work.glob(pattern):
                path.unlink()

    def set_aside(self, name: str) -> None:
        """Keep a copy of a file that is about to go, unless it is just as a stage wrote it."""
        if not name.endswith(BULK):
            new = storage.md5(self.draft(name)) if self.draft(name).exists() else None
            storage.keep_if_edited(self.work / name, self.info["written"].get(name), new)

    def give_up(self) -> list[Path]:
        """All the run's own files, for a collection to replace. Edited ones are set aside."""
        names = [name for task in self.tasks for stage in OUTPUTS for name in outputs(stage, task)]
        names += ["pretrained.pt", *(name for step in self.steps() for name in self.extras(*step))]
        for name in names:
            self.set_aside(name)
        reports = [path for pattern in REPORTS.split() for path in self.work.glob(pattern)]
        return [self.work / name for name in [*names, PREVIOUS]] + reports

    def publish(self, names: list[str]) -> None:
        """Put each draft in its place. Where there is none, the old file goes."""
        for name in names:
            path, draft = self.work / name, self.draft(name)
            if draft.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
                if not name.endswith(BULK):
                    self.info["written"][name] = self.info["last_seen"][name] = storage.md5(path)
            else:
                path.unlink(missing_ok=True)
                self.info["written"].pop(name, None)
                self.info["last_seen"].pop(name, None)

    def commit(self, steps: list[Step], *more: str, **how: str) -> None:
        """Replace these steps' files, and any more that are named, with their drafts.

        The keywords go into each step's record.
        """
        names = [*(name for step in steps for name in outputs(*step)), *more]
        extras = [name for name in self.drafted() if name not in names]
        earlier_extras = [name for step in steps for name in self.extras(*step)]
        names += dict.fromkeys(extras + earlier_extras)  # each once
        for name in names:
            self.set_aside(name)
        self.remove_reports()
        for step in steps:  # a kill from here on leaves them out of date, not half new
            self.info["steps"][stamp(*step)] = self.record(*step) | {"inputs": None}
        self.save_info()
        self.publish(names)
        for stage, task in (step for step in steps if self.exists(*step)):
            inputs = self.inputs(stage, task)
            self.info["last_seen"] |= {name: inputs[name] for name in inputs if "/" in name}
            record = {"inputs": inputs, "dscnl": release()} | how
            if own := [name for name in extras if name.startswith(f"task{task}/")]:
                record["extras"] = own
            self.info["steps"][stamp(stage, task)] = record
        self.save_info()
