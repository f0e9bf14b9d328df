"""--method frozen, in place of stage 04: learning with no stored images.

Reads   a task's images.npy, labels.npy and clean.npy; pretrained.pt; the previous task's model.pt
Writes  model.pt  the pretrained network, never trained, under a linear discriminant as its head

All that passes from task to task is each class's count and mean feature, and one scatter matrix.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from support.workdir import Run

LEVELS = 4  # ImageNet's last features are about objects. The earlier ones know colour and texture
SHRINKAGE = 0.01  # of the covariance, toward its diagonal


def class_statistics(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's mean, and the scatter of all the features about their own class's mean."""
    members = F.one_hot(labels).to(features.dtype)
    means = members.T @ features / members.sum(0)[:, None]
    centred = features - means[labels]
    return means, centred.T @ centred


def discriminant(means: Tensor, covariance: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """The weight and bias whose softmax is the posterior of Gaussians with this one covariance."""
    diagonal = covariance.diag() + 1e-3 * covariance.diag().mean() + 1e-9  # a unit may be dead
    weight = torch.linalg.solve(covariance.lerp(diagonal.diag(), shrinkage), means.T).T
    return weight, -(weight * means).sum(1) / 2


def learn_task(run: Run, task: int) -> None:
    seen, turns, clean = run.seen(task), run.recipe().turns, run.clean(task)
    images, labels = run.images(task), common.positions(run.labels(task), run.classes(task))[clean]
    model = run.network(len(seen), LEVELS)
    head, model.head = model.head, nn.Identity()  # type: ignore[assignment]
    views = [partial(torch.rot90, k=turn, dims=(2, 3)) for turn in range(turns)]
    features = torch.cat([common.predict(model, images, view).cpu()[clean] for view in views])

    means, scatter = class_statistics(features.double(), labels.repeat(turns))
    counts = labels.bincount().tolist()
    if task > 1:
        old = run.load(task - 1, "model.pt")
        means, scatter = torch.cat([old["means"], means]), old["scatter"] + scatter
        counts = old["prior"] + counts
    weight, bias = discriminant(means, scatter / (turns * sum(counts)), SHRINKAGE)
    head.load_state_dict({"weight": weight, "bias": bias})
    model.head = head
    checkpoint = model.checkpoint(seen, prior=counts, turns=turns, means=means, scatter=scatter)
    run.save(task, "model.pt", checkpoint)
