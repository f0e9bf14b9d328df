"""The label check for a class that comes alone, or is rare in its task.

A task's expert all but ignores such a class, and would reject most of it. So it is told from
"decoys", images known to be of other classes: the rest of its task, or a copy of the memory.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, ResNet18
from support.workdir import Run

paper: Any = import_module("02_filter")

FOLDS = 2
MIN_SHARE = 0.2  # of a class lies above its cut, however noisy it looks
RARE = 8  # a class this many times smaller than its task's largest is filtered on its own
RARE_DECOY_WEIGHT = 0.7  # 1 would cut where both sides are as dense: spare a scarce image instead

NewExpert = Callable[[int], ResNet18]


def decoy_cut(score: Tensor, labelled: Tensor, decoy_weight: float) -> Tensor:
    """The score above which a label of this class is more likely right than wrong.

    A wrong label lands on any class alike, so at each score the images with other labels (the
    decoys) show how many of this class's labels are wrong there. Cut where those outweigh it.
    """
    score, order = score.sort(descending=True)
    gain = torch.where(labelled[order], 1.0, -decoy_weight).cumsum(0)
    too_few = labelled[order].cumsum(0) < MIN_SHARE * labelled.sum()
    last = int(gain.masked_fill(too_few, -torch.inf).argmax())
    return (score[last] + score[last + 1]) / 2 if last + 1 < len(score) else score[last] - 1


def own_or_outsider(own: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Beliefs that give each label the probability own, and the rest to "outsider"."""
    return torch.cat([own[:, None] * F.one_hot(labels, classes), 1 - own[:, None]], dim=1)


def one_class_filter(
    images: Tensor, labelled: Tensor, new_expert: NewExpert, recipe: Recipe
) -> paper.Selection:
    """Filter the images marked as labelled against the others, which are of other classes.

    A wrong label is then on an image that, held out, passes for one of the others.
    """
    sides = [side.nonzero()[:, 0] for side in (labelled, ~labelled)]
    sides = [side[torch.randperm(len(side), device=side.device)] for side in sides]
    score = torch.zeros(len(images), device=images.device)
    for k in range(FOLDS):
        held_out = torch.cat([side[k::FOLDS] for side in sides])
        halves = [side[~torch.isin(side, held_out)] for side in sides]
        most = max(map(len, halves))  # both sides are drawn equally often
        pool = torch.cat([common.batches(half, most, 1)[0] for half in halves])
        expert = new_expert(2)
        paper.train_expert(expert, images, (~labelled).long(), pool, recipe)
        score[held_out] = common.probabilities(expert, images[held_out], recipe.turns)[:, 0]
    score = score.logit(1e-7)
    cut = decoy_cut(score, labelled, RARE_DECOY_WEIGHT * len(sides[0]) / len(sides[1]))
    margin = (score - cut)[labelled]
    return paper.Selection(expert, margin >= 0, margin.sigmoid(), score[labelled].sigmoid()[None])


def refilter_rare(
    result: paper.Selection, images: Tensor, labels: Tensor, new_expert: NewExpert, recipe: Recipe
) -> None:
    counts = labels.bincount().tolist()
    for k in (k for k, count in enumerate(counts) if RARE * count < max(counts)):
        own = labels == k
        if counts[k] < FOLDS:
            result.clean[own], result.confidence[own] = True, 1
        else:
            alone = one_class_filter(images, own, new_expert, recipe)
            result.clean[own], result.confidence[own] = alone.clean, alone.confidence
        if result.beliefs is not None:
            result.beliefs[own] = own_or_outsider(result.confidence[own], labels[own], len(counts))


def filter_lone_class(
    run: Run, task: int, images: Tensor, labels: Tensor, new_expert: NewExpert, recipe: Recipe
) -> paper.Selection:
    decoys = run.load(task, "decoys.npy") if run.has(task, "decoys.npy") else images[:0]
    if min(len(images), len(decoys)) >= FOLDS:
        both = torch.cat([images, decoys.to(images.device)])
        labelled = torch.arange(len(both), device=both.device) < len(images)
        result = one_class_filter(both, labelled, new_expert, recipe)
    else:
        print(f"task {task}: with too few images to tell its one class from, all are kept")
        ones = torch.ones_like(labels, dtype=torch.float)
        result = paper.Selection(new_expert(1), ones.bool(), ones, ones[None])
    return replace(result, beliefs=own_or_outsider(result.confidence, labels, 1))


def filter_task(
    run: Run,
    task: int,
    find_clean: Callable[..., Any],
    images: Tensor,
    labels: Tensor,
    new_expert: NewExpert,
    recipe: Recipe,
) -> paper.Selection:
    """find_clean's selection, but for a lone or rare class."""
    if len(run.classes(task)) == 1:
        result = filter_lone_class(run, task, images, labels, new_expert, recipe)
    else:
        result = find_clean(images, labels, new_expert, recipe)
        refilter_rare(result, images, labels, new_expert, recipe)
    if result.beliefs is not None:
        run.save(task, "beliefs.npy", result.beliefs)
    return result
