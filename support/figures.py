"""Stage 05's figures. Each function takes tensors and returns a matplotlib Figure."""

import math
import warnings
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from support import storage

WIDE_FONTS = ("CJK", "Han Sans", "WenQuanYi", "PingFang", "Hiragino", "Droid Sans Fallback")
FONTS = ["DejaVu Sans", *sorted(n for n in get_font_names() if any(w in n for w in WIDE_FONTS))]
# A $ in a name is text.
matplotlib.rcParams.update({"text.parse_math": False, "font.size": 9, "font.family": FONTS})

CLEAN, NOISY = "#2a78b5", "#d9482b"
MAX_CLASSES = 24  # drawn in a figure that gives each class a panel, a row or a name
SHEET_COLUMNS = 20

Row = tuple[str, Tensor, Tensor | None]  # of a sheet: a name, images, and which labels are correct


class Panel(NamedTuple):
    """One class in Figure 3."""

    name: str
    confidence: Tensor
    correct: Tensor | None
    kept: Tensor
    mixture: dict[str, list[float]] | None


def short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}"


def caption(label: int, name: str) -> str:
    """With the class's id, since a name may be cut short, or be in a script that has no font."""
    return name if name == str(label) else f"{label}: {short(name)}"


def save(figure: Figure, path: Path) -> None:
    with storage.atomic(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the class's id still tells it apart
        figure.savefig(file, format="png", dpi=110, pil_kwargs={"compress_level": 3})


def confidence(panels: list[Panel]) -> Figure:
    """Figure 3: the confidence of clean and noisy samples, the fitted mixture, and the cut."""
    panels = panels[:MAX_CLASSES]
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((max(7, 3 * columns), 2.2 * rows + 0.7), layout="tight")
    bins, x = np.linspace(0, 1, 41), np.linspace(0, 1, 200)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1, xlim=(0, 1), title=panel.name)
        good, names = panel.correct, ["clean", "noisy"]
        if good is None:
            good, names = panel.kept, ["kept", "rejected"]
        for name, colour, own in zip(names, [CLEAN, NOISY], [good, ~good], strict=True):
            counts, _ = np.histogram(panel.confidence[own].numpy(), bins)
            axes.stairs(counts, bins, fill=True, color=colour, alpha=0.6, label=name)
        if panel.mixture:
            parts = zip(*(panel.mixture[key] for key in ["weights", "means", "stds"]), strict=True)
            for k, (weight, mean, std) in enumerate(parts):
                density = np.exp(-0.5 * ((x - mean) / std) ** 2) / (std * math.sqrt(2 * math.pi))
                counts = len(panel.kept) * weight * density * bins[1]
                axes.plot(x, counts, "k", linewidth=1, label=None if k else "mixture")
        if panel.kept.any():
            lowest = float(panel.confidence[panel.kept].min())
            axes.axvline(lowest, color="k", linestyle=":", label="lowest kept")
    figure.axes[0].legend(frameon=False, fontsize=8)
    figure.supxlabel("the expert's confidence in the given label")
    figure.supylabel("images")
    return figure


def accuracy(matrix: list[list[float | None]], averages: list[float | None], split: str) -> Figure:
    """Figure 4: the average accuracy after each task, and each task's own."""
    figure = Figure((6, 4), layout="tight")
    axes = figure.add_subplot(xlabel="after task", ylabel=f"{split} accuracy (%)")
    after = range(1, len(matrix) + 1)
    for task in range(min(len(matrix), 10)):
        own = np.array([row[task] for row in matrix[task:]], dtype=float)
        axes.plot(after[task:], own, ".--", linewidth=1, label=f"task {task + 1}")
    axes.plot(after, np.array(averages, dtype=float), "ko-", linewidth=2, label="average")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure


def confusion(shares: np.ndarray, names: list[str], split: str) -> Figure:
    classes = len(names)
    figure = Figure((7, 6.5), layout="tight")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    axes.set_title(f"% of each class's {split} images")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    if classes <= MAX_CLASSES:
        axes.set_xticks(range(classes), names, rotation=40, ha="right")
        axes.set_yticks(range(classes), names)
        for row, column in np.argwhere(shares >= 0.5).tolist():
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, f"{shares[row, column]:.0f}", ha="center", va="center", c=colour)
    return figure


def sheet(classes: list[Row], title: str) -> Figure:
    """A row of images for each class, evenly spaced over those given."""
    classes = classes[:MAX_CLASSES]
    _, size, _, channels = classes[0][1].shape
    cell = size + max(1, size // 14)
    pixels = np.full((len(classes) * cell, SHEET_COLUMNS * cell, channels), 255, np.uint8)
    figure = Figure((12, 0.52 * len(classes) + 0.7), layout="tight")
    axes = figure.add_subplot(xticks=[], frame_on=False)
    known = any(correct is not None for _, _, correct in classes)
    axes.set_title(f"{title}. Red frames: wrong labels" if known else title)
    for row, (_, images, correct) in enumerate(classes):
        shown = np.linspace(0, len(images) - 1, min(SHEET_COLUMNS, len(images))).round().astype(int)
        for column, index in enumerate(shown):
            top, left = row * cell, column * cell
            pixels[top : top + size, left : left + size] = images[index].numpy()
            if correct is not None and not correct[index]:
                corner = (left - 0.5, top - 0.5)
                axes.add_patch(Rectangle(corner, size, size, fill=False, color=NOISY, linewidth=2))
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
    axes.set_yticks(np.arange(len(classes)) * cell + size / 2, [c[0] for c in classes])
    return figure
