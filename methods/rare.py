"""The label check for a class that comes alone, or is rare in its task.

A task's expert all but ignores such a class, and would reject most of it. So it is told from
"decoys", images known to be of other classes: the rest of its task, or a copy of the memory.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, ResNet18, Trainer
from support.workdir import Run

paper: Any = import_module("02_filter")

FOLDS = 2
MIN_SHARE = 0.2  # of a class lies above its cut, however noisy it looks
RARE = 8  # a class this many times smaller than its task's largest is filtered on its own
RARE_DECOY_WEIGHT = 0.7  # 1 would cut where both sides are as dense: spare a scarce image instead

NewExpert = Callable[[int], ResNet18]


def train_on(
    expert: ResNet18,
    images: Tensor,
    labels: Tensor,
    pool: Tensor,
    recipe: Recipe,
    steps: int,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
) -> None:
    """Train an expert on the rows in pool. Unlike the paper's warm-up, it is left to settle."""
    trainer = recipe.trainer(expert, recipe.lr, steps, "expert")
    for batch in common.batches(pool, recipe.batch_size, steps):
        x = common.spatial(common.to_float(images[batch]), recipe.any_orientation, recipe.mirror)
        trainer.step(loss(expert(x), labels[batch]))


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
        expert, steps = new_expert(2), FOLDS * recipe.epochs * recipe.epoch_steps(len(pool))
        train_on(expert, images, (~labelled).long(), pool, replace(recipe, trainer=Trainer), steps)
        score[held_out] = common.probabilities(expert, images[held_out], recipe.turns)[:, 0]
    score = score.logit(1e-7)
    cut = decoy_cut(score, labelled, RARE_DECOY_WEIGHT * len(sides[0]) / len(sides[1]))
    margin = (score - cut)[labelled]
    return paper.Selection(expert, margin >= 0, margin.sigmoid(), score[labelled].sigmoid()[None])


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
    return result


def filter_task(
    run: Run,
    task: int,
    find_clean: Callable[..., Any],
    images: Tensor,
    labels: Tensor,
    new_expert: NewExpert,
    recipe: Recipe,
    others: int,
) -> paper.Selection:
    """find_clean's selection, but for a lone or rare class."""
    counts, alone = labels.bincount().tolist(), len(run.classes(task)) == 1
    find = partial(filter_lone_class, run, task) if alone else partial(find_clean, others=others)
    result = find(images, labels, new_expert, recipe)
    rare = [k for k, count in enumerate(counts) if RARE * count < max(counts)]
    for k in rare:
        own = labels == k
        if counts[k] < FOLDS:
            result.clean[own], result.confidence[own] = True, 1
        else:
            apart = one_class_filter(images, own, new_expert, recipe)
            result.clean[own], result.confidence[own] = apart.clean, apart.confidence
        if result.mixtures:
            result.mixtures[k] = {}
    result.unlearnt = [k for k in result.unlearnt if k not in rare]

    # The confidences here only rank. So a kept label counts in full, and the rest are outsiders.
    sure = result.clean[:, None].float()
    beliefs = torch.cat([sure * F.one_hot(labels, len(counts)), 1 - sure], dim=1)
    if hasattr(result, "beliefs"):
        judged_here = torch.isin(labels, labels.new_tensor(rare))[:, None]
        run.save(task, "beliefs.npy", torch.where(judged_here, beliefs, result.beliefs))
    elif alone:
        run.save(task, "beliefs.npy", beliefs)
    return result
