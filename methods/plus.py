"""--method plus: a filter that knows about outsiders, and replay that learns from every image.

In stage 02 it also writes beliefs.npy, which stage 04 reads: each image's probability of each of
the task's classes, and of none of them. docs/plus.md explains the method.
"""

import math
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, ResNet18, of_label
from methods.rare import NewExpert, train_on
from support.workdir import Run

sieve: Any = import_module("02_filter")
replay: Any = import_module("04_replay_train")

FLIP = 0.1  # the chance that its expert allows for a wrong label on one of its own classes
SEEN = 1.5  # on the odds of a guess, as an expert leans toward the labels that it has seen
FEWEST_STEPS = 4  # in an epoch: a small task gets smaller batches
BY_HEART = 700  # an expert with more weights than this for each image must be cross-validated
FOLDS = 3

MEMORY_SHARE = 1 / 3  # of each batch
UNSEEN_WEIGHT = 0.3  # "a class still to come" is the least reliable of its labels
MIXED = 1 / 2  # of the replayed images go through Mixup
HEAD_START = 0.3  # of an old class, as a power of the images that each stored one stands for
DISTILLATION = 0.8  # the weight of the previous model's opinion
TEMPERATURE = 2.0  # of that opinion


# ---- The filter: only as much doubt as the surest predictions give evidence for ----


@dataclass
class Selection(sieve.Selection):  # type: ignore[misc]
    beliefs: Tensor = field(kw_only=True)  # (N, classes + 1), the last for outsiders


