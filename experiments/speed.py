"""Time the pipeline beside Avalanche's Replay, with the same network, images and batch size.

    python -m experiments.speed blood 0.3 [run_all.sh's options]

Needs avalanche-lib. It gives the time and the FAA of whole commands, start-up included, and then
stage 04's images a second. --stages-only gives each stage's time and memory instead.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F

import common
from collection.start import look_at
from support import PACKAGE, ROOT, devices, options, storage, workdir

PEER_EPOCHS = 10
COMMANDS = ["dscnl", "plus", "plus --epochs 4 --expert-epochs 6"]  # what follows --method
ROUNDS = 2  # of our rates, before Avalanche's run and again after it: machines drift


def measure(*words: str | Path, program: str = sys.executable) -> tuple[float, float, str]:
    """Run a program. Returns the seconds, the peak resident memory in GB, and what it printed."""
    start = time.perf_counter()
    with subprocess.Popen([program, *words], stdout=subprocess.PIPE, text=True) as child:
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


def time_whole(arguments: list[str], work: Path) -> float:
    return measure(ROOT / "run_all.sh", *arguments, "--work", work, program="bash")[0]


def time_peer(work: Path, epochs: int, workers: int) -> tuple[float, float, float]:
    """Avalanche's seconds as a whole command, its FAA, and its images a second while it trains."""
    peer = "-W", "ignore", "-m", f"{PACKAGE}experiments.avalanche_replay"
    seconds, _, output = measure(*peer, work, f"--epochs={epochs}", f"--workers={workers}")
    faa, rate = (float(line.split()[-1]) for line in output.splitlines()[-2:])
    return seconds, faa, rate


def our_rates(run: workdir.Run) -> tuple[float, float, float]:
    """Images a second in stage 04's loop, in its steps alone, and in bare forward and backward."""
    images, recipe = run.images(1), run.recipe(1)
    labels = common.positions(run.load(1, "labels.npy"), run.classes(1)).to(run.device)
    model = common.ResNet18(len(run.classes(1)), images.shape[3], run.settings["slim"])
    model = model.to(run.device)
    pool = torch.arange(len(labels), device=run.device)
    batch = 2 * recipe.batch_size  # with its Mixup twins, as Avalanche's is with its replay half
    recipe = replace(recipe, epochs=math.ceil(50 / recipe.epoch_steps(len(pool))))

    start = time.perf_counter()
    steps = import_module("04_replay_train").soft_replay(model, images, labels, pool, recipe)
    ours = steps * batch / (time.perf_counter() - start)  # the last step waits for the GPU

    rows = common.batches(pool, batch, 1)[0]
    x, y = common.to_float(images[rows]), labels[rows]
    trainer = recipe.trainer(model, recipe.lr, steps, "bare")
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step(F.cross_entropy(model(x), y))
    step = steps * batch / (time.perf_counter() - start)

    start = time.perf_counter()
    for _ in range(steps):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        model.zero_grad()
    loss.item()
    return ours, step, steps * batch / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages-only", action="store_true", help="needs no Avalanche")
    args, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.environ["PYTHON"] = sys.executable
        if args.stages_only:
            return time_stages(arguments, Path(folder, "run"))
        rows = {}
        for number, command in enumerate(COMMANDS):
            work = Path(folder, str(number))
            words = [*arguments, "--method", *command.split()]
            rows[command] = time_whole(words, work), storage.load(work / "results.json")["faa"]
        print(f"a finished run_all.sh, repeated: {time_whole(words, work):.1f} s")

        work = Path(folder, "0")
        counts = [count for count in (0, 1, 2, 4, 8, 16) if count <= (os.cpu_count() or 1)]
        trials = {workers: time_peer(work, 1, workers)[2] for workers in counts}
        workers = max(trials, key=trials.__getitem__)
        print("Avalanche by worker count:", {count: round(rate) for count, rate in trials.items()})

        devices.tune_process()
        run = look_at(work)
        before = [our_rates(run) for _ in range(ROUNDS)]
        seconds, peer_faa, peer = time_peer(work, PEER_EPOCHS, workers)
        ours, step, bare = torch.tensor(before + [our_rates(run) for _ in range(ROUNDS)]).mean(0)
    rows[f"Avalanche, {PEER_EPOCHS} epochs a task"] = seconds, peer_faa
    for name, (total, faa) in rows.items():
        print(f"{name}: {total:.1f} s, {total / seconds:.2f}x Avalanche's; FAA {faa:.1f}")
    print(f"stage 04: {ours:.0f} images a second")
    for name, rate in ("Avalanche", peer), ("the step alone", step), ("forward-backward", bare):
        print(f"{name}: {rate:.0f}; stage 04 runs at {ours / rate:.2f}x that")


if __name__ == "__main__":
    main()
