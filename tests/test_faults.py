"""Nothing stale, nothing mixed, nothing lost."""

import errno
import fcntl
import json
import os
import shutil

import numpy as np
import pytest
import torch
from conftest import QUICK, ROOT, files, refusal, results, run_all, stage

import common
from support import __version__, lock, sources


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


def test_a_new_setting_outdates_what_depends_on_it_and_removes_no_model(work, same_run, capsys):
    before = files(work)
    stage(3, work, "--memory", 8)
    assert len(torch.load(work / "task2/memory.pt", weights_only=True)["labels"]) == 8
    assert files(work)["task2/model.pt"] == before["task2/model.pt"]
    assert not [*work.glob("*.png"), *work.glob("results*")]
    stage(5, work)
    assert "accuracy_matrix" not in results(work)
    assert "memory 8, not 40" in refusal(capsys, 1, "--run-all", *same_run)


def test_corrected_labels_outlive_stage_01_and_a_deleted_task(work, same_run):
    labels = np.load(work / "task2/labels.npy")
    labels[:3] = 5 - labels[:3]
    np.save(work / "task2/labels.npy", labels)
    (work / "pretrained.pt").write_text("mine")
    before = files(work)
    stage(1, *same_run)
    assert files(work) == before
    shutil.rmtree(work / "task1")
    run_all(*same_run)
    for name in "task2/labels.npy", "pretrained.pt", "task1/model.pt":
        assert files(work)[name] == before[name]
    assert "faa" in results(work)


def test_an_edited_file_is_set_aside_before_it_is_replaced(work):
    clean = edit_clean(work, 2)
    stage(2, work, "--task", 2)
    assert np.array_equal(np.load(*work.glob("task2/clean.edited-*.npy")), clean)


def test_an_edit_of_any_code_redoes_the_work_but_a_comment_or_docstring_does_not(
    work, same_run, tmp_path, monkeypatch, capsys
):
    code = tmp_path / "code"
    shutil.copytree(ROOT, code, ignore=shutil.ignore_patterns(".*", "runs", "experiments"))
    monkeypatch.setattr(sources, "ROOT", code)
    for name, old, new, redone in [
        ("03_sample_memory.py", "# S\n", "# a thought\n", 0),
        ("03_sample_memory.py", "Stage 03:", "My stage:", 0),
        ("03_sample_memory.py", "VIEWS = 8", "VIEWS = 4", 4),
        ("mine.py", "", "GAIN = 2", 6),
    ]:
        before = results(work)
        (code / name).touch()
        (code / name).write_text((code / name).read_text().replace(old, new))
        run_all(*same_run)
        assert capsys.readouterr().out.count("already done") == 6 - redone
        assert (results(work)["code"] != before["code"]) == bool(redone)
    assert before["dscnl"][0].startswith(__version__) and before["dataset"]["native_size"] == [8, 8]


def test_a_command_that_is_printed_is_accepted(toy, tmp_path, capsys):
    stage(1, toy, 0.2, *QUICK, "--work", tmp_path)
    stage(2, tmp_path, "--task", 2)
    assert capsys.readouterr().out.endswith(f" {tmp_path} --task 1\n")
    assert "first run" in refusal(capsys, 3, tmp_path, "--task", 2)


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
    # The review no longer shows the deleted images, nor suggests labels for them.
    changed = {name for name, data in files(work).items() if data != before[name]}
    assert changed == {"suspects.png", "suspects.csv", "run.json"}
    assert files(work).keys() == before.keys()


def test_other_settings_overwrite_only_when_asked(work, toy, capsys):
    (work / "task2/notes.txt").write_text("mine")
    before, other = files(work), [toy, 0, *QUICK, "--tasks", 4, "--work", work]
    assert "--overwrite" in refusal(capsys, 1, *other)
    assert files(work) == before
    stage(1, *other, "--overwrite")
    assert not list(work.glob("*/true_labels.npy"))
    assert files(work / "task2") == {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_strangers_directory_is_left_alone(toy, tmp_path, capsys, name):
    (tmp_path / name).write_text("{}")
    assert "not a dscnl" in refusal(capsys, 1, toy, 0.2, *QUICK, "--work", tmp_path, "--overwrite")
    assert "not a dscnl" in refusal(capsys, 2, tmp_path)
    assert files(tmp_path) == {name: b"{}"}


def test_a_second_run_is_turned_away(work, same_run, capsys):
    before = files(work)
    with lock.hold(work):
        assert "another run" in refusal(capsys, 1, *same_run, "--overwrite")
        assert "another run" in refusal(capsys, 4, work)
    assert files(work) == before


@pytest.mark.parametrize(("number", "write"), [(1, 1), (1, 12), (3, 3), (3, 4), (4, 2)])
def test_a_disk_that_fills_leaves_only_whole_files(
    work, same_run, capsys, monkeypatch, number, write
):
    before, writes = files(work), iter(range(1, 100))

    def fsync(_):
        if next(writes) == write:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "free some disk" in refusal(
            capsys, number, *([*same_run, "--overwrite"] if number == 1 else [work])
        )
    assert all(data == before[name] for name, data in files(work).items() if name != "run.json")
    run_all(*same_run)
    assert files(work) == before


def test_images_that_will_not_fit_are_refused_first(toy, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "free some disk" in refusal(capsys, 1, toy, 0.2, *QUICK, "--work", tmp_path)
    assert not list(tmp_path.glob("task*"))


def test_divergence_changes_nothing(work, capsys):
    before = files(work)
    assert "lower --lr" in refusal(capsys, 4, work, "--lr", 1e30)
    assert files(work) == before


def test_a_file_system_without_locks_is_used_with_a_note(work, capsys, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    stage(5, work)
    assert "has no locks" in capsys.readouterr().out


def test_damaged_files_are_named(work, capsys):
    np.save(work / "task1/clean.npy", np.arange(5))
    assert "True or False" in refusal(capsys, 3, work)
    (work / "task1/clean.npy").write_bytes(b"")
    assert "clean.npy is damaged" in refusal(capsys, 3, work)
    np.save(work / "task1/labels.npy", np.load(work / "task1/labels.npy") + 1)
    assert "using just [0, 1]" in refusal(capsys, 2, work)
    np.save(work / "task2/labels.npy", np.load(work / "task2/labels.npy")[:-1])
    assert "one an image" in refusal(capsys, 2, work, "--task", 2)
