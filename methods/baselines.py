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
    places = (torch.rand(new, dtype=torch.float64) * (offered + 1 + torch.arange(new))).long()
    for sample, place in enumerate(places.tolist(), held):
        if len(slots) < size:
            slots.append(sample)
        elif place < size:
            slots[place] = sample
    return torch.tensor(slots)


def project(gradient: Tensor, reference: Tensor) -> Tensor:
    """A-GEM: remove the part of the gradient that would raise the memory's loss."""
    return (
        gradient - (gradient @ reference).clamp(max=0) / (reference @ reference + 1e-30) * reference
    )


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
    return loss + DERPP_BETA * F.cross_entropy(old, stored["labels"]) if method == "derpp" else loss


# ---- The shared loop ----


def train(
    method: str, model: ResNet18, images: Tensor, labels: Tensor, carried: Carried, recipe: Recipe
) -> Carried:
    """Train on one task. Returns what SI carries on to the next."""
    steps, parameters = recipe.epochs * recipe.epoch_steps(len(labels)), list(model.parameters())
    trainer = recipe.trainer(model, recipe.lr, steps, "model")
    start = flat(parameters)
    path, omega = torch.zeros_like(start), carried.get("omega", torch.zeros_like(start))
    view = partial(common.augment, any_orientation=recipe.any_orientation, mirror=recipe.mirror)

    def draw() -> tuple[Tensor, Carried]:
        rows = torch.randint(len(carried["labels"]), (recipe.batch_size,), device=images.device)
        stored = {name: carried[name][rows] for name in ["labels", "logits"]}
        return view(carried["images"][rows]), stored

    for batch in common.batches(
        torch.arange(len(labels), device=labels.device), recipe.batch_size, steps
    ):
        x, y = view(images[batch]), labels[batch]
        if method in REPLAYING and carried:
            replayed, stored = draw()
            logits, old = model(torch.cat([x, replayed])).chunk(2)
            trainer.step(replay_loss(method, logits, y, old, stored))
            continue
        loss = F.cross_entropy(model(x), y)
        if method == "agem" and carried:
            replayed, stored = draw()
            reference = gradient(F.cross_entropy(model(replayed), stored["labels"]), parameters)
            trainer.step(with_gradient(project(gradient(loss, parameters), reference), parameters))
        elif method == "si":
            before, g = flat(parameters), gradient(loss, parameters)
            trainer.step(with_gradient(g + 2 * SI_C * omega * (before - start), parameters))
            path -= g * (flat(parameters) - before)
        else:
            trainer.step(loss)
    return {"omega": omega + importance(path, flat(parameters) - start)} if method == "si" else {}


def remember(
    carried: Carried, model: ResNet18, images: Tensor, labels: Tensor, size: int
) -> Carried:
    """The reservoir after a task. A new entry's logits are those of this moment."""
    held, offered = len(carried.get("labels", [])), carried.get("offered", 0)
    slots = reservoir(held, int(offered), len(labels), size).to(labels.device)
    kept, rows = slots[slots < held], slots[slots >= held] - held
    new = {
        "images": images[rows],
        "labels": labels[rows],
        "logits": common.predict(model, images[rows]),
    }
    if held:
        new = {name: torch.cat([carried[name][kept], new[name]]) for name in new}
    return new | {"offered": torch.tensor(int(offered) + len(labels))}


def train_task(method: str, run: Run, task: int) -> None:
    everyone, recipe, size = run.seen(run.tasks[-1]), run.recipe(task), run.settings["memory"]
    if task == 1:
        model, carried = run.network(len(everyone)), {}
    else:
        model = ResNet18.restore(run.load(task - 1, "model.pt")).to(run.device)
        carried = {k: v.to(run.device) for k, v in run.load(task - 1, "carried.pt").items()}
    images, labels = run.images(task), common.positions(run.labels(task), everyone).to(run.device)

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
    seen, labels = run.seen(task), torch.cat([run.labels(each) for each in run.tasks])
    model, labels = run.network(len(seen)), common.positions(labels, seen).to(run.device)
    train("finetune", model, run.images(*run.tasks), labels, {}, run.recipe(task))
    run.save(task, "model.pt", model.checkpoint(seen))
