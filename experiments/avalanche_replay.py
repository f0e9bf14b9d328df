"""Avalanche's Replay on a working directory's tasks, with our network: the peer in speed.py."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from PIL import Image
from torch import Tensor
from torchvision import transforms

import common
import workdir


class TaskImages(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """As Avalanche's own benchmarks do it: a PIL image at a time through torchvision."""

    def __init__(self, folder: Path) -> None:
        self.images = np.load(folder / "images.npy")
        self.targets = np.load(folder / "labels.npy").tolist()
        self.augment = transforms.Compose(
            [
                transforms.RandomHorizontalFlip(),
                transforms.RandomAffine(180, translate=(0.06, 0.06), scale=(0.92, 1.08)),
                transforms.ColorJitter(brightness=0.1, contrast=0.1, saturation=0.1),
                transforms.ToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.augment(Image.fromarray(self.images[index].squeeze())), self.targets[index]


def train(work: Path, epochs: int, workers: int) -> float:
    """Train through all the tasks. Returns the images that passed the network a second."""
    info = workdir.read_run(work)
    settings, device = info["settings"], workdir.pick_device(info["device"])
    tasks = [TaskImages(work / f"task{task + 1}") for task in range(len(info["tasks"]))]
    benchmark = benchmark_from_datasets(train=[as_classification_dataset(task) for task in tasks])
    model = common.ResNet18(len(info["class_names"]), tasks[0].images.shape[3], settings["slim"])
    sizes: list[int] = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    strategy = Replay(
        model=model.to(device),
        optimizer=torch.optim.AdamW(model.parameters(), settings["lr"], fused=True),
        criterion=torch.nn.CrossEntropyLoss(),
        mem_size=settings["memory"],
        train_mb_size=settings["batch_size"],
        train_epochs=epochs,
        device=device,
        evaluator=EvaluationPlugin(loggers=[]),
    )
    start = time.perf_counter()
    for experience in benchmark.train_stream:
        strategy.train(experience, num_workers=workers, persistent_workers=workers > 0)
    return sum(sizes) / (time.perf_counter() - start)


if __name__ == "__main__":
    print(train(Path(sys.argv[1]), epochs=int(sys.argv[2]), workers=int(sys.argv[3])))
