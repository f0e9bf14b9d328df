"""Working directories of earlier formats, as the code of their releases wrote them.

old_runs/make.py says what each holds. The runs knew their images in another place than this.
"""

import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUICK, files, folder, in_checkout, results, run_all, stage, table, write_table

import common
from support.ledger import FORMAT

pytestmark = [in_checkout, pytest.mark.usefixtures("tiny_timm")]


def unpack(version, name, root):
    with tarfile.open(Path(__file__).with_name("old_runs") / f"format{version}.tar.xz") as archive:
        wanted = (own for own in archive if own.name.split("/")[0] in (name, "january", "february"))
        archive.extractall(root, wanted, filter="data")
    return root / name


def predictions(work):
    rows = table(work / "predictions.csv")
    return [(row["path"].partition("january")[2], row["label"]) for row in rows]


def predicts_the_same(work):
    """Another CPU may round a confidence otherwise."""
    old = predictions(work), [float(row["confidence"]) for row in table(work / "predictions.csv")]
    stage(5, work, "--predict", work.parent / "january/test")
    confidences = [float(row["confidence"]) for row in table(work / "predictions.csv")]
    return (predictions(work), confidences) == (old[0], pytest.approx(old[1], abs=2e-3))


def listed(work):
    rows = table(work / "suspects.csv")
    return {"/".join(Path(row["path"]).parts[-4:]): row for row in rows}


def counts(work):
    head = torch.load(work / "task1/model.pt", weights_only=True)["head"]
    return head["xy"][-1].round().tolist()


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("method", ["dscnl", "plus", "frozen"])
def test_an_experiment_opens_whole_predicts_the_same_and_takes_an_append(
    tmp_path, version, method, monkeypatch
):
    work = unpack(version, method, tmp_path)
    assert results(work, "run.json")["format"] == version
    before, report = files(work / "task1"), results(work)
    paths = {row["path"] for row in table(work / "suspects.csv")} if version > 1 else set()

    with monkeypatch.context() as patch:
        patch.delattr(common.Trainer, "step")
        stage(5, work)
        assert predicts_the_same(work) and results(work, "run.json")["format"] == FORMAT
        changed = {name for name, data in before.items() if files(work / "task1").get(name) != data}
        assert changed <= {"catalogue.json", *["model.pt"] * ((method, version) == ("frozen", 1))}
        assert paths <= {row["path"] for row in table(work / "suspects.csv")}
        if (version, method) == (1, "dscnl"):  # its folder has no test split, and keeps the old one
            run_all(tmp_path / "january/train", 0, *QUICK, "--epochs", 8, "--work", work)
    assert all(results(work)[name] == report[name] for name in ["faa", "filter"])
    assert results(work)["settings"] == report["settings"] | {"mirror": True}

    for name in files(work / "task1"):  # all that the docs ask to be kept
        if not name.startswith(("model", "memory", "test")):
            (work / "task1" / name).unlink()
    run_all(folder(tmp_path / "march", {1: 30}), 0, "--work", work, "--append")
    assert results(work)["faa"] > 85
    assert results(work)["dscnl"][0].startswith({1: "0.1.0", 2: "0.2.0", 3: "0.4.0"}[version])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_what_was_out_of_date_stays_so(tmp_path, version):
    work = unpack(version, "dscnl", tmp_path)
    clean = np.load(work / "task1/clean.npy")
    np.save(work / "task1/clean.npy", clean & (np.arange(len(clean)) % 2 == 0))
    stage(5, work)
    assert "filter" in results(work) and "faa" not in results(work)


@pytest.mark.parametrize("version", [2, 3])
def test_a_labs_run_keeps_every_image_correction_and_verdict(tmp_path, version):
    work = unpack(version, "lab", tmp_path)
    old, right = listed(work), results(work)["accuracy"]["right"]
    stage(5, work)
    assert predicts_the_same(work) and results(work)["accuracy"]["right"] == right
    new = listed(work)
    assert {n: (row["label"], row["kept"]) for n, row in new.items()} == {
        n: (row["label"], row["kept"]) for n, row in old.items()
    }
    ruled = {name for name, row in new.items() if row["ruled"] == "yes"}
    names = "train/d/wrong0 train/d/wrong1 train/c/right0 test/c/0"
    assert ruled == {f"january/{name}.png" for name in names.split()}
    assert len(os.listdir(work / "images")) == len(new) == 182
    assert [path.name for path in work.glob("task*/*")] == ["model.pt"]

    for month in "january", "february":
        run_all(tmp_path / month, 0, "--work", work, "--append")
    assert {name for name, row in listed(work).items() if row["ruled"] == "yes"} == ruled
    assert all(row["path"].startswith(str(tmp_path)) for row in listed(work).values())
    assert len(listed(work)) == 182


def test_a_labs_run_of_format_1_predicts_the_same_and_then_learns_corrections(tmp_path):
    work = unpack(1, "lab", tmp_path)
    paths, accuracy = results(work, "task1/paths.json"), results(work)["faa"]
    stage(5, work)
    assert predicts_the_same(work) and results(work)["faa"] == accuracy
    rows = listed(work)
    assert len(rows) == len(paths) + 15
    for n in range(10):
        rows[f"january/train/c/right{n}.png"]["kept"] = "no"
    run_all(write_table(tmp_path / "fixed.csv", [*rows.values()]), 0, "--work", work, "--append")
    assert counts(work) == [45, 30, 40]


@pytest.mark.parametrize("version", [1, 3])
def test_an_edit_to_clean_npy_becomes_a_verdict(tmp_path, version):
    work = unpack(version, "lab", tmp_path)
    clean, paths = np.load(work / "task1/clean.npy"), results(work, "task1/paths.json")
    clean[clean.argmax()], path = False, paths[clean.argmax()]
    np.save(work / "task1/clean.npy", clean)
    stage(5, work)
    last = [row for row in table(work / "suspects.csv") if row["path"] == path]
    assert [(row["kept"], row["ruled"]) for row in last] == [("no", "yes")]


def test_a_correction_that_never_reached_a_model_of_format_1_does_now(tmp_path):
    work = unpack(3, "upgraded", tmp_path)
    stage(5, work)
    assert listed(work)["january/train/d/wrong0.png"]["label"] == "'=1+1"
    assert counts(work) == [45, 40, 40]


@pytest.mark.parametrize("version", [1, 3])
def test_a_labs_run_of_which_only_the_model_is_left(tmp_path, version):
    work = unpack(version, "lab", tmp_path)
    model = f"task{len(results(work, 'run.json')['tasks'])}/model.pt"
    for name in files(work).keys() - {"run.json", "predictions.csv", model}:
        (work / name).unlink()
    assert predicts_the_same(work)
    run_all(folder(tmp_path / "march", {1: 30}), 0, "--work", work, "--append")
    stage(5, work, "--predict", tmp_path / "january/test")
    assert all(label.lstrip("'") == path.split("/")[2] for path, label in predictions(work))
