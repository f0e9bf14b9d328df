"""Nothing stale, nothing mixed, nothing lost."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
import storage
import torch
from conftest import QUICK, files, refusal, run_all, stage

import common


def edit_clean(work, task):
    clean = np.load(work / f"task{task}/clean.npy")
    clean[::2] = False
    np.save(work / f"task{task}/clean.npy", clean)
    return clean


def test_repeating_a_finished_run_trains_nothing(work, same_run, monkeypatch):
    before = files(work)
    monkeypatch.delattr(common.Trainer, "step")
    run_all(*same_run)
    assert files(work) == before


@pytest.mark.parametrize("name", ["clean.npy", "memory.pt", "model.pt"])
def test_run_all_rebuilds_a_deleted_file_and_what_followed_it(work, same_run, name):
    before = files(work)
    (work / "task1" / name).unlink()
    run_all(*same_run)
    assert files(work) == before


def test_an_edit_outdates_what_followed_it(work, same_run, capsys):
    before, clean = files(work), edit_clean(work, 2)
    stage(5, work)
    report = json.loads((work / "results.json").read_text())
    assert report["filter"][1]["kept"] == clean.sum()
    assert "faa" not in report and len(report["accuracy_matrix"]) == 1
    assert not (work / "task2/predictions.npy").exists()
    assert "03_sample_memory.py" in refusal(capsys, 4, work)
    run_all(*same_run)
    after = files(work)
    assert np.array_equal(np.load(work / "task2/clean.npy"), clean)
    assert after["task1/model.pt"] == before["task1/model.pt"]
    assert after["task2/model.pt"] != before["task2/model.pt"]


def test_an_edit_to_an_early_task_outdates_the_later_models(work):
    edit_clean(work, 1)
    stage(5, work)
    assert "accuracy_matrix" not in json.loads((work / "results.json").read_text())


def test_a_new_setting_is_recorded_and_removes_what_depends_on_it(work, same_run, capsys):
    stage(3, work, "--memory", 8)
    assert len(torch.load(work / "task2/memory.pt", weights_only=True)["labels"]) == 8
    assert not [*work.glob("*/model.pt"), *work.glob("*.png"), *work.glob("results*")]
    assert (work / "task2/clean.npy").exists()
    assert "memory 8, not 40" in refusal(capsys, 1, "--run-all", *same_run)


@pytest.mark.parametrize(
    ("words", "advice"),
    [(["--epochs", 3, "--task", 2], "leave out --task"), (["--method", "plus"], "02_filter.py")],
)
def test_settings_cannot_be_mixed(work, capsys, words, advice):
    before = files(work)
    assert advice in refusal(capsys, 4, work, *words)
    assert files(work) == before


def test_what_cannot_be_recomputed_is_kept(work, same_run, capsys):
    (work / "task1/images.npy").unlink()
    before = files(work)
    assert "cannot be computed" in refusal(capsys, 4, work, "--epochs", 1)
    assert "cannot be computed" in refusal(capsys, 2, work, "--task", 1)
    for number in 2, 3, 4, 5:
        stage(number, work)
    # The sheet of suspects no longer shows the deleted images.
    assert [name for name, data in files(work).items() if data != before[name]] == ["suspects.png"]
    assert files(work).keys() == before.keys()


def test_other_settings_overwrite_only_when_asked(work, toy, capsys):
    (work / "task2/notes.txt").write_text("mine")
    before, other = files(work), [toy, 0, *QUICK, "--tasks", 4, "--work", work]
    assert "--overwrite" in refusal(capsys, 1, *other)
    assert files(work) == before
    stage(1, *other, "--overwrite")
    assert not [*work.glob("*/*.pt"), *work.glob("*/true_labels.npy")]
    assert files(work / "task2") == {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_strangers_directory_is_left_alone(toy, tmp_path, capsys, name):
    (tmp_path / name).write_text("{}")
    assert "not a dscnl" in refusal(capsys, 1, toy, 0.2, *QUICK, "--work", tmp_path, "--overwrite")
    assert "not a dscnl" in refusal(capsys, 2, tmp_path)
    assert files(tmp_path) == {name: b"{}"}


def test_a_second_run_is_turned_away(work, same_run, capsys):
    before = files(work)
    with storage.lock(work):
        assert "another run" in refusal(capsys, 1, *same_run, "--overwrite")
        assert "another run" in refusal(capsys, 4, work)
    assert files(work) == before


@pytest.mark.parametrize(("number", "write"), [(1, 1), (1, 6), (1, 12), (3, 3), (4, 4)])
def test_a_disk_that_fills_leaves_only_whole_files(
    work, same_run, capsys, monkeypatch, number, write
):
    before, writes = files(work), iter(range(1, 100))

    def fsync(_):
        if next(writes) == write:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "free some disk" in refusal(capsys, number, *(same_run if number == 1 else [work]))
    assert all(data == before[name] for name, data in files(work).items() if name != "run.json")
    run_all(*same_run)
    assert files(work) == before


def test_images_that_will_not_fit_are_refused_first(toy, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "free some disk" in refusal(capsys, 1, toy, 0.2, *QUICK, "--work", tmp_path)
    assert not list(tmp_path.glob("task*"))


def test_divergence_saves_no_model(work, capsys):
    assert "lower --lr" in refusal(capsys, 4, work, "--lr", 1e30)
    assert not list(work.glob("*/model.pt"))


def test_running_out_of_memory_names_the_option(work, capsys, monkeypatch):
    def forward(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(common.ResNet18, "forward", forward)
    assert "--batch-size" in refusal(capsys, 4, work)


def test_damaged_files_are_named(work, capsys):
    np.save(work / "task1/clean.npy", np.arange(5))
    assert "True or False" in refusal(capsys, 3, work)
    (work / "task1/clean.npy").write_bytes(b"")
    assert "clean.npy is damaged" in refusal(capsys, 3, work)
    np.save(work / "task1/labels.npy", np.load(work / "task1/labels.npy") + 1)
    assert "using just [0, 1]" in refusal(capsys, 2, work)
