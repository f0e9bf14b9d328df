"""Find an image's near copies by their features: re-saved, cropped, mirrored or recoloured ones.

No similarity is high enough in every set, so a neighbour is judged by how far it stands out from
the image's other neighbours.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MOST = 8  # copies of one image that are found
ORDINARY = 24  # the rank of a neighbour that is taken for no copy
POSSIBLE = 1.5  # times the ordinary similarity: such a neighbour may not vouch for a label
LIKELY = 2.5  # such a one counts as a copy, if it is also as close as this:
CLOSE = 0.45
WIDTH = 768  # features that are compared, which for DINOv2-S are those of its last block
DIRECTIONS = 256
CELLS = 2**24  # similarities in memory


def whitened(features: Tensor) -> Tensor:
    """Unit vectors, in which what a whole class shares weighs no more than an image's details."""
    x = features[:, :WIDTH].float()
    variance = x.var(0, correction=0)
    x = (x - x.mean(0)) / (variance + 1e-3 * variance.mean() + 1e-12).sqrt()
    spread, directions = torch.linalg.eigh((x.T @ x / len(x)).double())
    basis = directions[:, -DIRECTIONS:] / (spread[-DIRECTIONS:].clamp(min=0) + 1).sqrt()
    return F.normalize(x @ basis.float())


class Near(NamedTuple):
    """Each is (N, MOST): the rows of an image's copies, and then -1."""

    possible: Tensor
    likely: Tensor


def neighbours(features: Tensor) -> Near:
    near = Near(*torch.full((2, len(features), MOST), -1))
    rank = min(ORDINARY, len(features) // 10)  # in a small set, the further ones are other classes
    if rank < 2:
        return near
    z = whitened(features)
    most = min(MOST, rank)
    for rows in torch.arange(len(z)).split(max(CELLS // len(z), 1)):
        cosines = z[rows] @ z.T
        cosines[torch.arange(len(rows)), rows] = -1
        ranked, nearest = cosines.topk(rank)
        similarity = ranked[:, :most]
        nearest = nearest[:, :most]
        lead = similarity / ranked[:, -1:].clamp(min=0.05)
        near.possible[rows, :most] = nearest.where(lead > POSSIBLE, -1)
        near.likely[rows, :most] = nearest.where((lead > LIKELY) & (similarity > CLOSE), -1)
    return near


def among(near: Tensor, rows: Tensor) -> Tensor:
    """The same for some of the images, which are then numbered from 0."""
    places = torch.full((len(near) + 1,), -1)  # the last serves for -1
    places[rows] = torch.arange(len(rows))
    return places[near[rows]]


def families(near: Tensor) -> Tensor:
    """A number for each image, which it shares with its copies, and with theirs."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    images, places = torch.nonzero(near >= 0, as_tuple=True)
    ends = images.numpy(), near[images, places].numpy()
    links = coo_array(([1] * len(images), ends), shape=(len(near), len(near)))
    return torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).long()
