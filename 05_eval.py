"""Stage 05: the accuracy matrix, FAA, purity and figures (paper 4.2-4.4).

Reads   whatever the earlier stages have finished, the true labels, and the test or val images
Writes  results.json, confidence.png, memory.png, accuracy.png, confusion.png, and each task's
        predictions.npy. With --split val: results_val.json, and no predictions

Every figure but the noise rates is in percent.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import common
import figures
import workdir
from workdir import Refusal, Run

# The paper's figures by noise rate, for memory 500: FAA from Tables 2 and 4, purity from Table 6.
PAPER_RATES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
PAPER: dict[str, dict[str, list[Any]]] = {
    "bloodmnist": {
        "faa": [86.16, 82.47, 84.02, 79.09, 73.51, 69.72],
        "filter_purity": [96.28, 95.13, 93.23, 89.6, 84.71, 76.8],
        "memory_purity": [None, None, 94.64, None, None, None],  # Table 7
    },
    "pathmnist": {"faa": [56.99, 47.56, 63.73, 55.71, 32.88, 44.47]},
}

Percent = float | None  # None where there is nothing to count


# ---- The measures ----


def percent(hits: Tensor) -> Percent:
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def mean(values: Iterable[Percent]) -> Percent:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def purity_and_recall(kept: Tensor, correct: Tensor) -> tuple[Percent, Percent]:
    """The share of the kept labels that are correct, and of the correct ones that are kept."""
    return percent(correct[kept]), percent(kept[correct])


def forgetting(matrix: list[list[Percent]]) -> Percent:
    """How far each earlier task ended below its best earlier accuracy, on average."""
    drops = []
    for task, final in enumerate(matrix[-1][:-1]):
        if final is not None:
            drops.append(max(row[task] or 0 for row in matrix[task:-1]) - final)
    return mean(drops)


# ---- The report ----


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    def text(name: str, value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3f}" if "noise" in name else f"{value:.1f}"
        return "-" if value is None else str(value)

    table = [header] + [list(map(text, header, row)) for row in rows]
    widths = [max(len(row[i]) for row in table if i < len(row)) for i in range(len(header))]
    print(f"\n{title}")
    for row in table:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False)))


def correct_labels(run: Run, task: int) -> Tensor | None:
    """Which of a task's labels are true. With no noise injected, all are taken to be."""
    name = "true_labels.npy" if run.info["noise"] else "labels.npy"
    if not (run.has(task, name) and run.has(task, "labels.npy")):
        return None
    return torch.eq(run.load(task, name), run.load(task, "labels.npy"))


def report_filter(run: Run, tasks: list[int]) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    panels = []
    for task in tasks:
        if (correct := correct_labels(run, task)) is None:
            continue
        clean, fit = run.clean(task), run.load(task, "filter.json")
        purity, recall = purity_and_recall(clean, correct)
        rows.append(
            {
                "task": task,
                "images": len(clean),
                "kept": int(clean.sum()),
                "purity": purity,
                "recall": recall,
                "estimated_noise": fit["estimated_noise"],
                "true_noise": int((~correct).sum()) / len(correct),
            }
        )
        labels, confidence = run.load(task, "labels.npy"), run.load(task, "confidence.npy")
        for k, label in enumerate(run.classes(task)):
            own, mixture = labels == label, fit["mixtures"][k] if fit["mixtures"] else None
            name = run.info["class_names"][label]
            panels.append(figures.Panel(name, confidence[own], correct[own], clean[own], mixture))
    if not rows:
        return {}
    figures.save(figures.confidence(panels), run.work / "confidence.png")
    header = [name.replace("_", " ") for name in rows[0]]
    print_table("Table 6: the filter", header, [list(row.values()) for row in rows])
    means = {f"filter_{name}": mean(row[name] for row in rows) for name in ["purity", "recall"]}
    return {"filter": rows, **means}


def report_memory(run: Run, tasks: list[int]) -> dict[str, Any]:
    if not tasks:
        return {}
    truth = {label: correct_labels(run, task) for task in run.tasks for label in run.classes(task)}
    matrix = []
    for task in tasks:
        memory, sheet, row = run.load(task, "memory.pt"), [], []
        for label in run.seen(task):
            own, known = memory["labels"] == label, truth[label]
            correct = None if known is None else known[memory["rows"][own]]
            row.append(None if correct is None else percent(correct))
            sheet.append((run.info["class_names"][label], memory["images"][own], correct))
        matrix.append(row)
    figures.save(figures.memory(sheet), run.work / "memory.png")
    header = ["after task", "mean", *(f"class {label}" for label in run.seen(tasks[-1]))]
    table = [[task, mean(row), *row] for task, row in zip(tasks, matrix, strict=True)]
    print_table("Table 7: the memory's purity", header, table)
    return {"memory_purity_matrix": matrix, "memory_purity": mean(matrix[-1])}


