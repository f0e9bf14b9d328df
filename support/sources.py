"""Which code made a result."""

import ast
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from support import ROOT, __version__, options, storage

UNUSED = ["tests", "experiments"]  # no stage may import these
DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef


@cache
def release() -> str:
    """The version and, in a checkout, the commit."""
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
            commit = subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL)
            return f"{__version__}+{commit.strip()}"
    return __version__


@cache
def logic(source: bytes) -> bytes:
    """A source file, less its comments, docstrings and layout."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # unfinished, so nothing imports it
        return b""
    for node in ast.walk(tree):
        if isinstance(node, DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
            node.body = node.body[1:]
    return ast.unparse(tree).encode()


def python_files(folder: Path) -> list[Path]:
    """A folder with none is not searched further: it may hold a dataset, runs or an environment."""
    files = sorted(folder.glob("[!.]*.py"))
    for inner in sorted(folder.glob("[!.]*")) if files else []:
        if inner.is_dir() and not inner.is_symlink() and inner.name not in UNUSED:
            files += python_files(inner)
    return files


def checksum(stage: int) -> str:
    """Of every Python file of the project but the later stages, whichever the stage imports."""
    later = [ROOT / script for number, script in options.STAGES.items() if number > stage]
    files = [path for path in python_files(ROOT) if path not in later]
    return storage.digest(b"".join(logic(path.read_bytes()) for path in files))
