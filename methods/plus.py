"""--method plus: a filter that knows about outsiders, and replay that learns from every image.

In stage 02 it also writes beliefs.npy, which stage 04 reads: each image's probability of each of
the task's classes, and of none of them. docs/plus.md explains the method.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, ResNet18, of_label
from methods.experts import NewExpert, experts, sieve, train_to_the_end

if TYPE_CHECKING:
    from support.workdir import Run

replay: Any = import_module("04_replay_train")

FLIP = 0.1  # the chance that its expert allows for a wrong label on one of its own classes
SEEN = 1.5  # on the odds of a guess, as an expert leans toward the labels that it has seen
FEWEST_STEPS = 4  # in an epoch: a small task gets smaller batches
BY_HEART = 700  # an expert with more weights than this for each image must be cross-validated
FOLDS = 3

MEMORY_SHARE = 1 / 3  # of each batch
UNSEEN_WEIGHT = 0.3  # "a class still to come" is the least reliable of its labels
HEAD_START = 0.3  # of an old class, as a power of the images that each stored one stands for
DISTILLATION = 0.8  # the weight of the previous model's opinion
TEMPERATURE = 2.0  # of that opinion


# ---- The filter: only as much doubt as the surest predictions give evidence for ----


@dataclass
class Selection(sieve.Selection):  # type: ignore[misc]
    beliefs: Tensor = field(kw_only=True)  # (N, classes + 1), the last for outsiders


def outsider_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-log P(given label), when the last output stands for outsiders, whose labels are random."""
    classes = logits.shape[1] - 1
    p = logits.softmax(1)
    own = of_label(p, labels)
    outsider = p[:, -1]
    rest = 1 - own - outsider
    p_label = (1 - FLIP) * own + FLIP * rest / (classes - 1) + outsider / classes
    return -p_label.log().mean()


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
    classes = probabilities.shape[1]
    chance = 1 - 1 / classes  # how often a blind guess misses
    sureness, predicted = probabilities.max(1)
    missed = predicted != labels

    # How often such a prediction misses, and how often a clear one does.
    misses = torch.zeros_like(sureness)
    flips = torch.zeros_like(sureness)
    unlearnt = sieve.unlearnt(probabilities, labels)
    for k in predicted.unique().tolist():  # people's mistakes often run one way
        own = predicted == k
        misses[own] = miss_rates(sureness[own], missed[own])
        if k not in unlearnt:
            flips[own], _ = sieve.flip_rate(probabilities[own], labels[own])
    guess = ((misses - flips) / (chance - flips)).clamp(0, 1)[:, None]

    # The share of the guesses that outsiders can account for.
    _, most_flips = sieve.flip_rate(probabilities, labels, sieve.CAUTION)
    most_noise = sieve.noise_rate(most_flips, classes, others)
    outsiders = most_noise * others / (classes + others - 1)
    # That share is rough, as classes differ in size: three quarters count as all, and one as none.
    explained = float((2 * outsiders / (guess.mean() + 1e-9) - 0.5).clamp(0, 1))

    # Each way in which the image could be, times the chance of its label if it were.
    label_if_clear = torch.where(missed, flips / (classes - 1), 1 - flips)[:, None]
    clear = (1 - guess) * label_if_clear
    guessed = SEEN * guess / classes
    hard = guessed * (1 - explained) + 1e-9
    outsider = guessed * explained
    inside = clear * F.one_hot(predicted, classes) + hard * F.one_hot(labels, classes)
    return F.normalize(torch.cat([inside, outsider], dim=1), p=1)


def beliefs_among_many(held_out: Tensor, labels: Tensor, others: int) -> Tensor:
    """With many classes and few outsiders, a miss is far more often a flip than a hard image.

    So the paper's count decides, and a rejected image is of the class that it was predicted as.
    """
    expected = sum(sieve.expected_clean_counts(held_out, labels, others))
    sureness, predicted = held_out.max(1)
    odds = of_label(held_out, labels) / (sureness + 1e-30)  # 1 where the expert agrees
    clean = odds >= odds.topk(max(expected, 1)).values[-1]
    believed = torch.where(clean, labels, predicted)
    return F.one_hot(believed, held_out.shape[1] + 1).float()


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
    classes = int(labels.max()) + 1
    if classes < 2:
        raise ValueError("the filter tells classes apart, so it needs labels of two or more")

    def learn(pool: Tensor) -> Any:
        expert = new_expert(classes + 1).to(images.device)
        steps = max(math.ceil(len(pool) / recipe.batch_size), FEWEST_STEPS)
        batch_size = max(math.ceil(len(pool) / steps), 2)
        own = replace(recipe, batch_size=batch_size)
        train_to_the_end(expert, images, labels, pool, own, recipe.epochs * steps, outsider_loss)
        common.refresh_batch_norm(expert, images)
        return expert

    expert = learn(torch.arange(len(labels), device=labels.device))
    # A label that is learnt by heart leaves no evidence. Where that is near, hold each label out.
    weights = sum(own.numel() for own in expert.parameters())
    many = classes >= sieve.MANY and classes > others
    if many or weights > BY_HEART * len(labels):
        probabilities = sieve.cross_validate(images, labels, learn, recipe.turns, FOLDS)
    else:
        probabilities = common.probabilities(expert, images, recipe.turns)[:, :classes]

    if many and sieve.knows_many_classes(probabilities, labels):
        beliefs = beliefs_among_many(probabilities, labels, others)
    else:
        beliefs = beliefs_from(probabilities, labels, others)
    p_outsider = 1 - probabilities.sum(1)
    history = of_label(probabilities, labels) + p_outsider / classes
    unlearnt = sieve.unlearnt(probabilities, labels)
    kept = torch.isin(labels, labels.new_tensor(unlearnt))
    kept[sieve.surest_of_each_class(history, labels)] = True
    beliefs[kept] = F.one_hot(labels[kept], classes + 1).float()
    # The beliefs come in steps. A hair of the expert's own score puts each step in order.
    confidence = of_label(beliefs, labels).lerp(history, 1e-3)
    clean = of_label(beliefs, labels) > 0.5
    return Selection(expert, clean, confidence, history[None], [], unlearnt, beliefs=beliefs)


