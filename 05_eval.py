"""Stage 05: the accuracy matrix and the final average accuracy, FAA (paper 4.2-4.4).

Reads   whatever the earlier stages have finished, the true labels, and the test or val images
Writes  results.json, suspects.csv, five figures (confidence, suspects, memory, accuracy,
        confusion), and each task's predictions.npy
        With --split val: results_val.json, accuracy_val.png and confusion_val.png in place of the
        test split's, and no list or predictions

With --predict it reads only run.json, the last model and your images, and writes predictions.csv.

Every figure but the noise rates is in percent.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from common import Percent, mean, percent

if TYPE_CHECKING:
    from support.workdir import Run

Matrix = list[list[Percent]]  # a row for each model, and in it a column for each task so far


def accuracy_matrix(tasks: int, hits: Callable[[int, int], Tensor]) -> Matrix:
    """Table 3. hits(t, j) says which of task j's images the model after task t gets right.

    That model chooses among all the classes that it has seen, and is not told the task.
    """
    matrix = []
    for t in range(1, tasks + 1):
        matrix.append([percent(hits(t, j)) for j in range(1, t + 1)])
    return matrix


def final_average_accuracy(matrix: Matrix) -> Percent:
    """Each task counts alike, however many images it has."""
    return mean(matrix[-1])


def forgetting(matrix: Matrix) -> Percent:
    """How far each earlier task ended below its best earlier accuracy, on average."""
    drops = []
    for j, final in enumerate(matrix[-1][:-1]):
        earlier = [row[j] for row in matrix[j:-1]]
        known = [accuracy for accuracy in earlier if accuracy is not None]
        if known and final is not None:
            drops.append(max(known) - final)
    return mean(drops)


# ---- The stage ----


def evaluate(run: Run) -> None:
    from folders import evaluation, held_out

    scored = held_out.HeldOut(run, run.args.split or "test")
    matrix = accuracy_matrix(scored.learnt, scored.hits)
    summary = {}
    if scored.is_complete:  # a mean over some of the tasks is no FAA
        summary = {"faa": final_average_accuracy(matrix), "forgetting": forgetting(matrix)}

    # Tables 3, 6 and 7, the figures, the review list and results.json.
    evaluation.report(run, scored, matrix, summary)


def main(run: Run) -> None:
    from folders import predict

    if run.args.run_all or not run.args.predict:
        evaluate(run)
    if run.args.predict:
        predict.with_last_model(run, run.args.predict)


if __name__ == "__main__":
    from collection.start import start

    start(5, __doc__, main)
