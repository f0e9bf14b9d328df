"""A lab's default workflow: one table, one review list, corrections, and next month's batch."""

import errno
import os
import re
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import (
    FROZEN,
    NAMES,
    QUICK,
    ROOT,
    files,
    folder,
    refusal,
    results,
    run_all,
    stage,
    table,
    write_table,
)
from PIL import Image

from methods import backbones
from support import sheets

pytestmark = pytest.mark.usefixtures("tiny_timm")


class Lab:
    """A finished run of four classes, in which four images of class 0 lie in class 3."""

    def __init__(self, root):
        self.root, self.work = root, root / "lab"
        self.data = folder(root / "january", dict.fromkeys(range(4), 30), wrong=4)
        run_all(self.data, 0, *FROZEN, "--work", self.work)

    def rows(self):
        """The review list, by each path below its month's folder."""
        rows = table(self.work / "suspects.csv")
        return {re.sub(".*?(january|february)/", "", row["path"]): row for row in rows}

    def said(self, name):
        return tuple(self.rows()[name][column] for column in ["label", "kept", "ruled"])

    def ruled(self):
        return {name for name, row in self.rows().items() if row["ruled"] == "yes"}

    def words(self, source, *more, name="fixed.csv"):
        if isinstance(source, dict | list):
            rows = [*source.values()] if isinstance(source, dict) else source
            source = write_table(self.root / name, rows)
        return [source, 0, "--work", self.work, "--append", *more]

    def append(self, source, *more, name="fixed.csv"):
        run_all(*self.words(source, *more, name=name))

    def classes(self):
        return results(self.work, "run.json")["class_names"]

    def counts(self):
        """How many images of each class the model has learnt from."""
        head = torch.load(self.work / "task1/model.pt", weights_only=True)["head"]
        return head["xy"][-1].round().tolist()


@pytest.fixture
def lab(tmp_path, tiny_timm):
    return Lab(tmp_path)


WRONG = [f"train/d/wrong{n}.png" for n in range(4)]


def test_the_default_is_a_collection_with_one_review_list(tmp_path, capsys):
    lab = Lab(tmp_path)
    rows, said = table(lab.work / "suspects.csv"), capsys.readouterr().out
    assert " ".join(rows[0]).startswith("path label suggested confidence kept id group split ruled")
    assert {row["path"] for row in rows} == set(map(str, lab.data.rglob("*.png")))
    assert [row["kept"] for row in rows] == ["no"] * 4 + ["yes"] * 140
    assert all("wrong" in row["path"] and row["suggested"] == "'=1+1" for row in rows[:4])
    interval = pytest.approx([83.89, 100], abs=0.01)
    assert results(lab.work)["accuracy"] == {"right": 20, "images": 20, "interval": interval}
    assert "accuracy 100.0: 20 of 20" in said and not re.search(
        "FAA|[Tt]ask", said.replace(str(tmp_path), "")
    )


def test_stage_by_stage_gives_the_same_files_and_a_repeat_changes_none(lab, capsys):
    work = lab.root / "by hand"
    stage(1, lab.data, 0, *FROZEN, "--work", work)
    for number in 2, 3, 4, 5:
        stage(number, work)
    run_all(lab.data, 0, *FROZEN, "--work", lab.work)
    assert files(work) == files(lab.work)
    assert "keeps its settings" in refusal(capsys, 2, work, "--no-filter")
    assert "leave out --size" in refusal(capsys, 1, *lab.words(lab.data, "--size", 16))


@pytest.mark.parametrize("tasks", [[], ["--tasks", "2,2"]])
def test_each_images_features_are_computed_once(tmp_path, monkeypatch, tasks):
    seen, batch = [], backbones.Extractor.batch
    monkeypatch.setattr(
        backbones.Extractor, "batch", lambda *a: seen.append(len(a[1])) or batch(*a)
    )
    data, work = folder(tmp_path / "a", dict.fromkeys(range(4), 10), wrong=2), tmp_path / "run"
    for _ in range(2):
        run_all(data, 0, *FROZEN, *tasks, "--work", work)
    run_all(folder(tmp_path / "more", {4: 10}), 0, "--work", work, "--append")
    assert sum(seen) == 62 + 15 and len(table(work / "suspects.csv")) == 77


