"""The rules of the game: what a stage may read, and how much the memory may hold."""

import ast
import graphlib
import json
import shutil

import pytest
import torch
from conftest import FROZEN, QUICK, ROOT, files, in_checkout, results, run_all, stage

from experiments.plan import BASELINES
from support import options

LAYERS = ["experiments", "collection", "methods", "folders", "support", "common"]


def imports(path):
    """All the modules that a file names, inside its functions too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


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


@pytest.mark.parametrize("method", [name for name in BASELINES if name != "joint"])
def test_a_baseline_needs_only_its_task_and_a_bounded_reservoir(toy, tmp_path, method):
    whole, bare = tmp_path / "whole", tmp_path / "bare"
    run_all(toy, 0.2, *QUICK, "--epochs", 1, "--method", method, "--work", whole, last=4)
    shutil.copytree(whole, bare)
    needed = {"task1": ["carried.pt", "model.pt"], "task2": ["images.npy", "labels.npy"]}
    for path in bare.glob("task*/*"):
        if path.name not in needed[path.parent.name]:
            path.unlink()
    info = results(bare, "run.json")
    del info["noise"]
    (bare / "run.json").write_text(json.dumps(info))
    stage(4, bare, "--task", 2)
    assert files(bare)["task2/model.pt"] == files(whole)["task2/model.pt"]
    carried = torch.load(bare / "task2/carried.pt", weights_only=True)
    assert len(carried.get("images", [])) == (0 if method in ("finetune", "si") else 40)


@in_checkout
def test_the_root_holds_the_papers_files_alone_and_imports_run_one_way():
    scripts = [*options.STAGES.values(), "common.py"]
    assert sorted(path.name for path in ROOT.glob("*.py")) == scripts
    allowed = {name: LAYERS[1:] for name in options.STAGES.values()} | {"common.py": ["methods"]}
    for place, folder in enumerate(LAYERS[:-1]):
        allowed |= {f"{folder}/{path.name}": LAYERS[place:] for path in ROOT.glob(f"{folder}/*.py")}
    graph = {}
    for name, layers in allowed.items():
        graph[name.removesuffix(".py").replace("/", ".")] = found = imports(ROOT / name)
        assert {own.partition(".")[0] for own in found} & set(LAYERS) <= set(layers), name
    graph["common"] = set()  # it loads the pretrained network late, for a model of frozen
    graphlib.TopologicalSorter(graph).prepare()  # raises if files import one another in a circle
