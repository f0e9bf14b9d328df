"""Choose the device, and prove that it works before anything is downloaded or trained."""

import ctypes
import os
import platform
import shlex
import subprocess
import sys
import warnings

import torch

import common
from support.errors import Refusal


def nvidia_gpus() -> list[list[str]]:
    """Each GPU's name, driver and compute capability, whether or not torch can use it."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(query, text=True, timeout=20, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for line in lines.splitlines() if len(row := line.rsplit(", ", 2)) == 3]


def remedy(driver: str, capability: str) -> str:
    """CUDA 13 needs driver 580 and capability 7.5. CUDA 12.6 needs 525, and 5.0 to 9.0."""
    major, level = int(driver.partition(".")[0]), float(capability)
    if level < 5:
        return "no current PyTorch supports that card"
    needed = 580 if level >= 10 else 525
    if major < needed:
        return f"update the NVIDIA driver to {needed} or later"
    build = "cu130" if major >= 580 and level >= 7.5 else "cu126"
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "torch", "torchvision"]
    return f"run `{shlex.join(pip)} --index-url https://download.pytorch.org/whl/{build}`"


def try_kernel(device: torch.device) -> None:
    torch.cuda.set_device(device)  # what asks about "the" GPU now asks about this one
    (torch.ones(1, device=device) + 1).item()


def pick(name: str | None) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's paragraphs on old drivers and cards
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        device, cause = torch.device("cuda", torch.device(name or "cuda").index or 0), ""
        if device.index < count:
            try:
                try_kernel(device)
                return device
            except RuntimeError as error:
                if "out of memory" in (cause := str(error).partition("\n")[0]):
                    raise
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if cause and "kernel image" not in cause:
        raise Refusal(f"{device} does not work ({cause}): choose another --device, or --device cpu")
    if (cause or not count) and visible not in ("", "-1") and (gpus := nvidia_gpus()):
        card, driver, capability = gpus[min(device.index, len(gpus) - 1)]
        raise Refusal(
            f"torch {torch.__version__} cannot use the {card} with driver {driver}: "
            f"{remedy(driver, capability)}, or use --device cpu"
        )
    if name or cause:
        raise Refusal(f"PyTorch can use no CUDA device {str(device)!r} here: use --device cpu")
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return "cpu (1 thread)" if threads == 1 else f"cpu ({threads} threads)"


def precision(device: torch.device, size: int) -> str:
    return "bfloat16" if common.uses_bfloat16(device, size) else "float32"


def tune_process() -> None:
    torch.backends.cudnn.benchmark = True  # every training step has the same shape
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each step's buffers back to the kernel, and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX: large buffers come from the heap too
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
