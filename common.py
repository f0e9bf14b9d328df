"""What the stages share: the loaders, the ResNet18, augmentation, a training step, prediction.

Images travel as uint8 (N, H, W, C) on the training device. Only a batch at a time becomes
float (B, C, H, W) in [0, 1]. Nothing here knows about runs or options, so this file can be
copied into another project as it is. Only a model of --method frozen needs more than this file.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

WEIGHT_DECAY = 0.05
MIN_EPOCH = 768  # a task of 250 images needs steps, so its "epoch" is several passes
RAREST = 0.2  # no class weighs less in a prediction than this share of the commonest
CHECK_EVERY = 100  # steps between looks at the loss: each look waits for the GPU

Transform = Callable[[Tensor], Tensor]
Percent = float | None  # None where there is nothing to count


# ---- The loaders. Each gives the splits train, val and test ----


class Split(NamedTuple):
    labels: np.ndarray  # int64 (N,)
    images: Callable[[], np.ndarray]  # uint8 (N, H, W, C). Read on request: it can be gigabytes


def load_medmnist(path: Path) -> dict[str, Split]:
    """From one of MedMNIST's own files, such as bloodmnist_128.npz."""

    def read(key: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as file:
            return np.asarray(file[key])

    def read_images(split: str) -> np.ndarray:
        images = read(f"{split}_images")
        return images if images.ndim == 4 else images[..., None]

    splits = {}
    for split in "train", "val", "test":
        labels = read(f"{split}_labels").reshape(-1).astype(np.int64)
        splits[split] = Split(labels, partial(read_images, split))
    return splits


def load_digits() -> dict[str, Split]:
    """scikit-learn's 1,797 digits of 8 px, split 7:1:2 as in MedMNIST, and alike for every seed."""
    from sklearn import datasets  # slow to import

    digits = datasets.load_digits()
    images = (digits.images[..., None] * 255 / 16).round().astype(np.uint8)
    order = np.random.default_rng(0).permutation(len(images))
    parts = np.split(order, [int(0.7 * len(order)), int(0.8 * len(order))])

    splits = {}
    for split, rows in zip(["train", "val", "test"], parts, strict=True):
        splits[split] = Split(digits.target[rows].astype(np.int64), images[rows].copy)
    return splits


# ---- Images and labels ----


def as_images(images: Any) -> Tensor:
    """uint8 (N, H, W, C), from that or from floats in [0, 1], channels first, or no channels."""
    x = torch.as_tensor(images)
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim == 4 and x.shape[3] > max(x.shape[1], 4):  # the last side is too long for channels
        x = x.permute(0, 2, 3, 1)
    if x.ndim != 4:
        raise ValueError(f"images must be (N, H, W, C) or (N, C, H, W), not {tuple(x.shape)}")
    if x.dtype == torch.uint8:
        return x
    if not (x.is_floating_point() and x.min() >= 0 and x.max() <= 1):
        raise ValueError("images must be uint8, or floats in [0, 1]: normalise inside the network")
    return (255 * x).round_().to(torch.uint8)


def as_labels(labels: Any, like: Tensor) -> Tensor:
    """int64 (N,): one label for each row of `like`, on its device."""
    y = torch.as_tensor(labels).flatten()
    if len(y) != len(like) or y.is_floating_point() or y.min() < 0:
        raise ValueError(f"labels must be {len(like)} integers, 0 or above: one for each image")
    return y.to(like.device, torch.int64)


def as_columns(labels: Any, scores: Tensor) -> Tensor:
    """Each label's column in scores (N, classes): itself, or its rank, as 2, 3 in two columns."""
    y = as_labels(labels, scores)
    columns = scores.shape[1]
    if y.max() < columns:
        return y
    classes, ranks = y.unique(return_inverse=True)
    if len(classes) != columns:
        raise ValueError(f"the labels {classes.tolist()} do not fit {columns} outputs")
    return torch.as_tensor(ranks)


def positions(labels: Tensor, classes: list[int]) -> Tensor:
    """Turn the dataset's class ids into positions in classes, as a head numbers them."""
    lookup = labels.new_full((max(classes) + 1,), -1)
    lookup[classes] = torch.arange(len(classes), device=labels.device)
    return lookup[labels]


def of_label(scores: Tensor, labels: Tensor) -> Tensor:
    """From scores (N, classes), each row's score for its own label."""
    return scores.gather(1, labels[:, None])[:, 0]


def rows_of(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def percent(hits: Tensor) -> Percent:
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def mean(values: Iterable[Percent]) -> Percent:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


# ---- The network ----


def uses_bfloat16(device: torch.device, side: int) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.get_device_capability(device) >= (8, 0))
    # On a CPU, bfloat16's strided gradient is wrong where a tiny image shrinks to one pixel.
    return side > 16 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """ResNet's basic block: two 3x3 convolutions beside a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = conv_bn(inputs, outputs, 3, stride)
        self.second = conv_bn(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else conv_bn(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.second(self.first(x).relu_())
        return residual.add_(self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    """The standard ResNet18, or a slim one for small images: width 16, 3x3 stem, no pooling.

    The head reads the pooled maps of the last `levels` of its four resolutions.
    """

    def __init__(self, outputs: int, channels: int = 3, slim: bool = True, levels: int = 1) -> None:
        super().__init__()
        self.shape = {"channels": channels, "slim": slim, "levels": levels}
        width = 16 if slim else 64
        layers = [conv_bn(channels, width, 3 if slim else 7, 2), nn.ReLU(inplace=True)]
        if not slim:
            layers.append(nn.MaxPool2d(3, 2, padding=1))
        layers += [Block(width, width, 1), Block(width, width, 1)]
        for _ in range(3):
            layers += [Block(width, 2 * width, 2), Block(2 * width, 2 * width, 1)]
            width *= 2
        for block in layers:
            # At a high rate, a block learns sooner if it starts as its shortcut alone.
            if slim and isinstance(block, Block):
                nn.init.zeros_(block.second.get_parameter("1.weight"))
        self.body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.pooled = [self.body[-1 - 2 * level] for level in range(levels)]
        pooled_widths = [width // 2**level for level in range(levels)]
        self.head = nn.Linear(sum(pooled_widths), outputs)

    def checkpoint(self, classes: list[int], **more: Any) -> dict[str, Any]:
        """Tensors and plain values for torch.save. Output i stands for classes[i]."""
        state = {name: value.cpu() for name, value in self.state_dict().items()}
        shape = {"outputs": self.head.out_features, **self.shape}
        plain = {"prior": [1] * len(classes), "turns": 1}  # how classify reads the outputs
        return {"state": state, "shape": shape, "classes": classes} | plain | more

    @staticmethod
    def restore(checkpoint: dict[str, Any]) -> "ResNet18":
        model = ResNet18(**checkpoint["shape"])
        model.load_state_dict(checkpoint["state"])
        return model

    def features(self, x: Tensor) -> Tensor:
        # A fixed scaling: statistics of the dataset would be a look at later tasks.
        x = (4 * x - 2).contiguous(memory_format=torch.channels_last)
        mixed = uses_bfloat16(x.device, side=min(x.shape[2:]))
        features = []
        with torch.autocast(x.device.type, torch.bfloat16, enabled=mixed):
            for layer in self.body:
                x = layer(x)
                if layer in self.pooled:
                    features.append(x.float().mean((2, 3)))
        return torch.cat(features, dim=1)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # float32, whatever the caller uses
            logits: Tensor = self.head(self.features(x))
        return logits


# ---- Augmentation: float (B, C, H, W) in and out, with its own random draw for each image ----


def to_float(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) / 255


def uniform(x: Tensor, reach: float, *shape: int) -> Tensor:
    """Draws from [-reach, reach], of the given shape for each image of x."""
    return x.new_empty(len(x), *shape).uniform_(-reach, reach)


def spatial(x: Tensor, any_orientation: bool, mirror: bool = False) -> Tensor:
    """Rotate, zoom and shift in one resampling. Images with an "up" only tilt, and may mirror."""
    angle = uniform(x, math.pi if any_orientation else math.radians(12))
    zoom = 1 + uniform(x, 0.08)
    flip = uniform(x, 1).sign() if any_orientation or mirror else 1
    cos = zoom * angle.cos()
    sin = zoom * angle.sin()
    shift = uniform(x, 0.12, 2)
    theta = torch.stack([flip * cos, -sin, shift[:, 0], flip * sin, cos, shift[:, 1]], dim=1)
    with torch.autocast(x.device.type, enabled=False):  # 16 bits are too coarse for a grid
        grid = F.affine_grid(theta.view(-1, 2, 3), list(x.shape), align_corners=False)
    # Nearest, because interpolation would blur the training images and not the test images.
    return F.grid_sample(x, grid, "nearest", padding_mode="reflection", align_corners=False)


def colour(x: Tensor, strength: float) -> Tensor:
    """Change the saturation, and the gain of each channel."""
    grey = x.mean(1, keepdim=True)
    x = torch.lerp(grey, x, 1 + uniform(x, strength, 1, 1, 1))
    return x * (1 + uniform(x, strength / 4, x.shape[1], 1, 1))


def intensity(x: Tensor, strength: float) -> Tensor:
    """Change the contrast and the brightness."""
    level = x.mean((1, 2, 3), keepdim=True)
    x = torch.lerp(level, x, 1 + uniform(x, strength, 1, 1, 1))
    return x + uniform(x, strength / 2, 1, 1, 1)


def cut_out(x: Tensor) -> Tensor:
    """Grey out a patch of a quarter of the image's height and width."""

    def band(side: int) -> Tensor:
        places = torch.linspace(-1, 1, side, device=x.device)
        centre = uniform(x, 1, 1)
        return (places - centre).abs() < 0.25

    rows = band(x.shape[2])
    columns = band(x.shape[3])
    return x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0.5)


