"""Stage 02: an auxiliary expert picks each task's clean samples (paper 3.2.1).

Reads   a task's images.npy, labels.npy and paths.json
Writes  clean.npy       the clean subset, as a mask
        confidence.npy  how far the expert believes each label, from 0 to 1
        history.npy     its probability of each label in each epoch and round (Eq. 5's terms)
        expert.pt       the expert, which casts stage 03's votes
        filter.json     the estimated noise rate, the fitted mixtures and any unlearnt classes
        suspects.csv    the labels for a person to review, worst first

The functions number a task's classes from 0. An "outsider" is an image whose true class is not
in the task: under the paper's noise, most wrong labels are on outsiders.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import methods
from common import Recipe, of_label
from folders import review
from support import workdir

THRESHOLDS = [0.75, 0.5, 0.1, 0]  # on P(clean), one a round
FOLDS = 2  # of the cross-validation that estimates the noise rate
OTHERS = 8  # classes outside the task, unless the caller knows: a pair out of ten
EVIDENCE = 4  # standard errors by which the expert must beat chance to judge a class
CAUTION = 1.5  # standard errors from the flips that were seen to the most that there can be

NewExpert = Callable[[int], Any]  # gives a fresh network with this many outputs
Mixture = dict[str, list[float]]  # weights, means and stds: the noisy component, then the clean


@dataclass
class Selection:
    expert: Any
    clean: Tensor  # bool (N,)
    confidence: Tensor  # (N,)
    history: Tensor  # (epochs and rounds, N)
    mixtures: list[Mixture] = field(default_factory=list)  # one a class
    unlearnt: list[int] = field(default_factory=list)  # classes kept whole, for want of evidence


# ---- Step 1: the expert, and its history ----


def train_expert(
    expert: Any, images: Tensor, labels: Tensor, pool: Tensor, recipe: Recipe
) -> list[Tensor]:
    """Train on the rows in pool. Gives each epoch's probability of their labels, step by step."""
    steps, history = recipe.epoch_steps(len(pool)), []
    trainer = recipe.trainer(expert, recipe.lr, recipe.epochs * steps, "expert", steady=True)
    for _ in range(recipe.epochs):
        total, visits = torch.zeros(2, len(labels), device=labels.device)
        for batch in common.batches(pool, recipe.batch_size, steps):
            # Colours stay as they are: they help to tell outsiders.
            x = common.to_float(images[batch])
            logits = expert(common.spatial(x, recipe.any_orientation, recipe.mirror))
            trainer.step(F.cross_entropy(logits, labels[batch]))
            p = of_label(logits.detach().float().softmax(1), labels[batch])
            total.index_add_(0, batch, p)
            visits.index_add_(0, batch, torch.ones_like(p))
        history.append(total / visits)
    common.refresh_batch_norm(expert, images)
    return history


# ---- Steps 2 and 3: the mixture, and its threshold ----


def fit_bgmm(confidence: Tensor, clean_share: float) -> tuple[Tensor, Mixture]:
    """Fit two Gaussians to one class's confidences. Gives the log odds that each sample is clean.

    The weights are held at the expected shares. Left free, they lump outsiders with the clean.
    """
    x = confidence.double()
    if clean_share >= 1 or x.max() - x.min() < 1e-6:
        return torch.full_like(x, math.inf), {}
    weights = x.new_tensor([[1 - clean_share], [clean_share]])
    clean = (x >= x.quantile(1 - clean_share)).double().clamp(1e-6, 1 - 1e-6)
    for _ in range(30):  # expectation-maximisation
        shares = F.normalize(torch.stack([1 - clean, clean]), p=1, eps=1e-300)
        means = (shares * x).sum(1, keepdim=True)
        stds = ((shares * (x - means) ** 2).sum(1, keepdim=True) + 1e-4).sqrt()
        gaussians = torch.distributions.Normal(means, stds)
        clean = (weights.log() + gaussians.log_prob(x)).softmax(0)[1]
    # Far out, the wider Gaussian wins on both sides. But more confidence is never less clean.
    inside = x.clamp(means.min(), means.max())
    noisy, clean = (weights.log() + gaussians.log_prob(inside))[means[:, 0].argsort()]
    mixture = {"weights": weights, "means": means, "stds": stds}
    return clean - noisy + x - inside, {key: own[:, 0].tolist() for key, own in mixture.items()}


