"""The baselines' defining rules, the ablations, the sweep and the tables."""

import csv
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    QUICK,
    ROOT,
    files,
    in_checkout,
    module,
    refusal,
    results,
    run_all,
    stage,
    table,
    toy_arrays,
)
from pytest import approx
from torch import tensor

import common
from collection.start import look_at
from experiments import ablate_filter, ablate_plus, audit, claims, measure, overview, speed, tables
from experiments.plan import BASELINES
from methods import baselines

BRIEF = ["--epochs", 1, "--expert-epochs", 1, "--batch-size", 384, "--expert-batch-size", 384]


def test_agem_projects_only_a_gradient_that_would_harm_the_memory():
    assert baselines.project(tensor([1.0, -2]), tensor([0.0, 3])).tolist() == approx([1, 0])
    assert baselines.project(tensor([1.0, 2]), tensor([0.0, 3])).tolist() == [1, 2]


def test_si_importance():
    omega = baselines.importance(tensor([0.7, 0.2, -1]), tensor([0.5, 0, 1]), xi=0.1)
    assert omega.tolist() == approx([2, 2, 0])


def test_the_reservoir_holds_each_sample_of_each_task_equally_often():
    torch.manual_seed(0)
    counts = torch.zeros(20)
    for _ in range(2000):
        held = torch.arange(0)
        for task in torch.arange(20).split([3, 10, 7]):
            held = torch.cat([held, task])[baselines.reservoir(len(held), task[0], len(task), 5)]
        counts[held] += 1
    assert (counts / 2000).tolist() == approx([5 / 20] * 20, abs=0.035)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("er", math.log(4)),
        ("er-ace", math.log(2) + math.log(4)),
        ("der", math.log(4) + 0.3 * 9),
        ("derpp", math.log(4) + 0.3 * 9 + 0.5 * math.log(4)),
    ],
)
def test_replay_losses(method, expected):
    zeros, stored = torch.zeros(2, 4), {"labels": tensor([0, 1]), "logits": torch.full((2, 4), 3.0)}
    assert baselines.replay_loss(method, zeros, tensor([2, 3]), zeros, stored) == approx(expected)


@pytest.mark.parametrize("method", BASELINES)
def test_baselines_learn_and_only_those_that_replay_remember(toy, tmp_path, method):
    lr = 1e-2 if method == "agem" else 3e-3  # its steps are held back, and 32 of them are few
    words = [toy, 0, *QUICK, "--method", method, "--lr", lr, "--work", tmp_path]
    run_all(*words)
    old, new = results(tmp_path)["accuracy_matrix"][-1]
    assert new > 60
    if method == "finetune":
        assert old < 30
    elif method not in ("si", "agem"):
        assert old > 70
    if method == "si":
        assert torch.load(tmp_path / "task2/carried.pt", weights_only=True)["omega"].max() > 0


class PlainDescent(common.Trainer):
    def __init__(self, model, *more):
        super().__init__(model, *more)
        self.optimiser = torch.optim.SGD(model.parameters(), self.lr)


