"""Every command-line option, defined once, and the two presets."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

STAGES = {
    1: "01_make_noisy.py",
    2: "02_filter.py",
    3: "03_sample_memory.py",
    4: "04_replay_train.py",
    5: "05_eval.py",
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "size": 128,
        "slim": False,
        "expert_epochs": 5,
        "expert_lr": 1e-4,
        "expert_batch_size": 128,
        "epochs": 50,
        "lr": 1e-3,
        "batch_size": 128,
    },
    "small": {
        "size": 28,
        "slim": True,
        "expert_epochs": 6,
        "expert_lr": 5e-3,
        "expert_batch_size": 64,
        "epochs": 9,
        "lr": 3e-3,
        "batch_size": 128,
    },
}

# The expert of plus has one long training, in place of cross-validation, warm-up and rounds.
PLUS: dict[str, dict[str, Any]] = {
    "paper": {"expert_epochs": 16, "expert_lr": 1e-3},
    "small": {"expert_epochs": 16, "expert_batch_size": 128},
}

DEFAULTS: dict[str, Any] = {
    "method": "dscnl",
    "seed": 0,
    "noise_type": "symmetric",
    "filter": True,
    "memory": 500,
    "beta": 1.0,
}


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and low <= value <= high:
                return value
        except (ValueError, OverflowError):
            pass
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a {'whole ' if kind is int else ''}number {bounds}"
        )

    return parse


def noise_rate(text: str) -> float:
    problem = "is a fraction from 0 up to, but not including, 1"
    try:
        rate = float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        rate = math.nan
    if text.endswith("%") or 1 < rate < 100:
        rate /= 100
    elif "," not in text and 0 <= rate < 1:
        return abs(rate)
    raise argparse.ArgumentTypeError(
        f"the noise rate {problem}: type {rate if 0 <= rate < 1 else 0.3:g}, not {text}"
    )


def integers(text: str) -> list[int]:
    try:
        return [int(item) for item in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not whole numbers with commas between them, such as 3,0,1,2"
        ) from None


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def option(stages: list[int], text: str, **how: Any) -> dict[str, Any]:
    return {"stages": stages, "how": {"help": text, "default": None, **how}}


# Settings shape the results, so run.json records them. The first stage listed owns a setting:
# a new value there outdates that stage and the later ones. Stage 01 takes them all.
SETTINGS = {
    "method": option([2, 3, 4], "the paper's method, or ours (dscnl)", choices=["dscnl", "plus"]),
    "preset": option([1], "paper with CUDA, else small", choices=list(PRESETS)),
    "seed": option([1], "seed of the noise and the training (0)", type=number(int, 0, 2**32)),
    "size": option([1], "image side in pixels (preset)", type=number(int, 8, 512)),
    "class_order": option([1], "such as 3,0,1,2 (label order)", type=integers),
    "tasks": option([1], "classes in each task, such as 2,2,3 (pairs)", type=integers),
    "noise_type": option([1], "how labels flip (symmetric)", choices=["symmetric", "pair"]),
    "any_orientation": option([1], 'the images have no "up"', action="store_true"),
    "filter": option([2], "--no-filter keeps all", action=argparse.BooleanOptionalAction),
    "expert_epochs": option([2], "the expert's epochs on all labels (preset)", type=number(int, 1)),
    "expert_lr": option([2], "the expert's learning rate (preset)", type=number(float, 1e-9)),
    "expert_batch_size": option([2], "the expert's batch (preset)", type=number(int, 4, 65536)),
    "memory": option([3], "images in the replay memory (500)", type=number(int, 1)),
    "epochs": option([4], "training epochs a task (preset)", type=number(int, 1)),
    "lr": option([4], "peak learning rate (preset)", type=number(float, 1e-9)),
    "beta": option([4], "weight of the Mixup loss in Eq. 14 (1)", type=number(float, 0)),
    "batch_size": option([4], "images a training step (preset)", type=number(int, 4, 65536)),
}

# These say where or what to run, and change no file's content.
CONTROLS = {
    "work": option([1], "working directory (runs/<dataset>-<noise>-<settings>)", type=Path),
    "data_dir": option([1], "folder of the MedMNIST files (~/.medmnist)", type=Path),
    "overwrite": option([1], "replace the run in the working directory", action="store_true"),
    "device": option([1, 2, 3, 4, 5], "cpu, cuda or cuda:N (CUDA if present)", type=device),
    "task": option([2, 3, 4], "work on this task alone (all)", type=number(int, 1)),
    "split": option([5], "images to score (test)", choices=["test", "val"]),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (--help lists the options)\n")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were typed."""
    return {name: value for name in SETTINGS if (value := getattr(args, name, None)) is not None}


def defaults(preset: str, method: str) -> dict[str, Any]:
    return DEFAULTS | PRESETS[preset] | (PLUS[preset] if method == "plus" else {})


def default_work(args: argparse.Namespace) -> Path:
    """runs/<dataset>-<noise>, plus the settings given, so that a sweep never collides."""
    source = Path(args.dataset)
    name = source.resolve().stem if source.exists() else source.name.lower()
    words = [name, f"{args.noise:g}"]
    for setting, value in given(args).items():
        label = setting.replace("_", "-")
        if isinstance(value, bool):
            words.append(label if value else f"no-{label}")
        elif isinstance(value, list):
            words.append(label + ".".join(map(str, value)))
        else:
            words.append(value if isinstance(value, str) else f"{label}{value}")
    return Path("runs", "-".join(words))


def parse(stage: int, description: str | None) -> argparse.Namespace:
    """A stage's arguments. After --run-all it takes run_all.sh's, and skips finished work."""
    argv = sys.argv[1:]
    run_all = argv[:1] == ["--run-all"]
    parser = Parser(
        prog="run_all.sh" if run_all else STAGES[stage],
        description="Run the five stages. Finished work is skipped." if run_all else description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if run_all or stage == 1:
        parser.add_argument("dataset", help="blood, path, another MedMNIST set, digits, or a .npz")
        parser.add_argument("noise", type=noise_rate, help="share of labels to corrupt, as 0.3")
    else:
        parser.add_argument("work", type=Path, help="the working directory that stage 01 made")
    for name, entry in (SETTINGS | CONTROLS).items():
        if run_all or stage in entry["stages"] or (stage == 1 and name in SETTINGS):
            parser.add_argument(flag(name), **entry["how"])
    args = parser.parse_args(argv[run_all:])
    args.run_all = run_all
    args.work = (args.work or default_work(args)).expanduser()
    return args
