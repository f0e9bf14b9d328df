"""The check on fixed features: its formulas, and what it finds."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from collection import formats
from methods import label_check


def clusters(sizes, apart=6.0):
    torch.manual_seed(0)
    truth = torch.repeat_interleave(torch.tensor(sizes))
    return apart * torch.eye(len(sizes), 12)[truth] + torch.randn(len(truth), 12), truth


def nothing(classes):
    return label_check.sums_of(torch.empty(0, 12), torch.empty(0, classes))


def check(features, labels, earlier=None, certain=None):
    certain = torch.zeros_like(labels).bool() if certain is None else certain
    earlier = earlier or nothing(int(labels.max()) + 1)
    beliefs, head = label_check.check_labels(features, labels, certain, earlier)
    return beliefs[range(len(labels)), labels] >= label_check.KEEP, beliefs, head


def test_left_out_scores_are_those_of_a_fit_without_the_image(monkeypatch):
    monkeypatch.setattr(label_check, "STRENGTHS", torch.tensor([10.0]))
    features, labels = clusters([15, 15])
    targets, variance = F.one_hot(labels).float(), features.var(0, correction=0)
    scores, _ = label_check.Ridge(features, nothing(2)).fit(targets)
    x = F.pad(features / (variance + 1e-3 * variance.mean()).sqrt(), (0, 1), value=1)
    penalty = torch.diag(torch.tensor([10.0] * 12 + [0]))
    weight = torch.linalg.solve(x[1:].T @ x[1:] + penalty, x[1:].T @ targets[1:])
    assert scores[0].tolist() == approx((x[0] @ weight).tolist(), abs=1e-3)


def test_the_transition_matrix_is_counted_on_the_surest_half():
    scores = torch.tensor([[9.0, 0], [8, 0], [2, 0], [1, 0], [0, 9], [0, 1]])
    given = torch.eye(2)[[0, 1, 1, 1, 1, 0]]
    counts = torch.tensor([[1 + 1.25, 1 + 0.25], [0.25, 1 + 1.25]])
    assert torch.allclose(label_check.transition_from_surest(scores, given), F.normalize(counts, 1))


@pytest.mark.parametrize("kind", ["symmetric", "pair"])
def test_it_finds_either_kind_of_noise_and_suggests_the_truth(kind):
    features, truth = clusters([150] * 4)
    shift = torch.randint(1, 4, truth.shape) if kind == "symmetric" else 1
    labels = torch.where(torch.rand(600) < 0.35, (truth + shift) % 4, truth)
    kept, beliefs, _ = check(features, labels)
    assert (kept == (labels == truth)).float().mean() > 0.99
    assert (beliefs.argmax(1) == truth).float().mean() > 0.98


def test_overlapping_classes_are_not_taken_for_noise():
    features, labels = clusters([200] * 4, apart=0.9)
    kept, _, head = check(features, labels)
    assert head["overlap"] and kept.float().mean() > 0.92


def test_a_persons_word_and_a_tiny_class_are_believed():
    features, labels = clusters([100, 100, 2], apart=5.0)
    features[-2:], labels[:2] = features[[5, 150]], 1
    kept, _, head = check(features, labels, certain=torch.arange(202) == 0)
    assert kept[:2].tolist() == [True, False] and kept[-2:].all() and head["unlearnt"] == [2]


def test_confidence_is_calibrated_and_strangers_are_unknown():
    features, labels = clusters([1500] * 3, apart=2.0)
    _, _, head = check(features[::2], labels[::2])
    confidence, predicted = label_check.probabilities(head, features[1::2]).max(1)
    assert abs(confidence.mean() - (predicted == labels[1::2]).float().mean()) < 0.04
    assert label_check.unknown(head, features[1::2]).float().mean() < 0.05
    assert label_check.unknown(head, features[1::2] + 4).all()


def test_sums_stand_for_images_that_are_gone_also_those_of_format_1():
    features, labels = clusters([40, 60, 50])
    old = labels < 2
    sums = label_check.sums_of(features[old], F.one_hot(labels[old]))
    means = torch.stack([features[labels == k].double().mean(0) for k in (0, 1)])
    centred = features[old] - means[labels[old]]
    checkpoint = {"means": means, "scatter": 4 * centred.T @ centred, "prior": [40, 60], "turns": 4}
    converted = formats.with_sums(checkpoint | {"state": {}})["head"]
    assert torch.allclose(converted["xx"], sums.xx) and torch.allclose(converted["xy"], sums.xy)
    _, _, head = check(features[~old], labels[~old], sums.plus(nothing(3)))
    assert (label_check.probabilities(head, features).argmax(1) == labels).float().mean() > 0.98
