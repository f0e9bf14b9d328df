"""--append: a dataset becomes one more task of a run."""

from typing import Any

from folders import datasets
from folders.files import class_key
from folders.intake import Intake, take
from support import ledger, options
from support.dataset import MAX_CLASSES, Dataset
from support.errors import Refusal
from support.workdir import Run


def check_ready(run: Run, task: int) -> None:
    if run.last_learnt() < task - 1:
        raise Refusal(f"{run.work} has not learnt task {task - 1} yet: finish that run first")
    for stage in (stage for stage in run.method.stages if stage > 2):
        if not run.exists(stage, task - 1):
            needed = run.work / ledger.outputs(stage, task - 1)[0]
            raise Refusal(f"task {task} needs {needed}: restore it")


def next_task(run: Run, again: bool) -> int:
    """The next, or the last appended one: on request, or if it comes again before it was learnt."""
    last = run.tasks[-1]
    redo = run.args.overwrite or (again and not run.record(4, last).get("inputs"))
    return last if run.info["appended"] and redo else last + 1


def task_of_new_classes(run: Run, data: Dataset) -> int:
    new = {class_key(name) for name in data.class_names}
    last = run.tasks[-1]
    known = {k: name for k, name in enumerate(run.info["class_names"]) if class_key(name) in new}
    task = next_task(run, again=bool(known.keys() & run.classes(last)))
    if learnt := [k for k in run.seen(task - 1) if k in known]:
        redo = run.info["appended"] and min(learnt) in run.classes(last)
        raise Refusal(
            f"{run.work} has already learnt the class {known[learnt[0]]!r}: leave that one out"
            + (", or add --overwrite to redo the last task" if redo else "")
            + ". Only a collection takes known classes: a folder or a table under --method "
            "frozen, at noise 0 and with no --tasks"
        )
    if len(data.class_names) == 1 and run.args.noise:
        raise Refusal("one class has no other to flip to: give the noise rate as 0")
    return task


def check_settings(run: Run) -> None:
    """Only the memory may change, since more classes can need more. Earlier tasks keep theirs."""
    for name in options.changed(run.args, run.settings):
        if name != "memory":
            raise Refusal(f"--append keeps the run's settings: leave out {options.flag(name)}")


def add_task(run: Run, task: int, data: Dataset) -> dict[str, Any]:
    """Note the task in run.info, and give its dataset's entry there."""
    check_ready(run, task)
    info = run.info
    first = len(run.seen(task - 1))
    count = len(data.class_names)
    if data.images("train").shape[3] != info["channels"]:
        raise Refusal(f"{run.args.dataset} and the run are not both grey or both RGB: convert it")
    if first + count > MAX_CLASSES:
        raise Refusal(f"a run holds at most {MAX_CLASSES:,} classes: start another --work")

    entry = data.provenance() | {"noise": run.args.noise}
    if run.args.memory not in (None, run.settings["memory"]):
        entry["memory_before"] = run.settings["memory"]
        info["settings"]["memory"] = run.args.memory
        for record in info["steps"].values():
            (record["inputs"] or {}).pop("memory", None)  # so the earlier tasks stay current
    options.check(run.methods, run.settings, first + count)
    info["appended"][task - 1 - len(run.settings["tasks"]) :] = [entry]
    info["tasks"][task - 1 :] = [list(range(first, first + count))]
    info["class_names"][first:] = data.class_names
    info["white"] = info["white"] or data.white
    for stage in ledger.OUTPUTS:
        info["steps"].pop(ledger.stamp(stage, task), None)
    return entry


def load(run: Run) -> Intake:
    """Read the dataset, and give it a task in run.info unless the run already has it."""
    args, info = run.args, run.info
    if not run.method.grows:
        raise Refusal("a baseline's head cannot grow: --append needs dscnl, plus or frozen")
    check_settings(run)
    original = len(run.settings["tasks"])
    earlier = [(info["dataset"], info["noise"], list(range(1, original + 1)))]
    earlier += [(e, e["noise"], [t]) for t, e in enumerate(info["appended"], original + 1)]
    if args.overwrite:
        earlier = []
    name = options.dataset_name(args.dataset)
    by_name = any(entry.get("split_by_name") and entry["name"] == name for entry, _, _ in earlier)
    size, channels = run.settings["size"], info["channels"]
    data = datasets.load(args, size, channels, info["white"], by_name)

    same = [
        (e, tasks) for e, noise, tasks in earlier if (e["md5"], noise) == (data.md5, args.noise)
    ]
    if same:
        entry, tasks = same[0]
    else:
        tasks = [task_of_new_classes(run, data)]
        entry = add_task(run, tasks[0], data)
    first = len(run.seen(tasks[0] - 1))
    data.labels = {split: first + labels for split, labels in data.labels.items()}
    return take(data, tasks, entry)
