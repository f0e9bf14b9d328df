"""The check on fixed features: its formulas, and what it finds."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from collection import formats
from methods import copies, label_check, ridge


def clusters(sizes, apart=6.0):
    torch.manual_seed(0)
    truth = torch.repeat_interleave(torch.tensor(sizes))
    return apart * torch.eye(len(sizes), 12)[truth] + torch.randn(len(truth), 12), truth


def sums_of(features, labels, classes):
    x = F.pad(features.double(), (0, 1), value=1)
    return ridge.Sums(x.T @ x, x.T @ F.one_hot(labels, classes).double())


def check(features, labels, earlier=None, certain=None, first=None):
    verdicts = torch.zeros_like(labels) if certain is None else certain.long()
    earlier = earlier or ridge.no_sums(features.shape[1], int(labels.max()) + 1)
    said = label_check.Labels(labels, labels if first is None else first, verdicts)
    beliefs, head = label_check.check_labels(features, said, earlier)
    return label_check.kept(beliefs, labels, head), beliefs, head


@pytest.mark.parametrize("near", [[-1, -1], [-1, 1], [2, 1]])
def test_left_out_scores_are_those_of_a_fit_without_the_image_and_its_copies(monkeypatch, near):
    monkeypatch.setattr(ridge, "STRENGTHS", torch.tensor([10.0]))
    features, labels = clusters([15, 15])
    targets, variance = F.one_hot(labels).float(), features.var(0, correction=0)
    others = torch.tensor([near] + [[-1, -1]] * 29)
    scores, _ = ridge.Ridge(features, ridge.no_sums(12, 2), others).fit(targets)
    x = F.pad(features / (variance + 1e-3 * variance.mean()).sqrt(), (0, 1), value=1)
    penalty, rest = torch.diag(torch.tensor([10.0] * 12 + [0])), slice(max(*near, 0) + 1, None)
    weight = torch.linalg.solve(x[rest].T @ x[rest] + penalty, x[rest].T @ targets[rest])
    assert scores[0].tolist() == approx((x[0] @ weight).tolist(), abs=1e-3)


def wide_clusters(count):
    """With as many features as a network gives, a regression can learn any label by heart."""
    torch.manual_seed(0)
    truth = torch.arange(count) % 3
    features = torch.randn(3, 300)[truth] + torch.randn(count, 300)
    wrong = torch.arange(count) % 7 == 0
    return features, (truth + wrong) % 3, wrong


@pytest.mark.parametrize(("times", "blur"), [(2, 0), (30, 0), (2, 0.1), (4, 0.4)])
def test_no_image_vouches_for_its_copy(times, blur):
    features, labels, wrong = wide_clusters(180)
    copied = features[:120].repeat(times, 1) + blur * torch.randn(120 * times, 300)
    kept, _, head = check(copied, labels[:120].repeat(times))
    assert (kept != wrong[:120].repeat(times)).float().mean() > 0.98
    unseen = features[120:] + blur * torch.randn(60, 300)
    assert ridge.unknown(head, unseen).float().mean() < 0.1


def test_near_copies_form_families_and_strangers_none():
    features, _, _ = wide_clusters(200)
    copied = torch.cat([features, features[:10] + 0.3 * torch.randn(10, 300)])
    families = copies.families(copies.neighbours(copied).likely)
    assert len(families.unique()) == 200 and torch.equal(families[:10], families[200:])


def test_a_review_of_the_worst_labels_hides_none_of_the_others():
    features, truth = clusters([300] * 4, apart=3.0)
    labels = torch.where(torch.rand(1200) < 0.2, (truth + torch.randint(1, 4, (1200,))) % 4, truth)
    kept, beliefs, _ = check(features, labels)
    worst = beliefs[range(1200), labels].argsort()[: int((~kept).sum()) // 2]
    ruled = torch.isin(torch.arange(1200), worst)
    after, beliefs, _ = check(features, truth.where(ruled, labels), certain=ruled, first=labels)
    left = (labels != truth) & ~ruled
    assert (~after[left & ~kept]).float().mean() > 0.95
    assert (1 - beliefs[range(1200), labels])[~ruled].sum().item() == approx(
        int(left.sum()), rel=0.2
    )


def test_a_rare_class_is_predicted_nearly_as_well_as_the_others():
    features, labels = clusters([700] * 3, apart=3.0)
    seen = torch.arange(2100) % 700 < torch.tensor([300, 300, 12])[labels]
    _, _, head = check(features[seen], labels[seen])
    right = label_check.probabilities(head, features).argmax(1) == labels
    assert right[~seen & (labels == 2)].float().mean() > 0.8


def test_the_transition_matrix_is_counted_on_the_surest_half():
    scores = torch.tensor([[9.0, 0], [8, 0], [2, 0], [1, 0], [0, 9], [0, 1]])
    given = torch.eye(2)[[0, 1, 1, 1, 1, 0]]
    counts = torch.tensor([[1 + 1.25, 1 + 0.25], [0.25, 1 + 1.25]])
    counts += torch.tensor([[15, 5], [5, 15]])  # 20 more, at the overall rate of 4.5 in 6
    assert torch.allclose(label_check.transition_from_surest(scores, given), F.normalize(counts, 1))


@pytest.mark.parametrize("kind", ["symmetric", "pair"])
def test_it_finds_either_kind_of_noise_and_suggests_the_truth(kind):
    features, truth = clusters([150] * 4)
    shift = torch.randint(1, 4, truth.shape) if kind == "symmetric" else 1
    labels = torch.where(torch.rand(600) < 0.35, (truth + shift) % 4, truth)
    kept, beliefs, _ = check(features, labels)
    assert (kept == (labels == truth)).float().mean() > 0.99
    assert (beliefs.argmax(1) == truth).float().mean() > 0.99


@pytest.mark.parametrize("seed", range(8))
def test_heavy_noise_on_distinct_classes_is_not_taken_for_overlap(seed):
    features, truth = clusters([150] * 4)
    torch.manual_seed(seed)
    labels = torch.where(torch.rand(600) < 0.4, (truth + torch.randint(1, 4, (600,))) % 4, truth)
    assert (check(features, labels)[0] == (labels == truth)).float().mean() > 0.95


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
    assert ridge.unknown(head, features[1::2]).float().mean() < 0.05
    assert ridge.unknown(head, features[1::2] + 4).all()


def test_sums_stand_for_images_that_are_gone_also_those_of_format_1():
    features, labels = clusters([40, 60, 50])
    old = labels < 2
    sums = sums_of(features[old], labels[old], 2)
    means = torch.stack([features[labels == k].double().mean(0) for k in (0, 1)])
    centred = features[old] - means[labels[old]]
    checkpoint = {"means": means, "scatter": 4 * centred.T @ centred, "prior": [40, 60], "turns": 4}
    converted = formats.with_sums(checkpoint | {"state": {}})["head"]
    assert torch.allclose(converted["xx"], sums.xx) and torch.allclose(converted["xy"], sums.xy)
    _, _, head = check(features[~old], labels[~old], sums_of(features[old], labels[old], 3))
    assert (label_check.probabilities(head, features).argmax(1) == labels).float().mean() > 0.98