def outsider_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-log P(given label), when the last output stands for outsiders, whose labels are random."""
    classes, p = logits.shape[1] - 1, logits.softmax(1)
    own, outsider = of_label(p, labels), p[:, -1]
    rest = 1 - own - outsider
    return -((1 - FLIP) * own + FLIP * rest / (classes - 1) + outsider / classes).log().mean()


def miss_rates(sureness: Tensor, missed: Tensor) -> Tensor:
    """For each image, how often a prediction that is as sure differs from the label."""
    from scipy.optimize import isotonic_regression  # slow to import, and stage 04 needs none

    order = sureness.argsort(descending=True, stable=True)
    rising = isotonic_regression(missed[order].float().cpu().numpy()).x
    return torch.from_numpy(rising).to(sureness)[order.argsort()]


def beliefs_from(probabilities: Tensor, labels: Tensor, others: int) -> Tensor:
    """P(true class | image, given label), over the task's classes and then "outsider".

    An image is clear, and of the predicted class, or the prediction is a guess. A guess is on an
    outsider or on a hard image, and the flips among the clear images limit how many are outsiders.
    """
    classes, (sureness, predicted) = probabilities.shape[1], probabilities.max(1)
    missed, chance = predicted != labels, 1 - 1 / classes
    flips, misses = torch.zeros(2, len(labels), device=labels.device)
    unlearnt = sieve.unlearnt(probabilities, labels)
    for k in predicted.unique().tolist():  # people's mistakes often run one way
        own = predicted == k
        misses[own] = miss_rates(sureness[own], missed[own])
        if k not in unlearnt:
            flips[own] = sieve.flip_rate(probabilities[own], labels[own])[0]
    guess = ((misses - flips) / (chance - flips)).clamp(0, 1)[:, None]
    _, most = sieve.flip_rate(probabilities, labels, sieve.CAUTION)
    outsiders = sieve.noise_rate(most, classes, others) * others / (classes + others - 1)
    # That share is rough, as classes differ in size: three quarters count as all, and one as none.
    explained = float((2 * outsiders / (guess.mean() + 1e-9) - 0.5).clamp(0, 1))

    # Each way in which the image could be, times the chance of its label if it were.
    clear = (1 - guess) * torch.where(missed, flips / (classes - 1), 1 - flips)[:, None]
    guessed = SEEN * guess / classes
    hard, outsider = guessed * (1 - explained) + 1e-9, guessed * explained
    inside = clear * F.one_hot(predicted, classes) + hard * F.one_hot(labels, classes)
    return F.normalize(torch.cat([inside, outsider], dim=1), p=1)


def plus_filter(
    images: Tensor,
    labels: Tensor,
    new_expert: NewExpert,
    recipe: Recipe,
    others: int = sieve.OTHERS,
) -> Selection:
    """Takes what dscnl_filter does, and gives its beliefs as well."""
    images = common.as_images(images)
    labels = common.as_labels(labels, images).unique(return_inverse=True)[1]
    classes, everything = int(labels.max()) + 1, torch.arange(len(labels), device=labels.device)
    if classes < 2:
        raise ValueError("the filter tells classes apart, so it needs labels of two or more")

    def learn(pool: Tensor) -> Any:
        expert = new_expert(classes + 1).to(images.device)
        steps = max(math.ceil(len(pool) / recipe.batch_size), FEWEST_STEPS)
        own = replace(recipe, batch_size=max(math.ceil(len(pool) / steps), 2))
        train_on(expert, images, labels, pool, own, recipe.epochs * steps, outsider_loss)
        common.refresh_batch_norm(expert, images)
        return expert

    expert = learn(everything)
    # A label that is learnt by heart leaves no evidence. Where that is near, hold each label out.
    if sum(weights.numel() for weights in expert.parameters()) > BY_HEART * len(labels):
        probabilities = sieve.cross_validate(images, labels, learn, recipe.turns, FOLDS)
    else:
        probabilities = common.probabilities(expert, images, recipe.turns)[:, :classes]

    beliefs = beliefs_from(probabilities, labels, others)
    history = of_label(probabilities, labels) + (1 - probabilities.sum(1)) / classes
    unlearnt = sieve.unlearnt(probabilities, labels)
    kept = torch.isin(labels, labels.new_tensor(unlearnt))
    kept[sieve.surest_of_each_class(history, labels)] = True
    beliefs[kept] = F.one_hot(labels[kept], classes + 1).float()
    # The beliefs come in steps. A hair of the expert's own score puts each step in order.
    confidence = of_label(beliefs, labels).lerp(history, 1e-3)
    clean = of_label(beliefs, labels) > 0.5
    return Selection(expert, clean, confidence, history[None], [], unlearnt, beliefs=beliefs)


# ---- The replay. The head's last output means "a class still to come" ----


def obey(beliefs: Tensor, labels: Tensor, clean: Tensor) -> Tensor:
    """Let clean overrule the expert's beliefs where they differ, as after an edit by hand."""
    given = F.one_hot(labels, beliefs.shape[1]).float()
    rejected = F.normalize((beliefs + 1e-9) * (1 - given), p=1, dim=1)
    overruled = clean != (of_label(beliefs, labels) > 0.5)
    return torch.where(overruled[:, None], torch.where(clean[:, None], given, rejected), beliefs)


def relabel(beliefs: Tensor, opinion: Tensor) -> Tensor:
    """Soft labels over the old classes, the task's classes, and those still to come.

    The expert says how likely each image is an outsider. The previous model's opinion shares that
    out between its own classes and its last output, which keeps strangers from passing as old.
    """
    outsider = beliefs[:, -1:] * opinion
    return torch.cat([outsider[:, :-1], beliefs[:, :-1], outsider[:, -1:]], dim=1)


def distillation_loss(logits: Tensor, opinion: Tensor, targets: Tensor) -> Tensor:
    """Keep the previous model's ranking of the old classes, on images that are of none of them.

    The memory is soon learnt by heart, and these many images go on telling the old classes apart.
    """
    old = opinion.shape[1] - 1
    ranking = ((opinion[:, :old] + 1e-9).log() / TEMPERATURE).softmax(1)
    not_old = targets[:, old:].sum(1, keepdim=True)
    return TEMPERATURE**2 * F.cross_entropy(logits[:, :old] / TEMPERATURE, not_old * ranking)


