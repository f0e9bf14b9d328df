"""Accuracy against seconds, beside Avalanche's Replay with the same network and images.

    python -m experiments.speed blood 0.3 [--out FILE.csv] [run_all.sh's options]

Needs avalanche-lib. It chooses Avalanche's workers by the clock, and its rate and schedule on the
validation split. Then it times whole commands of both sides at several lengths, and writes a table
and a figure. --stages-only gives the time and memory of each of our stages instead.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from experiments.plan import SEARCHED
from experiments.tables import publish
from support import PACKAGE, ROOT, figures, options, storage

PEER = "Avalanche's Replay"
PEER_EPOCHS = [2, 5, 10, 20, 40]
OUR_EPOCHS = [(1, 1), (1, 2), (2, 3), (4, 6)]  # the model's and the expert's, besides the defaults


class Lap(NamedTuple):
    side: str
    options: str
    seconds: float
    faa: float


def measure(
    *words: str | Path, program: str = sys.executable, env: Mapping[str, str] = os.environ
) -> tuple[float, float, str]:
    """Run a program. Returns the seconds, the peak resident memory in GB, and what it printed."""
    start = time.perf_counter()
    with subprocess.Popen([program, *words], stdout=subprocess.PIPE, text=True, env=env) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"error: {words[0]} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e9, output


def time_stages(arguments: list[str], work: Path) -> None:
    total = 0.0
    for script in options.STAGES.values():
        seconds, memory, _ = measure(ROOT / script, "--run-all", *arguments, "--work", work)
        print(f"{script:20} {seconds:6.1f} s {memory:6.2f} GB")
        total += seconds
    disk = sum(path.stat().st_size for path in work.rglob("*")) / 1e9
    print(f"{'all five':20} {total:6.1f} s {disk:6.2f} GB on disk")


def announce(lap: Lap) -> Lap:
    print(f"{lap.side} {lap.options}: FAA {lap.faa:.1f} in {lap.seconds:.0f} s", flush=True)
    return lap


def time_ours(arguments: list[str], work: Path, more: str) -> Lap:
    words = [*arguments, "--method", "plus", *more.split()]
    seconds, _, _ = measure(ROOT / "run_all.sh", *words, "--work", work, program="bash")
    faa = storage.load(work / "results.json")["faa"]
    return announce(Lap("plus", more, seconds, round(faa, 1)))  # as the peer prints its own


def time_peer(work: Path, more: str, env: Mapping[str, str] = os.environ) -> Lap:
    """On the tasks that our stage 01 has cut, so its time leaves that out."""
    peer = "-W", "ignore", "-m", f"{PACKAGE}experiments.avalanche_replay"
    seconds, _, output = measure(*peer, work, *more.split(), env=env)
    return announce(Lap(PEER, more, seconds, float(output.split()[-1])))


def tune_peer(work: Path, usual_rate: float, epochs: int, jobs: int) -> str:
    """Its best options for a run of this length."""
    cores = os.cpu_count() or 1
    counts = [f"--workers {n}" for n in sorted({cores // 4, cores // 2, cores - 1})]
    workers = min(counts, key=lambda own: time_peer(work, f"{own} --epochs 2 --split val").seconds)

    def score(recipe: str) -> float:
        # Only their accuracy counts, so the runs may divide the cores among them.
        env = os.environ | {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
        return time_peer(work, f"{recipe} --epochs {epochs} --split val", env).faa

    place = SEARCHED.index(usual_rate)
    rates = SEARCHED[place - 1 : place + 2]
    recipes = [
        f"--lr {lr} --schedule {schedule} {workers}"
        for lr, schedule in itertools.product(rates, ["falling", "steady"])
    ]
    with ThreadPoolExecutor(jobs) as pool:
        scores = list(pool.map(score, recipes))
    return recipes[scores.index(max(scores))]


def race(arguments: list[str], folder: Path, peer_epochs: list[int], jobs: int) -> list[Lap]:
    short = "--epochs {} --expert-epochs {} --sampler reservoir"  # a reservoir takes no votes
    ours = [*(short.format(*epochs) for epochs in OUR_EPOCHS), ""]
    laps = [time_ours(arguments, folder / str(n), more) for n, more in enumerate(ours)]
    first_run = folder / "0"
    preset = storage.load(first_run / "results.json")["settings"]["preset"]
    middle_length = statistics.median_low(peer_epochs)
    best = tune_peer(first_run, options.PRESETS[preset]["lr"], middle_length, jobs)
    return laps + [time_peer(first_run, f"--epochs {epochs} {best}") for epochs in peer_epochs]


def outcome(laps: list[Lap]) -> str:
    """How soon we reach the best accuracy that the peer has at any length."""
    peers = [lap for lap in laps if lap.side == PEER]
    goal = max(peers, key=lambda lap: (lap.faa, -lap.seconds))
    as_good = [lap.seconds for lap in laps if lap.side != PEER and lap.faa >= goal.faa]
    text = f"{PEER} is best with {goal.faa:.1f}, in {goal.seconds:.0f} s. "
    if not as_good:
        return text + "plus does not reach that."
    return text + f"plus reaches that in {min(as_good) / goal.seconds:.2f} of the time."


def chart(laps: list[Lap]) -> Figure:
    figure = Figure((5, 3.5), layout="tight")
    axes = figure.add_subplot(xlabel="seconds for the whole command", ylabel="test FAA (%)")
    for side in "plus", PEER:
        own = [lap for lap in laps if lap.side == side]
        axes.plot([lap.seconds for lap in own], [lap.faa for lap in own], "o-", label=side)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages-only", action="store_true", help="needs no Avalanche")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.csv"), help="(%(default)s)")
    parser.add_argument("--peer-epochs", type=int, nargs="+", default=PEER_EPOCHS)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once in the peer's search (1)")
    args, arguments = parser.parse_known_args()
    os.environ["PYTHON"] = sys.executable
    with tempfile.TemporaryDirectory(dir=".") as folder:
        if args.stages_only:
            return time_stages(arguments, Path(folder, "run"))
        args.out.parent.mkdir(parents=True, exist_ok=True)
        laps = race(arguments, Path(folder), args.peer_epochs, args.jobs)
    rows = [[lap.side, lap.options, f"{lap.seconds:.0f}", f"{lap.faa:.1f}"] for lap in laps]
    publish(args.out, [["whole command", "options", "seconds", "test FAA"], *rows])
    figures.save(chart(laps), args.out.with_suffix(".png"))
    print(outcome(laps))


if __name__ == "__main__":
    main()
