"""Make the results of the small preset that docs/results.md reports.

    python -m experiments.measure DATA [--only blood colon-tissue] [--methods plus] [--seeds 0]

DATA holds the datasets, under the names in SETS. The runs go to runs/, and each one's results are
copied to experiments/results. A result that is there, and was made by this code, is not made
again: so the command can be stopped and repeated, and two can work on different sets at once.
"""

import argparse
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from experiments import sweep
from experiments.plan import BASELINES, RATES, SEARCHED, TABLES
from methods import METHODS
from support import PACKAGE, ROOT, options, report, storage
from support.errors import Refusal, one_line_errors

KEPT = ROOT / "experiments/results"
FIRST = 0  # the seed of what is run only once
NO_MEMORY = ["finetune", "si"]  # they keep only the last task, so their rates are not searched
FORGETFUL = [*NO_MEMORY, "agem"]  # run with one seed
TUNED = [name for name in BASELINES if name not in NO_MEMORY]
CANDIDATES = SEARCHED[1:]  # in nine epochs, the lowest rate learns too little
FINALISTS = 3

RIVALS = TABLES["overview"].rows
PAIR = [f"{row} --noise-type pair" for row in RIVALS]
ORDERS = TABLES["orders"].rows
ABLATIONS = [row for name in ["parts", "sampler", "memory", "views"] for row in TABLES[name].rows]


class Set(NamedTuple):
    source: str  # a name that run_all.sh knows, or a file or folder in DATA
    rows: list[tuple[list[float], list[str]]]  # rates of noise, and the rows to run at each
    search: tuple[str, tuple[float, ...]]  # the set and noises that choose the baselines' rates
    options: str = ""
    ablations: tuple[tuple[float, str, str], ...] = ()  # a noise, a method, and a script to run


SETS = {
    "blood": Set(
        "blood",
        [
            (RATES, TABLES["methods"].rows),
            ([0, 0.3, 0.6], RIVALS),
            ([0.3], [*PAIR, *ORDERS]),
            ([0.3, 0.6], [row for row in ABLATIONS if row.startswith("dscnl")]),
        ],
        ("blood", (0.3, 0.6)),
        ablations=((0.6, "dscnl", "ablate_filter --rows 0 1 2"),),
    ),
    "colon-tissue": Set(
        "colon-tissue/",
        [([0, 0.3, 0.6], [*TABLES["methods"].rows, *TABLES["stronger"].rows])],
        ("colon-tissue", (0.3, 0.6)),
        "--any-orientation --tasks 2,2,2,2",
        ablations=((0.3, "plus", "ablate_plus --rows 2 4 5 6"),),
    ),
    "cifar10n-true": Set("cifar10n-true.npz", [([0], RIVALS)], ("cifar10n-worst", (0,))),
    "cifar10n-single": Set("cifar10n-single.npz", [([0], RIVALS)], ("cifar10n-worst", (0,))),
    "cifar10n-worst": Set("cifar10n-worst.npz", [([0], RIVALS)], ("cifar10n-worst", (0,))),
    "retina": Set("retina", [([0, 0.3], RIVALS)], ("retina", (0.3,))),
    "breast": Set("breast", [([0, 0.3], RIVALS)], ("breast", (0.3,))),
    "digits": Set(
        "digits",
        [([0.3], RIVALS)],
        ("digits", (0.3,)),
        ablations=((0.3, "dscnl", "ablate_filter --rows 0 3"),),
    ),
}


def words_for(data: Path, name: str, noise: float, row: str, seed: int) -> list[str]:
    """run_all.sh's arguments."""
    source = SETS[name].source
    is_named = source.isalpha()
    words = [source if is_named else str(data / source), f"{noise:g}", "--data-dir", str(data)]
    words += ["--preset", "small", "--seed", str(seed), "--method", *row.split()]
    words += SETS[name].options.split()
    work = Path("runs", f"{name}-small", sweep.arguments_of(words).work.name)
    return [*words, "--work", str(work)]


def kept_folder(work: Path) -> Path:
    return KEPT / work.parent.name / work.name


def finish(words: list[str]) -> None:
    args = sweep.arguments_of(words)
    if not sweep.is_finished(args) and not sweep.run(words):
        raise Refusal(f"{args.work} failed: repeat the command to retry")


def faa(words: list[str]) -> float:
    """Of one run, which is made and kept unless it has been."""
    args = sweep.arguments_of(words)
    made = args.work / report.RESULTS[args.split or "test"]
    args.work = kept_folder(args.work)
    if not sweep.is_finished(args):
        finish(words)
        args.work.mkdir(parents=True, exist_ok=True)
        for ablation in args.work.glob("*.csv"):  # it is of the earlier run
            ablation.unlink()
        storage.save(args.work / made.name, storage.load(made))
    return float(storage.load(args.work / made.name)["faa"])


@cache
def best_rate(data: Path, name: str, noises: tuple[float, ...], method: str) -> float:
    """The rate with the best validation FAA over these noises. Only the best go on to the next.

    The first noise tries every rate, because a baseline's score can have several peaks.
    """
    totals = dict.fromkeys(CANDIDATES, 0.0)
    rates = CANDIDATES
    for noise in noises:
        for rate in rates:
            row = f"{method} --lr {rate} --split val"
            totals[rate] += faa(words_for(data, name, noise, row, FIRST))
        rates = sorted(rates, key=lambda own: -totals[own])[:FINALISTS]
    return rates[0]


def forget_other_rates(name: str, method: str, rate: float) -> None:
    """Test results at a rate that an earlier search chose would split the method's row."""
    for path in KEPT.glob(f"{name}-small/*/{report.RESULTS['test']}"):
        settings = storage.load(path)["settings"]
        if settings["method"] == method and settings["lr"] != rate:
            path.unlink()


def ablate(words: list[str], command: str) -> None:
    work = sweep.arguments_of(words).work
    if any(kept_folder(work).glob("*.csv")):
        return
    finish(words)
    script, *more = command.split()
    if subprocess.call([sys.executable, "-m", f"{PACKAGE}experiments.{script}", work, *more]):
        raise Refusal(f"{script} failed on {work}: repeat the command to retry")
    for table in work.glob("*ablation.csv"):
        shutil.copy(table, kept_folder(work))


def measure(data: Path, name: str, methods: list[str], seed: int) -> None:
    cells = [(noise, row) for rates, rows in SETS[name].rows for noise in rates for row in rows]
    for noise, row in cells:
        method = row.split()[0]
        if method not in methods or (method in FORGETFUL and seed != FIRST):
            continue
        if method in TUNED:
            rate = best_rate(data, *SETS[name].search, method)
            forget_other_rates(name, method, rate)
            row += f" --lr {rate}"
        faa(words_for(data, name, noise, row, seed))
    for noise, method, command in SETS[name].ablations:
        if method in methods and seed == FIRST:
            ablate(words_for(data, name, noise, method, seed), command)


def main() -> None:
    parser = options.Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the datasets")
    parser.add_argument("--only", nargs="+", choices=list(SETS), default=list(SETS), help="(all)")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="(0 1 2)")
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.only:
            measure(args.data, name, args.methods, seed)
    print(f"\nThe results are in {KEPT}")


if __name__ == "__main__":
    with one_line_errors(1):
        main()
