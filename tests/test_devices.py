"""Device mistakes that can be caught with no GPU."""

import re

import pytest
import torch
from conftest import (
    FROZEN,
    PAPER_METHODS,
    QUICK,
    few_steps,
    folder,
    module,
    refusal,
    results,
    run_all,
    stage,
)
from fake_cuda import CUDA, FakeCuda

import common
from methods import plus
from methods.muon import MuonTrainer
from support import devices

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
BRIEF = [
    *QUICK,
    "--epochs",
    1,
    "--expert-epochs",
    1,
    "--batch-size",
    384,
    "--expert-batch-size",
    384,
]


@pytest.fixture
def fake_cuda(monkeypatch):
    monkeypatch.setattr(devices, "pick", lambda name: CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a pretend GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 2_500_000_000)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    with FakeCuda():
        yield


@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: torch.cat([gpu[:1], cpu]),
        lambda gpu, cpu: gpu.exp().numpy(),
        lambda gpu, cpu: torch.nn.Linear(2, 2)(gpu),
        lambda gpu, cpu: torch.nn.Linear(2, 2).to(CUDA)(gpu.cpu()),
    ],
)
def test_the_pretend_gpu_catches_mistakes(fake_cuda, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        mistake(torch.ones(2, device=CUDA), torch.ones(2))


@pytest.mark.parametrize("method", ["dscnl", "plus", "si", "agem", "derpp", "er-ace", "joint"])
def test_no_method_mixes_devices(fake_cuda, toy, tmp_path, method, capsys):
    run_all(toy, 0.2, *BRIEF, "--method", method, "--work", tmp_path)
    said = capsys.readouterr().out
    assert "on cuda:0 (a pretend GPU)" in said and "training needs 2.5 GB" in said
    assert "faa" in results(tmp_path)


@pytest.mark.parametrize("method", ["plus", "frozen"])
def test_no_append_or_prediction_mixes_devices(tiny_timm, fake_cuda, tmp_path, method):
    work, settings = (
        tmp_path / "run",
        FROZEN if method == "frozen" else [*BRIEF, "--method", method],
    )
    run_all(folder(tmp_path / "a", {0: 50, 1: 50, 2: 5}), 0, *settings, "--work", work)
    run_all(folder(tmp_path / "b", {3: 20}), 0, "--work", work, "--append")
    stage(5, work, "--predict", tmp_path / "b")
    assert (work / "predictions.csv").exists()


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_the_paper_preset_runs_in_bfloat16(fake_cuda, tmp_path, method, monkeypatch, tiny_timm):
    kinds, autocast = set(), torch.autocast
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "autocast", lambda _, *more, **how: autocast("cpu", *more, **how))

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            kinds.add(output.dtype)

    smaller = FROZEN[2:] if method == "frozen" else ["--size", 20]
    with torch.nn.modules.module.register_module_forward_hook(note):
        report = few_steps(tmp_path, monkeypatch, method, *smaller)
    assert torch.bfloat16 in kinds and report["precision"] == ["bfloat16"]
    assert report["device"] == ["cuda:0 (a pretend GPU)"] and "faa" in report


def test_the_memory_that_is_reported_leaves_out_the_first_step(fake_cuda, monkeypatch, capsys):
    peak = [0]
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: peak.append(0))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: peak[-1])
    with devices.report_memory(CUDA):
        for uses in [40e9, 2e9, 2e9], [50e9, 3e9], [60e9]:
            model = torch.nn.Linear(1, 1)
            trainer = common.Trainer(model, 0.1, len(uses), "model")
            for use in uses:
                peak[-1] = max(peak[-1], use)
                trainer.step(model(torch.ones(1)).sum())
    assert "training needs 3.0 GB" in capsys.readouterr().out


@pytest.mark.parametrize("typed", [[], ["--preset", "paper"]])
def test_a_paper_run_does_not_go_on_without_its_gpu(toy, tmp_path, monkeypatch, capsys, typed):
    words = [toy, 0.2, *typed, "--size", 8, "--no-filter", "--expert-epochs", 1, "--tasks", 4]
    words += ["--expert-batch-size", 384, "--work", tmp_path]
    monkeypatch.setattr(devices, "describe", str)
    monkeypatch.setattr(devices, "pick", lambda name: CUDA)
    stage(1, *words)
    monkeypatch.setattr(devices, "pick", lambda name: torch.device("cpu"))
    stage(1, "--run-all", *words)
    for again in ["--run-all", *words], [tmp_path]:
        assert re.search("began on a GPU.*--device cpu", refusal(capsys, 2, *again))
    stage(2, tmp_path, "--device", "cpu")
    stage(5, tmp_path)
    assert results(tmp_path)["device"] == ["cpu"] and results(tmp_path)["precision"] == ["float32"]


@pytest.mark.parametrize("gpu", [True, False])
def test_running_out_of_memory_names_the_option(work, capsys, monkeypatch, gpu):
    def forward(*_):
        if gpu:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(common.ResNet18, "forward", forward)
    message = refusal(capsys, 4, work)
    assert "--batch-size" in message and ("GPU" in message) == gpu


@pytest.mark.parametrize("find_clean", [module(2).dscnl_filter, plus.plus_filter])
def test_a_callers_autocast_does_no_harm(noisy_colours, find_clean):
    images, labels, correct = noisy_colours
    recipe, histories = common.Recipe(2, batch_size=96, trainer=MuonTrainer), []
    for enabled in False, True:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled):
            found = find_clean(images, labels, common.ResNet18, recipe)
            assert common.predict(found.expert, images).dtype == torch.float32
        histories.append(found.history)
    assert torch.equal(*histories)
    assert found.confidence[correct].mean() > found.confidence[~correct].mean() + 0.2
