"""Check labels on fixed features, and fit a linear head to those that are believed.

Ridge regression scores each image as if it had been left out. The images that it is surest of show
how often each class gets each label, whatever the kind of noise. Bayes' rule then gives each
image's beliefs about its true class, and the regression is fitted again to those.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ROUNDS = 5
STRENGTHS = 10 ** torch.arange(1, 5.1, 0.5)  # of the ridge, on standardised features
SURE_SHARE = 0.5  # this much of a class's predictions, the surest, is taken to be truly of it
KEEP = 0.7  # a label that is believed less is rejected: a look costs less than a missed mistake
FEWEST = 10  # a class that would lose much, and keep fewer, was not learnt well enough to judge
HEAVY = 0.3  # more noise than this must explain the labels better than hard classes do
FAMILIAR = 0.98  # the share of the training images that are not called unknown
CHUNK = 8192  # images made float64 at a time

Head = dict[str, Any]


class Sums(NamedTuple):
    """All that the regression needs of some images. X has a last column of ones."""

    xx: Tensor
    xy: Tensor

    def plus(self, other: "Sums") -> "Sums":
        """The other may have more classes."""
        wider = F.pad(self.xy, (0, other.xy.shape[1] - self.xy.shape[1]))
        return Sums(self.xx + other.xx, wider + other.xy)


def no_sums(width: int, classes: int) -> Sums:
    return sums_of(torch.empty(0, width), torch.empty(0, classes))


def sums_of(features: Tensor, targets: Tensor, squares: bool = True) -> Sums:
    width = features.shape[1] + 1
    xx, xy = (torch.zeros(width, n, dtype=torch.float64) for n in (width, targets.shape[1]))
    for x, y in zip(features.split(CHUNK), targets.split(CHUNK), strict=True):
        x = F.pad(x.double(), (0, 1), value=1)
        xy.addmm_(x.T, y.double())
        if squares:
            xx.addmm_(x.T, x)
    return Sums(xx, xy)


class Ridge:
    """Ridge regression on these features, and on earlier images of which only sums are left."""

    def __init__(self, features: Tensor, earlier: Sums) -> None:
        self.features, self.earlier = features, earlier
        self.xx = earlier.xx + sums_of(features, features[:, :0]).xx
        self.count = float(self.xx[-1, -1])
        self.mean = self.xx[-1, :-1] / self.count
        scatter = self.xx[:-1, :-1] - self.count * self.mean.outer(self.mean)
        variance = scatter.diag().clamp(min=0) / self.count
        scale = (variance + 1e-3 * variance.mean() + 1e-12).rsqrt()  # a unit may be dead
        values, vectors = torch.linalg.eigh(scatter * scale.outer(scale))
        self.spread, self.basis = values.clamp(min=0).float(), scale[:, None] * vectors
        self.turned = torch.empty(features.shape)
        for part, x in zip(self.turned.split(CHUNK), features.split(CHUNK), strict=True):
            part.copy_((x.float() - self.mean.float()) @ self.basis.float())
        self.shrink = 1 / (self.spread[:, None] + STRENGTHS)
        leverages = [part.square() @ self.shrink for part in self.turned.split(CHUNK)]
        self.leverage = (torch.cat(leverages) + 1 / self.count).clamp(max=0.999)

    def fit(self, targets: Tensor) -> tuple[Tensor, Head]:
        """Each image's scores when it is left out, at the strength that makes them best."""
        xy = self.earlier.plus(sums_of(self.features, targets, squares=False)).xy
        moments = (self.basis.T @ (xy[:-1] - self.mean.outer(xy[-1]))).float()
        shares = (xy[-1] / self.count).float()

        def left_out(k: int) -> Tensor:
            fitted: Tensor = self.turned @ (self.shrink[:, k, None] * moments) + shares
            return (fitted - self.leverage[:, k, None] * targets).div(1 - self.leverage[:, k, None])

        best = min(
            range(len(STRENGTHS)), key=lambda k: (left_out(k) - targets).square().sum().item()
        )
        weight = self.basis.float() @ (self.shrink[:, best, None] * moments)
        head = {"mean": self.mean.float(), "weight": weight, "offset": shares}
        return left_out(best), head | {"xx": self.xx, "xy": xy}

    def familiarity(self) -> Head:
        """The Mahalanobis distance within which nearly all the left-out training images lie."""
        distances = (self.leverage[:, 0] - 1 / self.count) / (1 - self.leverage[:, 0])
        reach = float(distances.quantile(FAMILIAR, interpolation="higher")) if len(distances) else 0
        if self.earlier.xx[
            -1, -1
        ]:  # the earlier images' own distances are lost, but not their mean
            typical = float(self.spread @ self.shrink[:, 0]) / self.count
            reach = max(reach, 2 * typical / (1 - typical))
        return {"whiten": self.basis.float() * self.shrink[:, 0].sqrt(), "reach": reach}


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
    return F.normalize(counts, p=1)