def surest_of_each_class(confidence: Tensor, labels: Tensor) -> Tensor:
    """The rows that are always kept: the later stages need a sample of every class."""
    return (F.one_hot(labels) * (1 + confidence[:, None])).argmax(0)


def select(
    confidence: Tensor, labels: Tensor, expected: list[int], threshold: float
) -> tuple[Tensor, list[Mixture]]:
    """The samples whose P(clean) passes the threshold, or the higher one that admits enough."""
    log_odds, mixtures = torch.empty_like(confidence, dtype=torch.float64), []
    for k, count in enumerate(expected):
        own = labels == k
        log_odds[own], mixture = fit_bgmm(confidence[own], count / int(own.sum()))
        mixtures.append(mixture)
    enough = log_odds.topk(sum(expected)).values[-1]
    selected = log_odds >= enough.maximum(enough.new_tensor(threshold).logit())
    selected[surest_of_each_class(confidence, labels)] = True
    return selected, mixtures


# ---- Step 4: how many labels are clean, and the loop that stops there ----


def cross_validate(
    images: Tensor, labels: Tensor, learn: Callable[[Tensor], Any], turns: int, folds: int = FOLDS
) -> Tensor:
    """Each image's class probabilities, from an expert that learnt only from other rows."""
    classes = int(labels.max()) + 1
    fold = torch.randperm(len(labels), device=labels.device) % folds
    held_out = torch.empty(len(labels), classes, device=labels.device)
    for k in range(folds):
        expert = learn((fold != k).nonzero()[:, 0])
        held_out[fold == k] = common.probabilities(expert, images[fold == k], turns)[:, :classes]
    return held_out


def flip_rate(probabilities: Tensor, labels: Tensor, z: float = 3) -> tuple[float, float]:
    """The share of the task's own images that carry another of its labels, and the most it can be.

    Hard images and outsiders are rare among the surest predictions, and flipped labels are not.
    So take as many of the surest as make the bound, z standard errors up, lowest.
    """
    sureness, predicted = probabilities.max(1)
    misses = (predicted != labels)[sureness.argsort(descending=True, stable=True)].cumsum(0)
    taken = torch.arange(1, len(labels) + 1, device=labels.device)
    bound, best = ((misses + z**2 / 2 + z * (misses + z**2 / 4).sqrt()) / taken).min(0)
    chance = 1 - 1 / probabilities.shape[1]
    return min(float(misses[best] / taken[best]), 0.9 * chance), min(float(bound), chance)


def noise_rate(flips: float, classes: int, others: int) -> float:
    """The share of wrong labels, if the other classes' images stray in as often as these flip."""
    wrong = flips / (classes - 1) * (classes + others - 1)
    return wrong / (wrong + 1 - flips)


