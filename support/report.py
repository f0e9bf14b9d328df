"""How stage 05 shows what it has measured: the tables, the figures and results.json."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import common
from support import figures, options, storage
from support.errors import Refusal
from support.workdir import Run

PAPER = storage.load(Path(__file__).with_name("published.json"))
ENDINGS = {"test": "", "val": "_val"}  # of each split's files
RESULTS = {split: f"results{ending}.json" for split, ending in ENDINGS.items()}
SUMMARY = [
    "faa",
    "forgetting",
    "balanced_accuracy",
    "filter_purity",
    "filter_recall",
    "memory_purity",
]

Row = list[float | None]


def print_table(title: str, table: pd.DataFrame) -> None:
    rates = {name: "{:.3f}".format for name in table if "noise" in name}
    table = table.astype({name: float for name in table if table[name].isna().all()})
    text = table.to_string(
        index=False, na_rep="-", float_format="{:.1f}".format, formatters=rates, max_cols=26
    )
    print(f"\n{title}\n{text}")


def by_task(tasks: list[int], matrix: list[Row], averages: Row, columns: list[str]) -> pd.DataFrame:
    rows = [[task, mean, *row] for task, mean, row in zip(tasks, averages, matrix, strict=True)]
    rows = [row + [None] * (2 + len(columns) - len(row)) for row in rows]
    return pd.DataFrame(rows, columns=["after task", "mean", *columns])


def caption(run: Run, label: int) -> str:
    return figures.caption(label, run.info["class_names"][label])


def correct_labels(run: Run, task: int) -> Tensor | None:
    """Which of a task's labels are true. Known only where the noise was injected."""
    if not run.has(task, "true_labels.npy", "labels.npy"):
        return None
    true = run.load(task, "true_labels.npy")
    labels = run.labels(task)
    if true.shape != labels.shape:
        raise Refusal(f"{run.path(task, 'labels.npy')} must hold {len(true)} labels: correct it")
    return torch.eq(true, labels)


def show_filter(run: Run, rows: list[dict[str, Any]]) -> None:
    panels = []
    for task in (row["task"] for row in rows[: figures.MAX_CLASSES]):
        labels = run.labels(task)
        clean = run.clean(task)
        correct = correct_labels(run, task)
        confidence = run.load(task, "confidence.npy")
        mixtures = run.load(task, "filter.json")["mixtures"]
        for k, label in enumerate(run.classes(task)):
            own = labels == label
            mixture = mixtures[k] if mixtures else None
            truth = None if correct is None else correct[own]
            panels.append(
                figures.Panel(caption(run, label), confidence[own], truth, clean[own], mixture)
            )
    if panels:
        figures.save(figures.confidence(panels), run.work / "confidence.png")
    print_table(
        "Table 6: the filter", pd.DataFrame(rows).rename(columns=lambda n: n.replace("_", " "))
    )


def show_memory(run: Run, tasks: list[int], matrix: list[Row], averages: Row) -> None:
    memory, sheet = run.load(tasks[-1], "memory.pt"), []
    for task in range(1, min(tasks[-1], figures.MAX_CLASSES) + 1):
        known = correct_labels(run, task)
        for label in run.classes(task):
            own = memory["labels"] == label
            correct = None if known is None else known[memory["rows"][own]]
            sheet.append((caption(run, label), memory["images"][own], correct))
    ranked = run.settings["sampler"] == "uncertainty"
    title = "The memory, from robust (left) to fragile (right)" if ranked else "The memory"
    figures.save(figures.sheet(sheet, title), run.work / "memory.png")
    if matrix:
        columns = [f"class {label}" for label in run.seen(tasks[-1])]
        print_table("Table 7: the memory's purity", by_task(tasks, matrix, averages, columns))


def show_accuracy(run: Run, matrix: list[Row], averages: Row, split: str) -> None:
    tasks = list(range(1, len(matrix) + 1))
    figures.save(
        figures.accuracy(matrix, averages, split), run.work / f"accuracy{ENDINGS[split]}.png"
    )
    table = by_task(tasks, matrix, averages, [f"task {task}" for task in tasks])
    print_table(f"Table 3: {split} accuracy", table)


def interval(right: int, count: int) -> list[float]:
    """Wilson's 95% interval, in percent."""
    z = 1.96
    reach = z * (right * (count - right) / count + z**2 / 4) ** 0.5
    return [max(100 * (right + z**2 / 2 + side * reach) / (count + z**2), 0) for side in (-1, 1)]


