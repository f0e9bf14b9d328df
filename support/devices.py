"""Choose the device, and prove that it works before anything is downloaded or trained."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import common
from support import nvidia
from support.errors import Refusal


def try_kernel(device: torch.device) -> None:
    """A convolution, forward and backward: a broken cuDNN passes simpler tests."""
    torch.cuda.set_device(device)  # what asks about "the" GPU now asks about this one
    kernel = torch.ones(8, 3, 3, 3, device=device, requires_grad=True)
    total = torch.conv2d(torch.ones(2, 3, 8, 8, device=device), kernel).sum()
    (gradient,) = torch.autograd.grad(total, kernel)
    gradient.sum().item()


def torchs_complaint(device: torch.device) -> str | None:
    """Why torch cannot use a GPU, in its own words, or None if it can."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
            words = str(caught[0].message) if caught else "it finds no such device"
        else:
            try:
                try_kernel(device)
                return None
            except RuntimeError as error:
                if "out of memory" in (words := str(error)):
                    raise
    return words.strip().partition("\n")[0].partition(". ")[0]


def remedy(card: nvidia.Card) -> str | None:
    """What to change, if the card, its driver and this build of torch do not go together."""
    builds = {name: build for name, build in nvidia.BUILDS.items() if build.has_kernels_for(card)}
    if not builds:
        return "no current PyTorch supports that card, so choose another"
    fitting = [name for name, build in builds.items() if build.fits(card)]
    if not fitting:
        return f"update the driver to {min(build.driver for build in builds.values())} or later"
    installed = "cu" + (torch.version.cuda or "").replace(".", "")
    if any(name[:4] == installed[:4] for name in fitting):  # cu128 asks as much as cu126
        return None
    return (
        "let run_all.sh make its own .venv or, in a new environment, first run `pip install torch "
        f"torchvision --index-url https://download.pytorch.org/whl/{fitting[0]}`"
    )


def pick(name: str | None) -> torch.device:
    """The CPU is taken unasked only where there is no sign of an NVIDIA card."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if name == "cpu" or (not name and visible in ("", "-1")):
        return torch.device("cpu")
    device = torch.device("cuda", torch.device(name or "cuda").index or 0)
    if (complaint := torchs_complaint(device)) is None:
        return device
    try:
        cards = nvidia.cards()
    except OSError as error:
        raise Refusal(
            f"torch cannot use the GPU, and nvidia-smi fails ({error}): install the NVIDIA driver, "
            "restart after an update of it, or use --device cpu"
        ) from None
    if not (cards or name or torch.cuda.is_available()):
        return torch.device("cpu")

    for card in cards[device.index : device.index + 1]:
        if advice := remedy(card):
            raise Refusal(
                f"torch {torch.__version__} cannot use the {card.name} with driver {card.driver}: "
                f"{advice}, or use --device cpu"
            )
    advice = "choose another --device"
    if visible is not None:
        advice = f"check CUDA_VISIBLE_DEVICES={visible} against the {len(cards)} card(s) here"
    raise Refusal(f"torch cannot use {device} ({complaint}): {advice}, or use --device cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return "cpu (1 thread)" if threads == 1 else f"cpu ({threads} threads)"


def precision(device: torch.device, size: int) -> str:
    return "bfloat16" if common.uses_bfloat16(device, size) else "float32"


@contextmanager
def report_memory(device: torch.device) -> Iterator[None]:
    """Print the most GPU memory that a training within this block needs.

    That is the peak of its second step. In the first, cuDNN tries algorithms in all the memory
    that it can get, and the later ones have the same shape.
    """
    steps = WeakKeyDictionary[torch.optim.Optimizer, int]()
    peaks = []

    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        steps[optimiser] = steps.get(optimiser, 0) + 1
        if device.type == "cuda" and steps[optimiser] == 1:
            torch.cuda.reset_peak_memory_stats(device)
        if device.type == "cuda" and steps[optimiser] == 2:
            peaks.append(torch.cuda.max_memory_allocated(device))

    with register_optimizer_step_post_hook(after_step):
        yield
    if peaks:
        print(f"training needs {max(peaks) / 1e9:.1f} GB of GPU memory, and CUDA's own on top")


def tune_process() -> None:
    torch.backends.cudnn.benchmark = True  # every training step has the same shape
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each step's buffers back to the kernel, and faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX: large buffers come from the heap too
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
