"""Ridge regression that scores each image as if it, and any copies of it, had been left out."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common import rows_of

STRENGTHS = 10 ** torch.arange(1, 5.1, 0.5)  # on standardised features
FAMILIAR = 0.98  # the share of the training images that are not called unknown
CHUNK = 4096  # images made float32 at a time

Head = dict[str, Any]


class Sums(NamedTuple):
    """All that the regression needs of some images. X has a last column of ones."""

    xx: Tensor
    xy: Tensor

    @property
    def images(self) -> float:
        return float(self.xx[-1, -1])

    @property
    def sizes(self) -> Tensor:
        """Of the classes."""
        return self.xy[-1]


def no_sums(width: int, classes: int) -> Sums:
    xx = torch.zeros(width + 1, width + 1, dtype=torch.float64)
    return Sums(xx, xx.new_zeros(width + 1, classes))


def squares_of(features: Tensor) -> Tensor:
    """X'X. The products are taken about the mean, where float32 is exact enough."""
    xx = no_sums(features.shape[1], 0).xx
    for start in range(0, len(features), CHUNK):
        x = F.pad(features[start : start + CHUNK].float(), (0, 1), value=1)
        mean = x.mean(0, dtype=torch.float64)
        centred = x - mean.float()
        xx += centred.T @ centred + len(x) * mean.outer(mean)
    return xx


class Ridge:
    """On these features, and on earlier images of which only sums are left.

    near is (N, any): the rows of each image's possible copies, or -1.
    """

    def __init__(self, features: Tensor, earlier: Sums, near: Tensor) -> None:
        self.features, self.earlier = features, earlier
        self.xx = earlier.xx + squares_of(features)
        self.count = float(self.xx[-1, -1])
        self.mean = self.xx[-1, :-1] / self.count
        scatter = self.xx[:-1, :-1] - self.count * self.mean.outer(self.mean)
        variance = scatter.diag().clamp(min=0) / self.count
        scale = (variance + 1e-3 * variance.mean() + 1e-12).rsqrt()  # a unit may be dead

        # In the scatter's own directions, any strength only shrinks each direction by a factor.
        values, vectors = torch.linalg.eigh(scatter * scale.outer(scale))
        self.spread = values.clamp(min=0).float()
        self.basis = (scale[:, None] * vectors).float()
        self.shrink = 1 / (self.spread[:, None] + STRENGTHS)
        self.turned = torch.empty(features.shape)
        for part, x in zip(self.turned.split(CHUNK), features.split(CHUNK), strict=True):
            part.copy_((x.float() - self.mean.float()) @ self.basis)

        copies = near.sort(1, descending=True).values
        self.sets = torch.cat([torch.arange(len(features))[:, None], copies], dim=1)
        self.undo = self.invert_leverages()

    def invert_leverages(self) -> Tensor:
        """For each strength and each image's set S, the image's row of inverse(I - H[S, S]).

        H is the hat matrix. That row turns the set's residuals into the image's own, without S.
        """
        undo = torch.zeros(len(STRENGTHS), *self.sets.shape)
        sizes = (self.sets >= 0).sum(1)
        for size in sizes.unique().tolist():
            at_once = max(512 // size**2, 1)
            for rows in rows_of(sizes == size).split(at_once):
                members = self.turned[self.sets[rows, :size]]
                products = members[:, :, None] * members[:, None]
                hat = (products @ self.shrink).permute(3, 0, 1, 2) + 1 / self.count
                rest = 1.0001 * torch.eye(size) - hat  # a hair more, so that it has an inverse
                undo[:, rows, :size] = torch.linalg.inv(rest)[:, :, 0]
        return undo

    def fit(self, targets: Tensor) -> tuple[Tensor, Head]:
        """Each image's scores when it is left out, at the strength that makes them best."""
        earlier = self.earlier.xy
        totals = earlier[-1] + targets.sum(0)
        shares = (totals / self.count).float()
        moments = self.turned.T @ targets
        moments += self.basis.T @ (earlier[:-1] - self.mean.outer(earlier[-1])).float()

        sets = self.sets.clamp(min=0)  # where there is no copy, undo is 0

        def missed(k: int, fitted: Tensor) -> Tensor:
            """Each image's residual without its set: a weighted sum of the set's residuals."""
            residuals = (targets - shares - fitted).contiguous()
            return F.embedding_bag(sets, residuals, per_sample_weights=self.undo[k], mode="sum")

        # Several strengths share each pass over the features.
        weights = self.shrink[:, :, None] * moments[:, None]
        errors = []
        at_once = max(128 // targets.shape[1], 1)
        for group in torch.arange(len(STRENGTHS)).split(at_once):
            fitted = torch.einsum("nd,dkc->knc", self.turned, weights[:, group])
            for k, own in zip(group.tolist(), fitted, strict=True):
                errors.append(missed(k, own).square().sum())
        best = int(torch.stack(errors).argmin())
        head = {
            "mean": self.mean.float(),
            "weight": self.basis @ weights[:, best],
            "offset": shares,
        }
        return targets - missed(best, self.turned @ weights[:, best]), head

    def sums(self, targets: Tensor) -> Head:
        xy = self.earlier.xy.clone()
        for x, y in zip(self.features.split(CHUNK), targets.split(CHUNK), strict=True):
            xy += F.pad(x.double(), (0, 1), value=1).T @ y.double()
        return {"xx": self.xx, "xy": xy}

    def familiarity(self) -> Head:
        """The Mahalanobis distance within which nearly all the left-out training images lie."""
        distances = self.undo[0, :, 0] - 1
        reach = float(distances.quantile(FAMILIAR, interpolation="higher")) if len(distances) else 0
        if self.earlier.images:  # those images' own distances are lost, but not their mean
            typical = float(self.spread @ self.shrink[:, 0]) / self.count
            reach = max(reach, 2 * typical / (1 - typical))
        return {"whiten": self.basis * self.shrink[:, 0].sqrt(), "reach": reach}


def scores(head: Head, features: Tensor) -> Tensor:
    return torch.addmm(head["offset"], features.float() - head["mean"], head["weight"])


def unknown(head: Head, features: Tensor) -> Tensor:
    """Which images are unlike anything learnt."""
    distances = ((features.float() - head["mean"]) @ head["whiten"]).square().sum(1)
    return torch.gt(distances, head["reach"])
