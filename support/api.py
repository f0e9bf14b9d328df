"""The pieces that people port, under ordinary names. In the wheel this is `dscnl` itself."""

from importlib import import_module
from typing import Any

from support import PACKAGE

HOMES = {
    "01_make_noisy": "transition_matrix corrupt",
    "02_filter": "dscnl_filter clean_mask",
    "03_sample_memory": "transforms view_probabilities rank update_memory",
    "04_replay_train": "draw_lambda mixup soft_replay_loss soft_replay",
    "common": "Recipe ResNet18 as_images classify",
    "methods.plus": "plus_filter",
    "methods.muon": "MuonTrainer",
}
__all__ = " ".join(HOMES.values()).split()


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the dscnl command does not wait for torch."""
    for home, names in HOMES.items():
        if name in names.split():
            return getattr(import_module(PACKAGE + home), name)
    raise AttributeError(name)
