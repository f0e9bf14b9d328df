"""Which of the paper's claims hold in a sweep's results.

    python -m experiments.claims runs/blood-small

A claim says that one row has a higher FAA than another. It is judged on their differences, seed by
seed: it held, or did not, if the 95% interval of the mean difference lies on one side of zero.
"""

import argparse
import math
import statistics
from pathlib import Path

from scipy import stats

from experiments.tables import Cell, Results, as_markdown
from support.errors import Refusal, one_line_errors

NOISES = [0.3, 0.6]
CLAIMS = {  # the row that is said to be better, and the other
    "DSCNL beats ER": ("dscnl", "er"),
    "DSCNL beats DER": ("dscnl", "der"),
    "the filter helps": ("dscnl", "dscnl --no-filter"),
    "Mixup helps": ("dscnl", "dscnl --beta 0.0"),
    "uncertainty beats random sampling": ("dscnl", "dscnl --sampler random"),
    "uncertainty beats a reservoir": ("dscnl", "dscnl --sampler reservoir"),
    "a memory of 500 beats 200": ("dscnl", "dscnl --memory 200"),
    "a memory of 1,000 beats 500": ("dscnl --memory 1000", "dscnl"),
    "mixed views beat affine ones": ("dscnl", "dscnl --views affine"),
    "mixed views beat pixel ones": ("dscnl", "dscnl --views pixel"),
}


def verdict(gains: list[float]) -> str:
    """By Student's t."""
    if not gains:
        return "not run"
    if len(gains) == 1:
        return "needs more seeds"
    standard_error = statistics.stdev(gains) / math.sqrt(len(gains))
    reach = stats.t.ppf(0.975, len(gains) - 1) * standard_error
    gain = statistics.mean(gains)
    if abs(gain) <= reach:
        return "too small to tell"
    return "held" if gain > 0 else "did not hold"


def difference(results: Results, better: str, worse: str, noise: float) -> Cell:
    high = results.by_seed(better, noise)
    low = results.by_seed(worse, noise)
    gains = [high[seed]["faa"] - low[seed]["faa"] for seed in high if seed in low]
    papers_high = results.cell(better, noise).paper
    papers_low = results.cell(worse, noise).paper
    if papers_high is None or papers_low is None:
        return Cell(gains)
    return Cell(gains, papers_high - papers_low)


def claims(folder: Path) -> str:
    results = Results(folder)
    header = ["the paper's claim"]
    for noise in NOISES:
        header += [f"gain at {noise}", "verdict"]
    rows = []
    for claim, pair in CLAIMS.items():
        cells = [difference(results, *pair, noise) for noise in NOISES]
        if any(cell.values for cell in cells):
            rows.append([claim])
            for cell in cells:
                rows[-1] += [cell.text(), verdict(cell.values)]
    if not rows:
        raise Refusal(f"{folder} has no pair of runs to judge: sweep the paper's tables first")
    return as_markdown([header, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="made by a sweep")
    print(claims(parser.parse_args().folder))


if __name__ == "__main__":
    with one_line_errors(5):
        main()
