"""What a row of the table of methods can say, and what the lower folders are handed of methods/."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PAPER = ""  # the stage's own function


class Setting(NamedTuple):
    """One of a method's own. It is typed as --its-name, and read as run.settings["its_name"]."""

    stage: int  # the first that reads it
    default: int | float | str
    help: str = ""


@dataclass(frozen=True)
class Method:
    # For each stage that it has: "file.function", and any first arguments after spaces.
    # The function takes (run, task), and reads and writes that task's files.
    stages: dict[int, str]
    settings: dict[str, Setting] = field(default_factory=dict)
    unused: tuple[str, ...] = ()  # settings that mean nothing to it
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)  # by preset
    pretrained: str | None = None  # a timm model that it has in place of the ResNet18
    scores: str = (
        PAPER  # scores a task's stored images sooner than from their pixels, or gives None
    )
    warm: bool = False  # its expert starts from the previous task's
    muon: bool = False  # it trains the standard network with Muon too, unless that is pretrained
    grows: bool = True  # its head takes the classes of an --append
    at_once: bool = False  # it makes one model from all the tasks
    beside: str = ""  # the paper's method whose figures are shown beside its own


Methods = dict[str, Method]


class Kit(NamedTuple):
    """methods/kit.py fills it."""

    methods: Methods
    for_own_images: str
    load: Callable[[str], Callable[..., Any]]
    in_place_of: Callable[..., Callable[..., None]]
    muon_trainer: Any
    may_mirror: Callable[..., bool]
    load_weights: Callable[..., dict[str, Any]]
    weights_have_changed: Callable[..., bool]
