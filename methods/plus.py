"""--method plus: a filter that knows about outsiders, and replay that learns from every image.

In stage 02 it also writes beliefs.npy, which stage 04 reads: each image's probability of each of
the task's classes, and of none of them. docs/plus.md explains the method.
"""

from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, ResNet18, of_label
from methods.rare import MIN_SHARE, NewExpert, decoy_cut, train_on
from support.workdir import Run

sieve: Any = import_module("02_filter")
replay: Any = import_module("04_replay_train")

FLIP = 0.1  # the chance that its expert allows for a wrong label on one of its own classes
DECOY_WEIGHT = 3.6  # 2 would break even, had the expert not seen the labels
LOPSIDED = 1.6  # outsiders with one label outnumber those with another by less than this
MEMORISED = 0.06  # a late fall in the expert's miss rate that may mean learning by heart
DOUBTED = 0.3  # the weight of a label that the paper's filter, standing in, rejects

MEMORY_SHARE = 0.375  # of each batch
UNSEEN_WEIGHT = 0.3  # "a class still to come" is the least reliable of its labels
DISTILLATION = 0.25  # the weight of the previous model's opinion
TEMPERATURE = 2.0  # of that opinion


# ---- The filter: an expert with an output for outsiders ----


@dataclass
class Selection(sieve.Selection):  # type: ignore[misc]
    # (N, classes + 1), the last for outsiders. A row's sum is the image's weight in training.
    beliefs: Tensor = field(kw_only=True)


def most_confident(confidence: Tensor, labels: Tensor, counts: list[int]) -> Tensor:
    """A mask of the counts[k] most confident samples of each class k."""
    chosen = torch.zeros_like(labels, dtype=torch.bool)
    for k, count in enumerate(counts):
        chosen[confidence.masked_fill(labels != k, -torch.inf).topk(count).indices] = True
    return chosen


def outsider_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-log P(given label), when the last output stands for outsiders, whose labels are random."""
    classes, p = logits.shape[1] - 1, logits.softmax(1)
    own, outsider = of_label(p, labels), p[:, -1]
    others = 1 - own - outsider
    return -((1 - FLIP) * own + FLIP * others / (classes - 1) + outsider / classes).log().mean()


def margins_over_cuts(scores: Tensor, labels: Tensor, decoy_weight: float) -> Tensor:
    classes = scores.shape[1]
    weight = decoy_weight / (classes - 1)
    cuts = [decoy_cut(scores[:, k], labels == k, weight) for k in range(classes)]
    return scores - torch.stack(cuts)


def beliefs_from(probabilities: Tensor, labels: Tensor) -> Tensor:
    """P(true class | image, given label), over the task's classes and then "outsider"."""
    classes = probabilities.shape[1] - 1
    scores = probabilities[:, :classes].logit(1e-7)
    # Some decoys are the class's own flipped images, so more flips call for a gentler cut.
    weight = DECOY_WEIGHT / (1 + sieve.flip_odds(probabilities, labels, classes)) ** 3
    margins = margins_over_cuts(scores, labels, weight)
    # Outsiders carry every label alike. If these do not, a real class has been taken for them,
    # as under pair noise. Then a class is believed, firmly, wherever its label leads.
    outsiders = labels[(margins < 0).all(1)].bincount(minlength=classes)
    if outsiders.max() > LOPSIDED * outsiders.min():
        margins = margins_over_cuts(scores, labels, 1)
        margins = margins + 6 * margins.sign()
    prior = torch.where(F.one_hot(labels, classes).bool(), 1.0, FLIP / (1 - FLIP))
    return F.pad(margins + prior.log(), (0, 1)).softmax(1)


