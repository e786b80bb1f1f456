"""Runs, audits and reports of models that hide their gradients."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import create_gray_images, create_linear_model, read_hdf5

from mlat import api

SOURCE = """
import torch
class Plain(torch.nn.Module):
    labels, input_size = ["circle", "square", "star"], 8
    def forward(self, x): return 40 * (x.mean((2, 3)) - 0.4)
class Rounded(Plain):
    def forward(self, x): return super().forward((255 * x).round() / 255)
class Exported(Plain):
    def forward(self, x): return super().forward(torch.from_numpy(x.numpy().round(2)))
class Noisy(Plain):
    def forward(self, x): return super().forward(x) + torch.randn(len(x), 3)
def predict(x): return Plain()(x)
predict.labels, predict.input_size = Plain.labels, 8
"""
ATTACK = ("attack", "--data", "shapes", "--limit", "4", "--type", "flip", "--nodes", "1")


@pytest.fixture
def attack(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "defended", raising=False)
    Path("defended.py").write_text(SOURCE)
    return lambda model, *options: cli(*ATTACK, "--model", f"defended:{model}", *options)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("Rounded", [], "Straight-through gradient"),
        ("Rounded", ["--no-straight-through"], "Query attack on 4 image(s)"),
        ("Exported", [], "Straight-through gradient"),
        ("predict", [], "Query attack, since the model has no gradient"),
    ],
)
def test_report_names_adaptation(cli, attack, model, options, expected):
    result = attack(model, "--eps", "0.6", *options)
    assert "4/4 succeeded" in result.err
    cli("report", "-o", "report.html", pipe=result.out)
    assert expected in Path("report.html").read_text()


def test_plain_run_stores_no_adaptive_setting(attack):
    default, forced = (
        read_hdf5(attack("Plain", *options).paths[0]) for options in ([], ["--no-query-fallback"])
    )
    assert forced["attack"]["settings"] == default["attack"]["settings"] | {"query_fallback": False}
    assert "query_fallback" not in default["attack"]["settings"] and "hold_rate" not in default
    assert default["adaptations"] == [] and default["identity"] != forced["identity"]


def test_stochastic_run_is_reused_transferred_and_reported(cli, attack):
    assert "0/4 succeeded" in attack("Noisy", "--eps", "0", "--steps", "2").err
    result = attack("Noisy", "--eps", "0.6")
    assert "4/4 succeeded; the successes held on" in result.err
    assert "finished earlier" in attack("Noisy", "--eps", "0.6").err
    run = read_hdf5(result.paths[0])
    transfer = cli("transfer", "--model", "defended:Noisy", pipe=result.out)
    assert read_hdf5(transfer.paths[0])["success"].all()
    cli("report", "-o", "report.json", pipe=result.out)
    (summary,) = json.loads(Path("report.json").read_text())["runs"]
    assert summary["hold_rate"] == pytest.approx(run["hold_rate"].mean())
    assert "held on fresh draws" in " ".join(cli("report", pipe=result.out).out.split())


class Defended(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.network = step, create_linear_model(3)

    def forward(self, images):
        return self.network(self.step(images))


EPS = 4 / 255
IMAGES = create_gray_images(3)


def run_audit(model, directory, **options):
    """Return the audit's summary, and each pair's gain as a fraction of the linear optimum."""
    (path,) = api.audit(model, [IMAGES], eps=EPS, precision="fp32", output=directory, **options)
    content = read_hdf5(path)
    optimum = EPS * create_linear_model(3)[1].weight.detach().abs().sum(1).numpy()
    gains = np.abs(content["worst_logits"][:, 0] - content["clean_logits"]) / optimum
    return api.summarise([path])["audits"][0], gains


@pytest.mark.parametrize(
    ("step", "expected_note"),
    [
        (lambda x: torch.from_numpy((255 * x).detach().numpy().round()) / 255, "Straight-through"),
        (lambda x: x + 0.01 * torch.randn(x.shape[1:]), "averaged over 4"),
    ],
)
def test_audit_reaches_linear_optimum_behind_defense(tmp_path, step, expected_note):
    summary, gains = run_audit(Defended(step), tmp_path)
    assert np.allclose(gains, 1, atol=0.02) and not summary["doubts"]
    assert expected_note in summary["notes"][0]


def test_audit_of_stochastic_model_starts_at_effort_3(tmp_path):
    def read_effort(step):
        (path,) = api.audit(Defended(step), [IMAGES[:1]], eps=EPS, output=tmp_path, force=True)
        return read_hdf5(path)["audit"]["checks"]["effort"]

    assert read_effort(lambda x: x) == 1
    # This noise is too weak to keep the audit from converging at its first effort.
    assert read_effort(lambda x: x + 1e-6 * torch.randn(x.shape[1:])) == 3


def test_audit_of_prediction_function_uses_queries_and_is_doubtful(tmp_path):
    summary, gains = run_audit(create_linear_model(3).forward, tmp_path, labels=list("abc"), size=6)
    assert gains.min() > 0.3 and summary["doubts"] and "Query attack on 9" in summary["notes"][0]


@pytest.mark.parametrize("query_fallback", [None, False])
def test_audit_with_zero_gradient_is_doubtful(tmp_path, query_fallback):
    model = Defended(lambda x: (255 * x).round() / 255)
    summary, gains = run_audit(
        model, tmp_path, straight_through=False, query_fallback=query_fallback
    )
    assert summary["doubts"] and (gains.min() > 0.3) == (query_fallback is None)
