"""The working directory: run.json, each task's files, and which work is still current.

Three rules keep a run out of a wrong state:

- A file appears under its name only when it is whole. A task is finished with a stage when the
  file that the stage writes last exists.
- A stage first removes its own outputs and those that depend on them.
- run.json holds checksums of what each stage read, so an edit by hand outdates what followed.
"""

import argparse
import ctypes
import io
import os
import platform
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import options
from common import Recipe, ResNet18
from storage import Refusal, load, lock, md5, partial_name, save

FORMAT = 1
INSTALLED = "DSCNL_INSTALLED" in os.environ  # run through the dscnl command
CHUNK = 512  # images read or written at a time

# What each stage writes in a task's folder. The first name is the one written last.
OUTPUTS = {
    1: "labels.npy images.npy true_labels.npy val_images.npy val_labels.npy test_images.npy "
    "test_labels.npy paths.json decoys.npy",
    2: "clean.npy confidence.npy history.npy expert.pt filter.json beliefs.npy suspects.csv",
    3: "memory.pt uncertainty.npy",
    4: "model.pt carried.pt",
    5: "predictions.npy",
}
# The (stage, tasks back) whose outputs a stage builds on.
NEEDS = {1: [], 2: [(1, 0)], 3: [(2, 0), (3, 1)], 4: [(2, 0), (3, 0), (3, 1), (4, 1)]}
# A stand-in, in experiments/, counts as stage 04 and skips the stages that it replaces.
STAND_INS = dict.fromkeys(options.BASELINES, "baselines") | {"frozen": "frozen"}
STAND_IN_NEEDS = {
    "baselines": {1: [], 4: [(1, 0), (4, 1)]},
    "frozen": {1: [], 2: [(1, 0)], 4: [(2, 0), (4, 1)]},
}
RESULTS = {"test": "results.json", "val": "results_val.json"}
FIGURES = ["confidence.png", "suspects.png", "memory.png", "accuracy.png", "confusion.png"]

Step = tuple[int, int]  # a stage and a task


def last_learnt(finished: set[Step]) -> int:
    """The last task with a current model, or 0."""
    return max((task for stage, task in finished if stage == 4), default=0)


def stamp(stage: int, task: int) -> str:
    return f"stage{stage} task{task}"


def pick_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Refusal(f"PyTorch finds no CUDA device {name!r} here: use --device cpu")
    return device


def read_run(work: Path, advice: str = "stage 01 makes one") -> dict[str, Any]:
    info = load(work / "run.json") if (work / "run.json").exists() else None
    if not isinstance(info, dict) or info.get("program") != "dscnl":
        raise Refusal(f"{work} is not a dscnl working directory: {advice}")
    if info["format"] > FORMAT:
        raise Refusal(f"{work} was written by a later release: upgrade dscnl")
    return info


@contextmanager
def claim(work: Path) -> Iterator[dict[str, Any] | None]:
    """Make and lock a directory for stage 01. Gives the run.json that it holds, if any."""
    try:
        work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make {work} ({error.strerror}): choose another --work") from error
    if any(not path.name.startswith(".") for path in work.iterdir()):
        read_run(work, advice="it is not empty, so choose another --work")
    with lock(work):
        yield read_run(work) if (work / "run.json").exists() else None


