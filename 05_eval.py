"""Stage 05: the accuracy matrix, FAA, purity and figures (paper 4.2-4.4).

Reads   whatever the earlier stages have finished, the true labels, and the test or val images
Writes  results.json, five figures (confidence, suspects, memory, accuracy, confusion), and each
        task's predictions.npy. With --split val: results_val.json, and no predictions

With --predict it reads only run.json, the last model and your images, and writes predictions.csv.

Every figure but the noise rates is in percent.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
import figures
import folders
import options
import storage
import workdir
from storage import Refusal
from workdir import Run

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
        earlier = [value for row in matrix[task:-1] if (value := row[task]) is not None]
        if earlier and final is not None:
            drops.append(max(earlier) - final)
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
    """Which of a task's labels are true. Known only where the noise was injected."""
    if not run.has(task, "true_labels.npy", "labels.npy"):
        return None
    return torch.eq(run.load(task, "true_labels.npy"), run.load(task, "labels.npy"))


def report_filter(run: Run, tasks: list[int]) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    panels = []
    for task in (t for t in tasks if run.has(t, "labels.npy", "confidence.npy", "filter.json")):
        clean, correct = run.clean(task), correct_labels(run, task)
        fit = run.load(task, "filter.json")
        purity, recall = (None, None) if correct is None else purity_and_recall(clean, correct)
        rows.append(
            {
                "task": task,
                "images": len(clean),
                "kept": int(clean.sum()),
                "purity": purity,
                "recall": recall,
                "estimated_noise": fit["estimated_noise"],
                "true_noise": None if correct is None else int((~correct).sum()) / len(correct),
            }
        )
        labels, confidence = run.load(task, "labels.npy"), run.load(task, "confidence.npy")
        for k, label in enumerate(run.classes(task)):
            own, mixture = labels == label, fit["mixtures"][k] if fit["mixtures"] else None
            name, truth = run.info["class_names"][label], None if correct is None else correct[own]
            panels.append(figures.Panel(name, confidence[own], truth, clean[own], mixture))
    if not rows:
        return {}
    figures.save(figures.confidence(panels), run.work / "confidence.png")
    header = [name.replace("_", " ") for name in rows[0]]
    print_table("Table 6: the filter", header, [list(row.values()) for row in rows])
    means = {f"filter_{name}": mean(row[name] for row in rows) for name in ["purity", "recall"]}
    return {"filter": rows, **means}


def draw_suspects(run: Run, tasks: list[int]) -> None:
    sheet: list[figures.Row] = []
    for task in (t for t in tasks if run.has(t, "images.npy", "labels.npy", "confidence.npy")):
        order = run.load(task, "confidence.npy").argsort(stable=True)
        correct = correct_labels(run, task)
        images, labels = np.load(run.path(task, "images.npy"), mmap_mode="r"), run.labels(task)
        for label in run.classes(task):
            worst = order[labels[order] == label][: figures.SHEET_COLUMNS]
            name = run.info["class_names"][label]
            truth = None if correct is None else correct[worst]
            sheet.append((name, torch.from_numpy(images[worst.tolist()]), truth))
    if sheet:
        title = "The least believed images of each given label, worst first"
        figures.save(figures.sheet(sheet, title), run.work / "suspects.png")
        print(f"To review the labels, see suspects.png and each suspects.csv in {run.work}")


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
    title = "The memory, from robust (left) to fragile (right)"
    ranked = run.settings["sampler"] == "uncertainty"
    figures.save(figures.sheet(sheet, title if ranked else "The memory"), run.work / "memory.png")
    if all(known is None for known in truth.values()):
        return {}
    header = ["after task", "mean", *(f"class {label}" for label in run.seen(tasks[-1]))]
    table = [[task, mean(row), *row] for task, row in zip(tasks, matrix, strict=True)]
    print_table("Table 7: the memory's purity", header, table)
    return {"memory_purity_matrix": matrix, "memory_purity": mean(matrix[-1])}


def report_accuracy(run: Run, tasks: list[int], split: str) -> dict[str, Any]:
    if not tasks:
        return {}
    files = [f"{split}_images.npy", f"{split}_labels.npy"]
    scored = [t for t in range(1, tasks[-1] + 1) if run.has(t, *files)]
    if not scored and run.args.split:
        raise Refusal(f"{run.work} has no {split} images to score: try the other --split")
    if unscored := [str(t) for t in range(1, tasks[-1] + 1) if t not in scored]:
        print(f"\nNo {split} images are left for task {', '.join(unscored)}, so there is no FAA.")
    if not scored:
        return {}
    labels = {t: run.load(t, f"{split}_labels.npy") for t in scored}
    matrix: list[list[Percent]] = [[None] * task for task in range(1, tasks[-1] + 1)]
    predictions = {}  # at the end, the last model's
    for task in tasks:
        checkpoint = run.load(task, "model.pt")
        for t in (t for t in scored if t <= task):
            predictions[t], _ = common.classify(checkpoint, run.images(t, files[0]))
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