def tally(held_out: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each class, how many images the expert calls so, and how many of them have that label."""
    called = F.one_hot(held_out.argmax(1), held_out.shape[1])
    return called.sum(0), (called * F.one_hot(labels)).sum(0)


def unlearnt(held_out: Tensor, labels: Tensor) -> list[int]:
    """The classes on which the expert and the labels agree no more than chance allows."""
    called, agreed = tally(held_out, labels)
    chance = (labels.bincount() / len(labels)).clamp(min=1 / len(called))
    spread = (called * chance * (1 - chance)).sqrt()
    return (agreed <= called * chance + EVIDENCE * spread).nonzero()[:, 0].tolist()


def expected_clean_counts(held_out: Tensor, labels: Tensor, others: int = OTHERS) -> list[int]:
    """The number of clean labels in each class. Without evidence to the contrary, all are.

    Of the images predicted as k, outsiders carry every label equally often. So the lead of label
    k over the other labels is due to class k alone: its clean labels, less its flipped ones.
    """
    classes, sizes, whole = held_out.shape[1], labels.bincount(), unlearnt(held_out, labels)
    called, agreed = tally(held_out, labels)
    lead = agreed - (called - agreed) / (classes - 1)
    flips, _ = flip_rate(held_out, labels)
    counts = (lead / (1 - flips / (classes - 1) / (1 - flips))).minimum(sizes)
    counts[whole] = sizes[whole].float()

    # Hard images shorten the lead too. If noise cannot explain half of it, go by the flips alone.
    flips, most = flip_rate(held_out, labels, CAUTION)
    if noise_rate(most, classes, others) < (1 - counts.sum() / len(labels)) / 2:
        counts = counts.maximum(sizes * (1 - noise_rate(flips, classes, others)))
    return counts.round().long().tolist()


def dscnl_filter(
    images: Tensor,
    labels: Tensor,
    new_expert: NewExpert,
    recipe: Recipe,
    keep_all: bool = False,
    others: int = OTHERS,
) -> Selection:
    """Section 3.2.1. With keep_all, the warm-up alone: stage 03 still needs an expert."""
    images = common.as_images(images)
    classes, labels = common.as_labels(labels, images).unique(return_inverse=True)
    if len(classes) < 2 and not keep_all:
        raise ValueError("the filter tells classes apart, so it needs labels of two or more")
    expert, clean = new_expert(len(classes)).to(images.device), torch.ones_like(labels).bool()
    history = train_expert(expert, images, labels, clean.nonzero()[:, 0], recipe)
    if keep_all:
        return Selection(expert, clean, torch.stack(history).mean(0), torch.stack(history))

    def learn(pool: Tensor) -> Any:
        judge = new_expert(len(classes)).to(images.device)
        train_expert(judge, images, labels, pool, recipe)
        return judge

    held_out = cross_validate(images, labels, learn, recipe.turns)
    expected = expected_clean_counts(held_out, labels, others)
    for threshold in THRESHOLDS:
        confidence = torch.stack(history).mean(0)  # Eq. 5, as an average
        clean, mixtures = select(confidence, labels, expected, threshold)
        if clean.sum() >= sum(expected):
            break
        train_expert(expert, images, labels, clean.nonzero()[:, 0], replace(recipe, epochs=1))
        history.append(of_label(common.probabilities(expert, images), labels))

    whole = unlearnt(held_out, labels)
    return Selection(expert, clean, confidence, torch.stack(history), mixtures, whole)


def clean_mask(probabilities: Tensor, labels: Tensor, others: int = OTHERS) -> Tensor:
    """For a training loop of your own: the last selection, from its (epochs, N, classes)."""
    p = torch.as_tensor(probabilities).detach().float()
    p = p.reshape(-1, *p.shape[-2:]).mean(0)
    if not (p.min() >= 0 and (p.sum(1) - 1).abs().max() < 0.02):
        raise ValueError("each row of probabilities must sum to 1: give the softmax of the logits")
    columns, labels = common.as_columns(labels, p).unique(return_inverse=True)
    if len(columns) < 2:
        raise ValueError("the filter tells classes apart, so it needs labels of two or more")
    p = F.normalize(p[:, columns], p=1, eps=1e-30)  # a shared head has other classes too
    return select(of_label(p, labels), labels, expected_clean_counts(p, labels, others), 0)[0]


def filter_task(run: workdir.Run, task: int) -> None:
    images, labels = run.images(task), run.positions(task)
    find_clean = methods.filter_in_place_of(dscnl_filter, run, task)
    recipe = run.recipe(task, "expert_")
    found = find_clean(images, labels, run.experts(task), recipe, others=run.others(task))

    kept = int(found.clean.sum())
    noise = 1 - kept / len(labels) if run.settings["filter"] else None
    fitted = {"estimated_noise": noise, "mixtures": found.mixtures, "unlearnt": found.unlearnt}
    run.save(task, "clean.npy", found.clean)
    run.save(task, "confidence.npy", found.confidence)
    run.save(task, "history.npy", found.history)
    run.save(task, "expert.pt", found.expert.checkpoint(run.classes(task)))
    run.save(task, "filter.json", fitted)
    run.save(task, "suspects.csv", review.suspects(run, task, found.confidence, found.clean))
    for k in found.unlearnt:
        name = run.info["class_names"][run.classes(task)[k]]
        print(f"task {task}: the expert did not learn {name!r}, so all its labels are kept")
    print(f"task {task}: kept {kept} of {len(labels)} images ({kept / len(labels):.1%})")


def main(run: workdir.Run) -> None:
    sieve = methods.in_place_of(filter_task, 2, run)
    for task in run.todo(2):
        torch.manual_seed(run.seed(2, task))
        sieve(run, task)


if __name__ == "__main__":
    from collection.start import start

    start(2, __doc__, main)
