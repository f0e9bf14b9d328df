"""The label check for a class that comes alone, or is rare in its task.

A task's expert all but ignores such a class, and would reject most of it. So it is told from
"decoys", images known to be of other classes: the rest of its task, or a copy of the memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, Trainer
from methods.experts import NewExpert, experts, sieve, train_to_the_end

if TYPE_CHECKING:
    from support.workdir import Run

FOLDS = 2
MIN_SHARE = 0.2  # of a class lies above its cut, however noisy it looks
RARE = 8  # a class this many times smaller than its task's largest is filtered on its own
RARE_DECOY_WEIGHT = 0.7  # 1 would cut where both sides are as dense: spare a scarce image instead


def decoy_cut(score: Tensor, labelled: Tensor, decoy_weight: float) -> Tensor:
    """The score above which a label of this class is more likely right than wrong.

    A wrong label lands on any class alike, so at each score the images with other labels (the
    decoys) show how many of this class's labels are wrong there. Cut where those outweigh it.
    """
    score, order = score.sort(descending=True)
    gain = torch.where(labelled[order], 1.0, -decoy_weight).cumsum(0)
    too_few = labelled[order].cumsum(0) < MIN_SHARE * labelled.sum()
    last = int(gain.masked_fill(too_few, -torch.inf).argmax())
    if last + 1 == len(score):
        return score[last] - 1
    return (score[last] + score[last + 1]) / 2


def shuffled_rows(mask: Tensor) -> Tensor:
    rows = common.rows_of(mask)
    return rows[torch.randperm(len(rows), device=rows.device)]


def one_class_filter(
    images: Tensor, labelled: Tensor, new_expert: NewExpert, recipe: Recipe
) -> sieve.Selection:
    """Filter the images marked as labelled against the others, which are of other classes.

    A wrong label is then on an image that, held out, passes for one of the others.
    """
    own = shuffled_rows(labelled)
    decoys = shuffled_rows(~labelled)
    is_decoy = (~labelled).long()
    recipe = replace(recipe, trainer=Trainer)
    p_own = torch.zeros(len(images), device=images.device)
    for k in range(FOLDS):
        held_out = torch.cat([own[k::FOLDS], decoys[k::FOLDS]])
        halves = [side[~torch.isin(side, held_out)] for side in (own, decoys)]
        most = max(map(len, halves))  # both sides are drawn equally often
        pool = torch.cat([common.batches(half, most, 1)[0] for half in halves])
        expert = new_expert(2)
        steps = FOLDS * recipe.epochs * recipe.epoch_steps(len(pool))
        train_to_the_end(expert, images, is_decoy, pool, recipe, steps)
        p_own[held_out] = common.probabilities(expert, images[held_out], recipe.turns)[:, 0]

    score = p_own.logit(1e-7)
    cut = decoy_cut(score, labelled, RARE_DECOY_WEIGHT * len(own) / len(decoys))
    margin = score[labelled] - cut
    return sieve.Selection(expert, margin >= 0, margin.sigmoid(), score[labelled].sigmoid()[None])


def beliefs_of(clean: Tensor, labels: Tensor) -> Tensor:
    """For plus. The confidences only rank: a kept label counts in full, the rest as outsiders."""
    sure = clean[:, None].float()
    return torch.cat([sure * F.one_hot(labels), 1 - sure], dim=1)


def filter_lone_class(run: Run, task: int) -> None:
    images = run.images(task)
    new_expert = experts(run, task)
    decoys = run.load(task, "decoys.npy") if run.has(task, "decoys.npy") else images[:0]
    if min(len(images), len(decoys)) >= FOLDS:
        both = torch.cat([images, decoys.to(images.device)])
        labelled = torch.arange(len(both), device=both.device) < len(images)
        found = one_class_filter(both, labelled, new_expert, run.recipe(task, "expert_"))
    else:
        print(f"task {task}: with too few images to tell its one class from, all are kept")
        ones = torch.ones(len(images))
        found = sieve.Selection(new_expert(1), ones.bool(), ones, ones[None])
    sieve.save_selection(run, task, found)
    run.save(task, "beliefs.npy", beliefs_of(found.clean, torch.zeros_like(found.clean).long()))


def filter_rare_classes(run: Run, task: int, labels: Tensor, rare: list[int]) -> None:
    """Replace what the task's filter has saved for these classes."""
    images = run.images(task)
    recipe = run.recipe(task, "expert_")
    clean = run.load(task, "clean.npy")
    confidence = run.load(task, "confidence.npy")
    for k in rare:
        own = labels == k
        clean[own] = True
        confidence[own] = 1
        if own.sum() >= FOLDS:
            apart = one_class_filter(images, own.to(run.device), experts(run, task), recipe)
            clean[own] = apart.clean.cpu()
            confidence[own] = apart.confidence.cpu()
    run.save(task, "clean.npy", clean)
    run.save(task, "confidence.npy", confidence)

    fitted = run.load(task, "filter.json")
    mixtures: list[Any] = [{} if k in rare else own for k, own in enumerate(fitted["mixtures"])]
    unlearnt = [k for k in fitted.get("unlearnt", []) if k not in rare]
    run.save(task, "filter.json", fitted | {"mixtures": mixtures, "unlearnt": unlearnt})
    if run.is_drafted(task, "beliefs.npy"):
        is_rare = torch.isin(labels, torch.tensor(rare))[:, None]
        beliefs = torch.where(is_rare, beliefs_of(clean, labels), run.load(task, "beliefs.npy"))
        run.save(task, "beliefs.npy", beliefs)


def filter_task(usual: Callable[[Run, int], None], run: Run, task: int) -> None:
    """The method's usual stage 02, but for a lone or rare class."""
    if len(run.classes(task)) == 1:
        return filter_lone_class(run, task)
    usual(run, task)
    labels = common.positions(run.labels(task), run.classes(task))
    counts = labels.bincount()
    if rare := common.rows_of(RARE * counts < counts.max()).tolist():
        filter_rare_classes(run, task, labels, rare)
