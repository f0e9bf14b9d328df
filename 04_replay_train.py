"""Stage 04: soft replay with Mixup trains the model, task after task (paper 3.2.3).

Reads   a task's images.npy, labels.npy and clean.npy; the previous task's memory.pt and model.pt;
        for plus, also the task's beliefs.npy
Writes  model.pt  one network, with one head over all the classes seen so far

The functions take the task's images followed by the memory's, and number the classes as the head
does, in the order in which they came.
"""

import copy
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import workdir
from common import Recipe, ResNet18

ALPHA = 1.0  # of Mixup's Beta(alpha, alpha)

MEMORY_SHARE = 0.375  # plus: of each batch
UNSEEN_WEIGHT = 0.3  # plus: "a class still to come" is the least reliable of its labels
DISTILLATION = 0.25  # plus: the weight of the previous model's opinion
TEMPERATURE = 2.0  # plus: of that opinion


def grow(previous: ResNet18, old: int, outputs: int) -> ResNet18:
    """A copy of the model with a wider head, whose first rows are the old classes'."""
    model = copy.deepcopy(previous)
    model.head = nn.Linear(previous.head.in_features, outputs).to(previous.head.weight.device)
    with torch.no_grad():
        model.head.weight[:old] = previous.head.weight[:old]
        model.head.bias[:old] = previous.head.bias[:old]
    return model


# ---- The paper's soft replay ----


def draw_lambda(count: int, alpha: float, device: torch.device) -> Tensor:
    """lambda' = max(lambda, 1 - lambda), with lambda ~ Beta(alpha, alpha)."""
    concentration = torch.full((count,), alpha, device=device)
    # Validating the arguments would wait for the GPU.
    lam = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    return torch.maximum(lam, 1 - lam)


def mixup(x: Tensor, y: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 11. The batch is shuffled, so each sample's neighbour is a random partner."""
    return x.roll(1, 0).lerp(x, lam[:, None, None, None]), y.roll(1, 0).lerp(y, lam[:, None])


def soft_replay_loss(model: nn.Module, x: Tensor, y: Tensor, lam: Tensor, beta: float) -> Tensor:
    """Eq. 14, for one-hot y."""
    if beta == 0:
        return F.cross_entropy(model(x), y)
    x_mix, y_mix = mixup(x, y, lam)
    logits, logits_mix = model(torch.cat([x, x_mix])).chunk(2)
    return F.cross_entropy(logits, y) + beta * F.cross_entropy(logits_mix, y_mix)  # Eq. 12


def soft_replay(
    model: ResNet18, images: Tensor, labels: Tensor, pool: Tensor, recipe: Recipe, beta: float = 1.0
) -> int:
    """Eq. 13: train on pool, the clean subset and the memory alike. Returns the steps taken."""
    steps = recipe.epochs * recipe.epoch_steps(len(pool))
    trainer = recipe.trainer_class(model, recipe.lr, steps, "model")
    targets = F.one_hot(labels, model.head.out_features).float()
    for batch in common.batches(pool, recipe.batch_size, steps):
        x = common.augment(images[batch], recipe.any_orientation)
        lam = draw_lambda(len(batch), ALPHA, x.device)
        trainer.step(soft_replay_loss(model, x, targets[batch], lam, beta))
    return steps


# ---- plus: learn from every image. The head's last output means "a class still to come" ----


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
) -> int:
    """Train on soft targets. The last `stored` images are the memory. Returns the steps taken."""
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

    trainer = recipe.trainer_class(model, recipe.lr, steps, "model")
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
    return steps


def plus_targets(
    run: workdir.Run, task: int, images: Tensor, labels: Tensor, previous: ResNet18 | None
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


def train_task(run: workdir.Run, task: int) -> None:
    seen, own, recipe = run.seen(task), run.classes(task), run.recipe()
    plus = run.settings["method"] == "plus"
    given, clean = run.labels(task), run.clean(task)
    if task == 1:
        images, labels, previous, prior = run.images(task), given, None, []
        model = run.network(len(seen) + plus)
    else:
        memory, checkpoint = run.load(task - 1, "memory.pt"), run.load(task - 1, "model.pt")
        images = run.images(task, extra=memory["images"])
        labels, prior = torch.cat([given, memory["labels"]]), checkpoint["prior"]
        previous = ResNet18.restore(checkpoint).to(run.device).eval()
        model = grow(previous, len(seen) - len(own), len(seen) + plus)
    labels, stored = common.positions(labels, seen).to(run.device), len(labels) - len(given)

    start = time.perf_counter()
    if plus:
        targets = plus_targets(run, task, images, labels, previous)
        steps = balanced_replay(model, previous, images, targets, stored, recipe)
        # Its head favours no class, so predictions weigh in how common each class has been.
        prior, turns = prior + [int((given[clean] == label).sum()) for label in own], recipe.turns
    else:
        pool = F.pad(clean, (0, stored), value=True).nonzero()[:, 0].to(run.device)
        steps = soft_replay(model, images, labels, pool, recipe, run.settings["beta"])
        prior, turns = [1] * len(seen), 1
    seconds = time.perf_counter() - start

    run.save(task, "model.pt", model.checkpoint(seen, prior=prior, turns=turns))
    print(f"task {task}: {len(seen)} classes, {steps} steps in {seconds:.1f} s")


if __name__ == "__main__":
    workdir.launch(4, __doc__, train_task)
