"""Training swaps left and right only where that changes no class."""

import numpy as np
import pytest
import torch
from conftest import QUICK, colours, results, run_all, stage

import common
from methods.handedness import may_mirror


def stripes(count, slope, rng):
    """At a random phase, so that the mean image is flat whichever way they lean."""
    rows, columns = np.indices((8, 8))
    waves = np.sin(1.5 * (rows + slope * columns) + rng.uniform(0, 7, (count, 1, 1)))
    images = 128 + 80 * waves[..., None] + rng.normal(0, 15, (count, 8, 8, 3))
    return images.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_one_handed_class_or_too_few_images_rule_it_out(seed):
    rng, labels = np.random.default_rng(seed), np.arange(240) // 120
    level, leaning = stripes(240, 0, rng), stripes(120, 1, rng)
    assert may_mirror(level, labels)
    assert not may_mirror(np.concatenate([level[:120], leaning]), labels)
    assert not may_mirror(level[::2], labels[::2])


def test_mirroring_stops_at_the_first_handed_class_and_they_stay_apart(tmp_path):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in {"train": 120, "test": 20}.items():
        plain, labels = colours(2 * count, 2, rng)
        leaning = [stripes(count, slope, rng) for slope in (1, -1)]
        arrays[f"{split}_images"] = np.concatenate([plain, *leaning])
        arrays[f"{split}_labels"] = np.concatenate([labels, np.repeat([2, 3], count)])
    np.savez(tmp_path / "set.npz", **arrays)
    run_all(tmp_path / "set.npz", 0, *QUICK, "--method", "er", "--work", tmp_path / "on")
    assert results(tmp_path / "on", "run.json")["mirrored"] == 1
    assert results(tmp_path / "on")["accuracy_matrix"][1][1] > 90
    stage(1, tmp_path / "set.npz", 0, *QUICK, "--no-mirror", "--work", tmp_path / "off")
    assert results(tmp_path / "off", "run.json")["mirrored"] == 0


def test_half_the_views_are_mirrored_and_a_prediction_takes_both():
    torch.manual_seed(0)
    images = torch.zeros(400, 8, 8, 1, dtype=torch.uint8)
    images[:, :, :4] = 255
    for mirror, share in (False, 0), (True, 0.5):
        x = common.augment(images, False, mirror)
        swapped = x[..., 4:].mean((1, 2, 3)) > x[..., :4].mean((1, 2, 3))
        assert swapped.float().mean() == pytest.approx(share, abs=0.08)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    both = [common.probabilities(model, x, turns=2) for x in (images[:1], images[:1].flip(2))]
    assert torch.allclose(*both) and not torch.allclose(
        both[0], common.probabilities(model, images[:1])
    )