def report_accuracy(run: Run, tasks: list[int], split: str) -> dict[str, Any]:
    if not tasks:
        return {}
    scored = [t for t in range(1, tasks[-1] + 1) if run.has(t, f"{split}_images.npy")]
    if not scored:
        raise Refusal(f"{run.work} has no {split} images to score: try the other --split")
    labels = {t: run.load(t, f"{split}_labels.npy") for t in scored}
    matrix: list[list[Percent]] = [[None] * task for task in range(1, tasks[-1] + 1)]
    predictions = {}  # at the end, the last model's
    for task in tasks:
        checkpoint = run.load(task, "model.pt")
        for t in (t for t in scored if t <= task):
            predictions[t] = common.classify(checkpoint, run.images(t, f"{split}_images.npy"))
            matrix[task - 1][t - 1] = percent(predictions[t] == labels[t])

    finished = tasks[-1] == run.tasks[-1]
    if finished and split == "test":
        for task, predicted in predictions.items():
            run.save(task, "predictions.npy", predicted)
    true, predicted = torch.cat([*labels.values()]), torch.cat([*predictions.values()])
    seen, averages = run.seen(tasks[-1]), [mean(row) for row in matrix]
    names = [run.info["class_names"][label] for label in seen]
    per_class = [percent(predicted[true == label] == label) for label in seen]
    confusion = figures.confusion(
        common.positions(true, seen), common.positions(predicted, seen), names, split
    )
    figures.save(confusion, run.work / "confusion.png")
    figures.save(figures.accuracy(matrix, averages, split), run.work / "accuracy.png")

    header = ["after task", "mean", *(f"task {t + 1}" for t in range(len(matrix)))]
    table = [[t + 1, averages[t], *row] for t, row in enumerate(matrix)]
    print_table(f"Table 3: {split} accuracy", header, table)
    rows = [[label, figures.short(names[k]), per_class[k]] for k, label in enumerate(seen)]
    print_table(f"Each class after task {tasks[-1]}", ["class", "name", "accuracy"], rows)
    results = {
        "accuracy_matrix": matrix,
        "per_class_accuracy": dict(zip(seen, per_class, strict=True)),
    }
    if not finished or len(scored) < len(run.tasks):  # a mean over some of the tasks is no FAA
        return results
    summary = {"faa": averages[-1], "forgetting": forgetting(matrix)}
    return results | summary | {"balanced_accuracy": mean(per_class)}


def paper_figures(run: Run) -> dict[str, Any]:
    """What the paper reports for this dataset, noise and memory, if anything."""
    same = run.settings["noise_type"] == "symmetric" and run.settings["memory"] == 500
    if not same or run.info["noise"] not in PAPER_RATES:
        return {}
    column = PAPER_RATES.index(run.info["noise"])
    return {name: row[column] for name, row in PAPER.get(run.info["dataset"]["name"], {}).items()}


def main(run: Run) -> None:
    split = run.args.split or "test"
    finished = run.finished()
    if not finished:
        raise Refusal(f"stage 01 did not finish in {run.work}: run it again")
    done = {stage: [t for t in run.tasks if (stage, t) in finished] for stage in (2, 3, 4)}
    if any(tasks != list(run.tasks) for tasks in done.values()):
        run.remove(set())  # the last report may show work that an edit has outdated
    results = {name: run.info[name] for name in ["dataset", "noise", "settings", "versions"]}
    results |= {"split": split, "paper": paper_figures(run)}
    results |= report_filter(run, done[2]) | report_memory(run, done[3])
    results |= report_accuracy(run, done[4], split)
    path = run.work / workdir.RESULTS[split]
    workdir.save(path, results)

    names = ["faa", "forgetting", "balanced_accuracy"]
    names += ["filter_purity", "filter_recall", "memory_purity"]
    summary = [
        [name.replace("_", " ").replace("faa", "FAA"), results[name], results["paper"].get(name)]
        for name in names
        if name in results
    ]
    if summary:
        title = "Summary: {method}, {preset} preset, seed {seed}".format(**run.settings)
        print_table(f"{title}, {split} split", ["", "ours", "paper"], summary)
    if results["paper"]:
        print("The paper used the official file at 128 px, and the full ResNet18.")
    if run.info["dataset"]["official"] is False:
        print("This run's data is not the official MedMNIST file.")
    print(f"\nwrote {path}")
    for stage, tasks in done.items():
        if missing := sorted(set(run.tasks) - set(tasks)):
            print(
                f"Stage {stage:02} has no current result for task {', '.join(map(str, missing))}."
            )
            print(f"Next: {run.command(stage)}")
            break


if __name__ == "__main__":
    with workdir.open_run(5, __doc__) as opened:
        main(opened)
