"""Which function each method puts in place of which stage, and with which defaults.

Nothing else asks which method is running. A new method is a file in this folder and a row here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from support.workdir import Run

PAPER = ""  # the stage's own function


@dataclass(frozen=True)
class Method:
    # For each stage that it has: "file.function", and any first arguments after spaces.
    # The function takes (run, task), and reads and writes that task's files.
    stages: dict[int, str]
    filter: str = PAPER  # in place of dscnl_filter, within the paper's stage 02
    unused: tuple[str, ...] = ()  # settings that mean nothing to it
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)  # by preset
    pretrained: str | None = None  # a timm model that it has in place of the ResNet18
    warm: bool = False  # its expert starts from the previous task's
    grows: bool = True  # its head takes the classes of an --append
    scores: str = (
        PAPER  # scores a task's stored images sooner than from their pixels, or gives None
    )
    at_once: bool = False  # it makes one model from all the tasks
    beside: str = ""  # the paper's method whose figures are shown beside its own


def baseline(function: str, lr: float | None = None, at_once: bool = False) -> Method:
    """lr is the rate under the small preset, where validation found better than the preset's."""
    unused, defaults = ("beta", "sampler", "views", "filter"), {"small": {"lr": lr}} if lr else {}
    return Method(
        {4: f"baselines.{function}"}, PAPER, unused, defaults, grows=False, at_once=at_once
    )


METHODS = {
    "dscnl": Method({2: PAPER, 3: PAPER, 4: PAPER}),
    "plus": Method(
        {2: PAPER, 3: PAPER, 4: "plus.train_task"},
        filter="plus.plus_filter",
        unused=("beta",),
        defaults={
            "paper": {"expert_epochs": 8, "expert_lr": 1e-3},
            "small": {"expert_epochs": 12, "expert_lr": 5e-3, "lr": 5e-3},
        },
        warm=True,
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
    "er": baseline("train_task er", lr=1e-2),
    "der": baseline("train_task der", lr=1e-3),
    "agem": baseline("train_task agem"),
    "derpp": baseline("train_task derpp", lr=1e-3),
    "er-ace": baseline("train_task er-ace", lr=1e-3),
    "joint": baseline("train_jointly", at_once=True),
}
FOR_OWN_IMAGES = "frozen"  # the default for a folder or a table


def load(entry: str) -> Callable[..., Any]:
    """Imported only now: reading the table needs no torch, and these files import the stages."""
    name, *arguments = entry.split()
    file, function = name.split(".")
    return partial(getattr(import_module(f".{file}", __name__), function), *arguments)


def in_place_of(papers: Callable[..., Any], stage: int, run: "Run") -> Callable[..., Any]:
    """The paper's function for a stage, or the one that the run's method puts in its place."""
    entry = run.method.stages[stage]
    return papers if entry == PAPER else load(entry)


def filter_in_place_of(papers: Callable[..., Any], run: "Run", task: int) -> Callable[..., Any]:
    """The same for the filter within stage 02. Any gets help with a lone or rare class."""
    if not run.settings["filter"]:
        return partial(papers, keep_all=True)
    own = papers if run.method.filter == PAPER else load(run.method.filter)
    return partial(load("rare.filter_task"), run, task, own)
