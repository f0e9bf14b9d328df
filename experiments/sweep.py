"""Run one of the paper's tables, or of ours.

    python -m experiments.sweep methods blood --preset small --seeds 0 1 2
    python -m experiments.sweep methods blood --preset paper --print > commands.txt
    python -m experiments.sweep methods digits --preset small --methods dscnl --vary beta 0.5 2

Finished runs are skipped, and a run starts from another's files as far as their settings agree.
Any other option, such as --data-dir, goes on to run_all.sh.
"""

import argparse
import contextlib
import glob
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from collection.start import look_at
from experiments.plan import TABLES
from methods import METHODS
from support import ROOT, ledger, lock, options, report, sources, storage, workdir
from support.errors import Refusal, one_line_errors

FROM_DATASET = ["class_order", "tasks", "any_orientation"]


def first_difference(args: argparse.Namespace, other: dict[str, Any]) -> int:
    """The first stage that these arguments would make differently from other settings, or 5."""
    settings = options.complete(METHODS, args.preset, options.given(args))
    owners = options.owners(METHODS)
    differing = [name for name in settings if settings[name] != other.get(name)]
    return min((owners[name] for name in differing if name in owners), default=5)


def shared_stages(args: argparse.Namespace, donor: workdir.Run) -> int:
    """How many stages of another run are current, and just what this one would compute."""
    limit = first_difference(args, donor.settings)
    # Left out here, these would come from the dataset, which only stage 01 reads.
    own = any(name in donor.info["chosen"] and not getattr(args, name) for name in FROM_DATASET)
    if own or limit == 1 or not all(donor.has(task, "images.npy") for task in donor.tasks):
        return 0
    unusable = set(donor.steps()) - donor.finished()
    for step in donor.steps():  # a file that was edited by hand is not what the stage computes
        name = ledger.outputs(*step)[0]
        if donor.checksum(name) != donor.info["written"].get(name):
            unusable.add(step)
    return min([limit, *(stage for stage, _ in unusable)]) - 1


def borrow(args: argparse.Namespace) -> None:
    """Start a new working directory from the one beside it that has the most in common."""
    prefix = "".join(args.work.name.rpartition(f"-{args.noise:g}-")[:2])  # the dataset and noise
    neighbours = sorted(args.work.parent.glob(f"{glob.escape(prefix)}*/run.json"))
    donors = [look_at(path.parent) for path in neighbours]
    shared = [shared_stages(args, donor) for donor in donors]
    if not (stages := max(shared, default=0)):
        return
    donor = donors[shared.index(stages)]
    chosen = options.given(args)
    inherited = {n: value for n, value in donor.settings.items() if n not in donor.method.settings}
    steps = [step for step in donor.steps() if step[0] <= stages]
    stamps = [ledger.stamp(*step) for step in steps]
    info = donor.info | {
        "settings": inherited | options.complete(METHODS, args.preset, chosen),
        "chosen": chosen,
        "device": args.device,
    }
    names = ["pretrained.pt"]
    for step in steps:
        names += ledger.outputs(*step) + donor.extras(*step)
    for key, wanted in {"steps": stamps, "written": names, "last_seen": names}.items():
        info[key] = {name: value for name, value in info[key].items() if name in wanted}
    with (
        lock.hold(donor.work),
        tempfile.TemporaryDirectory(prefix=".", dir=args.work.parent) as folder,
    ):
        draft = Path(folder, "run")
        for path in filter(Path.exists, (donor.work / name for name in names)):
            target = draft / path.relative_to(donor.work)
            target.parent.mkdir(parents=True, exist_ok=True)
            # Images are linked, to spare the disk. The rest is copied, since people edit it.
            (os.link if path.name.endswith("images.npy") else shutil.copy)(path, target)
        storage.save(draft / "run.json", info)
        draft.rename(args.work)
    print(f"reusing {donor.work} up to stage {stages:02}")


