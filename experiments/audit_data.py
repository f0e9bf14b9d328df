"""What experiments.audit checks: a dataset's features, wrong labels for it, and copies of it."""

import argparse
import io
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from folders import arrays, datasets, intake
from methods import METHODS, backbones, ridge
from support import devices, storage
from support.errors import Refusal

noise = import_module("01_make_noisy")

LOOK_ALIKE = 0.2  # of the images get the label of the other class that they most look like
CROP = 0.9  # of the side


class Features:
    """Those of a dataset's splits. They are kept in --cache, by the data and the network's code."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.args = name, args
        where = argparse.Namespace(dataset=name, data_dir=args.data_dir, work=None)
        self.data = datasets.load(where, args.size)

    def cached(self, name: str, read: Callable[[], Any]) -> Tensor:
        size = self.args.size
        code = storage.md5(Path(backbones.__file__))[:8]
        path = self.args.cache / f"{self.data.md5}-{size}-{code}-{name}.npy"
        if not path.exists():
            images = read()
            network = backbones.describe(str(METHODS["frozen"].pretrained), size)
            extract = backbones.Extractor(network, size, images.shape[3], devices.pick(None))
            features = extract(images.shape[0], lambda rows: intake.resize(images[rows], size))
            storage.save(path, features)
        return torch.as_tensor(storage.load(path))

    def split(self, split: str) -> tuple[Tensor, Tensor]:
        if split not in self.data.labels:
            raise Refusal(f"{self.name} has no {split} split: give a dataset that has one")
        features = self.cached(split, lambda: self.data.images(split))
        return features, torch.from_numpy(self.data.labels[split])

    def copies(self, rows: Tensor, kind: str) -> Tensor:
        """Those of a JPEG of each of these training images, or of "crop 1" or "crop 2" of it."""
        rng = np.random.default_rng(list(kind.encode()))

        def altered(pixels: np.ndarray) -> np.ndarray:
            image = Image.fromarray(pixels).convert("RGB")
            if kind == "jpeg":
                image.save(file := io.BytesIO(), "JPEG", quality=75)
                return np.asarray(Image.open(file))
            side = CROP * image.width
            left, top = rng.uniform(0, image.width - side, 2)
            return np.asarray(image.resize(image.size, box=(left, top, left + side, top + side)))

        def read() -> np.ndarray:
            return np.stack([altered(own) for own in self.data.images("train")[rows.numpy()]])

        return self.cached(f"{kind}-{len(rows)}", read)


def labels_named(name: str, features: Tensor, true: Tensor, seed: int) -> Tensor:
    rng = np.random.default_rng(seed)
    targets = F.one_hot(true).float()
    if name == "look-alike":
        nothing = ridge.no_sums(features.shape[1], targets.shape[1])
        scores, _ = ridge.Ridge(features, nothing, true.new_empty(len(true), 0)).fit(targets)
        wrong = torch.from_numpy(rng.random(len(true)) < LOOK_ALIKE)
        return torch.where(wrong, (scores - 9 * targets).argmax(1), true)
    if name.endswith(".npz"):
        return torch.from_numpy(arrays.load_npz(Path(name), None).labels["train"])
    transition = noise.transition_matrix(targets.shape[1], 0 if name == "clean" else float(name))
    return torch.from_numpy(noise.corrupt(true.numpy(), transition, rng))
