"""Working directories of earlier formats, made here by the code of the releases that wrote them."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision
from conftest import QUICK, ROOT, files, folder, results, run_all, stage

import common

RELEASES = {1: "1e2c35e", 2: "2fcde59", 3: "2048b26"}
OLD_STAGES = """
import json, runpy, sys
for script, *words in json.loads(sys.argv[1]):
    sys.argv = [script, *words]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, stop.code
"""


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory):
    """The folder of the runs, the arguments that made each, and their format."""
    version = request.param
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASES[version]], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    root, code = tmp_path_factory.mktemp("old runs"), tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18().state_dict(), root / "resnet18.pth")
    january = folder(root / "january", {0: 45, 1: 45}, wrong=5)

    frozen = ["--size", 8, "--expert-epochs", 1, "--expert-batch-size", 384, "--any-orientation"]
    words = {
        "dscnl": [january / "train", 0, *QUICK],  # with no test split, and no --method
        "plus": [january, 0, *QUICK, "--method", "plus"],
        "frozen": [
            january,
            0,
            *frozen,
            "--method",
            "frozen",
            "--pretrained",
            root / "resnet18.pth",
        ],
    }
    if version > 1:
        words["dscnl"] += ["--method", "dscnl"]
    commands = []
    for method, own in words.items():
        learn = ["03_sample_memory.py", "04_replay_train.py"]
        learn = ["experiments/frozen.py"] if (method, version) == ("frozen", 1) else learn
        more = ["--work", root / method, "--device", "cpu", "--predict", january / "test"]
        for script in "01_make_noisy.py", "02_filter.py", *learn, "05_eval.py":
            commands.append([script, "--run-all", *map(str, own + more)])
    subprocess.run([sys.executable, "-c", OLD_STAGES, json.dumps(commands)], cwd=code, check=True)
    return root, words, version


def predictions(work):
    with (work / "predictions.csv").open(encoding="utf-8") as file:
        return [row[:3] for row in csv.reader(file)]


@pytest.mark.parametrize("method", ["dscnl", "plus", "frozen"])
def test_it_opens_whole_predicts_the_same_and_takes_an_append(old, tmp_path, method, monkeypatch):
    root, words, version = old
    work = shutil.copytree(root / method, tmp_path / "run")
    assert results(work, "run.json")["format"] == version
    before, report, predicted = files(work / "task1"), results(work), predictions(work)

    with monkeypatch.context() as patch:
        patch.delattr(common.Trainer, "step")
        if version == 1:
            run_all(*words[method], "--work", work)
        stage(5, work)  # from format 2 on, a repeated run_all.sh recomputes what other code made
        stage(5, work, "--predict", root / "january/test")
    assert results(work, "run.json")["format"] == 3 and files(work / "task1") == before
    assert predictions(work) == predicted
    assert all(results(work)[name] == report[name] for name in ["faa", "filter"])
    assert results(work)["settings"] == report["settings"] | {"mirror": True}

    for name in before:  # all that the docs ask to be kept
        if not name.startswith(("model", "memory", "test")):
            (work / "task1" / name).unlink()
    run_all(folder(tmp_path / "march", {2: 30, 3: 30}), 0, "--work", work, "--append")
    assert results(work)["faa"] > 85 and results(work)["dscnl"][0] == f"0.{version}.0"


def test_what_was_out_of_date_stays_so(old, tmp_path):
    work = shutil.copytree(old[0] / "dscnl", tmp_path / "run")
    clean = np.load(work / "task1/clean.npy")
    np.save(work / "task1/clean.npy", clean & (np.arange(len(clean)) % 2 == 0))
    stage(5, work)
    assert "filter" in results(work) and "faa" not in results(work)
