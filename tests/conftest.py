import importlib
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import options
import pytest

ROOT = Path(__file__).resolve().parent.parent
QUICK = ["--preset", "small", "--device", "cpu", "--size", "8", "--batch-size", "96"]
QUICK += ["--expert-batch-size", "96"]
QUICK += ["--epochs", "4", "--expert-epochs", "2", "--memory", "40"]


def module(stage):
    return importlib.import_module(options.STAGES[stage].removesuffix(".py"))


def stage(number, *words):
    """Run a stage, or an experiment by name, in this process: it saves importing torch again."""
    script = str(ROOT / options.STAGES.get(number, f"experiments/{number}.py"))
    with mock.patch.object(sys, "argv", [script, *map(str, words)]):
        runpy.run_path(script, run_name="__main__")


def run_all(*words, last=5, stages=None):
    for number in stages or range(1, last + 1):
        stage(number, "--run-all", *words)


def refusal(capsys, number, *words):
    """The one line with which a stage refuses."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        stage(number, *words)
    assert stop.value.code
    message = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err
    assert message.startswith("error: ") and "\n" not in message.strip()
    return message


def colours(count, classes, rng):
    """Noisy 8 px images of one colour a class: learnt in a few steps."""
    labels = np.arange(count) % classes
    palette = 60 + 130 * (labels[:, None] >> np.arange(3) & 1)
    images = palette[:, None, None, :] + rng.normal(0, 20, (count, 8, 8, 3))
    return images.clip(0, 255).astype(np.uint8), labels


def toy_arrays(classes=4):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in {"train": 80, "val": 5, "test": 10}.items():
        images, labels = colours(count * classes, classes, rng)
        arrays |= {f"{split}_images": images, f"{split}_labels": labels[:, None].astype(np.uint8)}
    return arrays


def results(work, name="results.json"):
    return json.loads((work / name).read_text())


def files(work):
    paths = (path for path in work.rglob("*") if path.is_file())
    return {str(path.relative_to(work)): path.read_bytes() for path in paths}


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    path = tmp_path_factory.mktemp("data with spaces") / "toy.npz"
    np.savez(path, **toy_arrays())
    return path


@pytest.fixture(scope="session")
def finished(toy, tmp_path_factory):
    """A whole run of each method, never to be changed."""
    runs = {method: tmp_path_factory.mktemp(method) for method in ["dscnl", "plus"]}
    for method, work in runs.items():
        run_all(toy, 0.2, *QUICK, "--method", method, "--work", work)
    return runs


@pytest.fixture
def work(finished, tmp_path):
    """A copy of the finished dscnl run."""
    return shutil.copytree(finished["dscnl"], tmp_path / "work")


@pytest.fixture
def same_run(toy, work):
    """The arguments that made the run in work."""
    return [toy, 0.2, *QUICK, "--method", "dscnl", "--work", work]