def learnt_by_heart(misses: Tensor, final: Tensor) -> bool:
    """Judge from the miss rate at each training step, and the finished expert's.

    Misses level off once the classes are learnt: those that remain are wrong labels. Hard classes
    account for a small fall after that, but not for a third of them.
    """
    plateau = float(misses[len(misses) // 6 : len(misses) // 3 + 1].mean())
    return plateau - float(final) > max(MEMORISED, plateau / 3)


def plus_filter(images: Tensor, labels: Tensor, new_expert: NewExpert, recipe: Recipe) -> Selection:
    """Takes what dscnl_filter does, and gives its beliefs as well."""
    images = common.as_images(images)
    labels = common.as_labels(labels, images).unique(return_inverse=True)[1]
    classes, misses = int(labels.max()) + 1, []

    def miss_rate(scores: Tensor, given: Tensor) -> Tensor:
        return (scores[:, :classes].argmax(1) != given).float().mean()

    def loss(logits: Tensor, given: Tensor) -> Tensor:
        misses.append(miss_rate(logits, given))
        return outsider_loss(logits, given)

    expert = new_expert(classes + 1).to(images.device)
    train_on(expert, images, labels, torch.arange(len(labels), device=labels.device), recipe, loss)
    probabilities = common.probabilities(expert, images, recipe.turns)

    # Wrong labels learnt by heart hide the decoys. Cross-validation is proof against that.
    if learnt_by_heart(torch.stack(misses), miss_rate(probabilities, labels)):
        print("note: the expert learnt labels by heart, so the paper's filter stands in")
        brief = replace(
            recipe,
            epochs=recipe.epochs // 3 + 1,
            lr=0.4 * recipe.lr,
            batch_size=recipe.batch_size // 2,
        )
        result = sieve.dscnl_filter(images, labels, new_expert, brief)
        # Many of its rejects are right, so none is called an outsider: their labels count for less.
        weight = torch.where(result.clean, 1.0, DOUBTED)
        return Selection(**vars(result), beliefs=weight[:, None] * F.one_hot(labels, classes + 1))

    beliefs = beliefs_from(probabilities, labels)
    confidence, history = of_label(beliefs, labels), of_label(probabilities, labels)[None]
    floor = (MIN_SHARE * labels.bincount()).ceil().long().tolist()
    clean = (beliefs.argmax(1) == labels) | most_confident(confidence, labels, floor)
    return Selection(expert, clean, confidence, history, beliefs=beliefs)


# ---- The replay. The head's last output means "a class still to come" ----


def obey(beliefs: Tensor, labels: Tensor, clean: Tensor) -> Tensor:
    """Let clean overrule the expert's beliefs where they differ, as after an edit by hand."""
    given = F.one_hot(labels, beliefs.shape[1]).float()
    rejected = F.normalize((beliefs + 1e-9) * (1 - given), p=1, dim=1)
    believed = (beliefs.argmax(1) == labels) & (beliefs.sum(1) > 0.5)  # a row's sum is its weight
    overruled = clean != believed
    return torch.where(overruled[:, None], torch.where(clean[:, None], given, rejected), beliefs)


def relabel(beliefs: Tensor, opinion: Tensor) -> Tensor:
    """Soft labels over the old classes, the task's classes, and those still to come.

    The expert says how likely each image is an outsider. The previous model's opinion shares that
    out between its own classes and its last output, which keeps strangers from passing as old.
    """
    outsider = beliefs[:, -1:] * opinion
    return torch.cat([outsider[:, :-1], beliefs[:, :-1], outsider[:, -1:]], dim=1)


def distillation_loss(logits: Tensor, previous_logits: Tensor) -> Tensor:
    """Keep the previous model's ranking of the old classes, whatever the image shows."""
    old = previous_logits.shape[1] - 1
    opinion = (previous_logits[:, :old] / TEMPERATURE).softmax(1)
    return TEMPERATURE**2 * F.cross_entropy(logits[:, :old] / TEMPERATURE, opinion)


def balanced_replay(
    model: ResNet18,
    previous: ResNet18 | None,
    images: Tensor,
    targets: Tensor,
    stored: int,
    recipe: Recipe,
) -> None:
    """Train on soft targets. The last `stored` images are the memory."""
    everything = torch.arange(len(images), device=images.device)
    new, memory = everything.split([len(images) - stored, stored])
    steps = recipe.epochs * recipe.epoch_steps(len(new))
    parts = [(new, recipe.batch_size)]  # each pool, and how much of a batch it fills
    if stored:
        replayed = round(MEMORY_SHARE * recipe.batch_size)
        parts = [(new, recipe.batch_size - replayed), (memory, replayed)]
    # With the log of each class's share added in training, the bare head favours none of them.
    counts = torch.stack([size * targets[pool].mean(0) for pool, size in parts]).sum(0)
    log_prior = (counts + 1e-3).log()
    weight = torch.ones_like(log_prior)
    weight[-1] = UNSEEN_WEIGHT

    trainer = recipe.trainer(model, recipe.lr, steps, "model")
    for rows in zip(*(common.batches(pool, size, steps) for pool, size in parts), strict=True):
        batch = torch.cat(rows)
        x = common.augment(images[batch], recipe.any_orientation)
        logits = model(x)
        loss = F.cross_entropy(logits + log_prior, targets[batch], weight)
        if previous is not None:
            with torch.no_grad():
                previous_logits = previous(x)
            loss = loss + DISTILLATION * distillation_loss(logits, previous_logits)
        trainer.step(loss)


def plus_targets(
    run: Run, task: int, images: Tensor, labels: Tensor, previous: ResNet18 | None
) -> Tensor:
    """Soft labels for the task's images, and the memory's labels as they are."""
    targets = F.one_hot(labels, len(run.seen(task)) + 1).float()
    if run.settings["filter"]:
        given = common.positions(run.labels(task), run.classes(task))
        beliefs = obey(run.load(task, "beliefs.npy"), given, run.clean(task)).to(run.device)
        if previous is not None:
            opinion = common.probabilities(previous, images[: len(given)], run.recipe().turns)
            beliefs = relabel(beliefs, opinion)
        targets[: len(given)] = beliefs
    return targets


def train_task(run: Run, task: int) -> None:
    seen, recipe, given = run.seen(task), run.recipe(), run.labels(task)
    if task == 1:
        images, labels, previous, prior = run.images(task), given, None, []
        model = run.network(len(seen) + 1)
    else:
        memory, checkpoint = run.load(task - 1, "memory.pt"), run.load(task - 1, "model.pt")
        images = run.images(task, extra=memory["images"])
        labels, prior = torch.cat([given, memory["labels"]]), checkpoint["prior"]
        previous = ResNet18.restore(checkpoint).to(run.device).eval()
        model = replay.grow(previous, len(run.seen(task - 1)), len(seen) + 1)

    labels = common.positions(labels, seen).to(run.device)
    targets = plus_targets(run, task, images, labels, previous)
    balanced_replay(model, previous, images, targets, len(labels) - len(given), recipe)
    # Its head favours no class, so predictions weigh in how common each class has been.
    kept = given[run.clean(task)]
    prior = prior + [int((kept == label).sum()) for label in run.classes(task)]
    run.save(task, "model.pt", model.checkpoint(seen, prior=prior, turns=recipe.turns))
