"""Stage 02: an auxiliary expert picks each task's clean samples (paper 3.2.1).

Reads   a task's images.npy and labels.npy
Writes  clean.npy       the clean subset, as a mask
        confidence.npy  how far the expert believes each label, from 0 to 1
        history.npy     its probability of each label in each epoch and round (Eq. 5's terms)
        expert.pt       the expert, which casts stage 03's votes
        filter.json     the estimated noise rate, the fitted mixtures and any unlearnt classes
        suspects.csv    the labels for a person to review, worst first

The expert warms up, under the preset
  paper  for 5 epochs at a rate of 0.0001, with AdamW
  small  for 4 epochs at a rate of 0.003, with Muon

The functions number a task's classes from 0. An "outsider" is an image whose true class is not
in the task: under the paper's noise, most wrong labels are on outsiders. docs/paper.md works
through the estimate of the noise, with numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, of_label

if TYPE_CHECKING:
    from support.workdir import Run

THRESHOLDS = [0.75, 0.5, 0.1, 0]  # on P(clean), one a round
FOLDS = 2  # of the cross-validation that estimates the noise rate
OTHERS = 8  # classes outside the task, unless the caller knows: a pair out of ten
EVIDENCE = 4  # standard errors by which the expert must beat chance to judge a class
CAUTION = 1.5  # standard errors from the flips that were seen to the most that there can be
MANY = 4  # classes in a task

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


def train_epoch(
    expert: Any,
    trainer: common.Trainer,
    images: Tensor,
    labels: Tensor,
    batches: Tensor,
    recipe: Recipe,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
) -> Tensor:
    """Take a step on each batch of rows. Gives each label's probability as it was trained on."""
    total = torch.zeros(len(labels), device=labels.device)
    visits = torch.zeros_like(total)
    for batch in batches:
        # Colours stay as they are: they help to tell outsiders.
        x = common.to_float(images[batch])
        x = common.spatial(x, recipe.any_orientation, recipe.mirror)
        logits = expert(x)
        trainer.step(loss(logits, labels[batch]))

        p = of_label(logits.detach().float().softmax(1), labels[batch])
        total.index_add_(0, batch, p)
        visits.index_add_(0, batch, torch.ones_like(p))
    return total / visits


def train_expert(
    expert: Any, images: Tensor, labels: Tensor, pool: Tensor, recipe: Recipe
) -> list[Tensor]:
    """Train on the rows in pool, at a steady rate. Gives each epoch's term of Eq. 5."""
    steps = recipe.epoch_steps(len(pool))
    trainer = recipe.trainer(expert, recipe.lr, recipe.epochs * steps, "expert", steady=True)
    history = []
    for _ in range(recipe.epochs):
        batches = common.batches(pool, recipe.batch_size, steps)
        history.append(train_epoch(expert, trainer, images, labels, batches, recipe))
    common.refresh_batch_norm(expert, images)
    return history


# ---- Steps 2 and 3: the mixture, and its threshold ----


def fit_bgmm(confidence: Tensor, clean_share: float) -> tuple[Tensor, Mixture]:
    """Fit two Gaussians to one class's confidences. Gives the log odds that each sample is clean.

    The weights are held at the expected shares. Left free, they lump outsiders with the clean.
    """
    x = confidence.double()
    if clean_share >= 1 or x.max() - x.min() < 1e-6:  # there is nothing to tell apart
        return torch.full_like(x, math.inf), {}
    weights = x.new_tensor([[1 - clean_share], [clean_share]])

    # Expectation-maximisation, from the guess that the most confident samples are the clean ones.
    is_high = x >= x.quantile(1 - clean_share)
    p_clean = is_high.double().clamp(1e-6, 1 - 1e-6)
    for _ in range(30):
        shares = F.normalize(torch.stack([1 - p_clean, p_clean]), p=1, eps=1e-300)
        means = (shares * x).sum(1, keepdim=True)
        variances = (shares * (x - means) ** 2).sum(1, keepdim=True) + 1e-4
        gaussians = torch.distributions.Normal(means, variances.sqrt())
        log_joint = weights.log() + gaussians.log_prob(x)
        p_clean = log_joint.softmax(0)[1]

    # Far out, the wider Gaussian wins on both sides. But more confidence is never less clean.
    inside = x.clamp(means.min(), means.max())
    tie_break = x - inside
    log_joint = weights.log() + gaussians.log_prob(inside)
    log_noisy, log_clean = log_joint[means[:, 0].argsort()]
    log_odds = log_clean - log_noisy

    fitted = {"weights": weights, "means": means, "stds": gaussians.stddev}
    mixture = {name: column[:, 0].tolist() for name, column in fitted.items()}
    return log_odds + tie_break, mixture


