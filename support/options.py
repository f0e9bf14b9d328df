"""Every command-line option, defined once, and the presets."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from support.errors import Refusal
from support.method import Methods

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
        "expert_epochs": 4,
        "expert_lr": 3e-3,
        "expert_batch_size": 128,
        "epochs": 9,
        "lr": 3e-3,
        "batch_size": 128,
    },
}

# With --pretrained: the standard ResNet18, which then needs only a few epochs.
HUB_WEIGHTS = "timm/resnet18.a1_in1k"
FINE_TUNE = {
    "slim": False,
    "expert_lr": 1e-3,
    "expert_batch_size": 64,
    "lr": 1e-3,
    "batch_size": 64,
}
PRETRAINED: dict[str, dict[str, Any]] = {
    "paper": FINE_TUNE | {"expert_epochs": 5, "epochs": 10},
    "small": FINE_TUNE | {"expert_epochs": 4, "epochs": 4, "size": 64},
}

DEFAULTS: dict[str, Any] = {
    "method": "dscnl",
    "seed": 0,
    "noise_type": "symmetric",
    "pretrained": None,
    "mirror": True,
    "filter": True,
    "memory": 500,
    "sampler": "uncertainty",
    "views": "mix",
    "beta": 1.0,
}
# The settings that make a run another experiment, and not the same one at another scale.
ABLATIONS = [name for name in DEFAULTS if name not in ("method", "seed")]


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
    "method": option([2, 3, 4], "(dscnl; for a folder or a table, frozen)"),
    "preset": option([1], "paper with CUDA, else small", choices=list(PRESETS)),
    "seed": option([1], "seed of the noise and the training (0)", type=number(int, 0, 2**32)),
    "size": option([1], "image side in pixels (preset)", type=number(int, 8, 512)),
    "class_order": option([1], "such as 3,0,1,2 (label order)", type=integers),
    "tasks": option([1], "classes in each task, such as 2,2,3", type=integers),
    "noise_type": option([1], "how labels flip (symmetric)", choices=["symmetric", "pair"]),
    "any_orientation": option([1], 'the images have no "up"', action="store_true"),
    "mirror": option(
        [1], "--no-mirror never swaps left and right", action=argparse.BooleanOptionalAction
    ),
    "pretrained": option(
        [1],
        "pretrained weights: a file, or for frozen a timm name",
        nargs="?",
        const=True,
        metavar="FILE",
    ),
    "filter": option([2], "--no-filter keeps all", action=argparse.BooleanOptionalAction),
    "expert_epochs": option([2], "the expert's epochs on all labels (preset)", type=number(int, 1)),
    "expert_lr": option([2], "the expert's learning rate (preset)", type=number(float, 1e-9)),
    "expert_batch_size": option([2], "the expert's batch (preset)", type=number(int, 4, 65536)),
    "memory": option([3], "images in the replay memory (500)", type=number(int, 1)),
    "sampler": option([3], "(uncertainty)", choices=["uncertainty", "random", "reservoir"]),
    "views": option([3], "transforms behind the votes (mix)", choices=["mix", "affine", "pixel"]),
    "epochs": option([4], "training epochs a task (preset)", type=number(int, 1)),
    "lr": option([4], "peak learning rate (preset)", type=number(float, 1e-9)),
    "beta": option([4], "weight of the Mixup loss in Eq. 14 (1)", type=number(float, 0)),
    "batch_size": option([4], "images a training step (preset)", type=number(int, 4, 65536)),
}

# These say where or what to run, and change no file's content.
CONTROLS = {
    "work": option([1], "working directory (runs/<dataset>-<noise>-<settings>)", type=Path),
    "data_dir": option([1], "folder of the MedMNIST files (~/.medmnist)", type=Path),
    "append": option([1], "add the dataset to the run in --work", action="store_true"),
    "overwrite": option([1], "replace the run in the working directory", action="store_true"),
    "undo": option([1], "take back a collection's last --append", action="store_true"),
    "device": option([1, 2, 3, 4, 5], "cpu, cuda or cuda:N (CUDA if present)", type=device),
    "task": option([2, 3, 4], "work on this task alone (all)", type=number(int, 1)),
    "split": option([5], "images to score (test)", choices=["test", "val"]),
    "predict": option([5], "label this image, folder or table, in predictions.csv", type=Path),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (--help lists the options)\n")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(methods: Methods) -> dict[str, dict[str, Any]]:
    """SETTINGS, and those that the methods' rows declare."""
    settings = dict(SETTINGS)
    settings["method"] = option([2, 3, 4], SETTINGS["method"]["how"]["help"], choices=list(methods))
    for method_name, method in methods.items():
        for name, (stage, default, text) in method.settings.items():
            how: dict[str, Any] = {"type": type(default)}
            if isinstance(default, bool):
                how = {"action": argparse.BooleanOptionalAction}
            text = f"{method_name}: {text} ({default})".replace("%", "%%")
            settings.setdefault(name, option([stage], text, **how))
    return settings


