"""Which function each method puts in place of which stage, and with which defaults.

Nothing else asks which method is running. A new method is a file in this folder and a row here.
support/method.py says what a row can hold.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from support.method import PAPER, Method, Methods, Setting

__all__ = ["FOR_OWN_IMAGES", "METHODS", "PAPER", "Method", "Setting", "load"]


def baseline(function: str, at_once: bool = False, **rates: float) -> Method:
    """rates has its learning rate under each preset where validation found a better one."""
    return Method(
        {4: f"baselines.{function}"},
        unused=("beta", "sampler", "views", "filter"),
        defaults={preset: {"lr": lr} for preset, lr in rates.items()},
        grows=False,
        at_once=at_once,
    )


METHODS: Methods = {
    "dscnl": Method({2: PAPER, 3: PAPER, 4: PAPER}),
    "plus": Method(
        {2: "plus.filter_task", 3: PAPER, 4: "plus.train_task"},
        unused=("beta",),
        defaults={
            "paper": {
                "expert_epochs": 4,
                "expert_lr": 2e-3,
                "expert_batch_size": 64,
                "epochs": 8,
                "lr": 2e-3,
            },
            "small": {"expert_epochs": 12, "expert_lr": 5e-3, "lr": 5e-3},
        },
        warm=True,
        muon=True,
        beside="dscnl",
    ),
    "frozen": Method(
        {2: "frozen.check_task", 4: "frozen.learn_task"},
        unused=("beta", "sampler", "views", "memory"),
        defaults={"paper": {"size": 224, "slim": False}, "small": {"size": 112, "slim": False}},
        pretrained="vit_small_patch14_dinov2.lvd142m",
        scores="frozen.stored_scores",
    ),
    "finetune": baseline("train_task finetune"),
    "si": baseline("train_task si"),
    "er": baseline("train_task er", small=1e-2, paper=3e-3),
    "der": baseline("train_task der", small=1e-3),
    "agem": baseline("train_task agem"),
    "derpp": baseline("train_task derpp", small=1e-3),
    "er-ace": baseline("train_task er-ace", small=1e-3),
    "joint": baseline("train_jointly", at_once=True),
}
FOR_OWN_IMAGES = "frozen"  # the default for a folder or a table


def load(entry: str) -> Callable[..., Any]:
    """Imported only now: reading the table needs no torch, and these files import the stages."""
    name, *arguments = entry.split()
    file, function = name.split(".")
    return partial(getattr(import_module(f".{file}", __name__), function), *arguments)
