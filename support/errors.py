"""A failure that the user can mend ends in one line, with its cause and the way out."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# What lowers a stage's need for memory. Each holds one task's images, and stage 01 one split's.
SMALLER = "start a run with a lower --size, or with fewer classes in each of its --tasks"
LESS_MEMORY = {
    1: "give fewer images at a time or, for a folder or a MedMNIST set, a lower --size",
    2: f"lower --expert-batch-size, or {SMALLER}",
    4: f"lower --batch-size, or {SMALLER}",
}


class Refusal(Exception):
    """Bad input. The message names the cause and the way out."""


def first_few(names: list[str], most: int, separator: str = ", ") -> str:
    shown = names if len(names) <= most else [*names[:most], "..."]
    return separator.join(shown)


@contextmanager
def one_line_errors(stage: int) -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log file keeps up with the run, and no class name is unprintable.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        yield
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    except FloatingPointError as error:
        sys.exit(f"error: {error}: lower {'--expert-lr' if stage == 2 else '--lr'}")
    except (MemoryError, RuntimeError) as error:
        advice = LESS_MEMORY.get(stage, SMALLER)
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            sys.exit(f"error: the GPU is out of memory: choose a free one with --device, {advice}")
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            sys.exit(f"error: out of memory: {advice}")
        raise
    except KeyboardInterrupt:
        print("\ninterrupted: run_all.sh goes on from the last finished task", file=sys.stderr)
        sys.exit(130)