def augment(images: Tensor, any_orientation: bool, mirror: bool = False) -> Tensor:
    """A training view of a uint8 batch."""
    x = spatial(to_float(images), any_orientation, mirror)
    x = colour(x, 0.1)
    return intensity(x, 0.1)


# ---- Training and prediction ----


def batches(pool: Tensor, batch_size: int, steps: int) -> Tensor:
    """A row of indices from pool for each step, reshuffled at each pass.

    Passes run into one another, so that every step has the same shape and no sample is dropped.
    """
    passes = math.ceil(steps * batch_size / len(pool))
    order = torch.cat([torch.randperm(len(pool), device=pool.device) for _ in range(passes)])
    return pool[order[: steps * batch_size]].view(steps, batch_size)


class Trainer:
    """Fused AdamW for a known number of steps. Unless steady, the rate rises to lr, then falls."""

    def __init__(
        self, model: nn.Module, lr: float, steps: int, name: str, steady: bool = False
    ) -> None:
        self.optimiser = torch.optim.AdamW(
            model.parameters(), lr, weight_decay=WEIGHT_DECAY, fused=True
        )
        self.lr = lr
        self.steps = steps
        self.name = name
        self.steady = steady
        self.done = 0
        self.bar = tqdm(total=steps, desc=name, unit="step", leave=False, disable=None)
        model.train()

    def update(self, lr: float) -> None:
        self.optimiser.param_groups[0]["lr"] = lr
        self.optimiser.step()
        self.optimiser.zero_grad()

    def rate(self) -> float:
        if self.steady:
            return self.lr
        progress = (self.done + 0.5) / self.steps
        rise = progress / 0.1
        fall = (1 - progress) / 0.9
        return self.lr * min(rise, fall)

    def step(self, loss: Tensor) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward()
            self.update(self.rate())
        torch.clear_autocast_cache()  # a caller's autocast would go on using the old weights
        self.done += 1
        self.bar.update()
        if self.done % CHECK_EVERY == 0 or self.done == self.steps:
            if not loss.isfinite():
                raise FloatingPointError(f"the {self.name}'s loss diverged by step {self.done}")
            self.bar.set_postfix(loss=f"{loss.item():.3f}")
        if self.done == self.steps:
            self.bar.close()


