"""Stage 05: the accuracy matrix, FAA, purity and figures (paper 4.2-4.4).

Reads   whatever the earlier stages have finished, the true labels, and the test or val images
Writes  results.json, suspects.csv, five figures (confidence, suspects, memory, accuracy,
        confusion), and each task's predictions.npy.
        With --split val: results_val.json, and no predictions

With --predict it reads only run.json, the last model and your images, and writes predictions.csv.

Every figure but the noise rates is in percent.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from folders import predict, review_list
from folders.held_out import HeldOut
from support import report, storage, workdir
from support.errors import Refusal
from support.workdir import Run

Percent = float | None  # None where there is nothing to count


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


def report_filter(run: Run, tasks: list[int]) -> dict[str, Any]:
    """Table 6."""
    rows: list[dict[str, Any]] = []
    for task in (t for t in tasks if run.has(t, "labels.npy", "confidence.npy", "filter.json")):
        clean, correct = run.clean(task), report.correct_labels(run, task)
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
    report.show_filter(run, rows)
    means = {f"filter_{name}": mean(row[name] for row in rows) for name in ["purity", "recall"]}
    return {"filter": rows, **means}


def report_memory(run: Run, tasks: list[int]) -> dict[str, Any]:
    """Table 7: each class's purity in the memory, after each task."""
    truth = {task: report.correct_labels(run, task) for task in run.tasks}
    matrix: list[list[Percent]] = []
    for task in tasks if any(known is not None for known in truth.values()) else []:
        memory, row = run.load(task, "memory.pt"), []
        for source in range(1, task + 1):
            for label in run.classes(source):
                rows, known = memory["rows"][memory["labels"] == label], truth[source]
                row.append(None if known is None else percent(known[rows]))
        matrix.append(row)
    if tasks:
        report.show_memory(run, tasks, matrix, [mean(row) for row in matrix])
    return {"memory_purity_matrix": matrix, "memory_purity": mean(matrix[-1])} if matrix else {}


def report_accuracy(run: Run, tasks: list[int], split: str) -> dict[str, Any]:
    """Table 3: each model on each task so far. FAA is the mean of the last row."""
    last = max(tasks, default=0)
    held_out = HeldOut(run, last, split)
    true, sets = held_out.labels, range(1, last + 1)
    own = {t: torch.isin(true, torch.tensor(run.classes(t))) for t in sets}
    if tasks and not len(true) and run.args.split:
        raise Refusal(f"{run.work} has no {split} images to score: try the other --split")
    if unscored := [str(t) for t in sets if not own[t].any()]:
        print(f"\nTask {', '.join(unscored)} has no {split} images, so there is no FAA.")
    if not len(true):
        return {}

    matrix: list[list[Percent]] = [[None] * task for task in range(1, last + 1)]
    for task in tasks:
        predicted = held_out.classify(task)
        for t in (t for t in sets if t <= task):
            matrix[task - 1][t - 1] = percent(predicted[own[t]] == true[own[t]])
    if last == run.tasks[-1] and split == "test":
        for task, part in held_out.by_task(predicted).items():
            storage.save(run.path(task, "predictions.npy"), part)

    per_class = {label: percent(predicted[true == label] == label) for label in run.seen(last)}
    averages = [mean(row) for row in matrix]
    report.show_accuracy(run, matrix, averages, split)
    results = {"accuracy_matrix": matrix, "per_class_accuracy": per_class}
    classes = {label: run.info["class_names"][label] for label in run.seen(last)}
    confused = report.confusions(true, predicted, run.seen(last))
    results |= report.show_classes(run.work, classes, confused, split)
    if unscored or last < run.tasks[-1]:  # a mean over some of the tasks is no FAA
        return results
    summary = {"faa": averages[-1], "forgetting": forgetting(matrix)}
    return results | summary | {"balanced_accuracy": mean(per_class.values())}


def evaluate(run: Run) -> None:
    split, finished = run.args.split or "test", run.finished()  # nothing out of date is scored
    done = {stage: [t for t in run.tasks if (stage, t) in finished] for stage in (2, 3, 4)}
    results = report.begin(run, split)
    results |= report_filter(run, done[2])
    results |= report_memory(run, done[3])
    results |= report_accuracy(run, done[4], split)
    review_list.write(run, done[2], max(done[4], default=0))
    report.finish(run, results)


def main(run: workdir.Run) -> None:
    if run.args.run_all or not run.args.predict:
        evaluate(run)
    if run.args.predict:
        predict.with_last_model(run, run.args.predict)


if __name__ == "__main__":
    from collection.start import start

    start(5, __doc__, main)
