"""The functions in other people's code, and the installed package."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, in_checkout, module

import common
from support import api, options

RECIPE = common.Recipe(16, batch_size=96)


def linear(outputs):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, outputs))


def examples():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/porting.md").read_text(), re.S)


@pytest.mark.parametrize("name", ["dscnl_filter", "plus_filter"])
def test_a_filter_takes_floats_channels_first_and_any_labels(noisy_colours, name):
    images, labels, correct = noisy_colours
    masks = []
    for x, y in (images, labels), (common.to_float(images).numpy(), (labels + 2).tolist()):
        torch.manual_seed(0)
        masks.append(getattr(api, name)(x, y, linear, RECIPE).clean)
    assert torch.equal(*masks) and correct[masks[0]].float().mean() > 0.9


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: (x.float(), y), r"in \[0, 1\]"),
        (lambda x, y: (x / 128 - 1, y), "normalise inside"),
        (lambda x, y: (x.flatten(1), y), "must be"),
        (lambda x, y: (x, y[1:]), "one for each image"),
        (lambda x, y: (x, y - 1), "0 or above"),
        (lambda x, y: (x, 0 * y), "two or more"),
    ],
)
def test_what_is_ambiguous_is_refused(noisy_colours, change, cause):
    with pytest.raises(ValueError, match=cause):
        api.dscnl_filter(*change(*noisy_colours[:2]), linear, RECIPE)


def test_the_memory_holds_only_clean_samples_and_never_merges_classes(noisy_colours):
    images, labels, correct = noisy_colours
    votes = api.view_probabilities(linear(2), images, api.transforms(False))
    ranked = api.rank(votes, labels + 2, correct)
    assert torch.equal(ranked, module(3).rank(votes, labels, correct))
    memory = api.update_memory(None, images, labels, ranked, 20)
    assert len(memory["rows"]) == 40 and correct[memory["rows"]].all()
    with pytest.raises(ValueError, match="number new classes after the old"):
        api.update_memory(memory, images, labels, ranked, 10)


def test_a_mask_from_the_probabilities_of_another_loop():
    torch.manual_seed(0)
    truth = 2 + torch.arange(6000) % 2
    labels = torch.where(torch.rand(6000) < 0.2, 5 - truth, truth)
    logits = 3 * torch.eye(4)[truth] + 0.5 * torch.randn(5, 6000, 4)  # five epochs, a shared head
    assert (api.clean_mask(logits.softmax(2), labels) == (labels == truth)).float().mean() > 0.97
    with pytest.raises(ValueError, match="softmax"):
        api.clean_mask(logits, labels)


def ten_classes(seed):
    """Digits with 10 to 40% of their labels flipped, and which those are."""
    torch.manual_seed(seed)
    train = common.load_digits()["train"]
    transition = api.transition_matrix(10, 0.1 + seed % 4 / 10)
    labels = api.corrupt(train.labels, transition, np.random.default_rng(seed))
    return torch.tensor(train.images()), torch.tensor(labels), torch.tensor(labels != train.labels)


def perceptron(outputs):
    layers = [torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, outputs)]
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


def mask_from_an_ordinary_loop(images, labels):
    network, history = perceptron(10), []
    optimiser = torch.optim.AdamW(network.parameters(), 1e-2)
    for _ in range(60):
        logits = network(images / 255)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()
        optimiser.zero_grad()
        history.append(logits.detach().softmax(1))
    return api.clean_mask(torch.stack(history), labels, others=0)


@pytest.mark.parametrize(
    ("name", "seeds"), [("clean_mask", 20), ("dscnl_filter", 4), ("plus_filter", 4)]
)
def test_with_ten_classes_and_no_outsiders_the_wrong_labels_are_found(name, seeds):
    for seed in range(seeds):
        images, labels, wrong = ten_classes(seed)
        if name == "clean_mask":
            clean = mask_from_an_ordinary_loop(images, labels)
        else:
            recipe = common.Recipe(12, 1e-2)
            clean = getattr(api, name)(images, labels, perceptron, recipe, others=0).clean
        assert common.percent(~clean[wrong]) >= 85 and common.percent(clean[~wrong]) > 70


@in_checkout
def test_an_import_loads_only_what_it_needs_and_changes_nothing():
    script = """
import os, sys
import torch
from PIL import Image

def state():
    return Image.MAX_IMAGE_PIXELS, torch.get_num_threads(), torch.get_rng_state().tolist()

before = state()
from support.api import mixup
files = [vars(module).get("__file__") or "" for module in list(sys.modules.values())]
print(*sorted(os.path.relpath(f) for f in files if f.startswith(os.getcwd()) and "venv" not in f))
from support.api import *
from folders import find_images, read_images
assert state() == before and "support.figures" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    needed = ["04_replay_train.py", "common.py", "support/__init__.py", "support/api.py"]
    assert output.split() == needed


@in_checkout
def test_the_recipe_for_copying_code(tmp_path):
    mark = re.search(r"above the line `(.*?)`", (ROOT / "docs/porting.md").read_text())[1]
    shutil.copy(ROOT / "common.py", tmp_path)
    example = examples()[0].replace("import dscnl", "import all_of_it as dscnl")
    joined = "from common import *\n"
    for number in 2, 3, 4:
        above, _ = (ROOT / options.STAGES[number]).read_text().split(mark)
        (tmp_path / f"stage{number}.py").write_text(above)
        joined += f"from stage{number} import *\n"
    (tmp_path / "all_of_it.py").write_text(joined)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, env=environment)
    assert int(output.partition(b"%")[0]) > 90


def test_the_examples_run(monkeypatch, finished):
    monkeypatch.setitem(sys.modules, "dscnl", sys.modules.get("dscnl", api))
    two_tasks, own_loop, trained = examples()
    names = {}
    exec(two_tasks, names)
    assert names["accuracy"] > 0.9 and names["memory"]["labels"].bincount().tolist() == [15] * 4
    right = names["task"].true == names["labels"]
    assert right[names["clean"]].float().mean() > right.float().mean() + 0.1
    exec(own_loop, names)
    assert right[names["clean"]].float().mean() > right.float().mean() + 0.1
    exec(trained.replace("runs/blood-0.3/task4", f"{finished['dscnl']}/task2"), names)
    assert (
        names["predicted"].numpy() == np.load(finished["dscnl"] / "task2/predictions.npy")
    ).all()


@in_checkout
def test_the_wheel_installs_and_works_beside_a_users_own_modules(work, tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", site, ROOT], check=True, capture_output=True)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"dscnl", "bin"}
    assert not [*site.rglob("results*.json"), *site.rglob("old_runs")]
    for name in "common", "collection", "methods", "support", "folders":
        (tmp_path / f"{name}.py").write_text("raise ImportError('a module of the user')")

    def output(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert "--memory" in output(site / "bin/dscnl", "--help")
    assert "Next: dscnl 04" in output(site / "bin/dscnl", "03", work, "--memory", "8")
    imports = "from dscnl import *; from dscnl.folders import find_images, read_images; "
    imports += "from dscnl.common import classify; print(plus_filter.__module__)"
    assert output(sys.executable, "-c", imports) == "dscnl.methods.plus\n"
