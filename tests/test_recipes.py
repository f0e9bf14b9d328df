"""What the docs tell a student to do, done in a copy of the checkout, on a toy dataset."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, files, in_checkout, refusal, results, stage

from collection.start import hold
from support.errors import Refusal

BRIEF = "--size 8 --epochs 1 --expert-epochs 1 --batch-size 384 --expert-batch-size 384"


def blocks(page, heading):
    section = (ROOT / "docs" / page).read_text("utf-8").split(f"## {heading}\n")[1]
    return re.findall(r"```\w+\n(.*?)```", section.partition("\n## ")[0], re.S)


@pytest.fixture
def checkout(tmp_path, toy):
    left_out = shutil.ignore_patterns(".*", "runs", "results", "tests", "docs")
    copy = shutil.copytree(ROOT, tmp_path / "checkout", ignore=left_out)
    shutil.copy(toy, copy)
    return copy


def shell(script, checkout):
    script = script.replace("methods digits", f"methods toy.npz {BRIEF}")
    script = script.replace("runs/digits", "runs/toy").replace("--seeds 0 1 2", "--seeds 0")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": ""}
    return subprocess.check_output(
        ["bash", "-ec", script], cwd=checkout, env=environment, text=True
    )


@in_checkout
def test_change_one_thing(checkout):
    before, after = blocks("walkthrough.md", "Change one thing")
    edit = "sed -i.old 's/return ranked.middles.$/return ranked[:quota]/' 03_sample_memory.py\n"
    output = shell(before + edit + after, checkout)
    assert re.search(r"dscnl --memory 50, noise 0.3, val split( \| -?[\d.]+){3} \|\n$", output)
    old, new = (files(*checkout.glob(f"runs/{name}/toy*")) for name in ["before", "after"])
    assert old["task1/clean.npy"] == new["task1/clean.npy"]
    assert old["task1/memory.pt"] != new["task1/memory.pt"]


@in_checkout
def test_adding_a_method(checkout):
    method, row, commands = blocks("experiments.md", "Adding a method")
    (checkout / "methods/surest.py").write_text("from methods import METHODS\n" + method)
    with (checkout / "methods/__init__.py").open("a") as file:
        file.write(row)
    output = shell(commands, checkout)
    assert "up to stage 02" in output  # its setting is of stage 03
    paired = re.findall(r"\| (surest.*) against dscnl --memory 50, noise 0.3", output)
    assert paired == ["surest --memory 50", "surest --memory 50 --share 0.25"]
    for share in 0.25, 0.5:
        (work,) = checkout.glob(f"runs/toy-small/*share{share}")
        assert results(work, "results_val.json")["settings"]["share"] == share
        kept = np.load(work / "task2/clean.npy").sum()
        assert len(np.load(work / "task2/surest.npy")) == round(share * kept)


def test_a_file_of_ones_own_is_kept_and_outdates_what_follows_like_any_other(work, capsys):
    with hold(work, task=2) as run:
        for task in run.todo(2):
            for name in "clean.npy", "expert.pt":
                run.save(task, name, run.load(task, name))
            run.save(task, "votes.npy", torch.arange(3))
        with pytest.raises(Refusal, match=r"end its name in \.npy"):
            run.save(2, "votes.txt", "")
    assert np.load(work / "task2/votes.npy").tolist() == [0, 1, 2]
    stage(3, work)
    np.save(work / "task2/votes.npy", np.arange(4))
    assert "stage 03 is out of date" in refusal(capsys, 4, work)
