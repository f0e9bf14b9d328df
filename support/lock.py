"""One command at a time holds a working directory."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from support.errors import Refusal

shared = set[Path]()  # held by run_all.sh for all its stages, which need no lock of their own


def is_run(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "run.json").read_bytes())["program"] == "dscnl")
    except (OSError, ValueError, LookupError, TypeError):
        return False


def check_ours(work: Path, create: bool) -> None:
    """Before the lock, which would leave a file in a stranger's folder."""
    if is_run(work):
        return
    if (work / "run.json").exists() and (work / ".lock").exists():
        raise Refusal(f"{work / 'run.json'} is damaged: restore it, or choose another --work")
    if not create:
        raise Refusal(f"{work} is not a dscnl working directory: stage 01 makes one")
    if work.is_dir() and any(not name.startswith(".") for name in os.listdir(work)):
        raise Refusal(
            f"{work} is not a dscnl working directory, and is not empty: choose another --work"
        )


@contextmanager
def hold(work: Path, create: bool = False) -> Iterator[None]:
    """Lock a run until the block ends or the process dies."""
    if work in shared:
        yield
        return
    check_ours(work, create)
    made = [folder for folder in [work, *work.parents] if not folder.exists()]
    try:
        work.mkdir(parents=True, exist_ok=True)
        file = (work / ".lock").open("ab")
    except OSError as error:
        raise Refusal(f"cannot write {work} ({error.strerror}): choose another --work") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another run is using {work}: wait, or choose another --work") from None
        except OSError:  # as on some clusters
            print(f"note: the file system of {work} has no locks, so run one command at a time")
        try:
            yield
        finally:
            if not is_run(work):  # stage 01 refused its input: leave no trace
                (work / ".lock").unlink()
                for folder in made:
                    with suppress(OSError):
                        folder.rmdir()