def second_task(method, carried):
    """A linear model that knew class 0, after a task that calls the same images class 1."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    images, before = torch.full((8, 4, 4, 1), 200, dtype=torch.uint8), model[1].weight.clone()
    carried = carried | {
        "images": images,
        "labels": torch.zeros(8).long(),
        "logits": torch.zeros(8, 2),
    }
    baselines.train(
        method,
        model,
        images,
        torch.ones(8).long(),
        carried,
        common.Recipe(1, 0.05, 8, trainer=PlainDescent),
    )
    return (model[1].weight - before).norm(), common.probabilities(model, images)[0, 0]


def test_sis_penalty_holds_important_weights():
    free, held = (second_task("si", {"omega": torch.full((34,), omega)})[0] for omega in (0.0, 8.0))
    assert held < free / 3


def test_agems_projection_spares_the_memory(monkeypatch):
    projected = second_task("agem", {})[1]
    monkeypatch.setattr(baselines, "project", lambda gradient, reference: gradient)
    assert second_task("agem", {})[1] < 0.05 < 0.2 < projected


def test_random_sampling_starves_old_classes_and_keeps_images_with_their_labels():
    torch.manual_seed(0)
    memory = None
    for label in 0, 1:
        labels = torch.full((400,), label)
        memory = module(3).random_memory(memory, labels + 10, labels, torch.arange(400), 100)
    assert len(memory["labels"]) == 100 and torch.equal(memory["images"], memory["labels"] + 10)
    assert 10 < (memory["labels"] == 0).sum() < 30


@pytest.mark.parametrize("words", ["--sampler reservoir", "--sampler random", "--views pixel"])
def test_each_ablation_fills_another_memory(work, words):
    before = files(work)
    stage(3, work, *words.split())
    stage(5, work)
    assert files(work)["task2/memory.pt"] != before["task2/memory.pt"]
    assert (work / "task2/uncertainty.npy").exists() == ("--views" in words)
    rows = torch.load(work / "task1/memory.pt", weights_only=True)["rows"]
    assert np.load(work / "task1/clean.npy")[rows].all()


@pytest.fixture
def in_process(monkeypatch):
    """Have the sweep call the stages here. Gives the runs that it started; seed 1 fails."""
    started = []

    def run(command, **more):
        if command[0] != "env":
            return real(command, **more)
        words = command[4:]
        started.append(words)
        failed = words[words.index("--seed") + 1] == "1"
        if not failed:
            run_all(*words)
        return subprocess.CompletedProcess(command, failed)

    real = subprocess.run
    monkeypatch.setattr(subprocess, "run", run)
    return started


def test_a_sweep_on_pathmnists_shape_reuses_skips_and_reports(
    tmp_path, in_process, capsys, monkeypatch
):
    monkeypatch.setattr(common, "MIN_EPOCH", 1)
    monkeypatch.setattr(common, "refresh_batch_norm", lambda *_: None)
    np.savez(tmp_path / "pathmnist.npz", **{k: a[:180] for k, a in toy_arrays(9).items()})
    brief = ["--epochs", 1, "--expert-epochs", 1, "--batch-size", 40, "--expert-batch-size", 40]
    out, more = tmp_path / "sweep", [*brief, "--data-dir", tmp_path]
    sweep = ["sampler", "path", "--preset", "small", "--noise", 0.3, "--out", out, *more]
    with pytest.raises(SystemExit, match=r"failed(.*seed1){3}"):
        stage("sweep", *sweep, "--seeds", 1, 0)
    assert capsys.readouterr().out.count("up to stage 02") == 2 and len(in_process) == 6
    stage("sweep", *sweep)
    assert len(in_process) == 6

    run_all(*in_process[-1], "--work", tmp_path / "alone")
    swept = Path(in_process[-1][-1])
    assert files(swept) == files(tmp_path / "alone")

    stage("tables", out)
    faa = results(swept)["faa"]
    assert f"| dscnl | {faa:.1f} (63.7) |" in (out / "tables/tables.md").read_text()
    with (out / "tables/sampler.csv").open() as file:
        measured = [row for row in csv.DictReader(file) if row["mean"]]
    assert len(measured) == 3 and float(measured[-1]["mean"]) == faa
    assert (out / "tables/faa.png").exists() and (out / "tables/tasks.png").exists()


def test_a_printed_command_runs_as_it_is(toy, tmp_path, capsys):
    sweep = ["methods", toy, "--preset", "small", "--size", 8, *BRIEF, "--out", tmp_path, "--print"]
    stage("sweep", *sweep)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 42 and not os.listdir(tmp_path)
    subprocess.run(shlex.split(lines[0]), check=True, capture_output=True)
    stage("sweep", *sweep)
    assert capsys.readouterr().out.splitlines() == lines[1:]


def test_the_gpu_steps_run_and_resume_on_a_cpu_at_a_tiny_size(toy, tmp_path):
    def step(name, **more):
        words = ["bash", ROOT / "experiments/gpu.sh", name, "--size", 8, "--tasks", 4, *BRIEF]
        environment = os.environ | {"PYTHON": sys.executable, "DATASET": str(toy)} | more
        words += ["--noise", 0.3, "--methods", "finetune", "--device", "cpu"]
        return subprocess.check_output(map(str, words), env=environment, cwd=tmp_path, text=True)

    assert "FAA" in step("first", JOBS="2")
    assert "FAA" not in step("first")
    assert "| finetune |" in step("tables")


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ("methods --methods derpp", ["derpp"]),
        ("parts --methods plus", ["plus --no-filter", "plus --beta 0.0", "plus"]),
        ("clean --methods plus --vary epochs 2 3", ["plus --epochs 2", "plus --epochs 3"]),
    ],
)
def test_a_sweep_runs_the_methods_and_values_that_are_named(tmp_path, capsys, words, rows):
    table, *more = words.split()
    stage("sweep", table, "digits", "--preset", "small", "--noise", 0.3, "--print", *more)
    assert re.findall("--method (.*) --work", capsys.readouterr().out) == rows


def test_validation_runs_get_a_table_and_pair_with_another_method(finished, tmp_path, capsys):
    for method, faa in {"dscnl": 70, "plus": 75}.items():
        (tmp_path / method).mkdir()
        scored = results(finished[method]) | {"split": "val", "faa": faa}
        (tmp_path / method / "results_val.json").write_text(json.dumps(scored))
    stage("tables", tmp_path)
    assert "| plus --memory 40 | 75.0 |" in capsys.readouterr().out
    stage("tables", tmp_path, "--against", "dscnl")
    assert capsys.readouterr().out.endswith("val split | 75.0 | 70.0 | 5.0 |\n")
    assert "no run pairs" in refusal(capsys, "tables", tmp_path, "--against", "er")


def test_the_overview_has_a_row_for_each_noise_that_plus_ran_at(finished, tmp_path):
    for method, work in finished.items():
        (tmp_path / method).mkdir()
        usual = {"noise": 0.3, "settings": results(work)["settings"] | {"memory": 500}}
        (tmp_path / method / "results.json").write_text(json.dumps(results(work) | usual))
    ours, papers = (f"{results(finished[method])['faa']:.1f}" for method in ["plus", "dscnl"])
    _, _, row = overview.overview([tmp_path]).splitlines()
    assert row.startswith(f"| toy | 0.3 |  |  |  | {papers} | {ours} |")


def write_results(folder, like, rows):
    """rows has each run's changes to the settings, and its FAA at noise 0.3."""
    for number, (changes, faa) in enumerate(rows):
        settings = results(like)["settings"] | {"memory": 500} | changes
        (folder / str(number)).mkdir()
        made = results(like) | {"noise": 0.3, "settings": settings, "faa": faa}
        (folder / f"{number}/results.json").write_text(json.dumps(made))


