"""The scale of "deep" images, which have more than 8 bits, or signed or float values.

A run takes one from its first deep training images, and keeps it as "white" in run.json.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

White = float | list[float]  # the value shown as white; [black, white] where black is below 0
Limits = tuple[float, float]


def limits_of(values: np.ndarray) -> Limits:
    """The lowest and highest values, less the thousandth of each end that may be hot pixels."""
    flat = values.reshape(-1)
    flat = flat[:: 2 * (flat.size // 2**21) + 1]
    flat = np.sort(flat[np.isfinite(flat)])
    spare = min(values.shape[-1] + flat.size // 1000, (flat.size - 1) // 2)
    return (float(flat[spare]), float(flat[-1 - spare])) if flat.size else (0, 0)


def fit_white(limits: Sequence[Limits], whole: bool) -> White:
    """One scale for all these images, so that a dark one stays dark: their depth, if it shows."""
    low = min(low for low, _ in limits)
    high = max(high for _, high in limits)
    if low < -0.01 * high:
        return [low, max(high, low + 1e-9)]
    if whole:  # a 16-bit file often holds a camera's 10, 12 or 14 bits
        return next((1 << bits) - 1 for bits in range(8, 66, 2) if high < 2**bits)
    return next((white for white in (1, 255) if white / 4 < high < 1.01 * white), high or 1)


def ends(white: White) -> Limits:
    return (white[0], white[1]) if isinstance(white, list) else (0, white)


def to_bytes(values: np.ndarray, white: White) -> np.ndarray:
    low, high = ends(white)
    scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.asarray(np.nan_to_num(scaled).round().clip(0, 255), np.uint8)


def note_misfits(limits: dict[Any, Limits], white: White) -> None:
    low, high = ends(white)
    room = 0.05 * (high - low)
    scale = f"the run's scale of {low:g} to {high:g}"
    if beyond := [name for name, (a, b) in limits.items() if a < low - room or b > high + room]:
        print(
            f"note: {len(beyond)} image(s) go beyond {scale} and are clipped, such as {beyond[0]}"
        )
    elif max(b for _, b in limits.values()) < low + 2 * room:
        print(f"note: all the images of over 8 bits are nearly black on {scale}")
