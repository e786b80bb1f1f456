"""Useless gradients set `masked` with every method, and true gradients never do."""

import pytest
import torch
from torch import nn
from toys import GRADIENT_METHODS, create_conv_model, create_noisy_images

from mlat.api import Attack, Watcher, attack_images
from mlat.attacks.gradient_check import GradientCheck
from mlat.attacks.registry import get_attack
from mlat.gradients.base import Linearization
from mlat.gradients.fused.backend import FusedBackend


def replace_gradient(values, surrogate):
    return values.detach() + (surrogate - surrogate.detach())


def reduce_bit_depth(pixels):
    return (15 * pixels).round() / 15


DEFECTS = {
    "rounded": lambda model, x: model((255 * x).round() / 255),
    "bit_depth": lambda model, x: model(reduce_bit_depth(x)),
    "shattered": lambda model, x: model(replace_gradient(x, torch.sin(12345 * x))),
    "oscillating": lambda model, x: model(x + 0.002 * torch.sin(20000 * x)),
    "permuted": lambda model, x: model(replace_gradient(x, x.flip(1, 2, 3))),
    "reversed": lambda model, x: model(replace_gradient(x, -x)),
    "non_finite": lambda model, x: model(x + (0 * x).sqrt()),
    "saturated": lambda model, x: (1e4 * model(x)).tanh(),
    "weak_skip": lambda model, x: model(x.detach()) + 1e-3 * x.flatten(1)[:, :6],
}


class Wrapper(nn.Module):
    def __init__(self, compute_logits):
        super().__init__()
        self.model = create_conv_model()
        self.compute_logits = compute_logits

    def forward(self, pixels):
        return self.compute_logits(self.model, pixels)


class NoteRecorder(Watcher):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def run_attack(model, method="pgd", images=None, **options):
    """Attack with a budget at which most images fail."""
    options = {"type": "flip", "nodes": 2, "eps": 0.002} | options
    if "adaptive" in get_attack(method).requires:
        options |= {"straight_through": False, "query_fallback": False}
    if "steps" in get_attack(method).settings:
        options.setdefault("steps", 3)
    return attack_images(
        model, create_noisy_images(12) if images is None else images, method=method, **options
    )


@pytest.mark.parametrize("method", GRADIENT_METHODS)
def test_method_masks_only_shattered_gradient(method):
    watcher = NoteRecorder()
    result = run_attack(create_conv_model(), method, watch=watcher)
    assert not result.success.all() and not result.masked.any()
    assert not any("useless gradient" in note for note in watcher.notes)
    result = run_attack(Wrapper(DEFECTS["shattered"]), method, watch=watcher)
    assert result.masked.any() and torch.equal(result.masked, ~result.success)
    assert f"{result.masked.sum()} failed on a useless gradient" in watcher.notes[-1]


@pytest.mark.parametrize("defect", DEFECTS)
@pytest.mark.parametrize(("method", "options"), [("fgs", {}), ("auto", {"steps": 20})])
def test_gradient_check_detects_defect(defect, method, options):
    result = run_attack(Wrapper(DEFECTS[defect]), method, **options)
    assert (~result.success).sum() >= 8 and result.masked[~result.success].float().mean() > 0.9
    assert not result.masked[result.success].any()


@pytest.mark.parametrize("method", ["fgs", "pgd", "auto"])
def test_detached_output_masks_only_goals_that_attack_it(method):
    model = Wrapper(lambda model, x: torch.cat([model(x.detach())[:, :1], model(x)[:, 1:]], 1))
    result = run_attack(model, method, create_noisy_images(24), goal="mla-alpha")
    expected = result.attacked[:, 0] & ~result.flipped
    is_still_violated = (result.logits[:, 0] >= 0) != result.target[:, 0]
    assert expected.any() and torch.equal(result.masked, expected & is_still_violated)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        {"quantize": True, "eps": 1 / 255},
        {"diversity": True},
        {"smoothing": 2.0},
        {"surrogates": [create_conv_model(seed=1)]},
        {"eps": 1e-7},
    ],
)
def test_attack_options_cause_no_false_positive(options):
    result = run_attack(create_conv_model(), "bim", steps=20, **options)
    assert (~result.success).sum() >= 6 and not result.masked.any()


def test_zero_budget_is_not_masked():
    result = run_attack(Wrapper(DEFECTS["rounded"]), eps=0.0)
    assert not result.success.any() and not result.masked.any()