class Run:
    """An open, locked working directory. Tasks count from 1."""

    def __init__(self, args: argparse.Namespace, info: dict[str, Any]) -> None:
        self.args, self.info = args, info
        self.work: Path = args.work
        self.settings: dict[str, Any] = info["settings"]
        self.stand_in = STAND_INS.get(self.settings["method"], "")
        self.needs = STAND_IN_NEEDS.get(self.stand_in, NEEDS)
        self.device = pick_device(args.device or info["device"])

    @property
    def tasks(self) -> range:
        return range(1, len(self.info["tasks"]) + 1)

    # ---- Files ----

    def path(self, task: int, name: str) -> Path:
        return self.work / f"task{task}" / name

    def has(self, task: int, *names: str) -> bool:
        return all(self.path(task, name).exists() for name in names)

    def load(self, task: int, name: str) -> Any:
        return load(self.path(task, name))

    def save(self, task: int, name: str, value: Any) -> None:
        save(self.path(task, name), value)

    def images(self, task: int, name: str = "images.npy", extra: Tensor | None = None) -> Tensor:
        """A task's uint8 images on the device, followed by any extra ones, in a single copy."""
        path = self.path(task, name)
        try:
            count, *shape = np.load(path, mmap_mode="r").shape
        except (OSError, ValueError, EOFError) as error:
            raise Refusal(f"{path} is missing or damaged: restore it, or run stage 01") from error
        room = count + (0 if extra is None else len(extra))
        images = torch.empty(room, *shape, dtype=torch.uint8, device=self.device)
        for start in range(0, count, CHUNK):
            # Mapped anew each time, so that the pages already copied are let go.
            chunk = np.load(path, mmap_mode="c")[start : start + CHUNK]
            images[start : start + len(chunk)] = torch.from_numpy(chunk)
        if extra is not None:
            images[count:] = extra
        return images

    def labels(self, task: int) -> Tensor:
        """labels.npy, checked, because people correct it."""
        labels: Tensor = self.load(task, "labels.npy")
        if labels.ndim != 1 or set(labels.tolist()) != set(self.classes(task)):
            path = self.path(task, "labels.npy")
            raise Refusal(f"{path} must hold one label an image, using just {self.classes(task)}")
        return labels.long()

    def clean(self, task: int) -> Tensor:
        """clean.npy, checked, because people edit it."""
        clean: Tensor = self.load(task, "clean.npy")
        labels, path = self.labels(task), self.path(task, "clean.npy")
        if clean.shape != labels.shape or not (clean == clean.bool()).all():
            raise Refusal(f"{path} must hold {len(labels)} True or False values, one an image")
        if len(labels[clean.bool()].unique()) < len(labels.unique()):
            raise Refusal(f"{path} leaves a class empty: keep at least one image of each")
        return clean.bool()

    def classes(self, task: int) -> list[int]:
        return list(self.info["tasks"][task - 1])

    def seen(self, task: int) -> list[int]:
        return [label for classes in self.info["tasks"][:task] for label in classes]

    def recipe(self, prefix: str = "") -> Recipe:
        """The main model's recipe or, with the prefix "expert_", the expert's."""
        names = [f"{prefix}epochs", f"{prefix}lr", f"{prefix}batch_size", "any_orientation"]
        fine_tune = bool(self.settings["pretrained"])
        return replace(Recipe(*(self.settings[name] for name in names)), fine_tune=fine_tune)

    def network(self, outputs: int, levels: int = 1) -> ResNet18:
        """A fresh network of the run's kind, on its device."""
        model = ResNet18(outputs, self.info["channels"], self.settings["slim"], levels)
        if self.settings["pretrained"]:
            model.body.load_state_dict(load(self.work / "pretrained.pt"))
        return model.to(self.device)

    # ---- What is current ----

    def steps(self) -> list[Step]:
        if self.settings["method"] == "joint":  # one model, from every task's images
            return [*((1, task) for task in self.tasks), (4, self.tasks[-1])]
        return [(stage, task) for stage in self.needs for task in self.tasks]

    def sources(self, stage: int, task: int) -> list[Step]:
        if self.settings["method"] == "joint" and stage == 4:
            return self.steps()[:-1]
        return [(source, task - back) for source, back in self.needs[stage] if task > back]

    def marker(self, stage: int, task: int) -> Path:
        return self.path(task, OUTPUTS[stage].split()[0])

    def checksums(self, stage: int, task: int) -> dict[str, str]:
        paths = [self.marker(*source) for source in self.sources(stage, task)]
        return {f"{path.parent.name}/{path.name}": md5(path) for path in paths if path.exists()}

    def finished(self) -> set[Step]:
        """The steps whose outputs exist, and whose inputs have not changed since."""
        steps, stale = self.steps(), set[Step]()
        for step in steps:
            read = self.info["read"].get(stamp(*step), {})
            # An input that is gone has not changed: people delete a finished task's files.
            changed = any(read.get(name, now) != now for name, now in self.checksums(*step).items())
            if changed or stale.intersection(self.sources(*step)):
                stale.add(step)
        return {step for step in steps if step not in stale and self.marker(*step).exists()}

    def remove(self, steps: set[Step]) -> None:
        """Delete the reports, then the outputs of these steps, dependants first."""
        paths = [self.work / name for name in [*RESULTS.values(), *FIGURES]]
        for stage, task in sorted(steps | {(5, task) for task in self.tasks}, reverse=True):
            paths += [self.path(task, name) for name in OUTPUTS[stage].split()]
            self.info["read"].pop(stamp(stage, task), None)
        for path in paths:
            path.unlink(missing_ok=True)
            partial_name(path).unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete every stage's outputs. Any file that the user put here stays."""
        tasks = [*self.tasks, len(self.tasks) + 1]  # an --append may have broken off
        self.remove({(stage, task) for stage in OUTPUTS for task in tasks})
        (self.work / "pretrained.pt").unlink(missing_ok=True)
        for task in tasks:
            with suppress(OSError):
                self.path(task, "").rmdir()

    def dependants(self, stage: int, tasks: list[int]) -> set[Step]:
        steps = {(stage, task) for task in tasks}
        for step in self.steps():
            if steps.intersection(self.sources(*step)):
                steps.add(step)
        return steps

    def command(self, stage: int) -> str:
        """What to type to run a stage on this directory, in the way that this one was run."""
        if stage == 4 and self.stand_in:
            words = ["dscnl"] if INSTALLED else ["python", "-m"]
            words.append(f"experiments.{self.stand_in}")
        elif INSTALLED:
            words = ["dscnl", f"{stage:02}"]
        else:
            words = ["python", os.path.relpath(Path(__file__).with_name(options.STAGES[stage]))]
        return shlex.join([*words, str(self.work)])

    def change_settings(self, stage: int) -> bool:
        """Take the settings typed after a stage's name. True if any is new."""
        changes = {k: v for k, v in options.given(self.args).items() if v != self.settings[k]}
        if "method" in changes and (self.stand_in or changes["method"] in STAND_INS):
            raise Refusal(f"--method {changes['method']} needs a run of its own: use run_all.sh")
        for name in changes:
            owner, flag = options.SETTINGS[name]["stages"][0], options.flag(name)
            if owner != stage:
                raise Refusal(f"{flag} changes stage {owner:02}: give it to {self.command(owner)}")
            if self.args.task:
                raise Refusal(f"a new {flag} applies to every task: leave out --task")
        self.info["chosen"] |= changes
        if "method" in changes:
            self.settings |= options.complete(self.settings["preset"], self.info["chosen"])
        self.settings |= changes
        check_settings(self.settings, len(self.info["class_names"]))
        return bool(changes)

    def check_inputs(self, stage: int, tasks: list[int], finished: set[Step]) -> None:
        """Refuse, before anything is removed, work that could not be seen through."""
        outdated = self.dependants(stage, tasks)
        for later, task in sorted(outdated):
            needed = task in tasks or self.marker(later, task).exists()
            if needed and not self.has(task, "images.npy"):
                raise Refusal(
                    f"task {task} cannot be computed without {self.path(task, 'images.npy')}: "
                    "restore that file, or run stage 01"
                )
        needs = {source for task in tasks for source in self.sources(stage, task)}
        if missing := needs - finished - outdated:
            source, task = min(missing)
            state = "is out of date" if self.marker(source, task).exists() else "has not run"
            first = options.STAGES[1] if source == 1 else self.command(source)
            raise Refusal(f"stage {source:02} {state} for task {task}: first run {first}")

    def todo(self, stage: int) -> Iterator[int]:
        """The tasks that a stage must now compute, each seeded on its own."""
        check_task(self.args.task, len(self.tasks))
        changed, finished = self.change_settings(stage), self.finished()
        tasks: list[int] = []
        for task in (t for s, t in self.steps() if s == stage and self.args.task in (None, t)):
            gone = not (changed or self.args.task or self.has(task, "images.npy"))
            current = finished - self.dependants(stage, tasks)
            # Once a model has a task in it, that task's other files may go with its images.
            stands = (stage, task) in current or (gone and task <= last_learnt(current))
            if stands and (self.args.run_all or gone):
                print(f"task {task}: {'its images are gone, so kept' if gone else 'already done'}")
            else:
                tasks.append(task)
        self.check_inputs(stage, tasks, finished)
        if tasks:
            self.remove(self.dependants(stage, tasks))
        for task in tasks:
            self.info["read"][stamp(stage, task)] = self.checksums(stage, task)
            self.info["read"] = dict(sorted(self.info["read"].items()))  # the same by any route
            save(self.work / "run.json", self.info)
            seed = np.random.SeedSequence([self.settings["seed"], stage, task])
            torch.manual_seed(int(seed.generate_state(1)[0]))
            yield task
        self.print_next(stage, self.args.task)

    def print_next(self, stage: int, task: int | None) -> None:
        if not self.args.run_all:
            following = min(later for later in [*self.needs, 5] if later > stage)
            alone = f" --task {task}" if task and following < 5 else ""
            print(f"Next: {self.command(following)}{alone}")


