"""The CUDA path. Skipped without a GPU."""

import json

import pytest
import timm
import torch
from conftest import PAPER_METHODS, QUICK, few_steps, module, run_all, stage

import common
from methods import METHODS, muon

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("method", ["dscnl", "plus"])
def test_it_learns_on_cuda_and_the_files_open_on_a_cpu(toy, tmp_path, method):
    run_all(toy, 0.2, *QUICK, "--device", "cuda", "--method", method, "--work", tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["faa"] > 85
    stage(5, tmp_path, "--device", "cpu")
    assert json.loads((tmp_path / "results.json").read_text())["faa"] > 85


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_the_paper_preset_runs_on_cuda_at_its_own_size(tmp_path, monkeypatch, method):
    words = ["--device", "cuda"]
    if method == "frozen":  # DINOv2-S itself, with weights that need no download
        network = timm.create_model(METHODS["frozen"].pretrained)
        torch.save(network.state_dict(), tmp_path / "dinov2.pth")
        words += ["--pretrained", tmp_path / "dinov2.pth"]
    report = few_steps(tmp_path, monkeypatch, method, *words)
    assert report["settings"]["size"] >= 128 and "faa" in report
    assert [name[:4] for name in report["device"]] == ["cuda"]


@pytest.mark.parametrize("trainer_class", [common.Trainer, muon.MuonTrainer])
def test_a_training_step_never_waits_for_the_gpu(trainer_class):
    replay, model = module(4), common.ResNet18(2, slim=False).cuda()
    images = torch.randint(256, (16, 64, 64, 3), dtype=torch.uint8, device="cuda")
    targets, trainer = torch.eye(2, device="cuda").repeat(8, 1), trainer_class(model, 1e-3, 9, "")
    try:
        for mode in "default", "error":  # the first step sets up the optimiser's state
            torch.cuda.set_sync_debug_mode(mode)
            x, lam = common.augment(images, True), replay.draw_lambda(16, 1.0, images.device)
            trainer.step(replay.soft_replay_loss(model, x, targets, lam, 1.0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.done == 2
