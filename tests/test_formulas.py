"""The paper's formulas against values worked out by hand, and their invariants."""

import argparse
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import module
from pytest import approx
from torch import tensor

import common
from folders.evaluation import purity_and_recall
from methods import plus, rare
from methods.kit import KIT
from support import options, workdir

noise, sieve, sampler, replay, scores = map(module, range(1, 6))


def test_transition_matrices():
    symmetric = [[0.7, 0.15, 0.15], [0.15, 0.7, 0.15], [0.15, 0.15, 0.7]]
    pair = [[0.7, 0.3, 0], [0, 0.7, 0.3], [0.3, 0, 0.7]]
    assert noise.transition_matrix(3, 0.3) == approx(np.array(symmetric))
    assert noise.transition_matrix(3, 0.3, "pair") == approx(np.array(pair))


def test_noise_reproduces_table_1():
    before = [852, 2181, 1085, 2026, 849, 993, 2330, 1643]
    labels = np.repeat(np.arange(8), before)
    noisy = noise.corrupt(labels, noise.transition_matrix(8, 0.3), np.random.default_rng(0))
    assert np.mean(noisy != labels) == approx(0.3, abs=0.015)
    assert np.bincount(noisy) == approx([1073, 1956, 1239, 1843, 1074, 1140, 2023, 1611], abs=90)


def test_tasks_are_pairs_with_an_odd_class_in_the_last():
    assert [options.default_tasks(n) for n in (2, 3, 8, 9)] == [[2], [3], [2] * 4, [2, 2, 2, 3]]
    assert noise.cut_tasks([4, 0, 3, 1, 2], [2, 3]) == [[4, 0], [3, 1, 2]]


def blocks(*groups):
    """Probabilities and labels from (probabilities, how many carry each label) groups."""
    rows, labels = [], []
    for probabilities, counts in groups:
        for copy in range(100):  # interleaved, so that any top share holds the labels in proportion
            for label, count in enumerate(counts):
                rows += [[probabilities[0] + copy * 1e-5, *probabilities[1:]]] * count
                labels += [label] * count
    return tensor(rows), tensor(labels)


@pytest.mark.parametrize("outsiders_called", [[0.55, 0.45], [0.45, 0.55]])
def test_clean_counts_allow_for_outsiders_whatever_the_expert_calls_them(outsiders_called):
    # 900 and 1800 clean labels, a flip for every nine of them, and 400 outsiders under each label.
    held_out, labels = blocks(
        ([0.9, 0.1], [9, 1]), ([0.1, 0.9], [2, 18]), (outsiders_called, [4, 4])
    )
    assert sieve.expected_clean_counts(held_out, labels) == approx([900, 1800], rel=0.005)


def test_an_expert_that_learnt_nothing_rejects_nothing():
    held_out, labels = blocks(([0.9, 0.1], [9, 1]))
    assert sieve.expected_clean_counts(held_out, labels) == [900, 100]
    held_out, labels = blocks(([0.9, 0.1], [6, 3]), ([0.1, 0.9], [2, 1]))
    assert sieve.expected_clean_counts(held_out, labels) == [800, 400]


def test_going_by_the_flips_alone_still_keeps_an_unlearnt_class_whole():
    # A few of the sure images are flipped, and many images are hard. Class 2 is never called.
    held_out, labels = blocks(
        ([0.9, 0.05, 0.05], [40, 1, 0]),
        ([0.05, 0.9, 0.05], [1, 40, 0]),
        ([0.4, 0.3, 0.3], [30, 30, 10]),
    )
    assert sieve.unlearnt(held_out, labels) == [2]
    counts = sieve.expected_clean_counts(held_out, labels, others=0)
    assert 6800 < counts[0] < 7100 and counts[2] == 1000


def test_bgmm_finds_both_components_and_their_posterior():
    torch.manual_seed(0)
    confidence = torch.cat(
        [0.4 + 0.1 * torch.randn(3000), 0.8 + 0.05 * torch.randn(7000), tensor([0.65])]
    )
    log_odds, mixture = sieve.fit_bgmm(confidence, 0.7)
    assert mixture["means"] == approx([0.4, 0.8], abs=0.01)
    assert mixture["stds"] == approx([0.1, 0.05], abs=0.005)
    assert log_odds[-1] == approx(math.log(7 / 3 * 2) - 9 / 2 + 2.5**2 / 2, abs=0.4)
    assert (log_odds[confidence.argsort()].diff() >= 0).all()
    assert sieve.fit_bgmm(tensor([0.5]), 0.5)[0] == math.inf