def surest_of_each_class(confidence: Tensor, labels: Tensor) -> Tensor:
    """The rows that are always kept: the later stages need a sample of every class."""
    by_class = F.one_hot(labels) * (1 + confidence[:, None])  # 0 in the other classes' columns
    return by_class.argmax(0)


def select(
    confidence: Tensor, labels: Tensor, expected: list[int], threshold: float
) -> tuple[Tensor, list[Mixture]]:
    """The samples whose P(clean) passes the threshold, but no more than are expected in all."""
    log_odds = torch.empty_like(confidence, dtype=torch.float64)
    mixtures = []
    for k, count in enumerate(expected):
        members = labels == k
        clean_share = count / int(members.sum())
        log_odds[members], mixture = fit_bgmm(confidence[members], clean_share)
        mixtures.append(mixture)

    admits_enough = log_odds.topk(sum(expected)).values[-1]
    cut = torch.maximum(admits_enough, log_odds.new_tensor(threshold).logit())
    selected = log_odds >= cut
    selected[surest_of_each_class(confidence, labels)] = True
    return selected, mixtures


# ---- Step 4: how many labels are clean ----


def cross_validate(
    images: Tensor, labels: Tensor, learn: Callable[[Tensor], Any], turns: int, folds: int = FOLDS
) -> Tensor:
    """Each image's class probabilities, from an expert that learnt only from other rows."""
    classes = int(labels.max()) + 1
    fold = torch.randperm(len(labels), device=labels.device) % folds
    held_out = torch.empty(len(labels), classes, device=labels.device)
    for k in range(folds):
        expert = learn(common.rows_of(fold != k))
        probabilities = common.probabilities(expert, images[fold == k], turns)
        held_out[fold == k] = probabilities[:, :classes]
    return held_out