def test_corrections_are_final_with_the_images_gone(lab, capsys):
    rows = lab.rows()
    rows[WRONG[0]]["label"], rows[WRONG[1]]["kept"] = rows[WRONG[0]]["suggested"], "Yes"
    rows["train/c/right0.png"]["kept"], rows["train/c/right1.png"]["label"] = "no", " D"
    rows["test/c/0.png"]["label"] = "d"
    shutil.rmtree(lab.data)
    shutil.rmtree(lab.work / "images")
    lab.append(rows)
    changes = "confirmed 1 known image(s); left out 1 known image(s); relabelled 3"
    assert changes in capsys.readouterr().out

    said = [lab.said(name)[:2] for name in [*WRONG[:3], "train/c/right0.png", "train/c/right1.png"]]
    assert said == [("'=1+1", "yes"), ("d", "yes"), ("d", "no"), ("c", "no"), ("d", "yes")]
    assert list(lab.rows())[-1] == "train/c/right0.png" and len(lab.rows()) == 144
    assert results(lab.work)["accuracy"]["right"] == 19 and sorted(lab.counts()) == [28, 30, 32, 33]
    before = files(lab.work)
    lab.append(rows)
    assert files(lab.work) == before


@pytest.mark.parametrize("second_name", ["mine.csv", "fixed.csv"])
def test_two_reviewers_and_an_untouched_list_undo_nothing(lab, second_name):
    first, second, untouched = lab.rows(), lab.rows(), lab.rows()
    first[WRONG[0]]["label"], second[WRONG[1]]["label"] = "=1+1", "=1+1"
    lab.append(first)
    lab.append(second, name=second_name)
    lab.append(untouched, name="old.csv")
    assert lab.ruled() == set(WRONG[:2])
    assert lab.said(WRONG[0]) == lab.said(WRONG[1]) == ("'=1+1", "yes", "yes")


def test_an_edit_that_is_set_back_in_the_same_copy_is_taken_back(lab):
    rows = lab.rows()
    rows["train/c/right0.png"]["kept"], rows[WRONG[0]]["label"] = "no", "cc"
    lab.append(rows)
    assert "cc" in lab.classes()
    rows["train/c/right0.png"]["kept"], rows[WRONG[0]]["label"] = "yes", "c"
    lab.append(rows)
    assert lab.ruled() == {WRONG[0]} and lab.said(WRONG[0]) == ("c", "yes", "yes")
    assert "cc" not in lab.classes() and results(lab.work)["balanced_accuracy"] == 100
    assert lab.said("train/c/right0.png") == ("c", "yes", "no")


def test_a_plain_table_corrects_and_can_be_mended_and_the_folder_does_not_undo_it(lab):
    row = {"path": lab.data / "train/c/right0.png"}
    for label in "dd", "c", "d":
        lab.append([row | {"label": label}])
        lab.append(lab.data)
        assert lab.said("train/c/right0.png") == (label, "yes", "yes")
    assert sorted(lab.classes()) == sorted(NAMES[:4])


def test_a_list_without_ids_gives_its_labels_and_confirms_nothing(lab, capsys):
    rows = [dict([*row.items()][:5]) | {"kept": "yes"} for row in lab.rows().values()]
    rows[0]["label"] = "c"
    lab.append(rows)
    assert len(lab.ruled()) == 1 and "only its labels are read" in capsys.readouterr().out


