"""Avalanche's Replay or DER on a working directory's tasks, with our network.

    python -m experiments.avalanche_replay runs/blood-0.3-er --check

It is the peer in speed.py, and trains with AdamW. With --check it takes the run's method (er or
der) and its optimiser, so that its test FAA compares with the run's own.
"""

import argparse
import math
import multiprocessing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.training import DER, Replay
from avalanche.training.plugins import EvaluationPlugin
from PIL import Image
from torch import Tensor
from torchvision import transforms

import common
from collection.start import look_at
from methods.baselines import DER_ALPHA
from support import devices, workdir


class TaskImages(torch.utils.data.Dataset[tuple[Tensor, int, int]]):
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

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        image = self.augment(Image.fromarray(self.images[index].squeeze()))
        return image, self.targets[index], 0  # DER expects a task label


def use_trainer(strategy: Any, recipe: common.Recipe, samples: int, steady: bool) -> None:
    """A fresh optimiser and schedule for each task."""
    steps = recipe.epochs * math.ceil(samples / recipe.batch_size)
    trainer = recipe.trainer(strategy.model, recipe.lr, steps, "model", steady)
    strategy.backward = lambda: None
    strategy.optimizer_step = lambda: trainer.step(strategy.loss)


def print_faa(run: workdir.Run, model: common.ResNet18, split: str) -> None:
    accuracies = []
    for task in run.tasks:
        images = run.images(task, name=f"{split}_images.npy")
        predicted = common.predict(model, images).argmax(1).cpu()
        hits = predicted == run.load(task, f"{split}_labels.npy")
        accuracies.append(common.percent(hits))
    print("accuracy by task:", *(f"{value:.1f}" for value in accuracies))
    print(f"FAA: {common.mean(accuracies):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--epochs", type=int, help="(the run's)")
    parser.add_argument("--lr", type=float, help="(the run's)")
    parser.add_argument("--schedule", choices=["falling", "steady"], default="falling")
    parser.add_argument("--split", choices=["test", "val"], default="test")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    devices.tune_process()  # as our stages do
    multiprocessing.set_start_method("fork")  # or each task's workers would import torch anew
    run = look_at(args.work)
    torch.manual_seed(run.settings["seed"])
    recipe = run.recipe(1)
    recipe = replace(recipe, epochs=args.epochs or recipe.epochs, lr=args.lr or recipe.lr)
    if not args.check:
        recipe = replace(recipe, trainer=common.Trainer)
    model = run.network(len(run.info["class_names"]))

    tasks = [TaskImages(run.path(task, "")) for task in run.tasks]
    benchmark = benchmark_from_datasets(train=[as_classification_dataset(task) for task in tasks])
    der = args.check and run.settings["method"] == "der"
    strategy = (partial(DER, alpha=DER_ALPHA, beta=0) if der else Replay)(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),  # never stepped: see use_trainer
        criterion=torch.nn.CrossEntropyLoss(),
        mem_size=run.settings["memory"],
        train_mb_size=recipe.batch_size,
        train_epochs=recipe.epochs,
        device=run.device,
        evaluator=EvaluationPlugin(loggers=[]),
    )
    for task, experience in zip(tasks, benchmark.train_stream, strict=True):
        use_trainer(strategy, recipe, len(task), args.schedule == "steady")
        strategy.train(experience, num_workers=args.workers, persistent_workers=args.workers > 0)
    print_faa(run, model, args.split)


if __name__ == "__main__":
    main()
