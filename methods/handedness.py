"""Whether images may be mirrored in training: only if no class can be told from its mirror images.

That holds for most photographs and many scans, but not for digits, letters or a chest's X-ray.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common

FEWEST = 100  # images of a class: fewer cannot show that it has no handedness
MOST = 400
EVIDENCE = 3.5  # standard errors
SIDE = 32  # pixels


def describe(network: common.ResNet18, x: Tensor) -> Tensor:
    """Where the image is bright, and which textures and shapes it has anywhere."""
    return torch.cat([F.adaptive_avg_pool2d(x.mean(1), 4).flatten(1), network.features(x)], dim=1)


def is_handed(changes: Tensor) -> bool:
    """From what mirroring does to each image's features. With no handedness, that averages 0."""
    changes = F.normalize(changes, dim=0)
    fitted = changes[::2]
    held_out = changes[1::2]
    ridge = 0.1 * torch.eye(changes.shape[1])
    scores = held_out @ torch.linalg.solve(fitted.T @ fitted + ridge, fitted.sum(0))
    return bool(scores.sum() > EVIDENCE * scores.norm())


@torch.no_grad()
def may_mirror(images: np.ndarray, labels: np.ndarray) -> bool:
    """images are uint8 (N, H, W, C). An untrained network describes them well enough."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = common.ResNet18(1, images.shape[3], levels=4)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(1)  # the slim network starts with its blocks switched off
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        if len(rows) < FEWEST:
            return False
        rows = rows[:: math.ceil(len(rows) / MOST)]
        x = F.adaptive_avg_pool2d(common.to_float(torch.from_numpy(images[rows])), SIDE)
        seen, mirrored = describe(network, torch.cat([x, x.flip(3)])).chunk(2)
        if is_handed(seen - mirrored):
            return False
    return True