def tally(held_out: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each class, how many images the expert calls so, and how many of them have that label."""
    calls = F.one_hot(held_out.argmax(1), held_out.shape[1])
    agreements = calls * F.one_hot(labels)
    return calls.sum(0), agreements.sum(0)


def unlearnt(held_out: Tensor, labels: Tensor) -> list[int]:
    """The classes on which the expert and the labels agree no more than chance allows."""
    called, agreed = tally(held_out, labels)
    label_shares = labels.bincount() / len(labels)
    chance = label_shares.clamp(min=1 / len(called))
    standard_error = (called * chance * (1 - chance)).sqrt()
    by_chance = called * chance + EVIDENCE * standard_error
    return common.rows_of(agreed <= by_chance).tolist()


def poisson_upper(count: Tensor, z: float) -> Tensor:
    """The highest mean from which this count lies no more than z standard errors down."""
    return count + z**2 / 2 + z * (count + z**2 / 4).sqrt()


def flip_rate(probabilities: Tensor, labels: Tensor, z: float = 3) -> tuple[float, float]:
    """The share of the task's own images that carry another of its labels, and the most it can be.

    Hard images and outsiders are rare among the surest predictions, and flipped labels are not.
    So take as many of the surest as make the upper bound lowest.
    """
    sureness, predicted = probabilities.max(1)
    surest_first = sureness.argsort(descending=True, stable=True)
    misses = (predicted != labels)[surest_first].cumsum(0)
    taken = torch.arange(1, len(labels) + 1, device=labels.device)
    upper = poisson_upper(misses, z) / taken
    best = upper.argmin()

    chance = 1 - 1 / probabilities.shape[1]  # how often a blind guess misses
    flips = min(float(misses[best] / taken[best]), 0.9 * chance)
    return flips, min(float(upper[best]), chance)


def noise_rate(flips: float, classes: int, others: int) -> float:
    """The share of wrong labels, if the other classes' images stray in as often as these flip."""
    from_each_class = flips / (classes - 1)
    wrong = from_each_class * (classes + others - 1)
    return wrong / (wrong + 1 - flips)


def counts_by_lead(held_out: Tensor, labels: Tensor) -> Tensor:
    """The number of clean labels in each class. Without evidence to the contrary, all are.

    Of the images predicted as k, outsiders carry every label equally often. So the lead of label
    k over the other labels is due to class k alone: its clean labels, less its flipped ones.
    """
    classes = held_out.shape[1]
    sizes = labels.bincount()
    called, agreed = tally(held_out, labels)
    with_each_other_label = (called - agreed) / (classes - 1)
    lead = agreed - with_each_other_label

    flips, _ = flip_rate(held_out, labels)
    r = flips / (classes - 1) / (1 - flips)  # flips to one other label, for each clean one
    counts = torch.minimum(lead / (1 - r), sizes)

    whole = unlearnt(held_out, labels)
    counts[whole] = sizes[whole].float()
    return counts


def knows_many_classes(held_out: Tensor, labels: Tensor) -> bool:
    """Whether the task has many, and the expert agrees with most of their labels."""
    _, agreed = tally(held_out, labels)
    return held_out.shape[1] >= MANY and bool(agreed.sum() > len(labels) / 2)


def expected_clean_counts(held_out: Tensor, labels: Tensor, others: int = OTHERS) -> list[int]:
    """Hard images shorten the lead too. If noise cannot explain half of it, go by the flips."""
    classes = held_out.shape[1]
    counts = counts_by_lead(held_out, labels)
    noise_by_lead = 1 - counts.sum() / len(labels)

    # In a task of many classes the flips are most of the noise, so a lucky run of hits misleads.
    z = 2 * CAUTION if knows_many_classes(held_out, labels) else CAUTION
    flips, most_flips = flip_rate(held_out, labels, z)
    if noise_rate(most_flips, classes, others) < noise_by_lead / 2:
        counts_by_flips = labels.bincount() * (1 - noise_rate(flips, classes, others))
        counts = torch.maximum(counts, counts_by_flips)
    return counts.round().long().tolist()


# ---- The filter: select, train on the selection, and stop at the expected count ----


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

    expert = new_expert(len(classes)).to(images.device)
    clean = torch.ones_like(labels, dtype=torch.bool)
    history = train_expert(expert, images, labels, common.rows_of(clean), recipe)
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
        train_expert(expert, images, labels, common.rows_of(clean), replace(recipe, epochs=1))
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

    # A network is less sure of an image whose wrong label it has trained on, so too few flips show
    # among its surest. Only where most classes are outside does their limit leave room for that.
    if others >= len(columns):
        expected = expected_clean_counts(p, labels, others)
    else:
        expected = counts_by_lead(p, labels).round().long().tolist()
    clean, _ = select(of_label(p, labels), labels, expected, threshold=0)
    return clean


# ---- The stage ----


def save_selection(run: Run, task: int, found: Selection) -> None:
    run.save(task, "clean.npy", found.clean)
    run.save(task, "confidence.npy", found.confidence)
    run.save(task, "history.npy", found.history)
    run.save(task, "expert.pt", found.expert.checkpoint(run.classes(task)))
    run.save(task, "filter.json", {"mixtures": found.mixtures, "unlearnt": found.unlearnt})


def filter_task(run: Run, task: int) -> None:
    images = run.images(task)
    labels = common.positions(run.labels(task), run.classes(task))
    recipe = run.recipe(task, "expert_")
    keep_all = not run.settings["filter"]
    found = dscnl_filter(images, labels, run.network, recipe, keep_all, run.others(task))
    save_selection(run, task, found)


def main(run: Run) -> None:
    from folders import review

    sieve = run.in_place_of(filter_task, 2)  # --method may have its own
    for task in run.todo(2):
        torch.manual_seed(run.seed(2, task))
        sieve(run, task)
        review.report_task(run, task)  # suspects.csv, and how many were kept


if __name__ == "__main__":
    from collection.start import start

    start(2, __doc__, main)
