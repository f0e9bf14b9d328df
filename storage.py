"""Reading and writing files safely: whole or not at all, never unpickled, one writer at a time."""

import csv
import fcntl
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch


class Refusal(Exception):
    """Bad input. The message names the cause and the way out."""


def md5(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes its name only when whole."""
    partial = partial_name(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Refusal(
            f"cannot write {path} ({error.strerror or error}): free some disk space or choose "
            "another --work, then repeat the command"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, value: Any) -> None:
    buffer = io.BytesIO()  # given a file, torch.save hides a full disk behind its own error
    if path.suffix == ".npy":
        np.save(buffer, torch.as_tensor(value).cpu().numpy(), allow_pickle=False)
    elif path.suffix == ".pt":
        torch.save(value, buffer)
    else:
        buffer.write(json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")
    with atomic(path) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> Any:
    try:
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path, allow_pickle=False))
        if path.suffix == ".pt":
            return torch.load(path, map_location="cpu", weights_only=True)
        return json.loads(path.read_bytes())
    except Exception as error:  # each reader has its own ways to fail
        state = "damaged" if path.exists() else "missing"
        raise Refusal(f"{path} is {state}: restore it, or run the stage that writes it") from error


def save_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    def cell(value: Any) -> Any:
        # A spreadsheet would run such a name as a formula.
        formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    with atomic(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))


def lock(work: Path) -> BinaryIO:
    """Hold the directory until the returned file closes, as it does when the process dies."""
    file = (work / ".lock").open("wb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise Refusal(f"another run is using {work}: wait, or choose another --work") from None
    return file
