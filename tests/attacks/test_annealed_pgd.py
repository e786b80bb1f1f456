"""The annealed steps that `pgd` adds below its default budget."""

import json

import pytest
import torch
from toys import create_conv_model, create_noisy_images

from mlat import api
from mlat.attacks.planning import AttackOptions, plan_attacks


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("pgd", {"eps": 0.004}, 200),
        ("pgd", {"eps": 0.004, "early_stop": True}, 200),
        ("pgd", {"eps": 0.2, "norm": "l2"}, 200),
        ("pgd", {}, None),
        ("pgd", {"eps": 0}, None),
        ("pgd", {"eps": 0.004, "steps": 100}, None),
        ("pgd", {"eps": 0.004, "step_size": 0.0001}, None),
        ("bim", {"eps": 0.004}, None),
    ],
)
def test_annealed_steps_need_small_budget_and_default_schedule(method, options, expected):
    (plan,) = plan_attacks(method, AttackOptions(**options))
    assert plan.config.to_json().get("annealed_steps") == expected


@pytest.mark.parametrize(
    ("norm", "eps", "max_shift"), [("linf", 0.004, 0.004), ("l2", 0.2, 0.2 / 48**0.5)]
)
@pytest.mark.parametrize("early_stop", [False, True])
def test_pgd_meets_goal_that_excludes_cross_entropy_minimum(norm, eps, max_shift, early_stop):
    # With s = 4 * mean(delta) / max_shift, one output needs s > 2, and five need s < 2.05. The
    # cross-entropy is lowest at about s = 0.4.
    layer = torch.nn.Linear(48, 6)
    with torch.no_grad():
        layer.weight.fill_(4 / (48 * max_shift))
        layer.bias.copy_(-2 / max_shift - torch.tensor([2] + [2.05] * 5))
    model = torch.nn.Sequential(torch.nn.Flatten(), layer)
    images = torch.full((4, 3, 4, 4), 0.5)
    options = {"method": "pgd", "norm": norm, "eps": eps, "early_stop": early_stop}
    options |= {"target": torch.tensor([[1, 0, 0, 0, 0, 0]] * 4), "precision": "fp32"}
    assert api.attack_images(model, images, **options).success.all()
    assert not api.attack_images(model, images, steps=300, **options).success.any()


def test_annealed_steps_change_only_failures():
    model, images = create_conv_model(), create_noisy_images()
    options = {"method": "pgd", "type": "flip", "eps": 0.02, "precision": "fp32"}
    plain = api.attack_images(model, images, steps=100, **options)
    annealed = api.attack_images(model, images, **options)
    assert 0 < plain.success.sum() < len(images) and (plain.gradients == 100).all()
    assert torch.equal(annealed.images[plain.success], plain.images[plain.success])
    assert torch.equal(annealed.gradients == 100, plain.success)
    assert (annealed.gradients[~annealed.success] == 300).all()


def test_report_sweeps_budgets_with_and_without_annealed_steps(cli, photos_csv):
    model = api.load_model(create_conv_model(3), labels=["cat", "dog", "car"], size=16)
    targets = api.draw_targets(model=model, data=photos_csv, type="flip", eligible="all", limit=2)
    api.attack(targets, model=model, method="pgd", eps=[0.004, 0.03])
    (sweep,) = json.loads(cli("report", "--json").out)["sweeps"]
    assert [point["eps"] for point in sweep["points"]] == [0.004, 0.03]
    api.attack(targets, model=model, method="pgd", eps=0.004, steps=100)
    summary = json.loads(cli("report", "--json").out)
    assert len({run["name"] for run in summary["runs"]}) == 3
    for sweep in summary["sweeps"]:
        assert len({point["eps"] for point in sweep["points"]}) == len(sweep["points"])
