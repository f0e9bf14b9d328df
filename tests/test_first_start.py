"""The first command on a machine with an NVIDIA card, played by a mock nvidia-smi and pip."""

import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from conftest import ROOT, refusal

from support import devices, nvidia

MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
NO_DRIVER = "echo 'NVIDIA-SMI has failed because it could not find the driver. Make sure'; exit 9"


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{shutil.which('sh', path='/bin:/usr/bin')}\n{text}\n")
    path.chmod(0o755)


def smi(name, driver, capability):
    """With no capability, it is a driver that lacks the field."""
    level = f"echo '{capability}'" if capability else "echo 'not a valid field'; exit 2"
    return f"case $1 in *compute_cap*) {level};; *) echo '{name}, {driver}';; esac"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets what nvidia-smi and torch report. Gives the devices on which a kernel is then tried."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "PCI", tmp_path / "pci")

    def make(answer, usable=0, error=None, cuda="13.0"):
        def try_kernel(device):
            tried.append(str(device))
            if error:
                raise RuntimeError(error)

        def is_available():
            if error and not usable:
                warnings.warn(error, stacklevel=1)
            return bool(usable)

        tried = []
        if answer:
            script(tmp_path / "bin/nvidia-smi", answer)
        monkeypatch.setattr(devices, "try_kernel", try_kernel)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        return tried

    return make


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ([smi("A100", "535.104.05", "8.0")], "whl/cu126"),
        ([smi("V100", "580.65", "7.0"), 1, "CUDA error: no kernel image\nmore"], "whl/cu126"),
        ([smi("RTX 4090", "580.65", "8.9"), 0, None, None], "whl/cu132"),
        ([smi("GRID A100-4C", "535.1", "[N/A]")], "whl/cu126"),
        ([smi("RTX 5090", "570.86", "12.0")], "driver to 580"),
        ([smi("T4", "470.82", None)], "driver to 525"),
        ([smi("K80", "470.82", "3.7")], "no current PyTorch"),
        ([smi("A100", "580.65", "8.0"), 1, "CUDA error: busy"], "busy): choose another --device"),
        ([smi("A100", "535.1", "8.0"), 0, "Error 802: not ready. More", "12.6"], "not ready)"),
        ([MISMATCH], "Driver/library version mismatch"),
        ([NO_DRIVER], "could not find the driver)"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(machine, state, advice, tmp_path, capsys):
    machine(*state)
    data, work = tmp_path / "data", tmp_path / "run"
    message = refusal(capsys, 1, "blood", 0.3, "--data-dir", data, "--work", work)
    assert advice in message and "--device cpu" in message
    assert not data.exists() and not work.exists()
    assert devices.pick("cpu").type == "cpu"


def test_a_card_with_no_driver_at_all_stops_the_run(machine, tmp_path, capsys):
    machine(None)
    slot = tmp_path / "pci/0000:01:00.0"
    slot.mkdir(parents=True)
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x020000\n")  # a network card
    assert devices.pick(None).type == "cpu"
    (slot / "class").write_text("0x030200\n")
    assert "install the NVIDIA driver" in refusal(capsys, 1, "digits", 0, "--work", tmp_path / "w")


def test_the_gpu_that_is_named_is_the_one_tried(machine):
    tried = machine(smi("A100", "580.65", "8.0"), 2)
    assert str(devices.pick("cuda:1")) == "cuda:1" and tried == ["cuda:1"]


def test_hiding_the_gpus_is_a_choice_and_a_wrong_number_is_not(
    machine, monkeypatch, capsys, tmp_path
):
    machine(smi("A100", "580.65", "8.0"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.pick(None).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    message = refusal(capsys, 1, "digits", 0, "--work", tmp_path / "run")
    assert "CUDA_VISIBLE_DEVICES=3" in message and "install" not in message


def test_the_first_kernel_is_a_convolution_forward_and_backward(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        devices.try_kernel(torch.device("cpu"))
    assert {"aten::conv2d", "aten::convolution_backward"} <= {e.name for e in profile.events()}


def test_the_venv_gets_the_build_that_fits_and_is_made_anew_for_another(tmp_path):
    root, log = tmp_path / "my checkout", tmp_path / "log"
    (root / "support").mkdir(parents=True)
    for name in "support/set_up.sh", "support/nvidia.py":
        shutil.copy(ROOT / name, root / name)
    (root / "requirements.txt").write_text("torch\n")
    script(
        tmp_path / "bin/python3",
        f"""case $2 in
        venv) echo venv $3 >>'{log}'; rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python";;
        pip) echo "$*" | grep -o 'whl/.*\\|--requirement' >>'{log}';;
        *) exec '{sys.executable}' "$@";;
        esac""",
    )

    def set_up(answer):
        script(tmp_path / "bin/nvidia-smi", answer)
        log.write_text("")
        path = {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}
        subprocess.run(["bash", root / "support/set_up.sh"], env=path, check=True)
        return log.read_text().splitlines()

    older = ["venv --clear", "whl/cu126 torch torchvision", "--requirement"]
    assert set_up(smi("V100", "580.65", "7.0")) == older
    for answer in smi("A100", "535.1", "8.0"), smi("H100", "580.65", "9.0"), MISMATCH:
        assert set_up(answer) == []
    assert set_up(smi("RTX 5090", "580.65", "12.0")) == ["venv --clear", "--requirement"]
    assert set_up(smi("A100", "550.54", "8.0")) == older


@pytest.mark.parametrize("has_venv", [False, True])
def test_an_old_python_is_refused_before_the_venv_is_touched(tmp_path, has_venv):
    shutil.copytree(ROOT / "support", tmp_path / "support")
    (tmp_path / "requirements.txt").write_text("torch\n")
    pretend = "import sys; sys.version_info = (3, 13); "
    old = f"""[ "$1" = -c ] && exec '{sys.executable}' -c "{pretend}$2"; echo "$*" >>ran"""
    script(tmp_path / "bin/python3", old)
    if has_venv:
        (tmp_path / ".venv").mkdir()
        script(tmp_path / ".venv/bin/python", "echo cu132")
    path = {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}
    command = ["bash", "support/set_up.sh"]
    ended = subprocess.run(command, cwd=tmp_path, env=path, capture_output=True, text=True)
    assert ended.returncode and not (tmp_path / "ran").exists()
    assert ended.stderr == "error: python3 is older than 3.14: put a newer one first on the PATH\n"
