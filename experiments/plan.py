"""The named tables: which runs make each row. sweep.py runs them, and tables.py reports them."""

from typing import NamedTuple

from methods import METHODS

BASELINES = [name for name, method in METHODS.items() if 2 not in method.stages]
RATES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
SEARCHED = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03]


class Plan(NamedTuple):
    title: str
    rates: list[float]  # of noise
    rows: list[str]  # each is what follows --method
    split: str = "test"  # "val" for a table that chooses settings
    shows_any_rate: bool = False  # besides its own, whichever noise was run


TABLES = {
    "methods": Plan(
        "The paper's comparison (Tables 2 and 4)",
        RATES,
        ["finetune", "si", "er", "der", "agem", "dscnl", "plus"],
        shows_any_rate=True,
    ),
    "overview": Plan(
        "Ours beside tuned replay",
        [0, 0.3],
        ["er", "derpp", "er-ace", "dscnl", "plus"],
    ),
    "stronger": Plan(
        "Baselines that the paper left out",
        RATES,
        ["derpp", "er-ace", "joint"],
        shows_any_rate=True,
    ),
    "frozen": Plan("On a frozen, pretrained network", [0.3, 0.6], ["frozen"]),
    "clean": Plan("With no noise", [0], ["joint", "dscnl", "plus"]),
    "sampler": Plan(
        "How the memory is sampled (Table 8)",
        RATES,
        ["dscnl --sampler random", "dscnl --sampler reservoir", "dscnl"],
    ),
    "memory": Plan(
        "The memory's size (Tables 10 and 11)",
        RATES,
        ["dscnl --memory 200", "dscnl", "dscnl --memory 1000", "plus --memory 200"],
    ),
    "views": Plan(
        "The views behind the votes (Table 12)",
        RATES,
        ["dscnl --views affine", "dscnl --views pixel", "dscnl"],
    ),
    "parts": Plan(
        "Without the filter, and without Mixup",
        RATES,
        ["dscnl --no-filter", "dscnl --beta 0.0", "dscnl"],
    ),
    "pair": Plan(
        "Pair noise",
        [0.2, 0.3],
        ["dscnl --noise-type pair", "plus --noise-type pair", "plus --noise-type pair --no-filter"],
    ),
    "orders": Plan(
        "Other orders of eight classes",
        [0.3],
        ["plus", "plus --class-order 7,6,5,4,3,2,1,0", "plus --class-order 3,6,0,5,2,7,1,4"],
    ),
    "tuning": Plan(
        "What the paper preset leaves open, on the validation split",
        [0.3],
        [
            *(f"dscnl --lr {lr}" for lr in SEARCHED[1:4]),
            *(f"plus --lr {lr}" for lr in [0.001, 0.002, 0.005]),
            *(f"plus --epochs {epochs}" for epochs in [16, 32]),
            *(f"plus --expert-epochs {epochs}" for epochs in [8, 16]),
        ],
        split="val",
    ),
    "lr": Plan(
        "The baselines' learning rates, on the validation split",
        [0.3],
        [f"{method} --lr {lr}" for method in BASELINES for lr in SEARCHED],
        split="val",
    ),
}
