"""The machine's NVIDIA cards, and the build of torch that fits them.

run_all.sh runs this file before anything is installed, so it needs only the standard library.
`python nvidia.py cu132` prints the build to have in place of that one, which may be the same.
"""

import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PCI = Path("/sys/bus/pci/devices")
VENDOR = "0x10de"  # NVIDIA's
DISPLAY = "0x03"  # the PCI class of graphics cards, and of those that only compute


class Card(NamedTuple):
    name: str
    driver: int
    capability: float | None  # some drivers and virtual cards do not say


class Build(NamedTuple):
    driver: int  # the oldest that runs it
    lowest: float  # of the compute capabilities that it has kernels for
    highest: float

    def has_kernels_for(self, card: Card) -> bool:
        return card.capability is None or self.lowest <= card.capability <= self.highest

    def fits(self, card: Card) -> bool:
        return card.driver >= self.driver and self.has_kernels_for(card)


BUILDS = {"cu132": Build(580, 7.5, 99), "cu126": Build(525, 5.0, 9.0)}  # PyPI has the first


def on_the_bus() -> bool:
    """Whether a card is plugged in, which shows even with no driver."""
    for vendor in PCI.glob("*/vendor"):
        kind = vendor.with_name("class").read_text()
        if vendor.read_text().strip() == VENDOR and kind.startswith(DISPLAY):
            return True
    return False


def ask(fields: str) -> list[str]:
    """nvidia-smi's line for each card. If it fails, an OSError has its words."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        raise OSError("it does not answer") from None
    if answer.returncode:
        words = (answer.stdout + answer.stderr).strip()
        raise OSError(re.split(r"\n|\. ", words)[0])
    return answer.stdout.splitlines()


def cards() -> list[Card]:
    """Every card, whether or not torch can use it. An OSError says why they cannot be listed."""
    if not shutil.which("nvidia-smi"):
        if on_the_bus():
            raise OSError("it is not installed")
        return []
    named = [
        match for line in ask("name,driver_version") if (match := re.match(r"(.*), (\d+)", line))
    ]
    levels = dict[int, float]()
    with suppress(OSError):  # driver 470 has no such field
        for index, line in enumerate(ask("compute_cap")):
            with suppress(ValueError):  # "[N/A]"
                levels[index] = float(line)
    return [Card(match[1], int(match[2]), levels.get(index)) for index, match in enumerate(named)]


def build_for(found: list[Card], installed: str) -> str:
    """The build that fits the most cards. A tie keeps the installed one."""

    def merit(name: str) -> tuple[int, bool]:
        return sum(map(BUILDS[name].fits, found)), name == installed

    return max(BUILDS, key=merit)


if __name__ == "__main__":
    try:
        print(build_for(cards(), sys.argv[1]))
    except OSError:  # stage 01 will say what is wrong
        print(sys.argv[1])