@dataclass(frozen=True)
class Recipe:
    """How to train one network."""

    epochs: int
    lr: float = 5e-3
    batch_size: int = 64
    any_orientation: bool = False  # the images have no "up", like cells and unlike digits
    trainer: type[Trainer] = Trainer
    mirror: bool = False  # left and right can change places, as in most photographs

    @property
    def turns(self) -> int:
        """Its fair views: an image as it is, also turned over, or in four quarter turns."""
        if self.any_orientation:
            return 4
        return 2 if self.mirror else 1

    def epoch_steps(self, samples: int) -> int:
        return math.ceil(max(samples, MIN_EPOCH) / self.batch_size)


def refresh_batch_norm(model: nn.Module, images: Tensor) -> None:
    """After a short training, the running statistics still describe earlier weights."""
    rows = batches(torch.arange(len(images), device=images.device), 128, 4)
    torch.optim.swa_utils.update_bn((to_float(images[batch]) for batch in rows), model)


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, view: Transform = lambda x: x) -> Tensor:
    """The model's float32 logits for one view of each image."""
    was_training = model.training
    model.eval()
    parts = as_images(images).split(256)
    logits = torch.cat([model(view(to_float(part))) for part in parts])
    model.train(was_training)
    torch.clear_autocast_cache()  # its weights were cast without gradients
    return logits.float()


def probabilities(model: nn.Module, images: Tensor, turns: int = 1) -> Tensor:
    """Class probabilities, averaged over the views that Recipe.turns counts."""
    views = [partial(torch.rot90, k=turn, dims=(2, 3)) for turn in range(turns)]
    if turns == 2:
        views[1] = partial(torch.flip, dims=(3,))
    return torch.stack([predict(model, images, view).softmax(1) for view in views]).mean(0)


def answer(checkpoint: dict[str, Any], images: Tensor) -> tuple[Tensor, Tensor | None]:
    """A model.pt's class probabilities and, if it can tell, which images are strangers."""
    if "state" not in checkpoint:  # of --method frozen
        from methods import frozen

        return frozen.answer(checkpoint, images)
    model = ResNet18.restore(checkpoint).to(images.device)
    prior = torch.tensor(checkpoint["prior"])
    prior = prior.clamp(min=RAREST * prior.max())
    scores = probabilities(model, images, checkpoint["turns"])[:, : len(prior)].cpu()
    return F.normalize(scores * prior, p=1, eps=1e-30), None


def class_probabilities(checkpoint: dict[str, Any], images: Tensor) -> Tensor:
    """A model.pt's probability of each of its classes, on the CPU. It needs no task id."""
    return answer(checkpoint, images)[0]


def classify(checkpoint: dict[str, Any], images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's class id and its probability, from a model.pt."""
    if not len(images):
        return torch.empty(0, dtype=torch.int64), torch.empty(0)
    confidence, best = class_probabilities(checkpoint, as_images(images)).max(1)
    return torch.tensor(checkpoint["classes"])[best], confidence
