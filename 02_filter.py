"""Stage 02: an auxiliary expert picks each task's clean samples (paper 3.2.1).

Reads   a task's images.npy, labels.npy and paths.json; for a class appended alone, decoys.npy
Writes  clean.npy       the clean subset, as a mask
        confidence.npy  how far the expert believes each label, from 0 to 1
        suspects.csv    the same for a person to review, worst first
        history.npy     its probability of each label, each time it was asked (Eq. 5's terms)
        expert.pt       the expert, which casts stage 03's votes
        filter.json     the estimated noise rate and the fitted mixtures
        beliefs.npy     plus only: each image's probability of each class, and of none of them.
                        A row sums to the image's weight in training

The functions number a task's classes from 0. An "outsider" is an image whose true class is not
in the task: under the paper's noise, most wrong labels are on outsiders.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import storage
import workdir
from common import Recipe, ResNet18, Trainer

FOLDS = 2  # of the cross-validation that estimates the noise rate
SURE_SHARE = 0.2  # this much of a class's predictions, the surest, is taken to be truly of it
GROWTH = [0.7, 0.85]  # each round's selection, as a share of the expected clean count, at most
ROUND_LR = 0.02  # of the warm-up's: at more, the expert grows sure of outsiders
MIN_SHARE = 0.2  # of each class is kept, however noisy it looks

FLIP = 0.1  # plus: the chance that its expert allows for a wrong label on one of its own classes
DECOY_WEIGHT = 3.6  # plus: 2 would break even, had the expert not seen the labels
LOPSIDED = 1.6  # plus: outsiders with one label outnumber those with another by less than this
MEMORISED = 0.06  # plus: a late fall in the expert's miss rate that may mean learning by heart
DOUBTED = 0.3  # plus: the weight of a label that the paper's filter, standing in, rejects

RARE = 8  # a class this many times smaller than its task's largest is filtered on its own
RARE_DECOY_WEIGHT = 0.7  # 1 would cut where both sides are as dense: spare a scarce image instead

NewExpert = Callable[[int], ResNet18]  # a fresh network with this many outputs


@dataclass
class Selection:
    expert: ResNet18
    clean: Tensor  # bool (N,)
    confidence: Tensor  # (N,)
    history: Tensor  # (epochs, N)
    mixtures: list[dict[str, list[float]]] = field(default_factory=list)  # one a class
    beliefs: Tensor | None = None  # (N, classes + 1)


def of_label(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.gather(1, labels[:, None])[:, 0]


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


# ---- plus: an expert with an output for outsiders ----


def outsider_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-log P(given label), when the last output stands for outsiders, whose labels are random."""
    classes, p = logits.shape[1] - 1, logits.softmax(1)
    own, outsider = of_label(p, labels), p[:, -1]
    others = 1 - own - outsider
    return -((1 - FLIP) * own + FLIP * others / (classes - 1) + outsider / classes).log().mean()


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
    weight = DECOY_WEIGHT / (1 + flip_odds(probabilities, labels, classes)) ** 3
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
    classes, misses = int(labels.max()) + 1, []

    def miss_rate(scores: Tensor, given: Tensor) -> Tensor:
        return (scores[:, :classes].argmax(1) != given).float().mean()

    def loss(logits: Tensor, given: Tensor) -> Tensor:
        misses.append(miss_rate(logits, given))
        return outsider_loss(logits, given)

    expert, everything = new_expert(classes + 1), torch.arange(len(labels), device=labels.device)
    train_expert(
        expert, images, labels, everything, recipe, loss=loss, trainer_class=recipe.trainer_class
    )
    probabilities = common.probabilities(expert, images, recipe.turns)

    # Wrong labels learnt by heart hide the decoys. Cross-validation is proof against that.
    if learnt_by_heart(torch.stack(misses), miss_rate(probabilities, labels)):
        brief = replace(recipe, epochs=recipe.epochs // 3 + 1, batch_size=recipe.batch_size // 2)
        result = dscnl_filter(images, labels, new_expert, brief)
        # Many of its rejects are right, so none is called an outsider: their labels count for less.
        weight = torch.where(result.clean, 1.0, DOUBTED)
        return replace(result, beliefs=weight[:, None] * F.one_hot(labels, classes + 1))

    beliefs = beliefs_from(probabilities, labels)
    confidence, history = of_label(beliefs, labels), of_label(probabilities, labels)[None]
    floor = (MIN_SHARE * labels.bincount()).ceil().long().tolist()
    clean = (beliefs.argmax(1) == labels) | most_confident(confidence, labels, floor)
    return Selection(expert, clean, confidence, history, beliefs=beliefs)


# ---- Outside the paper's setting: a class that comes alone, or is rare in its task ----


def own_or_outsider(own: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Beliefs that give each label the probability own, and the rest to "outsider"."""
    return torch.cat([own[:, None] * F.one_hot(labels, classes), 1 - own[:, None]], dim=1)


def one_class_filter(
    images: Tensor, labelled: Tensor, new_expert: NewExpert, recipe: Recipe
) -> Selection:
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
        train_expert(expert, images, (~labelled).long(), pool, recipe)
        score[held_out] = common.probabilities(expert, images[held_out], recipe.turns)[:, 0]
    score = score.logit(1e-7)
    cut = decoy_cut(score, labelled, RARE_DECOY_WEIGHT * len(sides[0]) / len(sides[1]))
    margin = (score - cut)[labelled]
    return Selection(expert, margin >= 0, margin.sigmoid(), score[labelled].sigmoid()[None])


def refilter_rare(
    result: Selection, images: Tensor, labels: Tensor, new_expert: NewExpert, recipe: Recipe
) -> None:
    """A task's expert all but ignores a rare class, and would reject most of it."""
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


# ---- Files ----


def select(run: workdir.Run, task: int, labels: Tensor) -> Selection:
    recipe = run.recipe("expert_")
    if len(run.classes(task)) == 1 and run.settings["filter"]:
        decoys = run.load(task, "decoys.npy") if run.has(task, "decoys.npy") else labels[:0]
        if min(len(labels), len(decoys)) >= FOLDS:
            images = run.images(task, extra=decoys)
            labelled = torch.arange(len(images), device=run.device) < len(labels)
            result = one_class_filter(images, labelled, run.network, recipe)
            return replace(result, beliefs=own_or_outsider(result.confidence, labels, 1))
        print(f"task {task}: with too few images to tell its one class from, all are kept")
        ones = torch.ones_like(labels, dtype=torch.float)
        beliefs = own_or_outsider(ones, labels, 1)
        return Selection(run.network(1), ones.bool(), ones, ones[None], beliefs=beliefs)

    images = run.images(task)
    if not run.settings["filter"]:
        return dscnl_filter(images, labels, run.network, recipe, keep_all=True)
    if run.settings["method"] == "dscnl":
        result = dscnl_filter(images, labels, run.network, recipe)
    else:
        result = plus_filter(images, labels, run.network, recipe)
        if result.mixtures:
            print(f"task {task}: the expert learnt labels by heart, so the paper's filter stood in")
    refilter_rare(result, images, labels, run.network, recipe)
    return result


def write_suspects(run: workdir.Run, task: int, result: Selection) -> None:
    names = [run.info["class_names"][label] for label in run.labels(task).tolist()]
    confidence, kept = result.confidence.tolist(), result.clean.tolist()
    paths = [f"images.npy[{row}]" for row in range(len(names))]
    if run.has(task, "paths.json"):
        paths = run.load(task, "paths.json")
    rows = sorted(zip(paths, names, confidence, kept, strict=True), key=lambda row: row[2])
    cells = [[path, name, f"{p:.6f}", "yes" if keep else "no"] for path, name, p, keep in rows]
    header = ["path", "label", "confidence", "kept"]
    storage.save_csv(run.path(task, "suspects.csv"), [header, *cells])


def filter_task(run: workdir.Run, task: int) -> None:
    labels = common.positions(run.labels(task), run.classes(task)).to(run.device)
    result = select(run, task, labels)
    kept = int(result.clean.sum())
    noise = 1 - kept / len(labels) if run.settings["filter"] else None
    if result.beliefs is not None:
        run.save(task, "beliefs.npy", result.beliefs)
    run.save(task, "expert.pt", result.expert.checkpoint(run.classes(task)))
    run.save(task, "history.npy", result.history)
    run.save(task, "confidence.npy", result.confidence)
    run.save(task, "filter.json", {"estimated_noise": noise, "mixtures": result.mixtures})
    write_suspects(run, task, result)
    run.save(task, "clean.npy", result.clean)
    print(f"task {task}: kept {kept} of {len(labels)} images ({kept / len(labels):.1%})")


if __name__ == "__main__":
    workdir.launch(2, __doc__, filter_task)
