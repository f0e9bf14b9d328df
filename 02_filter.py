"""Stage 02: an auxiliary expert picks each task's clean samples (paper 3.2.1).

Reads   a task's images.npy, labels.npy and paths.json; for a class appended alone, decoys.npy
Writes  clean.npy       the clean subset, as a mask
        confidence.npy  how far the expert believes each label, from 0 to 1
        suspects.csv    the same for a person to review, worst first
        history.npy     its probability of each label, each time it was asked (Eq. 5's terms)
        expert.pt       the expert, which casts stage 03's votes
        filter.json     the estimated noise rate and the fitted mixtures

The functions number a task's classes from 0. An "outsider" is an image whose true class is not
in the task: under the paper's noise, most wrong labels are on outsiders.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import methods
from common import Recipe, ResNet18, Trainer, of_label
from folders import review
from support import workdir

FOLDS = 2  # of the cross-validation that estimates the noise rate
SURE_SHARE = 0.2  # this much of a class's predictions, the surest, is taken to be truly of it
GROWTH = [0.7, 0.85]  # each round's selection, as a share of the expected clean count, at most
ROUND_LR = 0.02  # of the warm-up's: at more, the expert grows sure of outsiders
MIN_SHARE = 0.2  # of each class is kept, however noisy it looks

NewExpert = Callable[[int], ResNet18]  # a fresh network with this many outputs


@dataclass
class Selection:
    expert: ResNet18
    clean: Tensor  # bool (N,)
    confidence: Tensor  # (N,)
    history: Tensor  # (epochs, N)
    mixtures: list[dict[str, list[float]]] = field(default_factory=list)  # one a class
    beliefs: Tensor | None = None  # (N, classes + 1)


def train_expert(
    expert: ResNet18,
    images: Tensor,
    labels: Tensor,
    pool: Tensor,
    recipe: Recipe,
    after_epoch: Callable[[], None] = lambda: None,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    trainer_class: type[Trainer] = Trainer,
) -> None:
    """Train on the samples in pool. Colours stay as they are: they help to tell outsiders."""
    steps = recipe.epoch_steps(len(pool))
    trainer = trainer_class(expert, recipe.lr, recipe.epochs * steps, "expert")
    for _ in range(recipe.epochs):
        for batch in common.batches(pool, recipe.batch_size, steps):
            x = common.spatial(common.to_float(images[batch]), recipe.any_orientation)
            trainer.step(loss(expert(x), labels[batch]))
        after_epoch()


# ---- How many labels are clean ----


def cross_validate(images: Tensor, labels: Tensor, new_expert: NewExpert, recipe: Recipe) -> Tensor:
    """Each image's class probabilities, from an expert that never saw its label."""
    classes = int(labels.max()) + 1
    fold = torch.randperm(len(labels), device=labels.device) % FOLDS
    held_out = torch.empty(len(labels), classes, device=labels.device)
    for k in range(FOLDS):
        expert = new_expert(classes)
        train_expert(expert, images, labels, (fold != k).nonzero()[:, 0], recipe)
        held_out[fold == k] = common.probabilities(expert, images[fold == k])
    return held_out


def flip_odds(probabilities: Tensor, labels: Tensor, classes: int) -> float:
    """How often an image of the task gets one given wrong label, for each time it gets its own.

    Read off the surest predictions, among which outsiders are rare.
    """
    sureness, predicted = probabilities.max(1)
    right = wrong = 0
    for k in range(classes):
        ranked = labels[predicted == k][sureness[predicted == k].argsort(descending=True)]
        sure = ranked[: round(SURE_SHARE * len(ranked))]
        right, wrong = right + int((sure == k).sum()), wrong + int((sure != k).sum())
    return min(wrong / (classes - 1) / max(right, 1), 0.9)


def expected_clean_counts(held_out: Tensor, labels: Tensor) -> list[int]:
    """The number of clean labels in each class, allowing for outsiders.

    Of the images predicted as k, outsiders carry every label equally often. So the lead of label
    k over the other labels is due to class k alone: its clean labels, less its flipped ones.
    """
    classes = held_out.shape[1]
    odds, counts = flip_odds(held_out, labels, classes), []
    for k in range(classes):
        given, size = labels[held_out.argmax(1) == k], int((labels == k).sum())
        lead = int((given == k).sum()) - int((given != k).sum()) / (classes - 1)
        counts.append(min(size, round(max(lead / (1 - odds), MIN_SHARE * size, 1))))
    return counts