def test_a_baseline_at_one_rate_fills_its_row_and_at_two_rates_has_two(finished, tmp_path):
    rates = [("er", 0.5), ("der", 0.001), ("der", 0.5)]
    rows = [({"method": name, "lr": lr}, 70 + k) for k, (name, lr) in enumerate(rates)]
    write_results(tmp_path, finished["dscnl"], rows)
    stage("tables", tmp_path)
    page = (tmp_path / "tables/tables.md").read_text()
    for line in "rates: er 0.5.", "| er | 70.0 |", "| der | 71.0 |", "| der --lr 0.5 | 72.0 |":
        assert line in page


def test_a_row_that_was_not_run_does_not_borrow_the_default_rows_figure(finished, tmp_path):
    write_results(tmp_path, finished["dscnl"], [({"epochs": 7}, 70)])
    found = tables.Results(tmp_path)
    assert found.cell("dscnl", 0.3).values == found.cell("dscnl --epochs 7", 0.3).values == [70]
    for row in "dscnl --epochs 16", "dscnl --class-order 3,2,1,0":
        assert found.cell(row, 0.3).values == []


def test_a_new_choice_of_rate_replaces_the_old_ones_test_results(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "KEPT", tmp_path)
    (folder := tmp_path / "toy-small").mkdir()
    rates = [("er", 0.01), ("er", 0.03), ("der", 0.01)]
    write_results(folder, finished["dscnl"], [({"method": m, "lr": lr}, 70) for m, lr in rates])
    (folder / "0/results_val.json").touch()
    measure.forget_other_rates("toy", "er", 0.03)
    left = sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))
    assert left == ["0/results_val.json", "1/results.json", "2/results.json"]


@pytest.mark.parametrize(
    ("gains", "expected"),
    [  # with three seeds and a spread of 1, the interval reaches 4.303 / sqrt(3) = 2.48
        ([1.5, 2.5, 3.5], "held"),
        ([1.4, 2.4, 3.4], "too small to tell"),
        ([-1.5, -2.5, -3.5], "did not hold"),
        ([9], "needs more seeds"),
        ([], "not run"),
    ],
)
def test_a_claims_verdict(gains, expected):
    assert claims.verdict(gains) == expected


