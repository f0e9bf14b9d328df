"""Opening run.json, of this format or an earlier one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from folders import pixels
from support import ledger, storage
from support.errors import Refusal

FORMAT = 3


def read(work: Path) -> dict[str, Any]:
    info: dict[str, Any] = storage.load(work / "run.json")
    if info["format"] > FORMAT:
        raise Refusal(f"{work} was written by a later release: upgrade dscnl")
    if info["format"] < FORMAT:
        info["settings"]["mirror"], info["mirrored"] = True, 0  # no task of it was ever mirrored
        if info["format"] == 1:
            upgrade(ledger.Ledger(work, info))
        info["format"] = FORMAT
        storage.save(work / "run.json", info)
    return info


def upgrade(run: ledger.Ledger) -> None:
    """From format 1. Only run.json changes.

    Format 1 deleted what a new setting outdated, so all that it recorded has today's settings.
    Its code is taken for today's too, so that the upgrade itself retrains nothing.
    """
    info = run.info
    read = info.pop("read")
    info |= {"steps": {}, "written": {}, "last_seen": {}}
    for checksums in read.values():
        info["last_seen"] |= checksums
    for stage, task in run.steps():
        name = ledger.stamp(stage, task)
        if stage == 1 or name in read:
            inputs = run.inputs(stage, task) | read.get(name, {})
            code = {"code": ledger.code(stage, run.method)} if stage > 1 else {}
            info["steps"][name] = {"inputs": inputs, "dscnl": "0.1.0"} | code
        # Whether a file was edited is unknown. People edit the labels and the mask: keep those.
        for name in ledger.outputs(stage, task):
            if not name.endswith(ledger.BULK) and (run.work / name).exists():
                info["last_seen"][name] = storage.md5(run.work / name)
                if not name.endswith(("/labels.npy", "/clean.npy")):
                    info["written"][name] = info["last_seen"][name]
    for entry in info["dataset"], *info["appended"]:
        entry["split_by_name"] = entry["held_out"]
    if not info["white"] and has_deep_colour(run.work):
        info["white"] = 2**16 - 1


def has_deep_colour(work: Path) -> bool:
    """Format 1 took the upper 8 bits of 16-bit colour, and recorded no level for it."""
    with suppress(Exception):  # the files may be gone, or be no files
        first = Path(storage.load(min(work.glob("task*/paths.json")))[0])
        return pixels.decode(first, 8, 3).limits is not None
    return False


def split_by_name(labels: np.ndarray) -> np.ndarray:
    """Which files format 1 held out. Its runs keep that split when they read a folder again."""
    sizes = np.bincount(labels)
    return np.concatenate([np.random.default_rng(0).permutation(n) < round(0.1 * n) for n in sizes])
