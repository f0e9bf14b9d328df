"""Check labels on fixed features, and fit a linear head to those that are believed.

Ridge regression scores each image as if it and its copies had been left out. The images that it is
surest of show how often each class gets each label, whatever the kind of noise. Bayes' rule then
gives each image's beliefs about its true class, and the regression is fitted again to those.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from methods import copies, ridge
from methods.ridge import Head, Ridge, Sums

ROUNDS = 5
SURE_SHARE = 0.5  # this much of a class's predictions, the surest, is taken to be truly of it
POOLED = 20  # images that the noise of all the classes counts for, in each one's
KEEP = 0.7  # a label that is believed less is rejected: a look costs less than a missed mistake
CHECKABLE = 5  # a class with fewer images cannot be checked
FEWEST = 10  # a class that would lose much, and keep fewer, was not learnt well enough to judge
HEAVY = 0.3  # more noise than this must explain the labels better than hard classes do
BIAS_PULL = 0.05  # the precision of a Gaussian prior on a class's bias, for each of its images
OPEN, KEPT, LEFT_OUT = 0, 1, 2  # a person's verdict on a label


class Labels(NamedTuple):
    """Each is (N,)."""

    now: Tensor
    first: Tensor  # as they were given, before anyone corrected them
    verdicts: Tensor

    @staticmethod
    def given(labels: Tensor) -> "Labels":
        return Labels(labels, labels, torch.full_like(labels, OPEN))


# ---- The noise ----


def transition_from_surest(scores: Tensor, given: Tensor) -> Tensor:
    """T[i, j], the probability that an image of class i is labelled j. given is one-hot."""
    classes = given.shape[1]
    sureness, predicted = scores.max(1)
    order = sureness.argsort(descending=True, stable=True)
    counts = torch.eye(classes) + 0.5 / classes  # so that a tiny class is mostly believed
    for k in range(classes):
        ranked = order[predicted[order] == k]
        counts[k] += given[ranked[: int(SURE_SHARE * len(ranked))]].sum(0)
    # A class's few counts are rough, so they lean toward the rate of all the classes together.
    stay = float(counts.trace() / counts.sum())
    pooled = torch.full_like(counts, (1 - stay) / (classes - 1)).fill_diagonal_(stay)
    return F.normalize(counts + POOLED * pooled, p=1)


def calibrate(scores: Tensor, chances: Tensor, fit_bias: bool) -> tuple[float, Tensor]:
    """The sharpness and class biases that make the given labels likeliest.

    chances[n, k] is the probability of image n's label, were it of class k.
    """
    scores = scores.T.contiguous()  # long rows are far quicker
    chances = chances.T.contiguous()
    sharpness = 10.0
    bias = torch.zeros(len(scores), 1)
    for _ in range(60):  # expectation-maximisation, with one Newton step each time
        p = (sharpness * scores + bias).softmax(0)
        joint = p * chances
        posterior = joint / joint.sum(0).clamp(min=1e-30)
        surprise = posterior - p
        mean_score = (p * scores).sum(0)
        curvature = (p * (scores - mean_score) ** 2).sum()
        # The small pull toward 10 stops a few easy images from making it sure of everything.
        slope = (surprise * scores).sum() - (sharpness - 10) / 100
        step = slope / (curvature + 0.01)
        sharpness += float(step.clamp(-sharpness / 2, sharpness / 2))
        if fit_bias:
            # Where classes are far apart, nothing but their prior would hold the biases still.
            sizes = p.sum(1, keepdim=True) + 1
            bias = bias + surprise.sum(1, keepdim=True) / sizes - BIAS_PULL * bias
    return sharpness, bias[:, 0]


def explain(scores: Tensor, chances: Tensor, fit_bias: bool) -> tuple[Tensor, float]:
    """P(true class | image, label), and the log likelihood of the labels."""
    sharpness, bias = calibrate(scores, chances, fit_bias)
    joint = (sharpness * scores + bias).softmax(1) * chances + 1e-30 * chances
    return F.normalize(joint, p=1, eps=1e-38), float(joint.sum(1).log().sum())


def classes_overlap(scores: Tensor, given: Tensor, transition: Tensor, fit_bias: bool) -> bool:
    """Whether what looks like heavy noise is explained about as well by no noise at all."""
    if transition.diag().mean() > 1 - HEAVY:
        return False
    # Classes that overlap have images at every distance from the border between them.
    best, second = scores.topk(2).values.T
    near, far = (best - second).quantile(torch.tensor([0.25, 0.75]))
    if near > far / 2:
        return False
    _, with_noise = explain(scores, given @ transition.T, fit_bias)
    _, without_noise = explain(scores, given, fit_bias)
    gain = with_noise - without_noise
    return bool(gain < min(4 * given.shape[1], 0.05 * len(given)))


def log_chances(scores: Tensor) -> Tensor:
    """Ridge scores are rough probabilities, and their logarithms calibrate better than they do."""
    return (F.softplus(scores, beta=10) + 0.01).log() / 5


# ---- The check ----


def first_of_each(features: Tensor, labels: Labels) -> Tensor:
    """For each image, the first row that has just its features, labels and verdict."""
    firsts: dict[tuple[int, ...], int] = {}
    hashes = [hash(x.tobytes()) for x in features.numpy()]
    keys = zip(hashes, *(column.tolist() for column in labels), strict=True)
    rows = [firsts.setdefault(key, row) for row, key in enumerate(keys)]
    return torch.tensor(rows, dtype=torch.int64)


def check_labels(
    features: Tensor, labels: Labels, earlier: Sums, near: Tensor | None = None
) -> tuple[Tensor, Head]:
    """Each image's beliefs about its true class, and the head. Exact copies count once.

    near is copies.neighbours(features).possible, for a caller that already has it.
    """
    rows, places = first_of_each(features, labels).unique(return_inverse=True)
    if len(rows) < len(features):
        features = features[rows]
        labels = Labels(*(column[rows] for column in labels))
        near = None if near is None else copies.among(near, rows)
    if near is None:
        near = copies.neighbours(features).possible
    beliefs, head = check_distinct(features, labels, earlier, near)
    return beliefs[places], head


def check_distinct(
    features: Tensor, labels: Labels, earlier: Sums, near: Tensor
) -> tuple[Tensor, Head]:
    classes = earlier.xy.shape[1]
    used = labels.verdicts != LEFT_OUT
    rows = common.rows_of(used)
    training = features if used.all() else features[rows]  # which spares a copy
    regression = Ridge(training, earlier, copies.among(near, rows))
    fit_bias = not earlier.images

    def fit(targets: Tensor) -> tuple[Tensor, Head]:
        scores = torch.empty_like(targets)
        scores[used], head = regression.fit(targets[used])
        scores[~used] = ridge.scores(head, features[~used])
        return scores, head

    # A reviewer corrects the surest mistakes, which are the ones that show the noise. So the noise
    # is estimated from the labels as first given, and the verdicts only teach the regression.
    given = F.one_hot(labels.now, classes).float()
    first = F.one_hot(labels.first, classes).float()
    sizes = given[used].sum(0) + earlier.sizes
    targets = given
    overlap = None
    unlearnt = sizes < CHECKABLE
    for _ in range(ROUNDS):
        scores, _ = fit(targets)
        transition = transition_from_surest(scores, first)
        if overlap is None:
            overlap = classes_overlap(scores, first, transition, fit_bias)
        if overlap:
            transition = torch.eye(classes).lerp(transition, 0.2)
        beliefs, _ = explain(scores, first @ transition.T, fit_bias)
        beliefs = torch.where((labels.verdicts == KEPT)[:, None], given, beliefs)
        believed = (given * (beliefs >= KEEP))[used].sum(0) + earlier.sizes
        unlearnt |= believed < (0.6 * sizes).clamp(max=FEWEST)
        targets = torch.where(unlearnt[labels.now, None], given, beliefs)

    scores, head = fit(targets)
    chances = torch.where(unlearnt[labels.now, None], given, first @ transition.T)
    sharpness, bias = calibrate(scores, chances, fit_bias)
    offset = (bias - bias.mean()) / sharpness
    head["offset"] += offset
    head["sharpness"], _ = calibrate(log_chances(scores + offset), chances, fit_bias=False)
    head |= regression.sums(targets[used]) | regression.familiarity()

    # A class is predicted as if it were at least as common as the middle one. Where classes
    # overlap, that would cost the others too much.
    if not overlap:
        counts = head["xy"][-1].float().clamp(min=1)
        lift = counts.clamp(min=counts.median()) / counts
        head["offset"] += lift.log() / sharpness
    head |= {"empty": sizes == 0, "transition": transition, "overlap": overlap}
    # A label that cannot be checked is kept, but its belief is what the other images make of it.
    unchecked = unlearnt[labels.now] & (labels.verdicts != KEPT)
    beliefs[unchecked] = (sharpness * (scores + offset))[unchecked].softmax(1)
    return beliefs, head | {"unlearnt": common.rows_of(unlearnt).tolist()}


def kept(beliefs: Tensor, labels: Tensor, head: Head) -> Tensor:
    unchecked = torch.isin(labels, labels.new_tensor(head["unlearnt"]))
    return (common.of_label(beliefs, labels) >= KEEP) | unchecked


def cautions(head: Head, names: list[str]) -> list[str]:
    """What the check could not judge."""
    said = [
        f"{names[k]!r} has too few images to be checked, so its labels are kept"
        for k in head["unlearnt"]
    ]
    if head["overlap"]:
        said.append("the classes overlap too much to tell wrong labels from hard images")
    return said


# ---- Using the head ----


def probabilities(head: Head, features: Tensor) -> Tensor:
    scores = ridge.scores(head, features)
    logits: Tensor = head["sharpness"] * log_chances(scores)
    return logits.masked_fill(head["empty"], -torch.inf).softmax(1)
