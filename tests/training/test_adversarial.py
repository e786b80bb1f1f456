"""The attacks, losses, validation and loop of adversarial training, on linear models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mlat import api
from mlat.attacks.norms import NORMS
from mlat.metrics import compute_average_precision
from mlat.models.classifier import Classifier
from mlat.training.adversarial import collapse, losses
from mlat.training.adversarial.distillation import create_teacher
from mlat.training.adversarial.loop import UNNORMALIZED_BACKBONE_RATE, harden_network
from mlat.training.adversarial.perturbations import TrainingAttack, sample_label_signs
from mlat.training.adversarial.recipes import ADVERSARIAL_RECIPES, resolve_adversarial_settings
from mlat.training.adversarial.trainer import AdversarialTrainer
from mlat.training.adversarial.tuning import choose_reduced_size
from mlat.training.adversarial.validation import estimate_worst_logits, sample_pairs
from mlat.training.checkpoint import Checkpoint
from mlat.training.datasets import CachedDataset
from mlat.training.losses import compute_bce_loss
from mlat.training.recipes import Recipe

BUDGETS = {"linf": 8 / 255, "l2": 0.1}
DUAL_ORDERS = {"linf": 1, "l2": 2}


@pytest.fixture(autouse=True)
def seed_generator():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


class GradientReversal(nn.Module):
    """Flattens. With `strength` 1, the gradient is reversed at exactly the 8-bit levels."""

    def __init__(self):
        super().__init__()
        self.register_buffer("strength", torch.zeros(()))

    def forward(self, images):
        offsets = 255 * images - (255 * images).round().detach()
        return (images - self.strength * 2 * offsets * (offsets.abs() < 1e-3) / 255).flatten(1)


def create_problem(image_count, label_count):
    """Return a linear classifier, uint8 pixels far from 0 and 255, and a noisy ground truth."""
    network = Classifier(GradientReversal(), nn.Linear(48, label_count), mean=(128 / 255,) * 3)
    nn.init.normal_(network.head.weight)
    pixels = torch.randint(64, 192, (image_count, 3, 4, 4), dtype=torch.uint8)
    logits = network(pixels / 255).detach()
    return network, pixels, (logits + 0.3 * torch.randn_like(logits) > 0.5).to(torch.int8)


def compute_worst_logits(network, pixels, ground_truth, norm):
    shifts = BUDGETS[norm] * network.head.weight.norm(DUAL_ORDERS[norm], dim=1)
    return (network(pixels / 255) - (2 * ground_truth - 1) * shifts).detach()


def create_trainer(ground_truth, norm="linf"):
    settings = resolve_adversarial_settings(BUDGETS[norm], norm, "default", None)
    arguments = (compute_bce_loss, torch.device("cpu"), "fp32", 0, api.Watcher())
    return AdversarialTrainer(ground_truth.numpy(), *arguments, settings=settings)


@pytest.mark.parametrize("norm", BUDGETS)
def test_n_fgsm_adds_noise_and_one_unprojected_step(norm):
    network, pixels, _ = create_problem(200, 1)
    eps, weight = BUDGETS[norm], network.head.weight.detach()
    adversarial = TrainingAttack(network, NORMS[norm], eps).run_n_fgsm(
        pixels / 255, torch.ones_like
    )
    step = eps * (weight.sign() if norm == "linf" else weight / weight.norm())
    noise = (adversarial - pixels / 255).flatten(1) - step
    assert NORMS[norm].compute(noise).max() == pytest.approx(2 * eps, rel=1e-3)
    assert noise.mean(0).abs().max() < 0.3 * noise.std()
    assert network.head.weight.grad is None


@pytest.mark.parametrize("norm", BUDGETS)
def test_training_attacks_stay_in_pixel_range(norm):
    network, pixels, _ = create_problem(8, 1)
    attack, images = TrainingAttack(network, NORMS[norm], 0.5), (pixels > 128).float()
    for result in (
        attack.run_n_fgsm(images, torch.ones_like),
        attack.run_pgd(images, torch.ones_like, 3),
    ):
        assert result.min() == 0 and result.max() == 1 and not torch.equal(result, images)


@pytest.mark.parametrize("norm", BUDGETS)
@pytest.mark.parametrize("name", ADVERSARIAL_RECIPES)
@pytest.mark.parametrize("clean_weight", [0, 0.3])
def test_loss_with_pgd_matches_closed_form(norm, name, clean_weight):
    network, pixels, ground_truth = create_problem(16, 1)
    recipe = replace(ADVERSARIAL_RECIPES[name], attack_step_count=7, clean_weight=clean_weight)
    attack = TrainingAttack(network, NORMS[norm], BUDGETS[norm])
    loss = losses.compute_adversarial_loss(
        attack,
        lambda images: compute_bce_loss(network(images), ground_truth),
        pixels / 255,
        ground_truth,
        recipe,
    )
    robust_loss, clean_loss = (
        F.binary_cross_entropy_with_logits(logits, ground_truth.float()).item()
        for logits in (
            compute_worst_logits(network, pixels, ground_truth, norm),
            network(pixels / 255),
        )
    )
    expected = (1 - clean_weight) * robust_loss + clean_weight * clean_loss
    # In L2, PGD only approaches the optimum from a random start.
    tolerance = 1e-5 if norm == "linf" else 0.03
    assert loss.item() == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(("label_count", "factor"), [(1, 1), (4, 2**0.5), (20, 1.5), (1000, 1.5)])
def test_training_budget_ramps_up_to_factor_for_label_count(label_count, factor):
    default, baseline = (
        resolve_adversarial_settings(0.01, None, name, None) for name in ("default", "n-fgsm")
    )
    budgets = [default.compute_eps(progress, label_count) for progress in (0, 0.125, 0.25, 1)]
    assert budgets == pytest.approx(0.01 * factor * np.array([0, 0.5, 1, 1]))
    assert baseline.compute_eps(1, label_count) == 0.01


def test_teacher_compares_centered_features_of_matching_rows(tmp_path):
    network, pixels, ground_truth = create_problem(10, 2)
    rows = np.random.default_rng(0).permutation(50)[:10]
    train = CachedDataset(rows, pixels.numpy())
    teacher = create_teacher(create_trainer(ground_truth), network, train, tmp_path)
    features = network.extract_features(pixels / 255)
    mean, indices = features.mean(0), [7, 0, 3]
    for candidate, expected in [
        (features, 0),
        (3 * features - 2 * mean, 0),
        (2 * mean - features, 2),
    ]:
        loss = teacher.compute_loss(candidate[indices], rows[indices])
        assert loss.item() == pytest.approx(expected, abs=1e-5)


def create_conv_classifier(*layers):
    body = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), *layers, nn.Flatten())
    return Classifier(body, nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("layers", "size", "expected"),
    [
        ([nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)], (128, 256), (96, 192)),
        ([nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)], (96, 96), None),
        ([nn.BatchNorm2d(4), nn.AvgPool2d(16)], (128, 128), None),
        ([nn.AdaptiveAvgPool2d(1)], (128, 128), None),
    ],
)
def test_reduced_size_needs_large_images_and_flexible_network(layers, size, expected):
    assert choose_reduced_size(create_conv_classifier(*layers), (3, *size)) == expected


def test_sample_label_signs_selects_one_known_label_per_image():
    signs = sample_label_signs(torch.tensor([[1, 0, 0, -1]]).repeat(2000, 1))
    assert (signs.abs().sum(1) == 1).all()
    assert signs.mean(0).tolist() == pytest.approx([-0.5, 0.25, 0.25, 0], abs=0.03)
    assert sample_label_signs(torch.tensor([[-1, -1], [-1, 0]])).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(("norm", "label_count"), [("linf", 3), ("l2", 3), ("linf", 500)])
def test_robust_validation_matches_closed_form(norm, label_count):
    network, pixels, ground_truth = create_problem(200, label_count)
    val = CachedDataset(np.arange(200), pixels.numpy())
    scores = create_trainer(ground_truth, norm).validate_robustness(
        network, val, Recipe("", 1, 1.0), pair_count=32
    )
    worst_logits = compute_worst_logits(network, pixels, ground_truth, norm)
    columns = zip(worst_logits.numpy().T, ground_truth.numpy().T, strict=True)
    expected = np.mean([compute_average_precision(*column) for column in columns])
    assert scores["robust_map"] == pytest.approx(expected, abs=0.02)
    assert scores["map"] > expected + 0.2


def test_estimate_worst_logits_follows_gain_that_depends_on_logit():
    generator = np.random.default_rng(0)
    ground_truth = (generator.random((1000, 4)) < 0.1).astype(np.int8)
    logits = 4.0 * ground_truth + generator.normal(size=ground_truth.shape)
    gains = np.where(ground_truth, 0.2, 0.5 * (logits + 5))
    pairs = sample_pairs(logits, ground_truth, 200, seed=0)
    estimate = estimate_worst_logits(logits, ground_truth, pairs, gains[pairs])
    assert np.abs(np.abs(estimate - logits) - gains).mean() < 0.15


def run_collapsing_job(directory, monkeypatch, interrupted_step=None):
    """Harden for 4 epochs of 4 steps. One-step training collapses at step 3 of epoch 3."""
    torch.manual_seed(0)
    network, pixels, ground_truth = create_problem(32, 2)
    steps = []

    def train_epoch(self, network, optimizer, train, recipe, epoch, start_step):
        arguments = (network, optimizer, train, recipe, epoch, start_step)
        image_counts = super(AdversarialTrainer, self).train_epoch(*arguments)
        for step, image_count in enumerate(image_counts, start_step + 1):
            steps.append((epoch + 1, step, self.settings.recipe.attack_step_count))
            if steps[-1] == (3, 3, 1):
                network.body.strength.fill_(1)
            if steps[-1] == interrupted_step:
                raise KeyboardInterrupt
            yield image_count

    monkeypatch.setattr(AdversarialTrainer, "train_epoch", train_epoch)
    monkeypatch.setattr(collapse, "CHECK_INTERVAL_STEPS", 2)
    monkeypatch.setattr(Checkpoint, "is_due", True)
    directory.mkdir(exist_ok=True)
    data = CachedDataset(np.arange(32), pixels.numpy())
    recipe = Recipe("", 4, 0.01, batch_size=8, augment=False)
    checkpoint = Checkpoint(directory / "model", "job")
    record = harden_network(create_trainer(ground_truth), network, data, data, recipe, checkpoint)
    assert record["backbone_rate"] == UNNORMALIZED_BACKBONE_RATE
    return network, record["adversarial"], steps


def test_harden_network_rolls_back_collapse_and_continues_with_pgd(tmp_path, monkeypatch, caplog):
    network, record, steps = run_collapsing_job(tmp_path, monkeypatch)
    assert steps[9:14] == [(3, 2, 1), (3, 3, 1), (3, 4, 1), (3, 3, 7), (3, 4, 7)]
    assert network.body.strength == 0
    assert record["collapse"] == {"epoch": 3, "step": 4} and len(record["history"]) == 4
    assert "collapsed by step 4 of epoch 3" in caplog.text


def test_harden_network_saves_collapsed_weights_without_the_check(tmp_path, monkeypatch):
    """The forced collapse also deceives the validation attack, so only the check prevents this."""
    monkeypatch.setattr(collapse, "MIN_GAIN_RATIO", -np.inf)
    network, _, _ = run_collapsing_job(tmp_path, monkeypatch)
    assert network.body.strength == 1


@pytest.mark.parametrize("interrupted_step", [(1, 2, 1), (3, 4, 1), (3, 4, 7), (4, 1, 7)])
def test_harden_network_resumes_to_identical_weights(tmp_path, monkeypatch, interrupted_step):
    expected, expected_record, _ = run_collapsing_job(tmp_path / "uninterrupted", monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run_collapsing_job(tmp_path, monkeypatch, interrupted_step)
    network, record, steps = run_collapsing_job(tmp_path, monkeypatch)
    assert steps[0] == interrupted_step and record == expected_record
    assert torch.equal(network.head.weight, expected.head.weight)