def test_the_posterior_selects_and_not_each_classs_count():
    torch.manual_seed(0)  # class 0 has 500 clean samples, not the 600 expected, and class 1 has 700
    counts = [500, 500, 300, 700]
    centres = tensor([0.1, 0.6, 0.5, 0.9]).repeat_interleave(tensor(counts))
    confidence, labels = centres + 0.02 * torch.randn(2000), torch.arange(2000) // 1000
    selected, _ = sieve.select(confidence, labels, [600, 600], 0)
    assert [int(part.sum()) for part in selected.split(counts)] == [0, 500, 0, 700]


def test_the_loop_trains_on_a_growing_selection_until_it_has_the_count(noisy_colours, monkeypatch):
    images, labels, _ = noisy_colours
    pools, train = [], sieve.train_expert

    def fit_bgmm(confidence, _):  # whatever the expert thinks, P(clean) falls from 1 to 0 by row
        return torch.linspace(0.995, 0.005, len(confidence)).double().logit(), {}

    monkeypatch.setattr(sieve, "fit_bgmm", fit_bgmm)
    monkeypatch.setattr(sieve, "expected_clean_counts", lambda *_: [70, 70])
    monkeypatch.setattr(sieve, "train_expert", lambda *a: pools.append(len(a[3])) or train(*a))
    found = sieve.dscnl_filter(images, labels, common.ResNet18, common.Recipe(1, batch_size=384))
    assert pools == approx([200, 100, 100, 50, 100], abs=3) and len(found.history) == 3
    assert found.clean.sum() == approx(140, abs=2) and found.clean[:130].all()


def test_outsider_loss():
    logits = tensor([[0.5, 0.3, 0.2]]).log()
    # 0.5 x 0.9 + 0.3 x 0.1 + 0.2 / 2
    assert plus.outsider_loss(logits, tensor([0])) == approx(-math.log(0.58))


def test_decoy_cut_stops_where_decoys_outweigh_the_labels():
    labelled = tensor([1, 1, 1, 0, 1, 1, 1, 0, 1, 0]).bool()  # running gain: 1 2 3 1 2 3 4 2 3 1
    assert rare.decoy_cut(torch.arange(10.0, 0, -1), labelled, 2) == 3.5


def test_flips_are_read_off_the_surest_predictions_and_give_the_noise_rate():
    sureness = torch.linspace(1, 0.51, 200)
    labels = torch.cat([torch.arange(100) % 20 == 10, torch.arange(100) % 2 == 0]).long()
    flips, most = sieve.flip_rate(torch.stack([sureness, 1 - sureness], dim=1), labels, z=3)
    assert flips == approx(5 / 100) and most == approx((5 + 4.5 + 3 * 7.25**0.5) / 100)
    # At rate 0.3 over 8 classes, 0.3 / 7 flip for every 0.7 that stay.
    assert sieve.noise_rate((0.3 / 7) / (0.7 + 0.3 / 7), classes=2, others=6) == approx(0.3)
    assert sieve.noise_rate(0.2, classes=5, others=0) == approx(0.2)


def overlapping_classes():
    """Right labels of two classes, on a tenth of which even the best prediction is wrong."""
    torch.manual_seed(0)
    labels = torch.arange(3000) % 2
    second = (2.6 * (1.3 * (2 * labels - 1) + torch.randn(3000))).sigmoid()
    return torch.stack([1 - second, second], dim=1), labels


def test_hard_classes_are_not_taken_for_noise():
    p, labels = overlapping_classes()
    assert (p.argmax(1) != labels).float().mean() > 0.09
    assert sum(sieve.expected_clean_counts(p, labels)) > 0.95 * 3000
    assert (plus.beliefs_from(p, labels, 8).argmax(1) == labels).float().mean() > 0.95


def test_beliefs_reject_outsiders_and_correct_flips():
    torch.manual_seed(0)
    truth = torch.arange(3000) % 3  # 2 is an outsider
    labels = torch.where(torch.rand(3000) < 0.05, 1 - truth, truth)
    labels[truth == 2] = torch.randint(2, (1000,))
    probabilities = (8 * torch.eye(3)[truth] + torch.randn(3000, 3)).softmax(1)
    right = plus.beliefs_from(probabilities[:, :2], labels, 12).argmax(1) == truth
    assert right.float().mean() > 0.99 and right[labels != truth].float().mean() > 0.98


def test_beliefs_find_mistakes_that_run_one_way():
    p, labels = blocks(([0.8, 0.1], [8, 2]), ([0.01, 0.98], [0, 10]))
    assert (plus.beliefs_from(p, labels, 0).argmax(1) == p.argmax(1)).float().mean() > 0.99


def test_beliefs_keep_a_class_that_pair_noise_makes_look_like_outsiders():
    p, labels = blocks(
        ([0.4, 0.01, 0.59], [7, 3]), ([0.98, 0.01, 0.01], [5, 0]), ([0.01, 0.98, 0.01], [0, 7])
    )
    assert (plus.beliefs_from(p[:, :2], labels, 6).argmax(1) == labels).all()


