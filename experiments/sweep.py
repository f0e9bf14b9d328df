"""Run one of the paper's tables, or of ours.

    python -m experiments.sweep methods blood --preset small --seeds 0 1 2
    python -m experiments.sweep methods blood --preset paper --print > commands.txt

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

from collection import formats
from experiments.plan import ON_VALIDATION, TABLES
from methods import METHODS
from support import ROOT, ledger, lock, options, report, storage, workdir
from support.errors import Refusal, one_line_errors

FROM_DATASET = ["class_order", "tasks", "any_orientation"]


def first_difference(args: argparse.Namespace, other: dict[str, Any]) -> int:
    """The first stage that these arguments would make differently from other settings, or 5."""
    settings = options.complete(args.preset, options.given(args))
    differing = [n for n in options.SETTINGS if n in settings and settings[n] != other.get(n)]
    return min((options.owner(name) for name in differing), default=5)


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
    donors = [
        workdir.Run(argparse.Namespace(work=path.parent, device="cpu"), formats.read(path.parent))
        for path in sorted(args.work.parent.glob(f"{glob.escape(prefix)}*/run.json"))
    ]
    shared = [shared_stages(args, donor) for donor in donors]
    if not (stages := max(shared, default=0)):
        return
    donor, chosen = donors[shared.index(stages)], options.given(args)
    steps = [step for step in donor.steps() if step[0] <= stages]
    stamps = [ledger.stamp(*step) for step in steps]
    info = donor.info | {
        "settings": donor.settings | options.complete(args.preset, chosen),
        "chosen": chosen,
        "device": args.device,
    }
    names = ["pretrained.pt", *(name for step in steps for name in ledger.outputs(*step))]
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
    code = [f"{stage:02} {ledger.code(stage, method)}" for stage in method.stages]
    return bool(results.get("code", code) == code)


def plan(sweep: argparse.Namespace, more: list[str]) -> list[list[str]]:
    """run_all.sh's arguments for each run of the table."""
    _, rates, rows = TABLES[sweep.table]
    rows = [row for row in rows if row.split()[0] in sweep.methods]
    more = [*more, "--split", "val"] if sweep.table in ON_VALIDATION else more
    runs = []
    for seed, rate, row in itertools.product(sweep.seeds, sweep.noise or rates, rows):
        words = [sweep.dataset, f"{rate:g}", "--preset", sweep.preset, "--seed", seed]
        words += ["--method", *row.split(), *more]
        name = options.parse(1, None, ["--run-all", *words]).work.name
        runs.append([*words, "--work", str(sweep.out / name)])
    return runs


def main() -> None:
    parser = options.Parser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("table", choices=list(TABLES))
    parser.add_argument("dataset")
    parser.add_argument("--preset", choices=list(options.PRESETS), required=True)
    parser.add_argument("--seeds", nargs="+", default=["0"], help="(0)")
    parser.add_argument("--noise", nargs="+", type=options.noise_rate, help="(the table's rates)")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--out", type=Path, help="where the runs go (runs/<dataset>-<preset>)")
    parser.add_argument("--print", action="store_true", help="list the commands, and run none")
    sweep, more = parser.parse_known_args()
    if taken := {"--seed", "--method", "--work"} & {word.partition("=")[0] for word in more}:
        parser.error(f"the sweep sets {taken.pop()} itself: use --seeds, --methods or --out")
    sweep.out = sweep.out or Path(
        "runs", f"{options.dataset_name(sweep.dataset).lower()}-{sweep.preset}"
    )

    failed = []
    for words in plan(sweep, more):
        args = options.parse(1, None, ["--run-all", *words])
        command = ["bash", str(ROOT / "run_all.sh"), *words]
        if is_finished(args):
            continue
        print(shlex.join(["env", f"PYTHON={sys.executable}", *command]))
        if sweep.print:
            continue
        if not args.work.exists():
            with contextlib.suppress(Refusal, OSError):  # then it computes its own
                borrow(args)
        if subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}).returncode:
            failed.append(str(args.work))
    if failed:
        sys.exit(f"error: these runs failed; repeat the command to retry: {', '.join(failed)}")
    if not sweep.print:
        print(f"\nThe table's runs are finished. experiments.tables reports {sweep.out}")


if __name__ == "__main__":
    with one_line_errors(1):
        main()
