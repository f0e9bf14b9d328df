"""Write an .npz of PathMNIST's shape, to measure time and memory. Its images are not tissue.

python -m experiments.generate big.npz --images 89996 --size 128
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

CLASSES = 9
SHARES = {"train": 1, "val": 10_004 / 89_996, "test": 7_180 / 89_996}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=89_996, help="in the training split")
    parser.add_argument("--size", type=int, default=128)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    colours = rng.integers(128, size=(CLASSES, 1, 1, 3), dtype=np.uint8)
    arrays: dict[str, Any] = {}
    for split, share in SHARES.items():
        labels = rng.integers(CLASSES, size=round(share * args.images))
        images = rng.integers(128, size=(len(labels), args.size, args.size, 3), dtype=np.uint8)
        images += colours[labels]
        arrays |= {f"{split}_images": images, f"{split}_labels": labels[:, None]}
    with args.out.open("xb") as file:
        np.savez(file, **arrays)


if __name__ == "__main__":
    main()
