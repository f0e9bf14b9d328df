"""Choosing a device, and device mistakes that can be caught with no GPU."""

import shutil

import pytest
import torch
from conftest import FROZEN, QUICK, folder, module, refusal, results, run_all, stage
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
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 2_500_000_000)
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
    assert "on cuda:0 (a pretend GPU)" in said and "peak GPU memory: 2.5 GB" in said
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


@pytest.fixture
def machine(monkeypatch):
    """Sets what nvidia-smi and torch report. Gives the devices on which a kernel is then tried."""

    def make(gpus, usable, error=None):
        def try_kernel(device):
            tried.append(str(device))
            if error:
                raise RuntimeError(error)

        tried = []
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(devices, "nvidia_gpus", lambda: gpus)
        monkeypatch.setattr(devices, "try_kernel", try_kernel)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(usable))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
        return tried

    return make


@pytest.mark.parametrize(
    ("gpu", "usable", "error", "advice"),
    [
        (["A100", "535.104", "8.0"], 0, None, "whl/cu126"),
        (["V100", "580.65", "7.0"], 1, "CUDA error: no kernel image is available\nmore", "cu126"),
        (["RTX 4090", "580.65", "8.9"], 0, None, "whl/cu130"),
        (["RTX 5090", "570.86", "12.0"], 0, None, "driver to 580"),
        (["T4", "470.82", "7.5"], 0, None, "driver to 525"),
        (["A100", "580.65", "8.0"], 1, "CUDA error: busy or unavailable", "another --device"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(
    machine, gpu, usable, error, advice, tmp_path, capsys
):
    machine([gpu], usable, error)
    message = refusal(capsys, 1, "blood", 0.3, "--data-dir", tmp_path, "--work", tmp_path / "run")
    assert advice in message and "--device cpu" in message and not list(tmp_path.iterdir())
    assert devices.pick("cpu").type == "cpu"


def test_the_gpu_that_is_named_is_the_one_tried(machine, monkeypatch):
    tried = machine([["A100", "580.65", "8.0"]] * 2, 2)
    assert str(devices.pick("cuda:1")) == "cuda:1" and tried == ["cuda:1"]
    machine([["A100", "580.65", "8.0"]], 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.pick(None).type == "cpu"


def test_nvidia_smi_is_read(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!{shutil.which('sh')}\necho 'Tesla V100, 535.1, 7.0'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.nvidia_gpus() == []
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert devices.nvidia_gpus() == [["Tesla V100", "535.1", "7.0"]]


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
