"""Reading and writing files safely: whole or not at all, and never unpickled."""

import csv
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import torch

from support.errors import Refusal


def digest(data: Any) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def md5(path: Path) -> str:
    """A file's checksum. It is read again only once it has changed."""
    status = path.stat()
    return read_md5(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def read_md5(path: Path, *_status: int) -> str:
    with path.open("rb") as file:
        return md5_of(file)


def md5_of(file: IO[bytes]) -> str:
    checksum = hashlib.md5(usedforsecurity=False)
    while block := file.read(2**20):
        checksum.update(block)
    return checksum.hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Refusal(
            f"cannot write {path} ({error.strerror or error}): free some disk space or choose "
            "another --work, then repeat the command"
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes its name only when whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def together(work: Path, obsolete: Iterable[Path] = ()) -> Iterator[Path]:
    """A folder for files that replace those of work all at once, or not at all."""
    drafts = work / ".next"
    try:
        yield drafts
        save(drafts / ".obsolete.json", [str(path.relative_to(work)) for path in obsolete])
        drafts.rename(work / ".ready")  # from here on, a later command finishes it after a kill
    finally:
        settle(work)


def settle(work: Path) -> None:
    """Finish a replacement that was decided, and drop one that was not."""
    shutil.rmtree(work / ".next", ignore_errors=True)
    ready = work / ".ready"
    if (ready / ".obsolete.json").exists():
        for name in load(ready / ".obsolete.json"):
            if not Path(name).is_absolute() and ".." not in Path(name).parts:
                (work / name).unlink(missing_ok=True)
                with suppress(OSError):  # its folder goes too, if that is now empty
                    (work / name).parent.rmdir()
        (ready / ".obsolete.json").unlink()
    # run.json comes first, since it marks the directory as ours.
    for draft in sorted(ready.rglob("*"), key=lambda path: path.name != "run.json"):
        target = work / draft.relative_to(ready)
        if draft.is_dir():
            target.mkdir(exist_ok=True)
        else:
            draft.replace(target)
    shutil.rmtree(ready, ignore_errors=True)


def keep_if_edited(path: Path, *ours: str | None) -> None:
    """Keep a copy of a file that is about to go, unless it has one of these checksums."""
    if path.exists() and (checksum := md5(path)) not in ours:
        copy = shutil.copy(path, path.with_stem(f"{path.stem}.edited-{checksum[:6]}"))
        print(f"note: your {path} is replaced, and kept as {copy}")


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    def cell(value: Any) -> Any:
        # A spreadsheet would run such a name as a formula.
        formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    # Excel reads UTF-8 only behind its mark, which plain ASCII is spared.
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
    return text.getvalue().encode(encoding, errors="surrogateescape")


def save(path: Path, value: Any) -> None:
    buffer = io.BytesIO()  # given a file, torch.save hides a full disk behind its own error
    if path.suffix == ".npy":
        np.save(buffer, torch.as_tensor(value).cpu().numpy(), allow_pickle=False)
    elif path.suffix == ".pt":
        torch.save(value, buffer)
    elif path.suffix == ".csv":
        buffer.write(as_csv(value))
    else:
        indent = 1 if isinstance(value, dict) else None  # a long list is far quicker without
        buffer.write(json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")
    with atomic(path) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> Any:
    try:
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path, allow_pickle=False))
        if path.suffix == ".pt":
            return torch.load(path, map_location="cpu", weights_only=True)
        return json.loads(path.read_bytes())
    except MemoryError:
        raise
    except Exception as error:  # each reader has its own ways to fail
        state = "damaged" if path.exists() else "missing"
        raise Refusal(f"{path} is {state}: restore it, or run the stage that writes it") from error
