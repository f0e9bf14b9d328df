"""What a run needs of this folder. support/ and folders/ are handed it, and never import it."""

from collections.abc import Callable
from functools import partial

from methods import FOR_OWN_IMAGES, METHODS, PAPER, handedness, load, muon, pretrained
from support.method import Kit
from support.workdir import Run


def in_place_of(papers: Callable[..., None], stage: int, run: Run) -> Callable[..., None]:
    """The paper's function for a stage, or the one that the run's method puts in its place."""
    entry = run.method.stages[stage]
    function = papers if entry == PAPER else load(entry)
    if stage == 2 and 3 in run.method.stages and run.settings["filter"]:
        return partial(load("rare.filter_task"), function)  # acts only on a lone or rare class
    return function


KIT = Kit(
    METHODS,
    FOR_OWN_IMAGES,
    load,
    in_place_of,
    muon.MuonTrainer,
    handedness.may_mirror,
    pretrained.load_weights,
    pretrained.has_changed,
)
