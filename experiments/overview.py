"""One table of several sweeps: a row for each set and noise, and a column for each method.

    python -m experiments.overview runs/blood-small runs/retina-small

A baseline that has test results at several learning rates is shown at its default one.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from experiments.plan import TABLES
from experiments.tables import Cell, Result, Results, as_markdown
from support.errors import one_line_errors

COLUMNS = TABLES["overview"].rows
NOISES = {
    "0": (0, ""),
    "0.3": (0.3, ""),
    "0.6": (0.6, ""),
    "pair 0.3": (0.3, " --noise-type pair"),
}


def kept(run: Result) -> float:
    return statistics.fmean(100 * task["kept"] / task["images"] for task in run["filter"])


def rows(results: Results) -> Iterator[list[str]]:
    for label, (noise, more) in NOISES.items():
        runs = {column: results.by_seed(column + more, noise).values() for column in COLUMNS}
        if ours := runs["plus"]:
            cells = [[run["faa"] for run in own] for own in runs.values()]
            cells.append(list(map(kept, ours)))
            for measure in "filter_purity", "filter_recall":
                cells.append([run[measure] for run in ours if run[measure] is not None])
            yield [results.dataset["name"], label, *(Cell(values).text() for values in cells)]


def overview(folders: list[Path]) -> str:
    header = ["FAA on", "added noise", *COLUMNS, "plus keeps", "purity", "recall"]
    return as_markdown([header, *(row for folder in folders for row in rows(Results(folder)))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each made by a sweep")
    print(overview(parser.parse_args().folders))


if __name__ == "__main__":
    with one_line_errors(5):
        main()
