"""A lab's default workflow: tables, one review list, corrections, and next month's batch."""

import csv
import os
import re
import shutil

import numpy as np
import pytest
import timm
import torch
from conftest import FROZEN, NAMES, ROOT, files, folder, refusal, results, run_all, stage, table
from PIL import Image

from folders import tables
from methods import backbones
from support.errors import Refusal

pytestmark = pytest.mark.usefixtures("tiny_timm")


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def listed(work):
    return {row["path"]: row for row in table(work / "suspects.csv")}


@pytest.fixture
def lab(tmp_path, tiny_timm):
    """A finished run of four classes, in which four images of class 0 lie in class 3."""
    data = folder(tmp_path / "january", dict.fromkeys(range(4), 30), wrong=4)
    run_all(data, 0, *FROZEN, "--work", tmp_path / "lab")
    return data, tmp_path / "lab"


def test_the_default_is_one_frozen_task_with_one_review_list(lab, capsys):
    data, work = lab
    info, rows = results(work, "run.json"), table(work / "suspects.csv")
    assert info["settings"]["method"] == "frozen" and info["tasks"] == [[0, 1, 2, 3]]
    assert list(rows[0]) == ["path", "label", "suggested", "confidence", "kept"]
    assert {row["path"] for row in rows} == set(map(str, data.rglob("*.png")))
    assert [row["kept"] for row in rows] == ["no"] * 4 + ["yes"] * 140
    assert all("wrong" in row["path"] and row["suggested"] == "'=1+1" for row in rows[:4])
    assert results(work)["accuracy"] == {
        "right": 20,
        "images": 20,
        "interval": pytest.approx([83.89, 100], abs=0.01),
    }


def test_each_images_features_are_computed_once(tmp_path, monkeypatch):
    seen, batch = [], backbones.Extractor.batch
    monkeypatch.setattr(
        backbones.Extractor, "batch", lambda *a: seen.append(len(a[1])) or batch(*a)
    )
    data, work = folder(tmp_path / "a", dict.fromkeys(range(4), 10)), tmp_path / "run"
    for _ in range(2):
        run_all(data, 0, *FROZEN, "--tasks", "2,2", "--work", work)
    rows = table(work / "suspects.csv")
    rows[0]["kept"] = "no"
    run_all(write_table(tmp_path / "fixed.csv", rows), 0, "--work", work, "--append")
    assert sum(seen) == 60 and work.joinpath("task3/model.pt").exists()


def test_corrections_are_final_with_the_images_gone(lab, tmp_path, capsys):
    data, work = lab
    rows = table(work / "suspects.csv")
    rows[0]["label"], rows[1]["kept"] = rows[0]["suggested"], "Yes"
    good = [row for row in rows if "train/c" in row["path"]]
    good[0]["kept"], good[1]["label"] = "no", " D"
    held_out = next(row for row in rows if "test/c" in row["path"])
    held_out["label"] = "d"
    append = [write_table(tmp_path / "fixed.csv", rows), 0, "--work", work, "--append"]
    shutil.rmtree(data)
    for path in work.glob("task1/*images.npy"):
        path.unlink()
    run_all(*append)
    assert (
        "confirmed 1 known image(s); left out 1 known image(s); relabelled 3"
        in capsys.readouterr().out
    )

    now = listed(work)
    said = [(now[row["path"]]["label"], now[row["path"]]["kept"]) for row in [*rows[:3], *good[:2]]]
    assert said == [("'=1+1", "yes"), ("d", "yes"), ("d", "no"), ("c", "no"), ("d", "yes")]
    assert len(now) == 144 and results(work)["accuracy"]["right"] == 19 and "faa" in results(work)
    sums = torch.load(work / "task2/model.pt", weights_only=True)["head"]["xy"][-1]
    assert sorted(sums.round().tolist()) == [28, 30, 32, 33]
    before = files(work)
    run_all(*append)
    assert files(work) == before


def test_a_folder_brings_moves_new_images_and_classes_and_undoes_no_correction(
    lab, tmp_path, capsys
):
    data, work = lab
    rows = table(work / "suspects.csv")
    rows[0]["label"] = "c"
    write_table(work / "suspects.csv", rows)  # edited where it lies
    run_all(work / "suspects.csv", 0, "--work", work, "--append")
    assert table(*work.glob("suspects.edited-*.csv")) == rows

    moved = data / "train" / NAMES[0] / "moved.png"
    os.rename(rows[1]["path"], moved)
    folder(tmp_path / "february", {2: 35, 4: 20})
    shutil.copytree(
        tmp_path / "february/train",
        data / "train",
        dirs_exist_ok=True,
        copy_function=lambda a, b: shutil.copy(a, b.replace("right", "new")),
    )
    assert "--append" in refusal(capsys, 1, data, 0, *FROZEN, "--work", work)
    run_all(data, 0, "--work", work, "--append")
    assert re.search(
        "added 55 .*added the class.* 'e'; relabelled 1 known", capsys.readouterr().out
    )
    now = listed(work)
    assert set(now) == set(map(str, data.rglob("*.png"))) and now[rows[0]["path"]]["label"] == "c"
    assert (now[str(moved)]["kept"], now[str(moved)]["confidence"]) == ("yes", "1.000000")


def test_new_images_under_old_names_can_be_told_apart_in_the_review(lab, tmp_path):
    data, work = lab
    shutil.rmtree(data)
    folder(tmp_path / "feb", {2: 10}).rename(data)
    run_all(data, 0, "--work", work, "--append")
    rows = table(work / "suspects.csv")
    assert len(listed(work)) == len(rows) == 144 + 15
    earlier = next(row for row in rows if "right3.png (as it was in task 1)" in row["path"])
    earlier["kept"] = "no"
    run_all(write_table(tmp_path / "fixed.csv", rows), 0, "--work", work, "--append")
    ((task, row, _, kept),) = results(work, "task3/corrections.json")
    assert results(work, "task1/paths.json")[row].endswith("c/right3.png") and (task, kept) == (
        1,
        0,
    )


