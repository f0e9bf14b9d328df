"""Make the stored runs of earlier formats, with the code of the releases that wrote them.

    PYTHONPATH=.:tests python tests/old_runs/make.py /data/lab

This needs the project's history, and the tests do not. The runs record the folder's path. Nearly
all of each network's channels are dead, so that the archives are small.
"""

import inspect
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torchvision
from conftest import QUICK, ROOT, folder, table, tiny_model, write_table

RELEASES = {1: "1e2c35e", 2: "2fcde59", 3: "b3a8dd9"}
TINY = ["--size", 8, "--pretrained", "tiny_vit_for_tests"]


def thin(model, live):
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            module.weight.data[live:] = 0
        if isinstance(module, torch.nn.Conv2d):
            module.weight.data[:, live:] = 0
    return model


OLD_STAGES = f"""
import json, runpy, sys, timm, torch, common
{inspect.getsource(thin)}
{inspect.getsource(tiny_model)}
timm.create_model, build = tiny_model, common.ResNet18.__init__
common.ResNet18.__init__ = lambda self, *a, **k: build(self, *a, **k) or thin(self, 12) and None
common.has_bfloat16 = lambda device: False  # so that any CPU gives the same
for script, *words in json.loads(sys.argv[1]):
    sys.argv = [script, *words]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, stop.code
"""


def run_all(version, root, runs):
    commands = []
    for name, words in runs.items():
        learn = ["03_sample_memory.py", "04_replay_train.py"]
        if version == 1 and "frozen" in words:
            learn = ["experiments/frozen.py"]
        words = [
            *words,
            "--work",
            root / name,
            "--device",
            "cpu",
            "--predict",
            root / "january/test",
        ]
        for script in "01_make_noisy.py", "02_filter.py", *learn, "05_eval.py":
            commands.append([script, "--run-all", *map(str, words)])
    with tempfile.TemporaryDirectory() as code:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASES[version]])
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        subprocess.run(
            [sys.executable, "-c", OLD_STAGES, json.dumps(commands)], cwd=code, check=True
        )


def review(root, name):
    """Relabel a wrong image and a held-out one, confirm another wrong one, and leave one out."""
    rows = {
        row["path"].partition("january/")[2]: row for row in table(root / name / "suspects.csv")
    }
    rows["train/d/wrong0.png"]["label"] = "=1+1"
    assert rows["train/d/wrong1.png"]["kept"] == "no"
    rows["train/d/wrong1.png"]["kept"] = "yes"
    rows["train/c/right0.png"]["kept"] = "no"
    rows["test/c/0.png"]["label"] = "d"
    return [write_table(root / "fixed.csv", [*rows.values()]), 0, "--append"]


def make(version, root):
    january = folder(root / "january", {0: 40, 2: 40, 3: 40}, wrong=5)
    torch.manual_seed(0)
    network = thin(torchvision.models.resnet18(), 4)
    torch.nn.init.zeros_(network.fc.weight)
    torch.save(network.state_dict(), root / "resnet18.pth")
    first = ["--method", "frozen", "--size", 8, "--pretrained", root / "resnet18.pth"]
    first += ["--expert-epochs", 1, "--expert-batch-size", 384, "--any-orientation"]
    frozen = first if version == 1 else TINY
    runs = {
        "dscnl": [
            january / "train",
            0,
            *QUICK,
            "--epochs",
            8,
            *["--method", "dscnl"] * (version > 1),
        ],
        "plus": [january, 0, *QUICK, "--epochs", 8, "--method", "plus"],
        "frozen": [january, 0.1, *frozen],
        "lab": [january, 0, *frozen],
    }
    run_all(version, root, runs)
    if version > 1:
        run_all(version, root, {"lab": review(root, "lab")})
        run_all(version, root, {"lab": [folder(root / "february", {2: 20, 4: 12}), 0, "--append"]})
    if version == 3:  # a run of format 1, whose correction never reached its model
        run_all(1, root, {"upgraded": [january, 0, *first]})
        row = {"path": january / "train/d/wrong0.png", "label": "=1+1"}
        run_all(3, root, {"upgraded": [write_table(root / "one.csv", [row]), 0, "--append"]})
    (root / "resnet18.pth").unlink()
    with tarfile.open(Path(__file__).with_name(f"format{version}.tar.xz"), "w:xz") as archive:
        for path in sorted(root.iterdir()):
            archive.add(
                path, path.name, filter=lambda info: info.replace(uname="", gname="", deep=False)
            )


if __name__ == "__main__":
    for version in RELEASES:
        root = Path(sys.argv[1])
        root.mkdir(parents=True)
        make(version, root)
        shutil.rmtree(root)