def balanced_replay(
    model: ResNet18,
    images: Tensor,
    targets: Tensor,
    opinion: Tensor | None,
    stored: int,
    recipe: Recipe,
    stands_for: float = 1,
) -> None:
    """Train on soft targets. The last `stored` images are the memory, a sample of many more."""
    everything = torch.arange(len(images), device=images.device)
    new, memory = everything.split([len(images) - stored, stored])
    steps = recipe.epochs * recipe.epoch_steps(len(new))
    replayed = round(MEMORY_SHARE * recipe.batch_size) if stored else 0
    # Each pool, and how much of a batch it fills.
    parts = [(new, recipe.batch_size - replayed)] + [(memory, replayed)] * bool(stored)
    # With the log of each class's share added in training, the bare head favours none of them.
    counts = torch.stack([size * targets[pool].mean(0) for pool, size in parts]).sum(0)
    log_prior = (counts + 1e-3).log()
    if opinion is not None:  # unseen images of an old class score below the few that are replayed
        log_prior[: opinion.shape[1] - 1] -= HEAD_START * math.log(stands_for)
    weight = torch.ones_like(log_prior)
    weight[-1] = UNSEEN_WEIGHT

    trainer = recipe.trainer(model, recipe.lr, steps, "model")
    for batch in torch.cat([common.batches(pool, size, steps) for pool, size in parts], dim=1):
        x, y = common.augment(images[batch], recipe.any_orientation, recipe.mirror), targets[batch]
        if mixed := int(MIXED * replayed):
            lam = replay.draw_lambda(mixed, replay.ALPHA, x.device)
            x[-mixed:], y[-mixed:] = replay.mixup(x[-mixed:], y[-mixed:], lam)
        logits = model(x)
        loss = F.cross_entropy(logits + log_prior, y, weight)
        if opinion is not None:
            loss = loss + DISTILLATION * distillation_loss(logits, opinion[batch], y)
        trainer.step(loss)


def first_model(run: Run) -> ResNet18:
    """The first task's expert, if it learnt every class. If not, it only knows labels by heart."""
    classes = len(run.classes(1))
    if not run.settings["filter"] or run.load(1, "filter.json").get("unlearnt"):
        return run.network(classes + 1)
    expert = ResNet18.restore(run.load(1, "expert.pt")).to(run.device)
    model: ResNet18 = replay.grow(expert, classes, classes + 1)
    return model


def train_task(run: Run, task: int) -> None:
    seen, recipe, given = run.seen(task), run.recipe(task), run.labels(task)
    if task == 1:
        images, labels, opinion, prior, model = run.images(task), given, None, [], first_model(run)
    else:
        memory, checkpoint = run.load(task - 1, "memory.pt"), run.load(task - 1, "model.pt")
        images = run.images(task, extra=memory["images"])
        labels, prior = torch.cat([given, memory["labels"]]), checkpoint["prior"]
        previous = ResNet18.restore(checkpoint).to(run.device)
        opinion = common.probabilities(previous, images, recipe.turns)
        model = replay.grow(previous, len(prior), len(seen) + 1)

    targets = F.one_hot(common.positions(labels, seen).to(run.device), len(seen) + 1).float()
    if run.settings["filter"]:  # the memory's labels stay as they are
        own = common.positions(given, run.classes(task))
        beliefs = obey(run.load(task, "beliefs.npy"), own, run.clean(task)).to(run.device)
        targets[: len(own)] = beliefs if opinion is None else relabel(beliefs, opinion[: len(own)])
    stored = len(labels) - len(given)
    # A task that is no larger than the memory is learnt by heart too, and has no lead to offset.
    stands_for = sum(prior) / stored if len(given) > stored > 0 else 1
    balanced_replay(model, images, targets, opinion, stored, recipe, stands_for)
    # Its head favours no class, so predictions weigh in how common each class has been.
    kept = given[run.clean(task)]
    prior = prior + [int((kept == label).sum()) for label in run.classes(task)]
    run.save(task, "model.pt", model.checkpoint(seen, prior=prior, turns=recipe.turns))
