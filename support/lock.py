"""One command at a time holds a working directory.

As a script, it takes the lock and starts run_all.sh again, so that one lock covers all its stages.
"""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from support import ROOT, options
from support.errors import Refusal, one_line_errors

HELD = "DSCNL_LOCK"  # tells the stages what run_all.sh holds, and which folders it made for that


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
def hold(work: Path, create: bool = False) -> Iterator[list[str]]:
    """Lock a run until the block ends or the process dies. Gives the folders made for it."""
    check_ours(work, create)
    held, *made = json.loads(os.environ.get(HELD, '[""]'))
    inherited = held == str(work.resolve())
    if not inherited:
        made = [str(folder) for folder in [work, *work.parents] if not folder.exists()]
    try:
        work.mkdir(parents=True, exist_ok=True)
        file = (work / ".lock").open("ab")
    except OSError as error:
        raise Refusal(f"cannot write {work} ({error.strerror}): choose another --work") from error
    with file:
        try:
            if not inherited:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another run is using {work}: wait, or choose another --work") from None
        except OSError:  # as on some clusters
            print(f"note: the file system of {work} has no locks, so run one command at a time")
        os.set_inheritable(file.fileno(), True)
        try:
            yield made
        finally:
            if not is_run(work):  # stage 01 refused its input: leave no trace
                (work / ".lock").unlink()
                for folder in made:
                    with suppress(OSError):
                        os.rmdir(folder)


def main() -> None:
    args = options.parse(1, None, ["--run-all", *sys.argv[1:]])
    with one_line_errors(1), hold(args.work, create=not args.append) as made:
        environment = os.environ | {HELD: json.dumps([str(args.work.resolve()), *made])}
        os.execvpe("bash", ["bash", str(ROOT / "run_all.sh"), *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
