import csv
import importlib
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import common
from support import PACKAGE, figures, options, storage

ROOT = Path(__file__).resolve().parent.parent
in_checkout = pytest.mark.skipif(bool(PACKAGE), reason="needs a checkout")
QUICK = ["--preset", "small", "--device", "cpu", "--size", "8", "--batch-size", "96"]
QUICK += ["--expert-batch-size", "96"]
QUICK += ["--epochs", "4", "--expert-epochs", "2", "--memory", "40"]
FROZEN = ["--preset", "small", "--size", "8", "--pretrained", "tiny_vit_for_tests"]
PAPER_METHODS = ["dscnl", "plus", "er", "frozen"]
NAMES = ["=1+1", "cost $5 to $^", "c", "d", "e"]


def module(stage):
    return importlib.import_module(PACKAGE + options.STAGES[stage].removesuffix(".py"))


def stage(number, *words):
    """Run a stage, or an experiment by name, in this process: it saves importing torch again."""
    script = str(ROOT / options.STAGES.get(number, f"experiments/{number}.py"))
    with mock.patch.object(sys, "argv", [script, *map(str, words)]):
        runpy.run_path(script, run_name="__main__")


def run_all(*words, last=5):
    for number in range(1, last + 1):
        stage(number, "--run-all", *words)


def few_steps(tmp_path, monkeypatch, method, *words):
    """The results of the paper preset, cut to a few steps on a few images."""
    monkeypatch.setattr(common, "MIN_EPOCH", 1)
    monkeypatch.setattr(common, "refresh_batch_norm", lambda *_: None)
    arrays = {name: array[:16] for name, array in toy_arrays().items()}
    np.savez(tmp_path / "few.npz", **arrays)
    brief = ["--epochs", 1, "--expert-epochs", 1, "--batch-size", 8, "--expert-batch-size", 8]
    words = ["--preset", "paper", "--method", method, *brief, *words]
    run_all(tmp_path / "few.npz", 0, *words, "--work", tmp_path / "run")
    return results(tmp_path / "run")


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


def folder(root, counts, wrong=0):
    """counts[k] images of class k, and `wrong` more of class 0 among those of the last."""
    images, labels = colours(60 * len(NAMES), len(NAMES), np.random.default_rng(len(root.name)))
    for k, count in counts.items():
        own = images[labels == k]
        chosen = {f"train/{NAMES[k]}/right{n}": own[n] for n in range(count)}
        chosen |= {f"test/{NAMES[k]}/{n}": own[-1 - n] for n in range(5)}
        if k == max(counts):
            chosen |= {
                f"train/{NAMES[k]}/wrong{n}": images[labels == 0][-6 - n] for n in range(wrong)
            }
        for name, image in chosen.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / f"{name}.png")
    return root


def tiny_model(name, pretrained, **more):
    """For every timm name, one small transformer with seeded weights. It downloads nothing."""
    import timm

    torch.manual_seed(pretrained)
    model = timm.models.VisionTransformer(8, 4, embed_dim=8, depth=1, num_heads=1, **more)
    model.pretrained_cfg = {"mean": [0.5] * 3, "std": [0.25] * 3}
    return model


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def results(work, name="results.json"):
    return json.loads((work / name).read_text())


def files(work):
    paths = (path for path in work.rglob("*") if path.is_file())
    return {str(path.relative_to(work)): path.read_bytes() for path in paths}


@pytest.fixture(scope="session", autouse=True)
def no_drawing():
    """Rendering is most of a toy run's time. Gives the real function."""

    def save(figure, path):
        with storage.atomic(path) as file:
            file.write(f"{len(figure.axes)} panels".encode())

    real = figures.save
    with mock.patch.object(figures, "save", save):
        yield real


@pytest.fixture
def drawing(no_drawing, monkeypatch):
    monkeypatch.setattr(figures, "save", no_drawing)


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
def noisy_colours():
    """Images of two classes, labels of which a fifth are wrong, and which are correct."""
    torch.manual_seed(0)
    images, truth = map(torch.from_numpy, colours(200, 2, np.random.default_rng(0)))
    correct = torch.rand(200) > 0.2
    return images, torch.where(correct, truth, 1 - truth), correct


@pytest.fixture
def tiny_timm(monkeypatch):
    monkeypatch.setattr("timm.create_model", tiny_model)


@pytest.fixture
def work(finished, tmp_path):
    """A copy of the finished dscnl run."""
    return shutil.copytree(finished["dscnl"], tmp_path / "work")


@pytest.fixture
def same_run(toy, work):
    """The arguments that made the run in work."""
    return [toy, 0.2, *QUICK, "--method", "dscnl", "--work", work]