def test_a_folder_brings_moves_new_images_and_classes_and_undoes_no_correction(lab, capsys):
    rows, stale = lab.rows(), lab.rows()
    rows[WRONG[0]]["label"] = "c"
    lab.append(rows, name="lab/suspects.csv")  # edited where it lies
    assert table(*lab.work.glob("suspects.edited-*.csv")) == [*rows.values()]

    os.rename(lab.data / WRONG[1], lab.data / "train/=1+1/moved.png")
    shutil.copytree(
        folder(lab.root / "february", {2: 35, 4: 20}) / "train",
        lab.data / "train",
        dirs_exist_ok=True,
        copy_function=lambda a, b: shutil.copy(a, b.replace("right", "new")),
    )
    assert "--append" in refusal(capsys, 1, lab.data, 0, *FROZEN, "--work", lab.work)
    lab.append(lab.data)
    assert re.search("added 55 .*added the class.* 'e';.* relabelled 1 k", capsys.readouterr().out)
    assert {row["path"] for row in lab.rows().values()} == set(map(str, lab.data.rglob("*.png")))
    assert lab.said(WRONG[0]) == ("c", "yes", "yes")
    assert lab.said("train/=1+1/moved.png") == ("'=1+1", "yes", "yes")

    stale[WRONG[1]]["kept"], stale[WRONG[2]]["label"] = "no", "c"  # it names a file that has moved
    lab.append(stale)
    assert lab.said(WRONG[2])[0] == "c" and lab.said("train/=1+1/moved.png")[0] == "'=1+1"


def test_a_copy_under_another_class_is_no_move(lab):
    copy = lab.root / "february/d/copy.png"
    copy.parent.mkdir(parents=True)
    shutil.copy(lab.data / "train/c/right0.png", copy)
    os.utime(lab.data / "train/c/right0.png")
    for source in copy.parent.parent, lab.data, copy.parent.parent:
        lab.append(source)
        assert lab.said("train/c/right0.png") == ("c", "yes", "no")
        assert lab.said("d/copy.png") == ("d", "no", "no")


def test_a_refilled_folder_takes_no_label_from_last_months_list(lab):
    old = lab.rows()
    old["train/c/right3.png"]["kept"] = "no"
    shutil.rmtree(lab.data)
    folder(lab.root / "feb", {3: 10}).rename(lab.data)
    for split in "train", "test":
        (lab.data / split / "d").rename(lab.data / split / "c")
    lab.append(old)
    assert len(lab.rows()) == 144
    lab.append(lab.data)
    lab.append(old, name="again.csv")
    assert len(lab.rows()) == 144 + 15 and lab.ruled() == {"train/c/right3.png (an earlier file)"}


@pytest.mark.parametrize("by", ["folder", "list", "table"])
@pytest.mark.parametrize("new", ["NA", "c"])
def test_a_renamed_or_merged_class_stays_open_to_the_check(lab, by, new, capsys):
    rows = lab.rows()
    rows[WRONG[0]]["label"] = "=1+1"
    lab.append(rows)
    lab.append(folder(lab.root / "february", {3: 8}))
    if by == "folder":
        for path in [*lab.data.glob("*/d/*")]:
            os.renames(path, path.parent.with_name(new) / f"was d {path.name}")
        lab.append(lab.data)
    else:
        new = new.replace("NA", "e")  # which, in a table, is an empty cell until a class has it
        plain = [{"path": path, "label": path.parent.name} for path in lab.data.glob("*/*/*")]
        rows = table(lab.work / "suspects.csv") if by == "list" else plain
        lab.append([row | {"label": new} if row["label"] == "d" else row for row in rows])
    assert ("merged" if new == "c" else "renamed") + " 'd'" in capsys.readouterr().out
    rows = table(lab.work / "suspects.csv")
    assert set(lab.classes()) == {*NAMES[:3], new} and "d" not in {row["label"] for row in rows}
    assert [row["label"] for row in rows if row["ruled"] == "yes"] == ["'=1+1"]
    assert sum("wrong" in row["path"] and row["kept"] == "no" for row in rows) == 3

    next(row for row in rows if "wrong1" in row["path"])["kept"] = "yes"
    lab.append(rows)
    assert len(lab.ruled()) == 2


def test_a_few_corrections_are_no_rename(lab):
    lab.append([{"path": path, "label": "e"} for path in sorted(lab.data.glob("train/c/*"))[:20]])
    assert len(lab.ruled()) == 20 and {"c", "e"} < set(lab.classes())


