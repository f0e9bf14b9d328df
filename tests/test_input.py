"""Datasets and options: what is read, and what is refused in one line."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUICK, refusal, stage, toy_arrays

from folders.arrays import load_npz
from support import storage


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("blod 0.3", "neither a known dataset nor a path"),
        ("chest 0.3", "multi-label"),
        ("OrganMNIST3D 0.3", "3D"),
        ("digits 30", "type 0.3, not 30"),
        ("digits 0,4", "type 0.4, not 0,4"),
        ("digits 20%", "type 0.2"),
        ("digits 1", "not including, 1"),
        ("digits -0.1", "fraction"),
        ("digits nan", "fraction"),
        ("digits 0.3 --memory 9", "raise --memory"),
        ("digits 0.3 --class-order 0,1,1", "each class from 0 to 9"),
        ("digits 0.3 --tasks 5,4", "add up to 10"),
        ("digits 0.3 --epochs 0", "at least 1"),
        ("digits 0.3 --method plus --beta 0", "no use for --beta"),
        ("digits 0.3 --method er --sampler random", "no use for --sampler"),
        ("digits 0 --append", "needs --work"),
        ("digits 0.3 --epoch 3", "unrecognized"),
        ("digits 0.3 --device cuda", "--device cpu"),
        ("--run-all digits 0.3 --task 6", "from 1 to 5"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(capsys, monkeypatch, words, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cause in refusal(capsys, 1, *words.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("test_labels", None, "has no test_labels"),
        ("train_labels", lambda a: a.repeat(3, 1), "multi-label"),
        ("train_labels", lambda a: a[1:], "match them"),
        ("train_labels", lambda a: a / 3, "whole numbers"),
        ("train_labels", lambda a: a.astype(object), "plain arrays"),
        ("test_labels", lambda a: a + 1, "no training image"),
        ("train_images", lambda a: a.reshape(len(a), -1), "as flat"),
        ("train_labels", lambda a: np.where(a == 0, -1, a.astype(int)), "label -1"),
    ],
)
def test_bad_npz_files(capsys, key, change, cause):
    arrays = toy_arrays()
    array = arrays.pop(key)
    np.savez("bad.npz", **arrays, **({key: change(array)} if change else {}))
    assert cause in refusal(capsys, 1, "bad.npz", 0.3, *QUICK)


def changed(part, change):
    return lambda arrays: {k: change(a) if k.endswith(part) else a for k, a in arrays.items()}


@pytest.mark.parametrize(
    "save_as",
    [
        changed("images", lambda a: (a / 255).astype("f4")),
        changed("images", lambda a: a.astype("f8")),
        changed("images", lambda a: a.astype("i8")),
        changed("images", lambda a: a.astype("u2") * 257),
        changed("images", lambda a: a.transpose(0, 3, 1, 2)),
        changed("labels", lambda a: np.eye(4)[a[:, 0]]),
        changed("labels", lambda a: np.array(["a", "b", "c", "d"])[a]),
        lambda arrays: {f"{'xy'['label' in k]}_{k.split('_')[0]}": a for k, a in arrays.items()},
    ],
)
def test_arrays_as_people_save_them(save_as):
    plain = toy_arrays()
    np.savez("saved.npz", **save_as(plain))
    data = load_npz(Path("saved.npz"), None)
    for split in "train", "val", "test":
        assert np.array_equal(data.images(split), plain[f"{split}_images"])
        assert np.array_equal(data.labels[split], plain[f"{split}_labels"][:, 0])


def test_arrays_with_no_test_split_get_one():
    np.savez("all.npz", images=toy_arrays()["train_images"], labels=toy_arrays()["train_labels"])
    data = load_npz(Path("all.npz"), None)
    assert data.held_out and len(data.images("test")) + len(data.images("train")) == 320
    assert np.bincount(data.labels["test"]).min() > 1


def test_exact_copies_count_once_in_an_experiment(capsys):
    arrays = toy_arrays()
    twice = {name: a.repeat(2, axis=0) if "train" in name else a for name, a in arrays.items()}
    np.savez("twice.npz", **twice)
    stage(1, "twice.npz", 0, *QUICK, "--tasks", 4, "--work", "run")
    assert "320 training image(s) are exact copies" in capsys.readouterr().out
    assert np.array_equal(np.load("run/task1/images.npy"), arrays["train_images"])
    assert json.loads(Path("run/task1/paths.json").read_text())[1] == "train_images[2]"


def test_arrays_too_large_for_the_memory_are_refused_with_advice_that_helps(
    toy, capsys, monkeypatch
):
    monkeypatch.setattr(os, "sysconf", lambda name: 100)
    assert "smaller or fewer images" in refusal(capsys, 1, toy, 0.3, *QUICK)


def test_labels_that_nobody_checked_are_not_called_clean(capsys):
    stage(1, "digits", 0, "--size", 8)
    assert not re.search("clean|flipped|100", capsys.readouterr().out)


def test_a_truncated_npz(toy, capsys):
    Path("cut.npz").write_bytes(toy.read_bytes()[:5000])
    assert "truncated" in refusal(capsys, 1, "cut.npz", 0.3, *QUICK)


def test_a_medmnist_file_in_the_data_dir_is_used_as_it_is(capsys):
    np.savez("pathmnist.npz", **toy_arrays(9))
    checksum = storage.md5(Path("pathmnist.npz"))
    stage(1, "PathMNIST", 0.3, "--data-dir", ".", "--preset", "small", "--seed", 2)
    assert "not the official" in capsys.readouterr().out
    info = json.loads(Path("runs/pathmnist-0.3-small-seed2/run.json").read_text())
    assert info["dataset"]["md5"] == checksum == storage.md5(Path("pathmnist.npz"))
    assert info["tasks"] == [[0, 1], [2, 3], [4, 5], [6, 7, 8]]
    assert info["settings"]["any_orientation"]


def test_digits_tasks_are_cut_by_the_noisy_label_and_test_labels_stay_clean(capsys):
    for noise in 0, 0.3:
        stage(1, "digits", noise, "--size", 28)
    task = {path.stem: np.load(path) for path in Path("runs/digits-0.3-size28/task2").glob("*.npy")}
    assert task["images"].shape == (len(task["labels"]), 28, 28, 1)
    assert set(task["labels"]) == {2, 3} and len(set(task["true_labels"])) > 5
    assert np.array_equal(
        task["test_labels"], np.load("runs/digits-0-size28/task2/test_labels.npy")
    )
    message = refusal(capsys, 4, "runs/digits-0-size28")
    assert "02_filter.py" in message and message.endswith(" runs/digits-0-size28")