def confusions(true: Tensor, predicted: Tensor, seen: list[int]) -> Tensor:
    """How many images of each class were taken for each class."""
    cells = common.positions(true, seen) * len(seen) + common.positions(predicted, seen)
    return cells.bincount(minlength=len(seen) ** 2).view(len(seen), -1)


def show_classes(
    work: Path, classes: dict[int, str], confused: Tensor, split: str
) -> dict[str, Any]:
    names = [figures.caption(*own) for own in classes.items()]
    counts = confused.numpy()
    totals, images = counts.sum(1), int(counts.sum())
    shares = 100 * counts / totals.clip(1)[:, None]
    figures.save(figures.confusion(shares, names, split), work / f"confusion{ENDINGS[split]}.png")
    tallies = [
        *zip(names, counts.diagonal(), totals, strict=True),
        ("all", counts.trace(), images),
    ]
    rows = [
        [name, f"{right} of {n}", 100 * right / n, "{:.0f} to {:.0f}".format(*interval(right, n))]
        for name, right, n in tallies
        if n
    ]
    print_table(
        f"Each class's {split} images",
        pd.DataFrame(rows, columns=["class", "right", "accuracy", "95% interval"]),
    )
    right = int(counts.trace())
    return {"accuracy": {"right": right, "images": images, "interval": interval(right, images)}}


def paper_figures(run: Run) -> dict[str, float]:
    """What the paper reports for this dataset, noise and variant."""
    if run.info["noise"] not in PAPER["noise"] or run.info["appended"]:
        return {}
    method, *rest = options.variant(run.methods, run.settings).split()
    variant = " ".join([run.method.beside or method, *rest])
    rows = {
        name: by.get(variant) for name, by in PAPER.get(run.info["dataset"]["name"], {}).items()
    }
    column = PAPER["noise"].index(run.info["noise"])
    return {name: row[column] for name, row in rows.items() if row and row[column]}


def begin(run: Run, split: str) -> dict[str, Any]:
    """What results.json says of the run itself."""
    if not (valid := run.valid()):
        raise Refusal(f"stage 01 did not finish in {run.work}: run it again")
    if run.due():
        run.remove_reports()  # they may show work that an edit has outdated
    records = [(stage, run.record(stage, task)) for stage, task in valid]
    code = {f"{s:02} {record['code']}" for s, record in records if "code" in record}
    about = {
        name: run.info[name] for name in ["dataset", "noise", "appended", "settings", "versions"]
    }
    for name in "dscnl", "device", "precision":  # a run that was resumed can have several
        about[name] = sorted({record[name] for _, record in records if name in record})
    return about | {"code": sorted(code), "split": split, "paper": paper_figures(run)}


def warn_of_held_out(grouped: bool) -> None:
    print("Test images were held out of your own, so their labels are no better than those.")
    if not grouped:
        print(
            "The accuracy is optimistic if one patient or slide has images on both sides: "
            "a table's group column keeps them together."
        )


def finish(run: Run, results: dict[str, Any]) -> None:
    path = run.work / RESULTS[results["split"]]
    storage.save(path, results)
    summary = [
        [name.replace("_", " ").replace("faa", "FAA"), results[name], results["paper"].get(name)]
        for name in SUMMARY
        if results.get(name) is not None
    ]
    if summary:
        scale = "{preset} preset, seed {seed}".format(**run.settings)
        variant = options.variant(run.methods, run.settings)
        title = f"Summary: {variant}, {scale}, {results['split']} split"
        print_table(title, pd.DataFrame(summary, columns=["", "ours", "paper"]))
    if results["paper"]:
        print("The paper used the official file at 128 px, and the full ResNet18.")
    if run.settings["pretrained"]:
        print("The network was pretrained: do not compare it with results from scratch.")
    if run.info["dataset"]["official"] is False:
        print("This run's data is not the official MedMNIST file.")
    if held_out := [own for own in [run.info["dataset"], *run.info["appended"]] if own["held_out"]]:
        warn_of_held_out(grouped=all(own.get("grouped") for own in held_out))
    print(f"\nwrote {path}")
    if due := run.due():
        tasks = ", ".join(str(task) for stage, task in due if stage == due[0][0])
        print(f"Stage {due[0][0]:02} has no current result for task {tasks}.")
        run.print_next()