def test_undo_and_overwrite_take_back_only_the_last_append(lab, capsys):
    rows, before, counts = lab.rows(), files(lab.work), lab.counts()
    rows[WRONG[0]]["label"] = "c"
    lab.append(rows)
    rows[WRONG[0]]["label"], rows[WRONG[1]]["label"] = "d", "c"
    lab.append(rows, "--overwrite")
    assert lab.ruled() == {WRONG[1]}
    run_all("--work", lab.work, "--undo")
    after = files(lab.work)
    del before["task1/model.pt"], after["task1/model.pt"]  # equal values can pickle differently
    assert after == before and lab.counts() == counts
    assert "no append to take back" in refusal(capsys, 1, "--work", lab.work, "--undo")

    february = folder(lab.root / "february", {4: 20})
    stage(1, *lab.words(february))
    message = refusal(capsys, 1, *lab.words(rows, "--overwrite"))
    assert f"drop the last append, of {february}, with its 25 new" in message
    stage(1, *lab.words(folder(lab.root / "elsewhere" / "february", {2: 35})))
    assert len(table(lab.work / "suspects.csv")) == 144 + 25 + 40
    assert "(february)" in refusal(capsys, 1, lab.data, 0, "--work", lab.work, "--overwrite")


def test_a_removed_image_leaves_no_trace_and_does_not_come_back(lab, capsys):
    rows, before = lab.rows(), files(lab.work)
    rows[WRONG[0]]["label"] = "c"
    lab.append(rows)
    rows, doomed = lab.rows(), rows[WRONG[0]]
    place = [row[0] for row in results(lab.work, "table.json")[0][0]].index(doomed["id"])
    traces = [np.load(lab.work / "features.npy")[place].tobytes(), b"wrong0"]
    traces.append(before[f"images/{doomed['id'][1:]}.bmp"])
    rows[WRONG[0]]["kept"], rows[WRONG[1]]["kept"] = "remove", "yes"
    lab.append(rows, name="withdrawn.csv")
    assert not any(trace in data for trace in traces for data in files(lab.work).values())
    run_all("--work", lab.work, "--undo")
    lab.append(lab.data)
    assert "skipped 1 image(s) that were removed" in capsys.readouterr().out
    assert len(lab.rows()) == 143 and not lab.ruled() and sum(lab.counts()) == 123
    lab.append([{"path": doomed["path"], "label": "d", "kept": "yes"}], name="back.csv")
    assert len(lab.rows()) == 144


def test_leaving_out_every_test_image_or_every_image(lab, capsys):
    rows = lab.rows().values()
    lab.append([row | {"kept": "no"} if row["split"] == "test" else row for row in rows])
    assert "no accuracy" in capsys.readouterr().out and "accuracy" not in results(lab.work)
    before = files(lab.work)
    assert "nothing was changed" in refusal(
        capsys, 1, *lab.words([r | {"kept": "no"} for r in rows])
    )
    assert files(lab.work) == before


def test_the_headline_counts_every_image_alike(lab, capsys):
    february = folder(lab.root / "february", {4: 20})
    for n in range(5):
        os.renames(lab.data / f"train/c/right{n}.png", lab.root / f"c{n}.png")
        image = np.asarray(Image.open(lab.root / f"c{n}.png")) ^ 1
        Image.fromarray(image).save(february / f"test/e/c{n}.png")
    lab.append(february)
    said = capsys.readouterr().out
    assert "accuracy 83.3: 25 of 30" in said and "balanced accuracy 90.0: the mean of 5" in said


def test_every_rejected_label_has_a_picture_and_excel_can_read_the_names(lab, monkeypatch):
    drawn, draw = [], sheets.draw
    monkeypatch.setattr(sheets, "TILES", 5)
    monkeypatch.setattr(
        sheets, "draw", lambda tiles, *more: drawn.extend(tiles) or draw(tiles, *more)
    )
    lab.append(
        [row | {"label": "é"} if row["label"] == "c" else row for row in lab.rows().values()]
    )
    rows = table(lab.work / "suspects.csv")
    assert len([*lab.work.glob("suspects*.png")]) == 3
    assert [tile.kept for tile in drawn] == [False] * 4 + [True] * 8
    assert all(np.array_equal(t.image, Image.open(rows[t.line - 2]["path"])) for t in drawn)
    assert (lab.work / "suspects.csv").read_bytes().startswith(b"\xef\xbb\xbfpath,")


