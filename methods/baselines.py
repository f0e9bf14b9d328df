"""The baselines, in place of stage 04: finetune, si, er, der, agem, derpp, er-ace and joint.

Reads   a task's images.npy and labels.npy; the previous task's model.pt and carried.pt
Writes  model.pt
        carried.pt  the reservoir (images, labels, logits, offered), or SI's importance

They trust every label, and share stage 04's network, augmentation, optimiser and schedule. The
head has an output for every class of the run from the start, as DER needs. The reservoir takes a
task in when its training ends (ER-ACE's, before it starts), and a step replays as many images
as it has new ones.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Recipe, ResNet18
from support.workdir import Run

DER_ALPHA = 0.3  # the weight of the stored logits
DERPP_BETA = 0.5  # the weight of the stored labels, in DER++
SI_C = 1.0  # the weight of SI's penalty
SI_XI = 0.1  # keeps a weight that barely moved from looking important

REPLAYING = ["er", "der", "derpp", "er-ace"]

Carried = dict[str, Any]


def flat(tensors: list[Any]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient(loss: Tensor, parameters: list[Any]) -> Tensor:
    return flat(list(torch.autograd.grad(loss, parameters)))


def with_gradient(wanted: Tensor, parameters: list[Any]) -> Tensor:
    """A loss whose gradient is this vector."""
    return torch.cat([parameter.flatten() for parameter in parameters]) @ wanted


# ---- The defining rules ----


def reservoir(held: int, offered: int, new: int, size: int) -> Tensor:
    """Which of the held and then the new samples to hold: each ever offered is as likely as any."""
    slots = list(range(held))
    offered_so_far = offered + 1 + torch.arange(new)
    places = (torch.rand(new, dtype=torch.float64) * offered_so_far).long()
    for sample, place in enumerate(places.tolist(), held):
        if len(slots) < size:
            slots.append(sample)
        elif place < size:
            slots[place] = sample
    return torch.tensor(slots)


def project(gradient: Tensor, reference: Tensor) -> Tensor:
    """A-GEM: remove the part of the gradient that would raise the memory's loss."""
    harm = (gradient @ reference).clamp(max=0)
    return gradient - harm / (reference @ reference + 1e-30) * reference


def importance(path: Tensor, moved: Tensor, xi: float = SI_XI) -> Tensor:
    """SI's Omega: the fall in loss owed to each weight, over the square of how far it moved."""
    return (path / (moved**2 + xi)).clamp(min=0)


def replay_loss(method: str, logits: Tensor, y: Tensor, old: Tensor, stored: Carried) -> Tensor:
    """The loss on a new batch (logits, y) and on the logits old of a batch of the memory."""
    if method == "er":
        return F.cross_entropy(torch.cat([logits, old]), torch.cat([y, stored["labels"]]))
    if method == "er-ace":  # the new images compete only among their batch's own classes
        absent = F.one_hot(y, logits.shape[1]).sum(0) == 0
        new = F.cross_entropy(logits.masked_fill(absent, -torch.inf), y)
        return new + F.cross_entropy(old, stored["labels"])
    loss = F.cross_entropy(logits, y) + DER_ALPHA * F.mse_loss(old, stored["logits"])
    if method == "derpp":
        loss = loss + DERPP_BETA * F.cross_entropy(old, stored["labels"])
    return loss


# ---- The shared loop ----


def train(
    method: str, model: ResNet18, images: Tensor, labels: Tensor, carried: Carried, recipe: Recipe
) -> Carried:
    """Train on one task. Returns what SI carries on to the next."""
    steps = recipe.epochs * recipe.epoch_steps(len(labels))
    parameters = list(model.parameters())
    trainer = recipe.trainer(model, recipe.lr, steps, "model")
    start = flat(parameters)
    path = torch.zeros_like(start)
    omega = carried.get("omega", torch.zeros_like(start))
    view = partial(common.augment, any_orientation=recipe.any_orientation, mirror=recipe.mirror)

    def draw() -> tuple[Tensor, Carried]:
        rows = torch.randint(len(carried["labels"]), (recipe.batch_size,), device=images.device)
        stored = {name: carried[name][rows] for name in ["labels", "logits"]}
        return view(carried["images"][rows]), stored

    everything = torch.arange(len(labels), device=labels.device)
    for batch in common.batches(everything, recipe.batch_size, steps):
        x = view(images[batch])
        y = labels[batch]
        if method in REPLAYING and carried:
            replayed, stored = draw()
            logits, old = model(torch.cat([x, replayed])).chunk(2)
            trainer.step(replay_loss(method, logits, y, old, stored))
            continue
        loss = F.cross_entropy(model(x), y)
        if method == "agem" and carried:
            replayed, stored = draw()
            reference = gradient(F.cross_entropy(model(replayed), stored["labels"]), parameters)
            projected = project(gradient(loss, parameters), reference)
            trainer.step(with_gradient(projected, parameters))
        elif method == "si":
            before = flat(parameters)
            g = gradient(loss, parameters)
            pull_back = 2 * SI_C * omega * (before - start)  # the gradient of SI's penalty
            trainer.step(with_gradient(g + pull_back, parameters))
            path -= g * (flat(parameters) - before)
        else:
            trainer.step(loss)
    if method != "si":
        return {}
    return {"omega": omega + importance(path, moved=flat(parameters) - start)}


def remember(
    carried: Carried, model: ResNet18, images: Tensor, labels: Tensor, size: int
) -> Carried:
    """The reservoir after a task. A new entry's logits are those of this moment."""
    held = len(carried.get("labels", []))
    offered = carried.get("offered", 0)
    slots = reservoir(held, int(offered), len(labels), size).to(labels.device)
    kept = slots[slots < held]
    rows = slots[slots >= held] - held
    new = {
        "images": images[rows],
        "labels": labels[rows],
        "logits": common.predict(model, images[rows]),
    }
    if held:
        new = {name: torch.cat([carried[name][kept], new[name]]) for name in new}
    return new | {"offered": torch.tensor(int(offered) + len(labels))}


def train_task(method: str, run: Run, task: int) -> None:
    everyone = run.seen(run.tasks[-1])
    recipe = run.recipe(task)
    size = run.settings["memory"]
    if task == 1:
        model = run.network(len(everyone))
        carried = {}
    else:
        model = ResNet18.restore(run.load(task - 1, "model.pt")).to(run.device)
        carried = {k: v.to(run.device) for k, v in run.load(task - 1, "carried.pt").items()}
    images = run.images(task)
    labels = common.positions(run.labels(task), everyone).to(run.device)

    if method == "er-ace":  # replay alone sets new classes against old, so it must hold them
        after = remember(carried, model, images, labels, size)
        train(method, model, images, labels, after if carried else {}, recipe)
    else:
        after = train(method, model, images, labels, carried, recipe)
        if method in [*REPLAYING, "agem"]:
            after = remember(carried, model, images, labels, size)
    run.save(task, "carried.pt", {name: value.cpu() for name, value in after.items()})
    run.save(task, "model.pt", model.checkpoint(run.seen(task)))


def train_jointly(run: Run, task: int) -> None:
    """One model, from every task's images at once."""
    seen = run.seen(task)
    labels = torch.cat([run.labels(each) for each in run.tasks])
    labels = common.positions(labels, seen).to(run.device)
    model = run.network(len(seen))
    train("finetune", model, run.images(*run.tasks), labels, {}, run.recipe(task))
    run.save(task, "model.pt", model.checkpoint(seen))
