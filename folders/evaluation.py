"""All that stage 05 reports besides the FAA: the purities, the tables and the review list."""

from typing import Any

import torch
from torch import Tensor

from common import Percent, mean, percent
from folders import review_list
from folders.held_out import HeldOut
from support import report as show
from support import storage
from support.errors import Refusal
from support.workdir import Run

Matrix = list[list[Percent]]


def purity_and_recall(kept: Tensor, correct: Tensor) -> tuple[Percent, Percent]:
    """The share of the kept labels that are correct, and of the correct ones that are kept."""
    return percent(correct[kept]), percent(kept[correct])


def of_filter(run: Run, tasks: list[int]) -> dict[str, Any]:
    """Table 6."""
    rows: list[dict[str, Any]] = []
    for task in (t for t in tasks if run.has(t, "labels.npy", "confidence.npy", "filter.json")):
        clean = run.clean(task)
        correct = show.correct_labels(run, task)
        purity, recall = (None, None) if correct is None else purity_and_recall(clean, correct)
        rows.append(
            {
                "task": task,
                "images": len(clean),
                "kept": int(clean.sum()),
                "purity": purity,
                "recall": recall,
                "estimated_noise": run.load(task, "filter.json")["estimated_noise"],
                "true_noise": None if correct is None else int((~correct).sum()) / len(correct),
            }
        )
    if not rows:
        return {}
    show.show_filter(run, rows)
    means = {f"filter_{name}": mean(row[name] for row in rows) for name in ["purity", "recall"]}
    return {"filter": rows, **means}


def of_memory(run: Run, tasks: list[int]) -> dict[str, Any]:
    """Table 7: each class's purity in the memory, after each task."""
    if not tasks:
        return {}
    truth = {task: show.correct_labels(run, task) for task in run.tasks}
    if all(correct is None for correct in truth.values()):
        show.show_memory(run, tasks, [], [])
        return {}
    matrix: Matrix = []
    for task in tasks:
        memory = run.load(task, "memory.pt")
        matrix.append([])
        for source in range(1, task + 1):
            correct = truth[source]
            for label in run.classes(source):
                rows = memory["rows"][memory["labels"] == label]
                matrix[-1].append(None if correct is None else percent(correct[rows]))
    show.show_memory(run, tasks, matrix, [mean(row) for row in matrix])
    return {"memory_purity_matrix": matrix, "memory_purity": mean(matrix[-1])}


def of_accuracy(run: Run, scored: HeldOut, matrix: Matrix) -> dict[str, Any]:
    """Table 3, and the last model's accuracy on each class."""
    split, last = scored.split, scored.learnt
    if last and not scored.labels and run.args.split:
        raise Refusal(f"{run.work} has no {split} images to score: try the other --split")
    if unscored := [str(task) for task in range(1, last + 1) if task not in scored.labels]:
        print(f"\nTask {', '.join(unscored)} has no {split} images, so there is no FAA.")
    if not scored.labels:
        return {}

    predictions = {task: scored.predicted(last, task) for task in scored.labels}
    if last == run.tasks[-1] and split == "test":
        for task, own in predictions.items():
            storage.save(run.path(task, "predictions.npy"), own)
    true = torch.cat([*scored.labels.values()])
    predicted = torch.cat([*predictions.values()])
    seen = run.seen(last)
    per_class = {label: percent(predicted[true == label] == label) for label in seen}

    show.show_accuracy(run, matrix, [mean(row) for row in matrix], split)
    results = {"accuracy_matrix": matrix, "per_class_accuracy": per_class}
    classes = {label: run.info["class_names"][label] for label in seen}
    results |= show.show_classes(run.work, classes, show.confusions(true, predicted, seen), split)
    return results | ({"balanced_accuracy": mean(per_class.values())} if scored.is_complete else {})


def report(run: Run, scored: HeldOut, matrix: Matrix, summary: dict[str, Percent]) -> None:
    finished = run.finished()
    filtered = [task for task in run.tasks if (2, task) in finished]
    sampled = [task for task in run.tasks if (3, task) in finished]
    results = show.begin(run, scored.split)
    results |= of_filter(run, filtered)
    results |= of_memory(run, sampled)
    results |= of_accuracy(run, scored, matrix)
    if scored.split == "test":  # while settings are being chosen, no test image is looked at
        review_list.write(run, filtered, scored)
    show.finish(run, results | summary)