def calibrate(scores: Tensor, chances: Tensor, fit_bias: bool) -> tuple[float, Tensor]:
    """The sharpness and class biases that make the given labels likeliest.

    chances[n, k] is the probability of image n's label, were it of class k.
    """
    sharpness, bias = 10.0, torch.zeros(scores.shape[1])
    for _ in range(60):  # expectation-maximisation, with one Newton step each time
        p = (sharpness * scores + bias).softmax(1)
        beliefs = F.normalize(p * chances, p=1, eps=1e-30)
        curvature = (p * (scores - (p * scores).sum(1, keepdim=True)) ** 2).sum()
        # The small pull toward 10 stops a few easy images from making it sure of everything.
        step = (((beliefs - p) * scores).sum() - (sharpness - 10) / 100) / (curvature + 0.01)
        sharpness += float(step.clamp(-sharpness / 2, sharpness / 2))
        if fit_bias:
            bias = bias + ((beliefs.sum(0) + 1) / (p.sum(0) + 1)).log()
    return sharpness, bias


def explain(scores: Tensor, chances: Tensor, fit_bias: bool) -> tuple[Tensor, float]:
    """P(true class | image, label), and the log likelihood of the labels."""
    sharpness, bias = calibrate(scores, chances, fit_bias)
    joint = (sharpness * scores + bias).softmax(1) * chances + 1e-30 * chances
    return F.normalize(joint, p=1, eps=1e-38), float(joint.sum(1).log().sum())


def classes_overlap(scores: Tensor, given: Tensor, transition: Tensor, fit_bias: bool) -> bool:
    """Whether what looks like heavy noise is explained about as well by no noise at all."""
    if transition.diag().mean() > 1 - HEAVY:
        return False
    gain = explain(scores, given @ transition.T, fit_bias)[1] - explain(scores, given, fit_bias)[1]
    return bool(gain < min(4 * given.shape[1], 0.05 * len(given)))


def log_chances(scores: Tensor) -> Tensor:
    """Ridge scores are rough probabilities, and their logarithms calibrate better than they do."""
    return (F.softplus(scores, beta=10) + 0.01).log() / 5


def check_labels(
    features: Tensor, labels: Tensor, certain: Tensor, earlier: Sums
) -> tuple[Tensor, Head]:
    """Each image's beliefs about its true class, and the head. Certain labels are believed."""
    classes, ridge = earlier.xy.shape[1], Ridge(features, earlier)
    given, fit_bias = F.one_hot(labels, classes).float(), not earlier.xx[-1, -1]
    beliefs, overlap, unlearnt = given, None, torch.zeros(classes, dtype=torch.bool)
    for _ in range(ROUNDS):
        scores, _ = ridge.fit(beliefs)
        transition = transition_from_surest(scores, given)
        if overlap is None:
            overlap = classes_overlap(scores, given, transition, fit_bias)
        if overlap:
            transition = torch.eye(classes).lerp(transition, 0.2)
        chances = torch.where(certain[:, None], given, given @ transition.T)
        beliefs, _ = explain(scores, chances, fit_bias)
        believed = (given * (beliefs >= KEEP)).sum(0) + earlier.xy[-1]
        unlearnt |= believed < (0.6 * given.sum(0)).clamp(max=FEWEST)
        beliefs = torch.where(unlearnt[labels, None], given, beliefs)

    scores, head = ridge.fit(beliefs)
    chances = torch.where((certain | unlearnt[labels])[:, None], given, given @ transition.T)
    sharpness, bias = calibrate(scores, chances, fit_bias)
    offset = (bias - bias.mean()) / sharpness
    sharpness, _ = calibrate(log_chances(scores + offset), chances, fit_bias=False)
    head["offset"] += offset
    head["empty"] = given.sum(0) + earlier.xy[-1] == 0  # a class can be, after corrections
    head |= {"sharpness": sharpness, "transition": transition, "overlap": overlap}
    return beliefs, head | ridge.familiarity() | {"unlearnt": unlearnt.nonzero()[:, 0].tolist()}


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
    scores = (features.float() - head["mean"]) @ head["weight"] + head["offset"]
    logits: Tensor = head["sharpness"] * log_chances(scores)
    return logits.masked_fill(head["empty"], -torch.inf).softmax(1)


def unknown(head: Head, features: Tensor) -> Tensor:
    """Which images are unlike anything learnt."""
    distances = ((features.float() - head["mean"]) @ head["whiten"]).square().sum(1)
    return torch.gt(distances, head["reach"])