def filter_task(run: Run, task: int) -> None:
    images = run.images(task)
    labels = common.positions(run.labels(task), run.classes(task))
    new_expert = experts(run, task)
    recipe = run.recipe(task, "expert_")
    if run.settings["filter"]:
        found = plus_filter(images, labels, new_expert, recipe, run.others(task))
        run.save(task, "beliefs.npy", found.beliefs)
    else:
        found = sieve.dscnl_filter(images, labels, new_expert, recipe, keep_all=True)
    sieve.save_selection(run, task, found)


# ---- The replay. The head's last output means "a class still to come" ----


def obey(beliefs: Tensor, labels: Tensor, clean: Tensor) -> Tensor:
    """Let clean overrule the expert's beliefs where they differ, as after an edit by hand."""
    given = F.one_hot(labels, beliefs.shape[1]).float()
    rejected = F.normalize((beliefs + 1e-9) * (1 - given), p=1, dim=1)
    overruled = clean != (of_label(beliefs, labels) > 0.5)
    as_ruled = torch.where(clean[:, None], given, rejected)
    return torch.where(overruled[:, None], as_ruled, beliefs)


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
    parts = [(new, recipe.batch_size - replayed)]
    if stored:
        parts.append((memory, replayed))
    # With the log of each class's share added in training, the bare head favours none of them.
    counts = torch.stack([size * targets[pool].mean(0) for pool, size in parts]).sum(0)
    log_prior = (counts + 1e-3).log()
    if opinion is not None:  # unseen images of an old class score below the few that are replayed
        log_prior[: opinion.shape[1] - 1] -= HEAD_START * math.log(stands_for)
    weight = torch.ones_like(log_prior)
    weight[-1] = UNSEEN_WEIGHT

    trainer = recipe.trainer(model, recipe.lr, steps, "model")
    batches = torch.cat([common.batches(pool, size, steps) for pool, size in parts], dim=1)
    for batch in batches:
        x = common.augment(images[batch], recipe.any_orientation, recipe.mirror)
        y = targets[batch]
        logits = model(x)
        loss = F.cross_entropy(logits + log_prior, y, weight)
        if opinion is not None:
            loss = loss + DISTILLATION * distillation_loss(logits, opinion[batch], y)
        trainer.step(loss)


def first_expert(run: Run) -> ResNet18 | None:
    """The first task's expert, if it learnt every class. If not, it only knows labels by heart."""
    if not run.settings["filter"] or run.load(1, "filter.json").get("unlearnt"):
        return None
    return ResNet18.restore(run.load(1, "expert.pt")).to(run.device)


def train_task(run: Run, task: int) -> None:
    seen = run.seen(task)
    outputs = len(seen) + 1
    recipe = run.recipe(task)
    given = run.labels(task)
    if task == 1:
        images = run.images(task)
        labels = given
        prior = []
        opinion = None
        expert = first_expert(run)
        model = replay.grow(expert, len(seen), outputs) if expert else run.network(outputs)
    else:
        memory = run.load(task - 1, "memory.pt")
        images = run.images(task, extra=memory["images"])
        labels = torch.cat([given, memory["labels"]])
        checkpoint = run.load(task - 1, "model.pt")
        prior = checkpoint["prior"]
        previous = ResNet18.restore(checkpoint).to(run.device)
        opinion = common.probabilities(previous, images, recipe.turns)
        model = replay.grow(previous, len(prior), outputs)

    targets = F.one_hot(common.positions(labels, seen).to(run.device), outputs).float()
    if run.settings["filter"]:  # the memory's labels stay as they are
        own = common.positions(given, run.classes(task))
        beliefs = obey(run.load(task, "beliefs.npy"), own, run.clean(task)).to(run.device)
        if opinion is not None:
            beliefs = relabel(beliefs, opinion[: len(given)])
        targets[: len(given)] = beliefs
    stored = len(labels) - len(given)
    # A task that is no larger than the memory is learnt by heart too, and has no lead to offset.
    stands_for = sum(prior) / stored if len(given) > stored > 0 else 1
    balanced_replay(model, images, targets, opinion, stored, recipe, stands_for)
    # Its head favours no class, so predictions weigh in how common each class has been.
    kept = given[run.clean(task)]
    prior = prior + [int((kept == label).sum()) for label in run.classes(task)]
    run.save(task, "model.pt", model.checkpoint(seen, prior=prior, turns=recipe.turns))
