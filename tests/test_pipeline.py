"""The pipeline end to end, as people run it."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from conftest import QUICK, ROOT, files, results, run_all, stage, toy_arrays
from PIL import Image

import common
from collection.start import look_at
from methods import plus
from support import lock
from support.errors import Refusal

ENVIRONMENT = os.environ | {"PYTHON": sys.executable}


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_it_learns_and_the_report_matches_the_files(finished, method):
    work, report = finished[method], results(finished[method])
    assert report["faa"] > 90 and report["filter_purity"] > 88 and report["filter_recall"] > 88
    assert np.mean([row["true_noise"] for row in report["filter"]]) > 0.16
    for task, row in enumerate(report["filter"], 1):
        read = {path.stem: np.load(path) for path in (work / f"task{task}").glob("*.npy")}
        accuracy = 100 * np.mean(read["predictions"] == read["test_labels"])
        assert report["accuracy_matrix"][-1][task - 1] == pytest.approx(accuracy)
        correct = read["labels"] == read["true_labels"]
        assert row["purity"] == pytest.approx(100 * correct[read["clean"]].mean())
        assert read["labels"].dtype == np.int64 and read["clean"].dtype == bool
    assert len(list(work.glob("*.png"))) == 5


def test_run_all_killed_and_repeated_gives_the_same_files(toy, tmp_path, drawing):
    run_all(toy, 0.2, *QUICK, "--method", "dscnl", "--work", tmp_path / "unbroken")
    work = tmp_path / "my runs" / "first try"
    command = ["bash", ROOT / "run_all.sh", toy, "0.2", *QUICK, "--method", "dscnl", "--work", work]
    with subprocess.Popen(command, env=ENVIRONMENT, cwd=tmp_path, start_new_session=True) as first:
        while not (work / "task2/clean.npy").exists():
            assert first.poll() is None
            if (work / "run.json").exists():  # between the stages too
                with pytest.raises(Refusal, match="another run"), lock.hold(work):
                    pass
            time.sleep(0.01)
        os.killpg(first.pid, signal.SIGKILL)
    with (work / ".lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # until the stage has died
    second = subprocess.run(command, env=ENVIRONMENT, cwd=tmp_path, text=True, capture_output=True)
    assert second.returncode == 0, second.stderr
    assert "leaked" not in second.stderr  # triton's complaint about frozen objects
    assert "task 1: already done" in second.stdout
    assert files(work) == files(tmp_path / "unbroken")
    assert [Image.open(path).format for path in work.glob("*.png")] == ["PNG"] * 5


def test_stages_by_hand_give_the_same_files_and_report_as_they_go(finished, toy, tmp_path, capsys):
    stage(1, toy, 0.2, *QUICK, "--method", "dscnl", "--work", tmp_path)
    for number, news in (2, "filter_purity"), (3, "memory_purity"), (4, "faa"):
        stage(5, tmp_path)
        assert news not in results(tmp_path)
        assert re.search(rf"Next: python \S*0{number}_.*\n$", capsys.readouterr().out)
        stage(number, tmp_path)
    stage(5, tmp_path)
    assert files(tmp_path) == files(finished["dscnl"])


def test_validation_looks_at_no_test_image_and_replaces_no_test_figure(work):
    for path in work.glob("task*/test_images.npy"):
        path.write_text("unreadable")
    before = files(work)
    stage(5, work, "--split", "val")
    assert results(work, "results_val.json")["split"] == "val"
    changed = {name for name, data in files(work).items() if data != before.get(name)}
    assert changed == {"results_val.json", "accuracy_val.png", "confusion_val.png"}


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_clean_data_is_kept(toy, tmp_path, method):
    run_all(toy, 0, *QUICK, "--method", method, "--work", tmp_path, last=2)
    assert not (tmp_path / "task1/true_labels.npy").exists()
    assert all(np.load(tmp_path / f"task{task}/clean.npy").mean() >= 0.98 for task in (1, 2))


def test_grey_images_an_odd_class_another_order_and_no_filter(tmp_path):
    arrays = {name: array for name, array in toy_arrays(5).items() if "val" not in name}
    for split in "train", "test":
        arrays[f"{split}_images"] = (arrays[f"{split}_images"] @ [0.15, 0.3, 0.55]).astype(np.uint8)
        arrays[f"{split}_labels"] = arrays[f"{split}_labels"][:, 0] + 1
    np.savez_compressed(tmp_path / "grey.npz", **arrays)
    work, more = (
        tmp_path / "work",
        ["--class-order", "4,0,3,1,2", "--method", "plus", "--no-filter"],
    )
    run_all(
        tmp_path / "grey.npz",
        0.1,
        *QUICK,
        *more,
        "--noise-type",
        "pair",
        "--epochs",
        6,
        "--work",
        work,
    )
    assert set(np.load(work / "task2/labels.npy")) == {3, 1, 2}
    assert np.load(work / "task2/clean.npy").all()
    assert results(work, "run.json")["class_names"] == ["1", "2", "3", "4", "5"]
    assert results(work)["faa"] > 60


def test_the_paper_preset_runs(toy, tmp_path):
    brief = ["--size", 8, "--epochs", 1, "--expert-epochs", 1, "--batch-size", 384, "--tasks", 4]
    run_all(toy, 0.2, "--preset", "paper", *brief, "--work", tmp_path)
    model = torch.load(tmp_path / "task1/model.pt", weights_only=True)
    assert model["state"]["head.weight"].shape == (4, 512) and "faa" in results(tmp_path)


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_digits_reach_their_floors(tmp_path, method):
    words = ["--preset", "small", "--size", 16, "--method", method, "--work", tmp_path]
    run_all(
        "digits",
        0.3,
        "--tasks",
        "4,3,3",
        "--epochs",
        6,
        "--expert-epochs",
        {"dscnl": 5, "plus": 8}[method],
        "--memory",
        200,
        *words,
    )
    report = results(tmp_path)
    assert report["faa"] > 92 and report["filter_purity"] > 90 and report["filter_recall"] > 85


def test_an_expert_that_learnt_nothing_keeps_the_labels_and_says_so(tmp_path, capsys):
    arrays = toy_arrays(2)
    arrays["train_labels"] = np.random.default_rng(0).permutation(arrays["train_labels"])
    np.savez(tmp_path / "random.npz", **arrays)
    run_all(tmp_path / "random.npz", 0, *QUICK, "--work", tmp_path / "run", last=2)
    assert capsys.readouterr().out.count("did not learn") == 2
    assert np.load(tmp_path / "run/task1/clean.npy").all()


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_a_class_of_one_image_and_a_task_without_test_images(tmp_path, method):
    arrays = toy_arrays()
    keep = {"train": (arrays["train_labels"][:, 0] != 3) | (np.arange(320) == 3)}
    keep |= {split: arrays[f"{split}_labels"][:, 0] < 2 for split in ("val", "test")}
    np.savez(tmp_path / "few.npz", **{k: a[keep[k.split("_")[0]]] for k, a in arrays.items()})
    run_all(tmp_path / "few.npz", 0, *QUICK, "--method", method, "--work", tmp_path / "work")
    memory = torch.load(tmp_path / "work/task2/memory.pt", weights_only=True)
    assert memory["labels"].bincount().tolist() == [10, 10, 10, 1]
    report = results(tmp_path / "work")
    assert report["accuracy_matrix"][1][1] is None and "faa" not in report


def test_plus_holds_labels_out_from_an_expert_that_could_learn_them_by_heart():
    torch.manual_seed(0)
    images, labels = torch.randint(256, (40, 16, 16, 3), dtype=torch.uint8), torch.arange(40) % 2
    selection = plus.plus_filter(images, labels, common.ResNet18, common.Recipe(epochs=16))
    assert selection.unlearnt == [0, 1] and selection.clean.all()


def test_a_plus_expert_follows_the_last_expert_but_not_the_last_mask(finished, tmp_path):
    work = shutil.copytree(finished["plus"], tmp_path / "run")
    clean = np.load(work / "task1/clean.npy")
    np.save(work / "task1/clean.npy", clean & (np.arange(len(clean)) % 3 > 0))
    stage(5, work)
    assert len(results(work)["filter"]) == 2

    shutil.copy(work / "task1/model.pt", work / "task1/expert.pt")
    stage(5, work)
    assert len(results(work)["filter"]) == 1
    stage(2, work, "--task", 2)
    assert files(work)["task2/expert.pt"] != files(finished["plus"])["task2/expert.pt"]


def test_plus_starts_from_its_first_expert_only_if_that_learnt_every_class(finished, tmp_path):
    work = shutil.copytree(finished["plus"], tmp_path / "work")
    run = look_at(work, device="cpu")
    stem = run.load(1, "expert.pt")["state"]["body.0.0.weight"]
    assert run.load(1, "filter.json")["unlearnt"] == []
    assert plus.first_expert(run).state_dict()["body.0.0.weight"].equal(stem)
    (work / "task1/filter.json").write_text('{"unlearnt": [1]}')
    assert plus.first_expert(run) is None