def test_a_claim_is_judged_on_the_seeds_that_both_rows_have(finished, tmp_path):
    rows = [({"seed": seed}, faa) for seed, faa in enumerate([60, 70, 80, 10])]
    rows += [({"seed": seed, "beta": 0.0}, faa) for seed, faa in enumerate([57, 66, 75])]
    write_results(tmp_path, finished["dscnl"], rows)
    _, _, row = claims.claims(tmp_path).splitlines()
    assert row.startswith("| Mixup helps | 4.0 ± 1.0 | held |")


@pytest.mark.parametrize(
    ("noises", "expected"), [((0.3,), 0.0003), ((0.3, 0.6), 0.01)], ids=["far peak", "high noise"]
)
def test_the_search_finds_the_best_rate_on_validation(noises, expected, tmp_path, monkeypatch):
    scores = {
        "0.3": {"0.0003": 90, "0.001": 60, "0.003": 50, "0.01": 88, "0.03": 89},
        "0.6": {"0.0003": 30, "0.01": 60, "0.03": 58},  # the other two are out by now
    }

    def faa(words):
        assert words[words.index("--split") + 1] == "val"
        return scores[words[1]][words[words.index("--lr") + 1]]

    monkeypatch.setattr(measure, "faa", faa)
    assert measure.best_rate(tmp_path, "digits", noises, "er") == expected


def test_measuring_keeps_the_results_and_goes_on_without_the_runs(
    toy, tmp_path, in_process, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "KEPT", tmp_path / "kept")
    brief = " ".join(map(str, [*BRIEF, "--size", 8]))
    rows = [([0.2], ["finetune", "dscnl"])]
    monkeypatch.setitem(measure.SETS, "toy", measure.Set(toy.name, rows, ("toy", (0.2,)), brief))
    measure.measure(toy.parent, "toy", ["finetune"], 0)
    shutil.rmtree("runs")
    for seed in 0, 2:
        measure.measure(toy.parent, "toy", ["finetune", "dscnl"], seed)
    assert len(in_process) == 3
    kept = tables.Results(tmp_path / "kept/toy-small").runs
    assert {key[0]: list(runs) for key, runs in kept.items()} == {"finetune": [0], "dscnl": [0, 2]}


def test_a_cell_gives_mean_spread_and_the_papers_figure():
    assert tables.Cell([1, 2, 6], 84.02).text() == "3.0 ± 2.6 (84.0)"
    assert [tables.Cell([5]).text(), tables.Cell([]).text()] == ["5.0", ""]


def test_runs_with_equal_settings_are_compared_and_never_merged(finished, tmp_path, capsys):
    for name in "old/a", "new/a":
        shutil.copytree(finished["dscnl"], tmp_path / name, ignore=shutil.ignore_patterns("task*"))
    path = tmp_path / "new/a/results.json"
    path.write_text(json.dumps(results(path.parent) | {"faa": results(path.parent)["faa"] - 2}))
    stage("tables", tmp_path / "new", "--against", tmp_path / "old")
    assert capsys.readouterr().out.endswith("| -2.0 |\n")
    shutil.move(tmp_path / "new/a", tmp_path / "old/b")
    assert "same settings and seed" in refusal(capsys, "tables", tmp_path / "old")


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """A run of plus in which every ingredient has work to do: some images are hard to tell."""
    folder = tmp_path_factory.mktemp("ablations")
    arrays = toy_arrays()
    tints = np.random.default_rng(0).normal(0, 50, (320, 1, 1, 3))
    arrays["train_images"] = (arrays["train_images"] + tints).clip(0, 255).astype(np.uint8)
    np.savez(folder / "hard.npz", **arrays)
    words = [
        *QUICK,
        "--epochs",
        1,
        "--expert-epochs",
        3,
        "--method",
        "plus",
        "--work",
        folder / "run",
    ]
    run_all(folder / "hard.npz", 0.1, *words, last=1)
    info = results(folder / "run", "run.json")  # its classes are too small to be found mirrorable
    (folder / "run/run.json").write_text(json.dumps(info | {"mirrored": 2}))
    for number in 2, 3, 4:
        stage(number, folder / "run")
    return folder / "run"