def test_straight_through_gradient_is_not_masked():
    model = Wrapper(lambda model, x: model(replace_gradient(reduce_bit_depth(x), x)))
    result = run_attack(model, steps=20)
    assert (~result.success).sum() >= 8 and not result.masked.any()


def test_wide_model_causes_no_false_positive():
    result = run_attack(create_conv_model(labels=1000), "auto", steps=20, eps=0.01)
    assert (~result.success).sum() >= 4 and not result.masked.any()


def test_max_pooling_ties_cause_no_false_positive():
    model = Wrapper(lambda model, x: model(nn.functional.max_pool2d(x, 3, 1, 1)))
    flat_images = torch.linspace(0, 1, 32).view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    result = run_attack(model, images=flat_images, steps=20)
    assert (~result.success).sum() >= 16 and not result.masked.any()


def test_masked_is_independent_of_batch_size():
    model = Wrapper(lambda model, x: model(replace_gradient(x, x * (0.05 + (x > 0.8)))))
    expected, actual = (run_attack(model, "fgs", batch_size=size).masked for size in (12, 1))
    assert torch.equal(actual, expected)


def test_one_step_attack_screens_each_output_once(monkeypatch):
    row_counts = []
    find_useless_gradients = GradientCheck.find_useless_gradients

    def record_call(self, images, seeds, output_indices):
        row_counts.append(len(images))
        return find_useless_gradients(self, images, seeds, output_indices)

    monkeypatch.setattr(GradientCheck, "find_useless_gradients", record_call)
    result = run_attack(
        create_conv_model(), "fgs", create_noisy_images(64), nodes=1, goal="mla-alpha"
    )
    assert (~result.success).sum() > 40 and (result.gradients == 1).all()
    assert sum(row_counts) == result.logits.shape[1]
    row_counts.clear()
    result = run_attack(create_conv_model(), "auto", nodes=1, eps=0.3, steps=100)
    assert result.success.all() and not row_counts


def test_check_tests_the_gradient_of_the_fused_backend(monkeypatch):
    linearize = FusedBackend.linearize

    def reverse_gradient(self, images, **options):
        logits, vjp = linearize(self, images, **options)
        return Linearization(logits, lambda weights, **options: -vjp(weights, **options))

    attack = Attack(create_conv_model(), "bim", freeze=True, precision="fp32", eps=1e-4, steps=20)
    images = create_noisy_images(4)
    result = attack(images, type="flip")
    assert not result.success.any() and not result.masked.any()
    monkeypatch.setattr(FusedBackend, "linearize", reverse_gradient)  # After its verification.
    assert attack(images, type="flip").masked.all()


class FragileLastOutput(nn.Module):
    """Two robust outputs, and a fragile one whose gradient `hide_gradient` removes."""

    def __init__(self, hide_gradient):
        super().__init__()
        self.hide_gradient = hide_gradient

    def forward(self, pixels):
        means = pixels.mean((2, 3)) - 0.5
        fragile = self.hide_gradient(means[:, 2]) * 1000
        return torch.stack([means[:, 0] - 1, means[:, 1] + 2, fragile - 3], 1)


@pytest.mark.parametrize("goal", [{"type": "any"}, {"type": "top-k", "k": 1}])
@pytest.mark.parametrize("gradient_scale", [0, 1e-6, 1])
@pytest.mark.parametrize("method", ["pgd", "auto"])
def test_goal_with_alternative_outputs_is_masked_by_any_of_them(goal, gradient_scale, method):
    model = FragileLastOutput(lambda x: replace_gradient(x, gradient_scale * x))
    images = torch.full((2, 3, 4, 4), 0.5)
    assert model(images + 0.01)[0].argmax() == 2  # This meets both goals, within the budget.
    result = run_attack(model, method, images, nodes=None, eps=0.01, steps=20, **goal)
    assert result.eligible.all()
    if gradient_scale == 1:
        assert result.success.all()
    else:
        assert (result.success | result.masked).all()


@pytest.mark.parametrize("goal", [{"type": "any"}, {"type": "top-k", "k": 2}])
def test_alternative_outputs_cause_no_false_positive(goal):
    model = Wrapper(lambda model, x: nn.functional.pad(model(x), (0, 1), value=-1))
    result = run_attack(model, nodes=None, eps=1e-5, steps=20, **goal)
    assert (result.eligible & ~result.success).sum() >= 4 and not result.masked.any()
