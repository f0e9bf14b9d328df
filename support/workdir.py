"""The working directory as a stage sees it: its files, its settings, and the tasks that are due."""

import argparse
import os
import shlex
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import Recipe, ResNet18, Trainer
from support import PACKAGE, ROOT, devices, ledger, options, sources, storage
from support.errors import Refusal
from support.method import Kit

CHUNK = 512  # images read or written at a time


class Run(ledger.Ledger):
    def __init__(self, args: argparse.Namespace, info: dict[str, Any], kit: Kit) -> None:
        super().__init__(args.work, info, kit.methods)
        self.args = args
        self.kit = kit

    @cached_property
    def device(self) -> torch.device:
        return devices.pick(self.args.device or self.info.get("device"))

    # ---- Files ----

    def path(self, task: int, name: str) -> Path:
        return self.work / f"task{task}" / name

    def has(self, task: int, *names: str) -> bool:
        return all(self.path(task, name).exists() for name in names)

    def is_drafted(self, task: int, name: str) -> bool:
        """Whether the step that is under way has saved it."""
        return self.draft(f"task{task}/{name}").exists()

    def load(self, task: int, name: str) -> Any:
        drafted = self.is_drafted(task, name)
        return storage.load(self.draft(f"task{task}/{name}") if drafted else self.path(task, name))

    def save(self, task: int, name: str, value: Any) -> None:
        """The file takes its place when the stage has finished the task."""
        if not name.endswith((".npy", ".pt", ".json", ".csv")):
            raise Refusal(f"run.save cannot write {name}: end its name in .npy, .pt, .json or .csv")
        storage.save(self.draft(f"task{task}/{name}"), value)

    def mapped(self, task: int, name: str = "images.npy") -> np.ndarray:
        try:
            images: np.ndarray = np.load(self.path(task, name), mmap_mode="c")
        except (OSError, ValueError, EOFError) as error:
            raise Refusal(
                f"{self.path(task, name)} is missing or damaged: restore it, or delete it and "
                "run stage 01"
            ) from error
        return images

    def images(self, *tasks: int, name: str = "images.npy", extra: Tensor | None = None) -> Tensor:
        """The tasks' uint8 images on the device, followed by any extra ones, in a single copy."""
        counts = [len(self.mapped(task, name)) for task in tasks]
        counts.append(0 if extra is None else len(extra))
        shape = self.mapped(tasks[0], name).shape[1:]
        images = torch.empty(sum(counts), *shape, dtype=torch.uint8, device=self.device)
        *parts, rest = images.split(counts)
        for task, part in zip(tasks, parts, strict=True):
            for start in range(0, len(part), CHUNK):
                # Mapped anew each time, so that the pages already copied are let go.
                chunk = self.mapped(task, name)[start : start + CHUNK]
                part[start : start + CHUNK].copy_(torch.from_numpy(chunk))
        if extra is not None:
            rest.copy_(extra)
        return images

    def labels(self, task: int) -> Tensor:
        """labels.npy, checked, because people correct it."""
        labels: Tensor = self.load(task, "labels.npy")
        count = len(self.mapped(task)) if self.has(task, "images.npy") else labels.numel()
        allowed = self.classes(task)
        if labels.shape != (count,) or set(labels.tolist()) != set(allowed):
            raise Refusal(
                f"{self.path(task, 'labels.npy')} must hold {count} labels, one an image, using "
                f"just {allowed}: correct it. To leave images out, edit clean.npy"
            )
        return labels.long()

    def clean(self, task: int) -> Tensor:
        """clean.npy, checked, because people edit it."""
        clean: Tensor = self.load(task, "clean.npy")
        labels = self.labels(task)
        path = self.path(task, "clean.npy")
        if clean.shape != labels.shape or not (clean == clean.bool()).all():
            raise Refusal(f"{path} must hold {len(labels)} True or False values, one an image")
        if set(labels[clean.bool()].tolist()) < set(labels.tolist()):
            raise Refusal(f"{path} leaves a class empty: keep at least one image of each")
        return clean.bool()

    # ---- Settings ----

    def seed(self, stage: int, task: int) -> int:
        """Each step has its own, so that a run is the same however often it was broken off."""
        return int(
            np.random.SeedSequence([self.settings["seed"], stage, task]).generate_state(1)[0]
        )

    def others(self, task: int) -> int:
        """How many classes outside the task were known when it came."""
        known = max(len(self.settings["class_order"]), len(self.seen(task)))
        return known - len(self.classes(task))

    def recipe(self, task: int, prefix: str = "") -> Recipe:
        """The main model's recipe or, with the prefix "expert_", the expert's."""
        epochs = self.settings[prefix + "epochs"]
        lr = self.settings[prefix + "lr"]
        batch = self.settings[prefix + "batch_size"]
        from_nothing = not self.settings["pretrained"]
        muon = self.settings["slim"] or (self.method.muon and from_nothing)
        trainer = self.kit.muon_trainer if muon else Trainer
        mirror = task <= self.info["mirrored"]
        return Recipe(epochs, lr, batch, self.settings["any_orientation"], trainer, mirror)

    def network(self, outputs: int) -> ResNet18:
        """A fresh network of the run's kind, on its device."""
        model = ResNet18(outputs, self.info["channels"], self.settings["slim"])
        if self.settings["pretrained"]:
            model.body.load_state_dict(storage.load(self.work / "pretrained.pt"))
        return model.to(self.device)

    def in_place_of(self, papers: Callable[..., None], stage: int) -> Callable[..., None]:
        return self.kit.in_place_of(papers, stage, self)

    def change_settings(self, stage: int) -> None:
        """Take the settings typed after a stage's name. They are saved with its first result."""
        changes = {k: v for k, v in options.given(self.args).items() if v != self.settings.get(k)}
        new = self.methods[changes.get("method", self.settings["method"])]
        if "method" in changes and not (3 in new.stages and 3 in self.method.stages):
            raise Refusal(f"--method {changes['method']} needs a run of its own: use run_all.sh")
        for name in changes:
            owner = options.owners(self.methods)[name]
            flag = options.flag(name)
            if owner != stage:
                raise Refusal(f"{flag} changes stage {owner:02}: give it to {self.command(owner)}")
            if self.args.task:
                raise Refusal(f"a new {flag} applies to every task: leave out --task")
        self.info["chosen"] |= changes
        if "method" in changes:
            for name in self.method.settings.keys() - new.settings.keys() - changes.keys():
                self.info["settings"].pop(name, None)
                self.info["chosen"].pop(name, None)
            preset = self.settings["preset"]
            self.info["settings"] |= options.complete(self.methods, preset, self.info["chosen"])
        self.info["settings"] |= changes
        options.check(self.methods, self.settings, len(self.info["class_names"]))

    # ---- What is due ----

    def command(self, stage: int) -> str:
        """What to type to run a stage on this directory, in the way that this one was run."""
        script = os.path.relpath(ROOT / options.STAGES[stage])
        words = ["dscnl", f"{stage:02}"] if PACKAGE else ["python", script]
        return shlex.join([*words, str(self.work)])

    def due(self) -> list[ledger.Step]:
        """The steps that are out of date, or deleted and can be made again."""
        valid, sealed = self.valid(), self.sealed()
        missing = {step for step in valid if not self.exists(*step) and step not in sealed}
        return [step for step in self.steps() if step not in valid or step in missing]

    def print_next(self) -> None:
        """A command that will be accepted: the first that is due."""
        stage = min((stage for stage, _ in self.due()), default=5)
        if stage == 1:
            print("Next: repeat stage 01, which did not finish")
        elif not self.args.run_all:
            tasks = [task for later, task in self.due() if later == stage]
            alone = f" --task {tasks[0]}" if len(tasks) == 1 < len(self.tasks) else ""
            print(f"Next: {self.command(stage)}{alone}")

    def plan(self, stage: int, code: str) -> list[int]:
        """The tasks to compute. Work that could not be seen through is refused before it starts."""
        valid = self.valid()
        sealed = self.sealed()
        due = self.due()
        # An append leaves the earlier tasks as they are, unless they are out of date.
        settled = self.tasks[-1] - 1 if self.args.run_all and self.args.append else 0
        tasks = list[int]()
        for task in (t for s, t in self.steps() if s == stage and self.args.task in (None, t)):
            step = stage, task
            current = step not in due and not any(
                (stage, earlier) in self.sources(*step) for earlier in tasks[-1:]
            )
            done = current and self.args.run_all and self.record(*step)["code"] == code
            if done or (step in valid and task <= settled):
                print(f"task {task}: already done")
            elif step not in sealed:
                tasks.append(task)
            elif step in valid and not self.args.task:
                print(f"task {task}: kept as it is, since {sealed[step]} is gone")
            else:
                raise Refusal(
                    f"task {task} cannot be computed without {self.work / sealed[step]}: restore "
                    "that file or run stage 01, or undo the change that outdated the task"
                )
        needs = {
            source
            for task in tasks
            for source in self.sources(stage, task)
            if not (source in valid and self.stands_in(source, task))
        }
        ready = self.finished() | {(stage, task) for task in tasks}
        if missing := needs - ready:
            source, task = min(missing)
            state = "is out of date" if self.exists(source, task) else "has not run"
            first = options.STAGES[1] if source == 1 else self.command(source)
            raise Refusal(f"stage {source:02} {state} for task {task}: first run {first}")
        return tasks

    def check_gpu_is_still_there(self) -> None:
        """A run began on a GPU if it says so, or if it got the paper preset without asking."""
        had_gpu = self.info.get("began_on") == "cuda" or "preset" not in self.info["chosen"]
        unasked = self.device.type == "cpu" and not (self.args.device or self.info["device"])
        if self.settings["preset"] == "paper" and had_gpu and unasked:
            raise Refusal(
                f"{self.work} began on a GPU, and there is none here: go on where there is one, "
                "or give --device cpu, on which the paper preset takes hours"
            )

    def todo(self, stage: int) -> Iterator[int]:
        """Each task that a stage must compute. What it saves is committed before the next."""
        check_task(self.args.task, len(self.tasks))
        self.change_settings(stage)
        code = sources.checksum(stage)  # now: a file that is edited during the run is not in it
        tasks = self.plan(stage, code)
        if tasks:
            self.check_gpu_is_still_there()
        with devices.report_memory(self.device):
            for task in tasks:
                yield task
                self.commit(
                    [(stage, task)],
                    code=code,
                    device=devices.describe(self.device),
                    precision=devices.precision(self.device, self.settings["size"]),
                )
                if (stage, task) == self.steps()[-1]:
                    (self.work / ledger.PREVIOUS).unlink(missing_ok=True)
        self.print_next()


def check_task(task: int | None, tasks: int) -> None:
    if task and task > tasks:
        raise Refusal(f"there is no task {task}: give a --task from 1 to {tasks}")


def run_stage(stage: int, run: Run, main: Callable[[Run], None]) -> None:
    """The run's directory is locked. The info of a new one is empty."""
    if stage in (2, 3, 4):
        if stage not in run.method.stages and run.args.run_all:
            return
        if stage not in run.method.stages:
            name = run.settings["method"]
            raise Refusal(f"--method {name} has no such stage: it trains by {run.command(4)}")
        print(f"\n{options.STAGES[stage]} on {devices.describe(run.device)}")
    with run.without_stray_drafts():
        main(run)
        if stray := run.drafted():  # saved outside any step, as in stage 05
            run.publish(stray)
            run.save_info()