def test_votes_and_ranks():
    first = tensor(
        [[0.6, 0.9, 0.99, 0.2], [0.6, 0.9, 0.99, 0.2], [0.6, 0.9, 0.99, 0.8], [0.6, 0.9, 0.4, 0.8]]
    )
    probabilities = torch.stack([first, 1 - first], dim=2)  # four views of four samples
    assert sampler.uncertainty(probabilities).tolist() == [0, 0, 0.25, 0.5]
    assert sampler.rank(probabilities, tensor([0, 0, 0, 0])).tolist() == [1, 0, 2, 3]


def test_each_view_takes_exactly_one_transform():
    torch.manual_seed(0)
    choices = [lambda x, step=step: x + step for step in (1, 10, 100)]
    for count in 1, 2, 30:
        seen = {
            v for _ in range(20) for v in sampler.random_view(torch.zeros(count), choices).tolist()
        }
        assert seen == {1, 10, 100}


def test_interval_sampling_spans_the_spectrum():
    assert sampler.interval_sample(torch.arange(20), 4).tolist() == [2, 7, 12, 17]
    assert sampler.interval_sample(torch.arange(3), 5).tolist() == [0, 1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_memory_is_bounded_balanced_and_true_to_its_sources(seed):
    torch.manual_seed(seed)
    capacity, memory, sizes = int(torch.randint(8, 60, ())), None, []
    for task in range(4):
        counts = torch.randint(1, 40, (2,))
        labels = 2 * task + torch.repeat_interleave(counts)
        images = torch.stack([labels, torch.arange(len(labels))], 1).byte().view(-1, 1, 2, 1)
        sizes += counts.tolist()
        quota = capacity // len(sizes)
        memory = sampler.update_memory(memory, images, labels, torch.randperm(len(labels)), quota)
        assert len(memory["images"].unique(dim=0)) == len(memory["labels"]) <= capacity
        assert memory["labels"].bincount().tolist() == [min(size, quota) for size in sizes]
        assert memory["images"].view(-1, 2).T.tolist() == [
            memory[n].tolist() for n in ("labels", "rows")
        ]


def test_lambda_is_the_larger_share():
    torch.manual_seed(0)
    lam = replay.draw_lambda(5000, 1.0, torch.device("cpu"))
    assert lam.min() >= 0.5 and lam.mean() == approx(0.75, abs=0.01)


@pytest.mark.parametrize("beta", [0, 0.5])
def test_soft_replay_loss(beta):
    # The "model" reads two pixels as two logits. Mixed at 3:1, (2, 0) becomes (1.5, 0.5).
    x, y = tensor([[2.0, 0], [0, 2]]).view(2, 1, 1, 2), torch.eye(2)
    loss = replay.soft_replay_loss(torch.nn.Flatten(), x, y, tensor([0.75, 0.75]), beta)
    mixed = 0.75 * math.log(1 + math.exp(-1)) + 0.25 * math.log(1 + math.exp(1))
    assert loss == approx(math.log(1 + math.exp(-2)) + beta * mixed)


def test_a_grown_head_keeps_the_old_answers():
    previous, x = common.ResNet18(3).eval(), torch.rand(2, 3, 8, 8)
    logits = replay.grow(previous, 2, 5)(x)
    assert logits.shape == (2, 5) and torch.allclose(logits[:, :2], previous(x)[:, :2], atol=1e-6)


def test_relabel_shares_out_the_outsider_belief():
    targets = plus.relabel(tensor([[0.1, 0.1, 0.8]]), tensor([[0.5, 0.25, 0.25]]))
    assert targets[0].tolist() == approx([0.4, 0.2, 0.1, 0.1, 0.2])


def test_an_old_class_gets_a_head_start_for_the_images_that_its_memory_stands_for():
    torch.manual_seed(0)  # the images tell nothing, and the last four are the memory
    images, targets = torch.zeros(8, 1, 1, 1, dtype=torch.uint8), torch.eye(3)[[1] * 4 + [0] * 4]
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 3))
    plus.balanced_replay(model, images, targets, torch.ones(8, 2), 4, common.Recipe(8, 0.1, 48), 20)
    logits = common.predict(model, images)[0]
    assert logits[0] - logits[1] == approx(0.3 * math.log(20), abs=0.05)