def is_finished(args: argparse.Namespace) -> bool:
    path = args.work / report.RESULTS[args.split or "test"]
    results = storage.load(path) if path.exists() else {}
    if "faa" not in results or first_difference(args, results["settings"]) < 5:
        return False
    method = METHODS[results["settings"]["method"]]
    code = [f"{stage:02} {sources.checksum(stage)}" for stage in method.stages]
    return bool(results.get("code", code) == code)


def rows_for(table: str, methods: list[str] | None) -> list[str]:
    """These methods' rows. One that the table lacks stands in for the table's first."""
    rows = [row.split() for row in TABLES[table].rows]
    if methods is None:
        return TABLES[table].rows
    chosen = []
    for method in methods:
        own = [row for row in rows if row[0] == method]
        like_the_first = [row for row in rows if row[0] == rows[0][0]]
        chosen += [" ".join([method, *row[1:]]) for row in own or like_the_first]
    return chosen


def arguments_of(words: list[str]) -> argparse.Namespace:
    return options.parse(METHODS, 1, None, ["--run-all", *words])


def command_of(words: list[str]) -> list[str]:
    return ["env", f"PYTHON={sys.executable}", "bash", str(ROOT / "run_all.sh"), *words]


def run(words: list[str]) -> bool:
    """Call run_all.sh, from a neighbour's files if there are any. False if it fails."""
    args = arguments_of(words)
    if not args.work.exists():
        with contextlib.suppress(Refusal, OSError):  # then it computes its own
            borrow(args)
    return subprocess.run(command_of(words)).returncode == 0


def plan(sweep: argparse.Namespace, more: list[str]) -> list[list[str]]:
    """run_all.sh's arguments for each run of the table."""
    rates = sweep.noise or TABLES[sweep.table].rates
    rows = [row.split() for row in rows_for(sweep.table, sweep.methods)]
    for setting, *values in sweep.vary:
        rows = [[*row, options.flag(setting), value] for row in rows for value in values]
    if TABLES[sweep.table].split == "val":
        more = [*more, "--split", "val"]
    runs = []
    for seed, rate, row in itertools.product(sweep.seeds, rates, rows):
        words = [sweep.dataset, f"{rate:g}", "--preset", sweep.preset, "--seed", seed]
        words += ["--method", *row, *more]
        runs.append([*words, "--work", str(sweep.out / arguments_of(words).work.name)])
    return runs


def main() -> None:
    parser = options.Parser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("table", choices=list(TABLES))
    parser.add_argument("dataset")
    parser.add_argument("--preset", choices=list(options.PRESETS), required=True)
    parser.add_argument("--seeds", nargs="+", default=["0"], help="(0)")
    parser.add_argument("--noise", nargs="+", type=options.noise_rate, help="(the table's rates)")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), help="(the table's)")
    vary = "a setting and its values, such as: lr 0.001 0.01"
    parser.add_argument("--vary", nargs="+", action="append", default=[], help=vary)
    parser.add_argument("--out", type=Path, help="where the runs go (runs/<dataset>-<preset>)")
    parser.add_argument("--print", action="store_true", help="list the commands, and run none")
    sweep, more = parser.parse_known_args()
    if taken := {"--seed", "--method", "--work"} & {word.partition("=")[0] for word in more}:
        parser.error(f"the sweep sets {taken.pop()} itself: use --seeds, --methods or --out")
    if any(len(words) < 2 for words in sweep.vary):
        parser.error(f"--vary takes {vary}")
    dataset = options.dataset_name(sweep.dataset).lower()
    sweep.out = sweep.out or Path("runs", f"{dataset}-{sweep.preset}")

    failed = []
    for words in plan(sweep, more):
        args = arguments_of(words)
        if is_finished(args):
            continue
        print(shlex.join(command_of(words)))
        if not sweep.print and not run(words):
            failed.append(str(args.work))
    if failed:
        sys.exit(f"error: these runs failed; repeat the command to retry: {', '.join(failed)}")
    if not sweep.print:
        print(f"\nThe table's runs are finished. experiments.tables reports {sweep.out}")


if __name__ == "__main__":
    with one_line_errors(1):
        main()
