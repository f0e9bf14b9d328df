"""A lab's story: folders, suspects, --append, --predict and --pretrained."""

import csv
import os
import re
import shutil

import numpy as np
import pytest
import torch
import torchvision
from conftest import QUICK, ROOT, colours, files, refusal, results, run_all, stage
from PIL import Image

PLUS = [*QUICK, "--method", "plus", "--expert-epochs", 5]
NAMES = ["=1+1", "cost $5 to $^", "c", "d", "e"]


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


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    data = folder(root / "january", {0: 45, 1: 45}, wrong=8)
    run_all(data, 0, *PLUS, "--work", root / "run")
    return root


@pytest.fixture
def lab(january, tmp_path):
    return shutil.copytree(january / "run", tmp_path / "lab")


def test_the_worst_suspects_are_the_wrong_labels_and_no_purity_is_claimed(lab):
    rows = table(lab / "task1/suspects.csv")
    assert all("wrong" in os.path.basename(row["path"]) for row in rows[:8])
    assert sum(row["kept"] == "yes" for row in rows) == np.load(lab / "task1/clean.npy").sum()
    assert {row["label"] for row in rows} == {"'=1+1", NAMES[1]}
    assert all(os.path.exists(row["path"]) for row in rows) and len(rows) == 98
    assert (lab / "suspects.png").exists() and results(lab)["filter_purity"] is None


def test_append_and_predict_with_the_old_images_gone(lab, january, tmp_path, capsys, monkeypatch):
    (lab / "task1/images.npy").unlink()
    march = [folder(tmp_path / "march", {2: 40, 3: 40}), 0, "--work", lab, "--append"]
    run_all(*march)
    assert results(lab)["faa"] > 90
    before = files(lab)
    run_all(*march)
    run_all(january / "january", 0, *PLUS, "--work", lab)
    assert "appended" in refusal(capsys, 1, january / "january", 0, *PLUS, "--work", lab)
    assert files(lab) == before

    shutil.rmtree(lab / "task1")
    run_all(*march)
    assert "faa" not in results(lab) and results(lab)["accuracy_matrix"][1][1] > 90
    for path in [*lab.glob("*.png"), *lab.glob("task2/*")]:
        if path.name != "model.pt":
            path.unlink()
    stage(5, lab, "--predict", tmp_path / "march/test")
    rows = table(lab / "predictions.csv")
    (tmp_path / "stage05.npy").write_bytes(before["task2/predictions.npy"])
    assert [row["label"] for row in rows] == [NAMES[k] for k in np.load(tmp_path / "stage05.npy")]
    stage(5, lab, "--predict", rows[7]["path"])
    assert table(lab / "predictions.csv") == [rows[7]]

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-images.md").read_text(), re.S)
    example = example.replace("runs/lab", str(lab)).replace(
        "new_scans", str(tmp_path / "march/test")
    )
    capsys.readouterr()
    exec(example.replace("dscnl.", ""), {})
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()] == [
        r["label"] for r in rows
    ]


@pytest.mark.parametrize("counts", [{2: 40}, {2: 9}, {2: 55, 3: 4}])
def test_a_lone_or_rare_class_is_filtered_and_learnt(lab, tmp_path, counts):
    wrong = 2 if len(counts) > 1 else counts[2] // 3
    march = folder(tmp_path / "march", counts, wrong)
    if len(counts) > 1:  # the rare class's wrong labels come from its own task
        for n in range(wrong):
            shutil.copy(march / f"test/c/{n}.png", march / f"train/d/wrong{n}.png")
    run_all(march, 0, "--work", lab, "--append")
    rows = [row for row in table(lab / "task2/suspects.csv") if row["label"] == NAMES[max(counts)]]
    assert all("wrong" in row["path"] for row in rows[:wrong])
    assert np.mean([(row["kept"] == "no") == ("wrong" in row["path"]) for row in rows]) > 0.8
    assert results(lab)["faa"] > 85


def test_a_refused_append_changes_nothing(lab, tmp_path, capsys):
    before, march = files(lab), folder(tmp_path / "march", {2: 9})
    append = ["--work", lab, "--append"]
    known = folder(tmp_path / "more", {1: 9, 2: 9})
    assert "already learnt" in refusal(capsys, 1, known, 0, *append)
    assert "leave out --epochs" in refusal(capsys, 1, march, 0, *append, "--epochs", 1)
    assert "noise rate as 0" in refusal(capsys, 1, march, 0.2, *append)
    assert "two or more" in refusal(capsys, 1, march, 0, "--work", tmp_path / "new")
    (march / "train/c/empty.jpg").touch()
    assert "empty.jpg" in refusal(capsys, 1, march, 0, *append)
    assert files(lab) == before


def test_a_broken_off_append_leaves_the_model_usable_and_can_be_redone(lab, tmp_path, capsys):
    march = folder(tmp_path / "march", {2: 20, 3: 20})
    stage(1, march, 0, "--work", lab, "--append")
    stage(5, lab, "--predict", march / "test")
    assert {row["label"] for row in table(lab / "predictions.csv")} <= {"'=1+1", NAMES[1]}
    assert "not learnt task 2" in refusal(
        capsys, 1, folder(tmp_path / "may", {4: 9}), 0, "--work", lab, "--append"
    )
    (march / "train/c/right0.png").unlink()
    run_all(march, 0, "--work", lab, "--append")
    assert len(table(lab / "task2/suspects.csv")) == 39 and not (lab / "task3").exists()
    (march / "train/c/right1.png").unlink()
    assert "--overwrite" in refusal(capsys, 1, march, 0, "--work", lab, "--append")
    stage(1, march, 0, "--work", lab, "--append", "--overwrite")
    assert len(np.load(lab / "task2/labels.npy")) == 38 and not (lab / "task2/model.pt").exists()
    assert results(lab, "run.json")["class_names"] == NAMES[:4]


def test_frozen_carries_no_image_and_leaves_the_network_as_it_was(january, tmp_path, capsys):
    torch.manual_seed(0)
    weights, work = tmp_path / "resnet18.pth", tmp_path / "run"
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    brief = ["--preset", "small", "--size", 8, "--expert-epochs", 1, "--expert-batch-size", 384]
    first = [january / "january", 0, *brief, "--method", "frozen", "--pretrained", weights]
    run_all(*first, "--work", work, stages=[1, 2, "frozen", 5])
    stem = torch.load(weights, weights_only=True)["conv1.weight"]
    weights.unlink()
    for path in work.glob("task1/*"):
        if not path.name.startswith(("model", "test")):
            path.unlink()
    march = folder(tmp_path / "march", {2: 20})
    run_all(march, 0, "--work", work, "--append", stages=[1, 2, "frozen", 5])
    assert results(work)["faa"] > 80 and "frozen --pretrained" in capsys.readouterr().out
    model = torch.load(work / "task2/model.pt", weights_only=True)
    assert model["means"].shape == (3, 960) and model["scatter"].shape == (960, 960)
    assert torch.equal(model["state"]["body.0.0.weight"], stem)
    assert not [*work.glob("*/memory.pt"), *work.glob("*/decoys.npy")]
    assert "experiments.frozen" in refusal(capsys, 3, work)


def test_other_weights_are_refused(toy, tmp_path, capsys):
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "other.pth")
    for name, cause in ("other.pth", "no ResNet18"), ("missing.pth", "cannot load"):
        words = [toy, 0, "--pretrained", tmp_path / name, "--work", tmp_path / "run"]
        assert cause in refusal(capsys, 1, *words)