def check_settings(settings: dict[str, Any], classes: int) -> None:
    method = settings["method"]
    unused = {"dscnl": [], "plus": ["beta"], "frozen": ["beta", "sampler", "views", "memory"]}
    for name in unused.get(method, ["beta", "sampler", "views", "filter"]):
        if settings[name] != options.DEFAULTS[name]:
            words = options.spell({name: settings[name]})
            raise Refusal(f"{method} has no use for {words[0]}: leave it out, or choose dscnl")
    if (memory := settings["memory"]) < classes and method != "frozen":
        raise Refusal(f"a memory of {memory} cannot hold {classes} classes: raise --memory")


def check_task(task: int | None, tasks: int) -> None:
    if task and task > tasks:
        raise Refusal(f"there is no task {task}: give a --task from 1 to {tasks}")


@contextmanager
def one_line_errors(stage: int) -> Iterator[None]:
    prefix = "--expert-" if stage == 2 else "--"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log file keeps up with the run, and no class name is unprintable.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        yield
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    except FloatingPointError as error:
        sys.exit(f"error: {error}: lower {prefix}lr")
    except (torch.OutOfMemoryError, MemoryError):
        batch = f"{prefix}batch-size or " if stage in (2, 4) else ""
        sys.exit(f"error: out of memory: lower {batch}--size")
    except KeyboardInterrupt:
        print("\ninterrupted: run_all.sh goes on from the last finished task", file=sys.stderr)
        sys.exit(130)


@contextmanager
def hold(args: argparse.Namespace) -> Iterator[Run]:
    read_run(args.work)  # before the lock, which would leave a file in a stranger's folder
    with lock(args.work):
        yield Run(args, read_run(args.work))


@contextmanager
def open_run(stage: int, description: str | None) -> Iterator[Run]:
    """Parse the options of one of stages 02-05, and hold its working directory."""
    args = options.parse(stage, description)
    tune_process()
    with one_line_errors(stage), hold(args) as run:
        yield run


def tune_process() -> None:
    torch.backends.cudnn.benchmark = True  # every training step has the same shape
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each step's buffers back to the kernel, and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 2**28)  # M_TRIM_THRESHOLD


def launch(
    stage: int, description: str | None, compute: Callable[[Run, int], None], stand_in: str = ""
) -> None:
    """The main of stages 02-04 and their stand-ins: call compute for each task that is due."""
    with open_run(stage, description) as run:
        if stage not in run.needs or (stage == 4 and stand_in != run.stand_in):
            method = run.settings["method"]
            raise Refusal(f"--method {method} has no such stage: it trains by {run.command(4)}")
        print(f"\n{Path(sys.argv[0]).name}")
        for task in run.todo(stage):
            compute(run, task)