def owners(methods: Methods) -> dict[str, int]:
    """The first stage that each setting changes."""
    return {name: entry["stages"][0] for name, entry in settings_of(methods).items()}


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were typed."""
    return dict(getattr(args, "typed", {}))


def changed(args: argparse.Namespace, settings: dict[str, Any]) -> list[str]:
    """The typed settings that are not a run's own. A bare --pretrained stands for its weights."""
    typed = given(args)
    if typed.get("pretrained") is True and settings["pretrained"]:
        del typed["pretrained"]
    return [name for name, value in typed.items() if value != settings.get(name, value)]


def complete(methods: Methods, preset: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """All the settings, from the preset, the method's row and those that were typed."""
    method = methods[chosen.get("method", DEFAULTS["method"])]
    source = chosen.get("pretrained", method.pretrained)
    own = method.defaults.get(preset, {})
    if source and not method.pretrained:
        own = PRETRAINED[preset]
    if source is True:  # --pretrained with no name
        source = method.pretrained or HUB_WEIGHTS
    declared = {name: setting.default for name, setting in method.settings.items()}
    usual = DEFAULTS | PRESETS[preset] | {"preset": preset} | declared | own
    return usual | chosen | {"pretrained": source}


def check(methods: Methods, settings: dict[str, Any], classes: int) -> None:
    name = settings["method"]
    method = methods[settings["method"]]
    declared = {own for row in methods.values() for own in row.settings}
    for foreign in sorted(declared.intersection(settings) - method.settings.keys()):
        raise Refusal(f"{name} has no use for {flag(foreign)}: leave it out")
    for unused in method.unused:
        if settings[unused] != DEFAULTS[unused]:
            word = spell({unused: settings[unused]})[0]
            raise Refusal(f"{name} has no use for {word}: leave it out, or choose dscnl")
    if (memory := settings["memory"]) < classes and "memory" not in method.unused:
        raise Refusal(f"a memory of {memory} cannot hold {classes} classes: raise --memory")


def default_tasks(classes: int) -> list[int]:
    """Pairs, with an odd class joining the last."""
    return [2] * (classes // 2 - 1) + [2 + classes % 2]


def spell(settings: dict[str, Any]) -> list[str]:
    """The words that would give these settings."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool) or value == HUB_WEIGHTS:
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), ",".join(map(str, value if isinstance(value, list) else [value]))]
    return words


def variant(methods: Methods, settings: dict[str, Any], names: Iterable[str] = ABLATIONS) -> str:
    """The method, and which of these settings depart from its own: "dscnl --memory 200"."""
    method = methods[settings["method"]]
    names = dict.fromkeys([*names, *(name for name in method.settings if name in settings)])
    usual = complete(methods, settings["preset"], {"method": settings["method"]})
    classes = len(settings.get("class_order", []))
    usual |= {"class_order": list(range(classes)), "tasks": default_tasks(classes)}
    if 2 not in method.stages:  # it has no expert
        names = [name for name in names if not name.startswith("expert_")]
    departures = {name: settings[name] for name in names if settings[name] != usual.get(name)}
    return " ".join([settings["method"], *spell(departures)])


def dataset_name(dataset: str) -> str:
    path = Path(dataset).expanduser().resolve()
    return path.name if path.is_dir() else path.stem if path.exists() else path.name.lower()


def default_work(args: argparse.Namespace) -> Path:
    """runs/<dataset>-<noise>, plus the settings given, so that a sweep never collides."""
    words = [dataset_name(args.dataset), f"{args.noise:g}"]
    for setting, value in given(args).items():
        label = setting.replace("_", "-")
        if isinstance(value, bool):
            words.append(label if value else f"no-{label}")
        elif setting == "pretrained":
            words.append(label)
        elif isinstance(value, list):
            words.append(label + ".".join(map(str, value)))
        else:
            words.append(value if isinstance(value, str) else f"{label}{value}")
    return Path("runs", "-".join(words))


def parse(
    methods: Methods, stage: int, description: str | None, argv: list[str] | None = None
) -> argparse.Namespace:
    """A stage's arguments. After --run-all it takes run_all.sh's, and skips finished work."""
    argv = argv or sys.argv[1:]
    run_all = argv[:1] == ["--run-all"]
    parser = Parser(
        prog="run_all.sh" if run_all else STAGES[stage],
        description="Run the five stages. Finished work is skipped." if run_all else description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if run_all or stage == 1:
        how: dict[str, Any] = {"nargs": "?"} if "--undo" in argv else {}
        parser.add_argument("dataset", help="blood, digits, a folder, a .csv, an .npz", **how)
        parser.add_argument("noise", type=noise_rate, help="share of labels to corrupt", **how)
    else:
        parser.add_argument("work", type=Path, help="the working directory that stage 01 made")
    settings = settings_of(methods)
    for name, entry in (settings | CONTROLS).items():
        if run_all or stage in entry["stages"] or (stage == 1 and name in settings):
            parser.add_argument(flag(name), **entry["how"])
    args = parser.parse_args(argv[run_all:])
    args.run_all = run_all
    args.typed = {n: value for n in settings if (value := getattr(args, n, None)) is not None}
    changing = [flag(name) for name in ["append", "undo"] if getattr(args, name, None)]
    if changing and not args.work:
        parser.error(f"{changing[0]} needs --work, the run to change")
    args.may_create = not changing
    args.work = (args.work or default_work(args)).expanduser()
    return args