def test_a_misspelt_class_is_shown_as_unchecked_right_after_the_rejected(lab, capsys):
    os.renames(lab.data / "train/c/right0.png", lab.data / "train/cc/right0.png")
    run_all(lab.data, 0, *FROZEN, "--work", lab.work, "--overwrite")
    row = table(lab.work / "suspects.csv")[4]
    assert [row[name] for name in ["label", "suggested", "note"]] == ["cc", "c", "unchecked"]
    assert float(row["confidence"]) < 0.1 and "About 4 wrong" in capsys.readouterr().out


def test_near_copies_are_counted_and_stay_on_one_side(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(backbones.Extractor, "batch", lambda _, x: x.flatten(1))
    rng = np.random.default_rng(0)
    for n, image in enumerate(rng.integers(20, 200, (150, 8, 8, 3)).astype("u1")):
        for month, change in ("january", 0), ("january", 1), ("february", 2):
            path = tmp_path / month / "ab"[n % 2] / f"{n}-{change}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image + change * rng.integers(9, size=image.shape, dtype="u1")).save(
                path
            )
    run_all(tmp_path / "january", 0, *FROZEN, "--work", tmp_path / "run")
    assert "about 150 are near copies" in capsys.readouterr().out
    run_all(tmp_path / "february", 0, "--work", tmp_path / "run", "--append")
    rows = table(tmp_path / "run/suspects.csv")
    sides = {(Path(row["path"]).name.partition("-")[0], row["split"]) for row in rows}
    assert len(sides) == 150 and 5 < sum(split == "test" for _, split in sides) < 30


@pytest.mark.parametrize("name", ["pit_ti_224", "coat_lite_tiny", "crossvit_tiny_240", "test_vit"])
def test_timm_models_of_other_builds_give_features(name, monkeypatch):
    monkeypatch.undo()
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **more: create(name, False, **more))
    network = backbones.describe(name, 96)
    images = torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8)
    features = backbones.Extractor(network, 96, 3, images.device)(2, images.__getitem__)
    assert features.ndim == 2 and features.isfinite().all()
    if name == "test_vit":  # its middle blocks come after what a run without them has
        del network["middle"]
        last = backbones.Extractor(network, 96, 3, images.device)(2, images.__getitem__)
        assert torch.equal(features.chunk(2, dim=1)[0], last)


def test_corrections_add_next_to_nothing(lab):
    def size():
        return sum(map(len, files(lab.work).values()))

    before, features = size(), (lab.work / "features.npy").stat().st_ino
    for n in range(3):
        lab.append([{"path": lab.data / WRONG[n], "label": "=1+1"}], name=f"{n}.csv")
    assert size() - before < 20_000 and (lab.work / "features.npy").stat().st_ino == features


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fault", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_kill_or_a_full_disk_leaves_a_whole_state(lab, monkeypatch, fault):
    def state():
        return {name: data for name, data in files(lab.work).items() if not name.endswith(".png")}

    monkeypatch.setattr("support.figures.save", lambda *_: None)
    february, old = folder(lab.root / "february", {4: 1}), state()
    shutil.copytree(lab.work, lab.root / "old")
    lab.append(february)
    new, ends, real = state(), set(), Path.replace
    for moment in range(1, 20, 2):
        shutil.rmtree(lab.work)
        shutil.copytree(lab.root / "old", lab.work)
        calls = count(1)

        def replace(path, target, calls=calls, moment=moment):
            if next(calls) >= moment:
                raise fault
            return real(path, target)

        with monkeypatch.context() as patch, pytest.raises((Killed, SystemExit)):
            patch.setattr(Path, "replace", replace)
            stage(1, *lab.words(february))
        stage(5, lab.work)
        assert state() in (old, new)
        ends.add(state() == new)
    assert ends == {False, True}


