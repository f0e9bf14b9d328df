"""How every stage starts. A command on a collection ends here, and an experiment goes on."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from collection import commands, formats
from folders import datasets
from methods import FOR_OWN_IMAGES, METHODS
from methods.kit import KIT
from support import PACKAGE, devices, lock, options, workdir
from support.errors import Refusal, one_line_errors


def is_for_a_collection(stage: int, args: argparse.Namespace, info: dict[str, Any]) -> bool:
    if stage > 1 or args.append or args.undo or (info and not args.overwrite):
        return "collection" in info
    is_plain = args.method in (None, FOR_OWN_IMAGES) and not args.noise and not args.tasks
    return is_plain and datasets.own_files(args.dataset) is not None


def look_at(work: Path, **how: Any) -> workdir.Run:
    """An experiment, for a script that is no stage. The keywords stand for options."""
    args = argparse.Namespace(work=work, **{"device": None, "task": None, "run_all": False} | how)
    run = workdir.Run(args, formats.read(work), KIT)
    if "collection" in run.info:
        raise Refusal(f"{work} is a collection: give a run that has tasks")
    return run


@contextmanager
def hold(work: Path, **how: Any) -> Iterator[workdir.Run]:
    """The same, locked, to change it."""
    with lock.hold(work), (run := look_at(work, **how)).without_stray_drafts():
        yield run


def start(stage: int, description: str | None, main: Callable[[workdir.Run], None]) -> None:
    """Parse a stage's options, hold its working directory, and turn failures into one line."""
    args = options.parse(METHODS, stage, description)
    # A method that loads this stage gets the script that is running, and no second copy of it.
    name = PACKAGE + options.STAGES[stage].removesuffix(".py")
    sys.modules.setdefault(name, sys.modules[main.__module__])
    devices.tune_process()
    with one_line_errors(stage), lock.hold(args.work, create=stage == 1 and args.may_create):
        info = formats.read(args.work, args.device) if lock.is_run(args.work) else {}
        if is_for_a_collection(stage, args, info):
            commands.main(stage, args, info)
        elif getattr(args, "undo", False):
            raise Refusal("only a collection has --undo: redo a last task by --append --overwrite")
        else:
            workdir.run_stage(stage, workdir.Run(args, info, KIT), main)
            if "collection" in info:
                commands.hand_over(args.work, info)