def test_the_ablations_score_copies(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work = shutil.copytree(finished["plus"], tmp_path / "run")
    stage("ablate_plus", work, "--rows", 5)
    stage("ablate_filter", work, "--task", 1, "--rows", 1, 2)
    rows = table(work / "ablation.csv")
    assert len(rows) == 2 and rows[0]["test FAA"] == f"{results(work)['faa']:.1f}"
    assert all(float(row["purity"]) > 80 for row in table(work / "filter-ablation.csv"))
    assert files(finished["plus"]).items() < files(work).items()


@pytest.mark.parametrize("name", ablate_plus.ROWS)
def test_each_ablation_of_plus_gives_another_model(name, mirrored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ablate_plus, "scores", lambda run: files(run.work)["task2/model.pt"])
    first, change = ablate_plus.ROWS[name]
    assert ablate_plus.measure(mirrored, first, change) != files(mirrored)["task2/model.pt"]


def test_retraining_plus_with_no_ablation_gives_the_same_model(mirrored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ablate_plus, "scores", lambda run: files(run.work)["task2/model.pt"])
    assert ablate_plus.measure(mirrored, 2, nullcontext) == files(mirrored)["task2/model.pt"]


def test_each_ablation_of_the_filter_gives_another_selection(tmp_path):
    # The toy set has too few outsiders for the mixture's weights to matter.
    stage(1, "digits", 0.3, *QUICK, "--expert-epochs", 3, "--work", tmp_path)
    run = look_at(tmp_path)
    scores = []
    for change in ablate_filter.ROWS.values():
        with change():
            scores.append([ablate_filter.measure(run, task) for task in (1, 2)])
    assert scores[0] not in scores[1:]


def test_the_calibration_error():
    p = tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    assert audit.calibration_error(p, tensor([0, 1, 1, 1])) == approx((0.4 + 0.3) / 2)


@in_checkout
def test_every_table_in_the_results_comes_from_result_files():
    page = "\n".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ["results", "audit"])
    made = set()
    for folder in (ROOT / "experiments/results").iterdir():
        if any(folder.glob("*/results*.json")):
            made |= set(map(tables.markdown, tables.all_tables(tables.Results(folder))))
        for path in folder.rglob("*.csv"):
            made.add(tables.as_markdown(list(csv.reader(path.read_text("utf-8").splitlines()))))
    sets = [ROOT / f"experiments/results/{name}-small" for name in measure.SETS]
    made |= {overview.overview(sets), claims.claims(sets[0])}
    shown = [block.strip() for block in re.findall(r"(?:^\|.*\n)+", page, re.M)]
    assert len(shown) > 10 and [block for block in shown if block not in made] == []


@pytest.mark.parametrize("name", ["blood", "colon-tissue"])
def test_the_speed_page_shows_the_measured_laps(name):
    lines = (ROOT / f"experiments/results/speed/{name}.csv").read_text("utf-8").splitlines()
    rows = [[cell.removeprefix("'") for cell in row] for row in csv.reader(lines)]
    assert tables.as_markdown(rows) in (ROOT / "docs/speed.md").read_text("utf-8")


def test_the_race_is_to_the_peers_best_accuracy_at_any_length():
    peers = [speed.Lap(speed.PEER, "", *lap) for lap in [(50, 80), (100, 85), (200, 83)]]
    ours = [speed.Lap("plus", "", *lap) for lap in [(10, 84), (20, 85), (40, 90)]]
    assert speed.outcome(ours + peers).endswith("in 100 s. plus reaches that in 0.20 of the time.")
    assert speed.outcome(ours[:1] + peers).endswith("plus does not reach that.")


def test_the_peer_is_tuned_on_the_validation_split(monkeypatch):
    def time_peer(work, more, env=None):
        assert "--split val" in more
        if "--lr" in more:
            assert env["OMP_NUM_THREADS"] == "2"  # four cores, two jobs
        faa = 90 if "--lr 0.01 --schedule steady" in more else 80
        return speed.Lap(speed.PEER, more, 1 if "--workers 1 " in more else 2, faa)

    monkeypatch.setattr(speed, "time_peer", time_peer)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    best = speed.tune_peer(Path(), 0.003, epochs=10, jobs=2)
    assert best == "--lr 0.01 --schedule steady --workers 1"