# ---- The paper's filter ----


def fit_bgmm(confidence: Tensor) -> tuple[Tensor, dict[str, list[float]]]:
    """Two Gaussians on one class's confidences. Returns P(clean), the upper one's posterior."""
    from sklearn.mixture import GaussianMixture  # slow to import, and plus does without it

    if confidence.max() - confidence.min() < 1e-6:
        return torch.ones_like(confidence), {"weights": [], "means": [], "stds": []}
    values = confidence.cpu().double().numpy()[:, None]
    # With one variance for both, a higher confidence never looks less clean.
    bgmm = GaussianMixture(2, covariance_type="tied", random_state=0).fit(values)
    means, std = bgmm.means_[:, 0], bgmm.covariances_.item() ** 0.5
    mixture = {"weights": bgmm.weights_.tolist(), "means": means.tolist(), "stds": [std, std]}
    return confidence.new_tensor(bgmm.predict_proba(values)[:, means.argmax()]), mixture


def most_confident(confidence: Tensor, labels: Tensor, counts: list[int]) -> Tensor:
    """A mask of the counts[k] most confident samples of each class k."""
    chosen = torch.zeros_like(labels, dtype=torch.bool)
    for k, count in enumerate(counts):
        chosen[confidence.masked_fill(labels != k, -torch.inf).topk(count).indices] = True
    return chosen


def dscnl_filter(
    images: Tensor, labels: Tensor, new_expert: NewExpert, recipe: Recipe, keep_all: bool = False
) -> Selection:
    """Steps 1-4 of section 3.2.1. With keep_all, the warm-up alone: stage 03 needs an expert."""
    classes = int(labels.max()) + 1
    expert, history = new_expert(classes), []

    def record() -> None:
        history.append(of_label(common.probabilities(expert, images), labels))

    everything = torch.ones_like(labels, dtype=torch.bool)
    train_expert(expert, images, labels, everything.nonzero()[:, 0], recipe, record)
    if keep_all:
        return Selection(expert, everything, torch.stack(history).mean(0), torch.stack(history))

    expected = expected_clean_counts(cross_validate(images, labels, new_expert, recipe), labels)
    one_round = replace(recipe, epochs=1, lr=ROUND_LR * recipe.lr)
    for share in GROWTH:
        confidence = torch.stack(history).mean(0)  # Eq. 5, as an average
        # The threshold on P(clean) falls as the share grows.
        passed = [fit_bgmm(confidence[labels == k])[0] > 1 - share for k in range(classes)]
        counts = [
            max(1, min(int(above.sum()), round(share * count)))
            for above, count in zip(passed, expected, strict=True)
        ]
        selected = most_confident(confidence, labels, counts)
        train_expert(expert, images, labels, selected.nonzero()[:, 0], one_round, record)

    confidence = torch.stack(history).mean(0)
    mixtures = [fit_bgmm(confidence[labels == k])[1] for k in range(classes)]
    clean = most_confident(confidence, labels, expected)
    return Selection(expert, clean, confidence, torch.stack(history), mixtures)


def main() -> None:
    with workdir.open_run(2, __doc__) as run:
        for task in run.todo(2):
            torch.manual_seed(run.seed(2, task))
            images, labels = run.images(task), run.positions(task)
            find_clean = methods.filter_in_place_of(dscnl_filter, run, task)
            selection = find_clean(images, labels, run.network, run.recipe("expert_"))

            kept = int(selection.clean.sum())
            noise = 1 - kept / len(labels) if run.settings["filter"] else None
            run.save(task, "clean.npy", selection.clean)
            run.save(task, "confidence.npy", selection.confidence)
            run.save(task, "history.npy", selection.history)
            run.save(task, "expert.pt", selection.expert.checkpoint(run.classes(task)))
            run.save(
                task, "filter.json", {"estimated_noise": noise, "mixtures": selection.mixtures}
            )
            suspects = review.suspects(run, task, selection.confidence, selection.clean)
            run.save(task, "suspects.csv", suspects)
            print(f"task {task}: kept {kept} of {len(labels)} images ({kept / len(labels):.1%})")


if __name__ == "__main__":
    main()