def test_distillation_hands_on_the_previous_ranking_of_old_classes():
    # At temperature 2 the opinion 9:1 is 3:1. The second image is of an old class, and counts 0.
    logits, opinion = tensor([[2 * math.log(4), 0, 7, 7]] * 2), tensor([[0.45, 0.05, 0.5]] * 2)
    expected = -4 * (0.75 * math.log(0.8) + 0.25 * math.log(0.2)) / 2
    assert plus.distillation_loss(logits, opinion, torch.eye(4)[[2, 0]]) == approx(expected)

    torch.manual_seed(0)  # no label says anything of the old classes, 0 and 1
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 4))
    images, targets = torch.full((8, 4, 4, 1), 200, dtype=torch.uint8), torch.eye(4)[[2] * 8]
    opinion = tensor([[5.0, 0, 0]] * 8).softmax(1)
    plus.balanced_replay(model, images, targets, opinion, 0, common.Recipe(1, 0.05, 8))
    logits = common.predict(model, images)[0]
    assert logits[0] - logits[1] > 3


def test_the_paper_preset_is_what_the_paper_states():
    stated = {"size": 128, "slim": False, "epochs": 50, "batch_size": 128, "memory": 500}
    stated |= {"expert_epochs": 5, "expert_lr": 1e-4, "expert_batch_size": 128, "lr": 1e-3}
    settings = options.complete(KIT.methods, "paper", {}) | {
        "any_orientation": True,
        "pretrained": None,
    }
    assert stated.items() <= settings.items()
    run = workdir.Run(
        argparse.Namespace(work=Path(), device="cpu"),
        {"settings": settings, "channels": 3, "mirrored": 0},
        KIT,
    )
    assert run.recipe(1).trainer is common.Trainer
    network = run.network(1000)
    assert sum(p.numel() for p in network.parameters()) == 11_689_512
    assert all(p.any() for name, p in network.named_parameters() if name.endswith("weight"))


@pytest.mark.parametrize("pretrained", [None, "weights.pt"])
def test_plus_trains_the_standard_network_with_muon_unless_it_is_pretrained(pretrained):
    settings = options.complete(KIT.methods, "paper", {"method": "plus", "pretrained": pretrained})
    info = {"settings": settings | {"any_orientation": True}, "mirrored": 0}
    run = workdir.Run(argparse.Namespace(work=Path(), device="cpu"), info, KIT)
    expected = common.Trainer if pretrained else KIT.muon_trainer
    assert run.recipe(1).trainer is run.recipe(1, "expert_").trainer is expected


@pytest.mark.parametrize(("stage", "prefix"), [(sieve, "expert_"), (replay, "")])
def test_a_docstring_gives_its_stages_epochs_and_rates(stage, prefix):
    stated = re.findall(r"(\w+)  for (\d+) epochs at a [\w ]*rate of ([\d.]+),", stage.__doc__)
    assert stated == [
        (name, str(preset[f"{prefix}epochs"]), str(preset[f"{prefix}lr"]))
        for name, preset in options.PRESETS.items()
    ]


def test_the_warm_up_keeps_its_rate_and_ends_with_fresh_statistics(noisy_colours, monkeypatch):
    images, labels, _ = noisy_colours
    rates, expert, update = [], common.ResNet18(2), common.Trainer.update
    monkeypatch.setattr(common.Trainer, "update", lambda *a: rates.append(a[1]) or update(*a))
    sieve.train_expert(expert, images, labels, torch.arange(200), common.Recipe(2, 1e-4, 384))
    assert rates == [1e-4] * 4
    fresh = common.predict(expert, images)
    assert torch.allclose(fresh, expert.train()(common.to_float(images)), atol=0.15)


def test_clean_overrules_beliefs():
    beliefs = tensor([[0.8, 0.05, 0.15], [0.8, 0.05, 0.15], [0.1, 0.1, 0.8]])
    obeyed = plus.obey(beliefs, tensor([0, 0, 0]), tensor([True, False, True]))
    assert obeyed.numpy() == approx(np.array([[0.8, 0.05, 0.15], [0, 0.25, 0.75], [1, 0, 0]]))


def test_a_doubted_label_keeps_its_low_weight_until_it_is_marked_clean():
    beliefs = tensor([[0.25, 0, 0], [0.25, 0, 0]])  # as formats 1 and 2 may have them
    obeyed = plus.obey(beliefs, tensor([0, 0]), tensor([False, True]))
    assert obeyed.tolist() == [[0.25, 0, 0], [1, 0, 0]]


def test_measures():
    kept, correct = tensor([1, 1, 1, 1, 0, 0]).bool(), tensor([1, 1, 1, 0, 1, 1]).bool()
    assert purity_and_recall(kept, correct) == (75, 60)
    table_3 = [[99.08], [94.59, 91.91], [90.78, 50.11, 96.77], [93.55, 50.57, 92.22, 99.65]]
    assert scores.final_average_accuracy(table_3) == approx(83.9975)
    assert scores.forgetting(table_3) == approx((5.53 + 41.34 + 4.55) / 3)
    assert scores.forgetting([[90.0]]) is None