def test_deleted_features_come_back_from_the_images_or_count_through_the_sums(lab, capsys):
    (lab.work / "features.npy").unlink()
    lab.append([{"path": lab.data / "train/c/right0.png", "label": "c", "kept": "no"}])
    assert sum(lab.counts()) == 123
    (lab.work / "features.npy").unlink()
    shutil.rmtree(lab.work / "images")
    lab.append([{"path": lab.data / WRONG[0], "label": "d", "kept": "yes"}])
    assert "1 change(s) cannot reach the model" in capsys.readouterr().out
    assert sum(lab.counts()) == 123 and results(lab.work)["faa"] == 100


def test_with_only_the_model_left_it_predicts_offline_and_forgets_nothing(lab, monkeypatch, capsys):
    data, work = lab.data, lab.work
    for name in files(work).keys() - {"run.json", "task1/model.pt"}:
        (work / name).unlink()
    monkeypatch.delattr(backbones, "describe")
    lab.append(folder(lab.root / "february", {4: 20}))
    Image.fromarray(np.indices((8, 8)).sum(0) % 2 == 0).save(data / "test/chess.png")
    stage(5, work, "--predict", data / "test")
    predictions = table(work / "predictions.csv")
    rows = {os.path.relpath(row["path"], data / "test"): row for row in predictions}
    assert rows.pop("chess.png")["unknown"] == "true"
    assert all(row["label"].lstrip("'") == os.path.dirname(name) for name, row in rows.items())
    assert sum(row["unknown"] == "false" for row in rows.values()) > 15

    listed = [{"path": os.path.relpath(row["path"], lab.root)} for row in predictions]
    stage(5, work, "--predict", write_table(lab.root / "scans.csv", listed))
    assert table(work / "predictions.csv") == predictions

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
    sides = {(row["group"], row["split"]) for row in table(work / "suspects.csv")}
    assert len(sides) == 11 and {split for _, split in sides} == {"train", "test"}
    mixed = [row | {"split": "test" if n < 3 else "train"} for n, row in enumerate(rows)]
    words = [write_table(tmp_path / "mixed.csv", mixed), 0, *FROZEN, "--work", tmp_path / "new"]
    assert "group '0' is in training and held out" in refusal(capsys, 1, *words)


def test_a_collection_and_an_experiment_can_replace_each_other(lab):
    before = files(lab.work)
    words = [lab.data, 0, "--work", lab.work, "--overwrite"]
    stage(1, *words, *QUICK, "--method", "plus")
    stage(5, lab.work, "--predict", lab.data / "test/c")
    assert {row["label"] for row in table(lab.work / "predictions.csv")} == {"c"}
    assert not (lab.work / "images").exists() and not (lab.work / "table.json").exists()
    (lab.work / "predictions.csv").unlink()
    run_all(*words, *FROZEN)
    assert files(lab.work) == before


def test_in_an_experiment_an_edit_to_clean_npy_is_a_persons_word(tmp_path):
    data = folder(tmp_path / "a", {0: 30, 1: 30}, wrong=4)
    words = [data, 0, *FROZEN, "--tasks", 2, "--work", tmp_path / "run"]
    run_all(*words)
    np.save(tmp_path / "run/task1/clean.npy", np.ones(64, bool))
    run_all(*words)
    head = torch.load(tmp_path / "run/task1/model.pt", weights_only=True)["head"]
    assert head["xy"][-1].round().tolist() == [30, 34]


def test_with_no_network_the_error_names_the_ways_out(tmp_path, monkeypatch, capsys):
    def offline(*_, **__):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr(timm, "create_model", offline)
    message = refusal(capsys, 1, folder(tmp_path / "a", {0: 9, 1: 9}), 0, "--work", tmp_path / "w")
    assert all(part in message for part in ["dinov2", "--pretrained FILE", "--method plus"])
    assert not (tmp_path / "w").exists()