def paper_figures(run: Run) -> dict[str, float]:
    """What the paper reports for this dataset, noise and variant. For plus, its own method's."""
    paper = storage.load(Path(__file__).with_name("published.json"))
    if run.info["noise"] not in paper["noise"] or run.info["appended"]:
        return {}
    variant = options.variant(run.settings).replace("plus", "dscnl", 1)
    rows = {
        name: by.get(variant) for name, by in paper.get(run.info["dataset"]["name"], {}).items()
    }
    column = paper["noise"].index(run.info["noise"])
    return {name: row[column] for name, row in rows.items() if row and row[column]}


def print_summary(run: Run, results: dict[str, Any]) -> None:
    names = ["faa", "forgetting", "balanced_accuracy"]
    names += ["filter_purity", "filter_recall", "memory_purity"]
    summary = [
        [name.replace("_", " ").replace("faa", "FAA"), results[name], results["paper"].get(name)]
        for name in names
        if results.get(name) is not None
    ]
    if summary:
        method = options.variant(run.settings)
        scale = "{preset} preset, seed {seed}".format(**run.settings)
        print_table(
            f"Summary: {method}, {scale}, {results['split']} split", ["", "ours", "paper"], summary
        )
    if results["paper"]:
        print("The paper used the official file at 128 px, and the full ResNet18.")
    if run.settings["pretrained"]:
        print("The network was pretrained: do not compare it with results from scratch.")
    if run.info["dataset"]["official"] is False:
        print("This run's data is not the official MedMNIST file.")
    if any(data["held_out"] for data in [run.info["dataset"], *run.info["appended"]]):
        print(
            "Test images were held out of your folders, so their labels are no better than those."
        )


def report(run: Run) -> None:
    split, finished = run.args.split or "test", run.finished()
    if not finished:
        raise Refusal(f"stage 01 did not finish in {run.work}: run it again")
    done = {stage: [t for t in run.tasks if (stage, t) in finished] for stage in (2, 3, 4)}
    cleared = [
        t for t in range(1, workdir.last_learnt(finished) + 1) if not run.has(t, "images.npy")
    ]
    due = [(s, t) for s, t in run.steps() if s > 1 and (s, t) not in finished and t not in cleared]
    if due:
        run.remove(set())  # the last report may show work that an edit has outdated
    (run.work / "suspects.png").unlink(missing_ok=True)  # its images may have been deleted since

    results = {
        name: run.info[name] for name in ["dataset", "noise", "appended", "settings", "versions"]
    }
    results |= {"split": split, "paper": paper_figures(run)} | report_filter(run, done[2])
    draw_suspects(run, done[2])
    results |= report_memory(run, done[3]) | report_accuracy(run, done[4], split)
    storage.save(run.work / workdir.RESULTS[split], results)
    print_summary(run, results)
    print(f"\nwrote {run.work / workdir.RESULTS[split]}")
    if due:
        stage = due[0][0]
        tasks = [str(task) for s, task in due if s == stage]
        print(f"Stage {stage:02} has no current result for task {', '.join(tasks)}.")
        print(f"Next: {run.command(stage)}" + (f" --task {tasks[0]}" if len(tasks) == 1 else ""))


def predict(run: Run, source: Path) -> None:
    if not (task := workdir.last_learnt(run.finished())):
        raise Refusal(f"{run.work} has no current model: finish the run with run_all.sh")
    if task < run.tasks[-1]:
        print(f"note: task {task + 1} has no current model, so its classes are not predicted")
    paths, info = folders.find_images(source.expanduser().absolute()), run.info
    images, _ = folders.read_images(paths, run.settings["size"], info["channels"], info["white"])
    ids, confidence = common.classify(
        run.load(task, "model.pt"), torch.from_numpy(images).to(run.device)
    )
    rows = [
        [str(path), info["class_names"][label], f"{p:.4f}"]
        for path, label, p in zip(paths, ids.tolist(), confidence.tolist(), strict=True)
    ]
    storage.save_csv(run.work / "predictions.csv", [["path", "label", "confidence"], *rows])
    print(f"wrote {run.work / 'predictions.csv'}: {len(rows)} image(s)")


if __name__ == "__main__":
    with workdir.open_run(5, __doc__) as opened:
        if opened.args.run_all or not opened.args.predict:
            report(opened)
        if opened.args.predict:
            predict(opened, opened.args.predict)