def test_a_correction_that_comes_after_the_features_were_deleted_is_named(lab, capsys):
    _, work = lab
    rows = table(work / "suspects.csv")
    rows[0]["kept"] = "yes"
    (work / "task1/features.pt").unlink()
    run_all(write_table(work / "fixed.csv", rows), 0, "--work", work, "--append")
    assert "1 correction(s) cannot reach the model" in capsys.readouterr().out
    assert results(work)["faa"] == 100


def test_an_edit_to_clean_npy_is_a_persons_word(lab):
    data, work = lab
    np.save(work / "task1/clean.npy", np.ones(124, bool))
    run_all(data, 0, *FROZEN, "--work", work)
    assert {row["kept"] for row in table(work / "suspects.csv")} == {"yes"}


def test_with_only_the_model_left_it_predicts_offline_and_forgets_nothing(
    lab, tmp_path, monkeypatch, capsys
):
    data, work = lab
    for path in [*work.glob("task1/*"), *work.glob("suspects.*")]:
        if path.name != "model.pt":
            path.unlink()
    run_all(folder(tmp_path / "february", {4: 20}), 0, "--work", work, "--append")
    monkeypatch.delattr(backbones, "describe")
    (work / "pretrained.pt").unlink()
    Image.fromarray(np.indices((8, 8)).sum(0) % 2 == 0).save(data / "test/chess.png")
    stage(5, work, "--predict", data / "test")
    rows = {os.path.relpath(r["path"], data / "test"): r for r in table(work / "predictions.csv")}
    assert rows.pop("chess.png")["unknown"] == "true"
    assert all(row["label"].lstrip("'") == os.path.dirname(name) for name, row in rows.items())
    assert sum(row["unknown"] == "false" for row in rows.values()) > 15

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-images.md").read_text(), re.S)
    example = example.replace("runs/lab", str(work)).replace("new_scans", str(data / "test/c"))
    capsys.readouterr()
    exec(example.replace("dscnl.", ""), {})
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()] == ["c"] * 5


def test_no_group_is_on_both_sides_now_or_later(tmp_path, capsys):
    paths = sorted(folder(tmp_path / "a", {2: 55, 3: 55}).glob("train/*/*"))
    rows = [
        {"path": p.relative_to(tmp_path), "label": p.parent.name, "group": n % 11}
        for n, p in enumerate(paths)
    ]
    work = tmp_path / "run"
    run_all(write_table(tmp_path / "first.csv", rows[::2]), 0, *FROZEN, "--work", work)
    assert "optimistic" not in capsys.readouterr().out
    run_all(write_table(tmp_path / "all.csv", rows), 0, "--work", work, "--append")
    sides = {(record[8], record[1]) for record in results(work, "task2/catalogue.json")}
    assert len(sides) == 11 and {split for _, split in sides} == {"train", "test"}
    mixed = [row | {"split": "test" if n < 3 else "train"} for n, row in enumerate(rows)]
    assert "group '0' is in training and held out" in refusal(
        capsys,
        1,
        write_table(tmp_path / "mixed.csv", mixed),
        0,
        *FROZEN,
        "--work",
        tmp_path / "new",
    )


@pytest.mark.parametrize(
    "text",
    [
        'path,label,group\na/1.png,é,7\nb 2.png,"x, y",\n',
        "\ufeff Label ;PATH;Group;\r\né;a\\1.png;7;\r\n;;;\r\n\r\nx, y;b 2.png\r\n",
        "Lab, 27\n\nnote\tpath\tlabel\tgroup\n\t./a/1.png\té \t7\n\tb 2.png\tx, y\t\n\tc.png\tNA\n",
        "sep=|\npath|label|group\n{}/a/1.png|é|7\nb 2.png|x, y|\na/1.png|é|7",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tables_as_spreadsheets_save_them(tmp_path, text, encoding):
    text = text.lstrip("\ufeff") if encoding == "utf-16" else text
    (tmp_path / "t.csv").write_bytes(text.format(tmp_path).encode(encoding))
    read = [
        (entry.path, entry.name, entry.group) for entry in tables.read_table(tmp_path / "t.csv")
    ]
    assert read == [(tmp_path / "a/1.png", "é", "7"), (tmp_path / "b 2.png", "x, y", "")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"file;class\na.png;x", "has file, class"),
        (b"path,label\n\xe9.png,x", "line 2 .* not UTF-8"),
        (b"path,label\na.png,x\na.png,y", "line 3 .* second label"),
        (b"path,label,split\na.png,x,fold1", "train, val or test"),
        (b"path,label,kept\na.png,x,maybe", "yes or no"),
        (b'path,label\na.png,"x\nb.png,y\n', "quotes"),
        (b"path,label\na.png,x, y\n", "more cells"),
        (b"path,label\n", "no row"),
    ],
)
def test_tables_that_are_refused(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        tables.read_table(tmp_path / "t.csv")


def test_with_no_network_the_error_names_the_ways_out(tmp_path, monkeypatch, capsys):
    def offline(*_, **__):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr(timm, "create_model", offline)
    message = refusal(capsys, 1, folder(tmp_path / "a", {0: 9, 1: 9}), 0, "--work", tmp_path / "w")
    assert all(part in message for part in ["dinov2", "--pretrained FILE", "--method plus"])
    assert not (tmp_path / "w").exists()
