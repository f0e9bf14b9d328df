"""A lab's story: folders, suspects, --append, --predict and --pretrained."""

import os
import re
import shutil

import numpy as np
import pytest
import torch
import torchvision
from conftest import NAMES, QUICK, files, folder, refusal, results, run_all, stage, table
from PIL import Image

from support import sources

PLUS = [*QUICK, "--method", "plus", "--expert-epochs", 5]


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
    assert 6 <= sum(row["kept"] == "no" for row in rows) <= 8
    assert sum(row["kept"] == "yes" for row in rows) == np.load(lab / "task1/clean.npy").sum()
    assert {row["label"] for row in rows} == {"'=1+1", NAMES[1]}
    assert all(os.path.exists(row["path"]) for row in rows) and len(rows) == 98
    assert (lab / "suspects.png").exists() and results(lab)["filter_purity"] is None


def test_append_and_predict_with_the_old_images_gone(lab, january, tmp_path):
    (lab / "task1/images.npy").unlink()
    march = [folder(tmp_path / "march", {2: 40, 3: 40}), 0, "--work", lab, "--append"]
    run_all(*march)
    assert results(lab)["faa"] > 90
    before = files(lab)
    run_all(*march)
    run_all(january / "january", 0, *PLUS, "--work", lab)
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


@pytest.mark.parametrize("counts", [{2: 40}, {2: 9}, {2: 55, 3: 4}])
def test_a_lone_or_rare_class_is_filtered_and_learnt(lab, tmp_path, counts):
    wrong = 2 if len(counts) > 1 else counts[2] // 3
    march = folder(tmp_path / "march", counts, wrong)
    if len(counts) > 1:  # the rare class's wrong labels come from its own task
        for n in range(wrong):
            shutil.copy(march / f"test/c/{n}.png", march / f"train/d/wrong{n}.png")
    run_all(march, 0, "--work", lab, "--append")
    rows = [row for row in table(lab / "task2/suspects.csv") if row["label"] == NAMES[max(counts)]]
    assert np.mean(["wrong" in row["path"] for row in rows[:wrong]]) > 0.9
    assert np.mean([(row["kept"] == "no") == ("wrong" in row["path"]) for row in rows]) > 0.8
    assert results(lab)["faa"] > 85


def test_a_refused_append_changes_nothing(lab, tmp_path, capsys):
    before, march = files(lab), folder(tmp_path / "march", {2: 9})
    append = ["--work", lab, "--append"]
    known = folder(tmp_path / "more", {1: 9, 2: 9})
    for path in known.glob("*/cost*"):
        path.rename(path.with_name(path.name.upper()))
    assert re.search("already learnt.*--method frozen", refusal(capsys, 1, known, 0, *append))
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
    assert len(np.load(lab / "task2/labels.npy")) == 38
    assert results(lab, "run.json")["class_names"] == NAMES[:4]


def test_a_run_with_its_first_task_deleted_loses_nothing(lab, january, tmp_path, capsys):
    march = folder(tmp_path / "march", {2: 20, 3: 20})
    run_all(march, 0, "--work", lab, "--append")
    shutil.rmtree(lab / "task1")
    before = files(lab)
    for number in 2, 3, 4:
        stage(number, lab)
    assert "(march)" in refusal(
        capsys, 1, january / "january", 0, *PLUS, "--work", lab, "--overwrite"
    )
    assert files(lab) == before


def test_overwriting_redoes_the_last_task_and_the_old_model_serves_meanwhile(lab, tmp_path):
    march = folder(tmp_path / "march", {2: 20, 3: 20})
    run_all(march, 0, "--work", lab, "--append")
    for path in [*march.glob("*/[cd]")]:
        path.rename(path.with_name({"c": "z", "d": "y"}[path.name]))
    for last, names in (2, "dc"), (4, "yz"):
        run_all(march, 0, "--work", lab, "--append", *["--overwrite"] * (last == 2), last=last)
        stage(5, lab, "--predict", march / "test")
        assert "".join(row["label"] for row in table(lab / "predictions.csv")[::5]) == names
    assert not (lab / "task3").exists() and not (lab / "previous.pt").exists()


def test_an_append_may_raise_the_memory_and_redoes_no_earlier_task(lab, tmp_path, monkeypatch):
    before = files(lab / "task1")
    monkeypatch.setattr(sources, "checksum", lambda *_: "of a later release")
    (lab / "task1/history.npy").unlink()
    run_all(
        folder(tmp_path / "march", {2: 20, 3: 20}), 0, "--work", lab, "--append", "--memory", 80
    )
    assert files(lab / "task1").keys() == before.keys() - {"history.npy"}
    assert len(torch.load(lab / "task2/memory.pt", weights_only=True)["labels"]) == 80


def test_a_brighter_folder_is_read_on_the_runs_scale(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for name, level in {"jan/a": 1000, "jan/b": 3000, "mar/c": 30000}.items():
        (tmp_path / name).mkdir(parents=True)
        for n in range(8):
            Image.fromarray(rng.normal(level, 9, (8, 8)).astype("u2")).save(
                tmp_path / f"{name}/{n}.png"
            )
    work = tmp_path / "run"
    run_all(tmp_path / "jan", 0, *PLUS, "--no-filter", "--work", work, last=4)
    stage(1, tmp_path / "mar", 0, "--work", work, "--append")
    assert results(work, "run.json")["white"] == 4095 and "clipped" in capsys.readouterr().out


def test_renamed_files_are_noticed_and_retrain_nothing(lab, january, tmp_path):
    data, model = (
        shutil.copytree(january / "january", tmp_path / "moved"),
        files(lab)["task1/model.pt"],
    )
    for path in [*data.rglob("*.png")]:
        path.rename(path.with_name(f"scan {path.name}"))
    run_all(data, 0, *PLUS, "--work", lab)
    for name in "suspects.csv", "task1/suspects.csv":
        assert all(
            row["path"].startswith(str(data)) and os.path.exists(row["path"])
            for row in table(lab / name)
        )
    assert files(lab)["task1/model.pt"] == model


@pytest.mark.parametrize("tasks", [[], ["--tasks", 2]])
def test_frozen_takes_a_resnet18_file_and_notices_when_it_changes(january, tmp_path, capsys, tasks):
    torch.manual_seed(0)
    weights, work = tmp_path / "resnet18.pth", tmp_path / "run"
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    first = [january / "january", 0, "--size", 8, "--pretrained", weights, "--work", work, *tasks]
    run_all(*first)
    assert results(work)["faa"] > 80
    assert not [*work.glob("*/memory.pt"), *work.glob("*/decoys.npy")]
    if tasks:
        assert "frozen --pretrained" in capsys.readouterr().out
        assert "04_replay_train.py" in refusal(capsys, 3, work)
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    assert "other weights" in refusal(capsys, 1, *first)


def test_other_weights_are_refused(toy, tmp_path, capsys):
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "other.pth")
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "34.pth")
    for name, cause in (
        ("other.pth", "no ResNet18"),
        ("34.pth", "no ResNet18"),
        ("no.pth", "cannot load"),
    ):
        words = [toy, 0, "--pretrained", tmp_path / name, "--work", tmp_path / "run"]
        assert cause in refusal(capsys, 1, *words)
