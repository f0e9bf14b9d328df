import pytest
import torch
import torchvision

import common
from methods import muon, pretrained


@pytest.mark.parametrize("channels", [1, 3])
def test_the_full_network_with_torchvisions_weights_is_its_resnet18(tmp_path, channels):
    ours, theirs = common.ResNet18(10, channels, slim=False), torchvision.models.resnet18()
    theirs.fc, x = torch.nn.Identity(), torch.rand(4, channels, 64, 64)
    theirs(torch.randn(4, 3, 64, 64))  # gives each batch norm statistics of its own
    torch.save(dict(reversed(theirs.state_dict().items())), tmp_path / "weights.pth")
    ours.body.load_state_dict(
        pretrained.load_weights(
            {"method": "dscnl", "pretrained": str(tmp_path / "weights.pth")}, channels
        )
    )
    expected = theirs.eval()((4 * x - 2).expand(-1, 3, -1, -1))
    assert (ours.eval().features(x) - expected).norm() < 0.02 * expected.norm()  # as of bfloat16


@pytest.mark.parametrize("any_orientation", [False, True])
def test_only_images_without_an_up_are_turned_over(any_orientation):
    torch.manual_seed(0)
    images = torch.zeros(200, 28, 28, 1, dtype=torch.uint8)
    images[:, 4:10, 4:10] = 255
    quadrants = torch.nn.functional.avg_pool2d(common.augment(images, any_orientation), 14)
    assert len(quadrants.flatten(1).argmax(1).unique()) == (4 if any_orientation else 1)


def test_cut_out_covers_a_sixteenth_at_most():
    torch.manual_seed(0)
    covered = (common.cut_out(torch.ones(100, 3, 32, 32)) == 0.5).float().mean((1, 2, 3))
    assert covered.min() > 0 and covered.max() == 1 / 16


def test_batches_are_full_and_draw_each_sample_equally():
    pool = torch.tensor([3, 5, 8, 9, 11])
    drawn = torch.stack(list(common.batches(pool, 4, 10)))
    assert drawn.shape == (10, 4) and drawn.flatten().bincount()[pool].tolist() == [8] * 5


@pytest.mark.parametrize("size", [16, 17])
def test_gradients_are_sound_at_the_smallest_sizes(size, monkeypatch):
    torch.manual_seed(0)
    model, x, norms = common.ResNet18(2, slim=False), torch.rand(96, 3, size, size), []
    for _ in "as the machine allows", "in float32":
        gradients = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
        norms.append(torch.stack([g.norm() for g in gradients if g.ndim == 4]))
        monkeypatch.setattr(common, "uses_bfloat16", lambda device, side: False)
    assert torch.allclose(*norms, rtol=0.2)


def test_whitening_evens_out_singular_values():
    x = torch.tensor([[10.0, 0, 0, 0], [2, 3, 0, 0], [0, 0, 1, 0]])
    values = torch.linalg.svdvals(muon.whitening((x @ x.T)[None])[0] @ x)
    assert values.min() > 0.6 and values.max() < 1.3


def test_positions():
    assert common.positions(torch.tensor([7, 2, 7, 0]), [2, 7, 0]).tolist() == [1, 0, 1, 2]


@pytest.mark.parametrize("trainer_class", [common.Trainer, muon.MuonTrainer])
def test_a_diverged_loss_stops_training(trainer_class):
    model = common.ResNet18(2)
    with pytest.raises(FloatingPointError, match="diverged"):
        trainer_class(model, 1e-3, 1, "model").step(model(torch.rand(2, 3, 8, 8)).sum() * torch.nan)


def test_classify_weighs_in_the_prior_and_never_answers_with_the_spare_output():
    model, images = common.ResNet18(3), torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
    model.head.weight.data.zero_()
    model.head.bias.data = torch.tensor([0.2, 0.1, 0.7]).log()
    # The last prior is raised to a fifth of the commonest class's.
    for prior, label, p in ([1, 1], 5, 2 / 3), ([1, 3], 2, 3 / 5), ([1, 100], 2, 5 / 7):
        ids, confidence = common.classify(model.checkpoint([5, 2], prior=prior, turns=4), images)
        assert ids == label and confidence == pytest.approx(p)
