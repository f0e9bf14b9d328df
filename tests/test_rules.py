"""The rules of the game: what a stage may read, and how much the memory may hold."""

import json
import re
import shutil

import pytest
import torch
from conftest import FROZEN, ROOT, files, results, run_all, stage

from support import options


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_a_task_needs_only_its_own_training_files_and_what_the_last_task_kept(
    finished, tmp_path, method
):
    expected, work = files(finished[method]), tmp_path / "bare"
    info = json.loads(expected["run.json"])
    del info["noise"]
    work.mkdir()
    (work / "run.json").write_text(json.dumps(info))

    for task in 1, 2:
        folder = work / f"task{task}"
        folder.mkdir()
        for name in "images.npy", "labels.npy", "paths.json":
            shutil.copy(finished[method] / folder.name / name, folder)
        for number in 2, 3, 4:
            stage(number, work, "--task", task)
        made = files(folder)
        assert {"clean.npy", "memory.pt", "model.pt"} <= made.keys()
        assert [name for name in made if made[name] != expected[f"task{task}/{name}"]] == []
        for name in made.keys() - {"memory.pt", "model.pt", *["expert.pt"] * (method == "plus")}:
            (folder / name).unlink()


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_the_memory_is_bounded_and_the_model_holds_no_samples(finished, method):
    for task, seen in (1, [0, 1]), (2, [0, 1, 2, 3]):
        folder = finished[method] / f"task{task}"
        memory = torch.load(folder / "memory.pt", weights_only=True)
        assert {len(tensor) for tensor in memory.values()} == {40}
        assert memory["images"].untyped_storage().nbytes() == 40 * 8 * 8 * 3
        model = torch.load(folder / "model.pt", weights_only=True)
        assert model["classes"] == seen and model.keys() == {
            "state",
            "shape",
            "classes",
            "prior",
            "turns",
        }
        assert len(model["prior"]) == len(seen)


def test_frozen_needs_only_its_own_training_files_and_the_last_features(toy, tiny_timm, tmp_path):
    whole, bare = tmp_path / "whole", tmp_path / "bare"
    run_all(toy, 0.2, *FROZEN, "--method", "frozen", "--work", whole)
    shutil.copytree(whole, bare)
    needed = {"task1": ["features.pt", "model.pt"], "task2": ["images.npy", "labels.npy"]}
    for path in bare.glob("task*/*"):
        if path.name not in needed[path.parent.name]:
            path.unlink()
    for number in 2, 4:
        stage(number, bare, "--task", 2)
    assert files(bare)["task2/model.pt"] == files(whole)["task2/model.pt"]
    assert results(whole)["faa"] > 95 and not list(whole.glob("*/memory.pt"))


def test_the_root_holds_the_papers_files_alone_and_the_pipeline_needs_no_experiment():
    names = {path.name for path in ROOT.glob("*.py")} - {"__init__.py"}
    assert names == {*options.STAGES.values(), "common.py"}
    for path in (
        ROOT.glob("*.py"),
        *(ROOT.glob(f"{name}/*.py") for name in ["collection", "methods", "folders", "support"]),
    ):
        assert not [p for p in path if re.search(r"(from|import) \S*experiments", p.read_text())]
