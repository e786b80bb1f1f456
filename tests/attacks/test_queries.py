"""Query attacks, on models that count their calls, round their scores or fail."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.fft import dct
from torch import nn
from toys import (
    NORM_ORDERS,
    create_conv_model,
    create_gray_images,
    create_linear_model,
    create_noisy_images,
    read_hdf5,
)

from mlat import api
from mlat.attacks.methods.nes import create_dct_basis, search_nes
from mlat.attacks.methods.query import run_query
from mlat.attacks.methods.query_search import SearchProblem
from mlat.attacks.methods.square import search_squares
from mlat.attacks.planning import AttackOptions, plan_attacks
from mlat.attacks.registry import AttackSpec
from mlat.runtime import retry

METHODS = ["square", "nes", "query"]


class Service(nn.Module):
    """Has no gradient. It counts images, and raises on each call for which `is_failing(call)`."""

    def __init__(self, model, decimals=None):
        super().__init__()
        self.model = model
        self.decimals = decimals
        self.reset_calls()

    def reset_calls(self, is_failing=lambda call: False):
        self.is_failing = is_failing
        self.call_count = self.image_count = 0

    def forward(self, images):
        self.call_count += 1
        if self.is_failing(self.call_count):
            raise TimeoutError("no response")
        self.image_count += len(images)
        logits = self.model(images).detach()
        return logits if self.decimals is None else logits.sigmoid().round(decimals=self.decimals)


def create_problem(norm, eps, side=8):
    image = np.full((3, side, side), 0.5, np.float32)
    return SearchProblem(image, np.array([-1.0]), norm, eps, 500, np.random.default_rng(0))


def collect_candidates(search, weights, count):
    """Run `search` on one linear margin that it can't meet."""
    candidates = [next(search)]
    for _ in range(count - 1):
        candidates.append(search.send(np.array([(weights * candidates[-1]).sum() - 1e3])))
    return np.stack(candidates)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 1.5)])
def test_query_count_equals_model_evaluations(method, norm, eps):
    service, images = Service(create_conv_model()), create_noisy_images()
    attack = api.Attack(service, method, queries=105, norm=norm, eps=eps)
    attack(images[:1])  # The first call also probes the model.
    service.reset_calls()
    result = attack(images, type="flip")
    assert service.image_count == len(images) + result.queries.sum()
    assert result.success.any() and result.queries[result.success].min() < 105
    assert (result.queries[~result.success] == 105).all() and not result.gradients.any()
    assert torch.allclose(service(result.images), result.logits, atol=1e-5)
    norms = (result.images.double() - images).flatten(1).norm(NORM_ORDERS[norm], dim=1)
    assert norms.max() <= eps * (1 + 1e-5)


@pytest.mark.parametrize("method", ["square", "query"])
@pytest.mark.parametrize("factor", [0.99, 2.0])
def test_success_follows_closed_form_budget_on_linear_model(method, factor):
    model, image = create_linear_model(labels=1), create_gray_images(1)
    min_eps = (model(image).abs() / model[1].weight.abs().sum()).item()
    options = {"method": method, "eps": factor * min_eps, "queries": 400}
    assert api.attack_images(model, image, type="extreme", **options).success == (factor > 1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.5)])
def test_square_candidates_lie_on_budget_boundary(norm, eps):
    weights = np.random.default_rng(1).standard_normal((3, 16, 16))
    candidates = collect_candidates(search_squares(create_problem(norm, eps, 16)), weights, 50)
    if norm == "linf":
        assert np.allclose(abs(candidates), eps)
        assert (candidates[0] == candidates[0, :, :1]).all()  # Vertical stripes.
    else:
        assert np.allclose(np.linalg.norm(candidates.reshape(50, -1), axis=1), eps)


def test_nes_probes_are_mirrored_and_steps_follow_gradient():
    assert np.allclose(create_dct_basis(40), dct(np.eye(40), axis=0, norm="ortho")[:30], atol=1e-6)
    weights = np.random.default_rng(1).standard_normal((3, 8, 8))
    candidates = collect_candidates(search_nes(create_problem("l2", 1.0)), weights, 1010)
    assert np.array_equal(candidates[0:100:2], -candidates[1:100:2])
    iterate = candidates[-1]
    assert (iterate * weights).sum() > 0.6 * np.linalg.norm(iterate) * np.linalg.norm(weights)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("attack_type", ["any", "top-k"])
def test_query_attack_meets_other_criteria(method, attack_type):
    model, images = create_conv_model(), create_noisy_images()
    options = {"method": method, "eps": 0.15, "queries": 305}
    options |= {"k": 1} if attack_type == "top-k" else {}
    result = api.attack_images(Service(model), images, type=attack_type, **options)
    before, after = model(images), model(result.images)
    if attack_type == "any":
        expected = ((before >= 0) != (after >= 0)).any(1)
    else:
        expected = ~result.attacked[range(len(images)), after.argmax(1)] & result.eligible
    assert result.success.sum() >= 3 and torch.equal(result.success, expected)


def test_query_escapes_probabilities_rounded_to_zero():
    model, images = create_conv_model(), create_noisy_images()
    with torch.no_grad():
        model[-1].weight *= 30
        model[-1].bias *= 30
    service = Service(model, decimals=1)
    target = service(images) >= 0.5
    is_saturated = service(images) == 0
    rows = is_saturated.any(1)
    nearest_indices = model(images).masked_fill(~is_saturated, -torch.inf).argmax(1)
    target[range(len(images)), nearest_indices] = True
    options = {"target": target[rows], "goal": "mla-alpha", "eps": 0.15, "queries": 300}
    result = api.attack_images(service, images[rows], method="query", **options)
    assert rows.sum() >= 6 and result.success.float().mean() >= 0.8


def test_failure_on_unresponsive_scores_is_masked():
    model = create_linear_model()
    images = create_gray_images()
    options = {"method": "query", "type": "extreme", "eps": 1e-6, "queries": 10}
    rounded = api.attack_images(Service(model, decimals=1), images, **options)
    exact = api.attack_images(Service(model), images, **options)
    assert rounded.masked.all() and not exact.masked.any() and not exact.success.any()


@pytest.mark.parametrize("has_labels", [True, False])
def test_surrogate_reduces_queries_without_querying_model(has_labels):
    model, images = create_linear_model(labels=3), create_gray_images(24)
    # Without labels, the surrogate has six unnamed outputs that mix the model's three.
    surrogate = model if has_labels else nn.Sequential(model, nn.Linear(3, 6))
    service = Service(model)
    options = {"eps": 0.03, "queries": 60}
    plain = api.Attack(service, "query", **options)(images, type="flip", goal="mla-alpha")
    attack = api.Attack(service, "query", surrogates=[surrogate], **options)
    guided = attack(images, type="flip", goal="mla-alpha")
    assert guided.queries.sum() < 0.7 * plain.queries.sum() and guided.gradients.all()
    service.reset_calls()
    repeated = attack(images, type="flip", goal="mla-alpha")
    assert service.image_count == len(images) + repeated.queries.sum()


def test_guided_result_is_independent_of_batch_size():
    options = {"method": "query", "queries": 20, "surrogates": [create_conv_model(9, seed=1)]}
    expected, actual = (
        api.attack_images(
            create_conv_model(),
            create_noisy_images(6),
            batch_size=size,
            precision="fp32",
            **options,
        )
        for size in (6, 2)
    )
    assert torch.equal(expected.queries, actual.queries)
    assert ((expected.images - actual.images).abs() > 1e-3).float().mean() < 0.02


def test_context_query_records_first_success_or_smallest_violation():
    model, images = create_linear_model(labels=1), create_gray_images(3)
    logits, weight = model(images).detach(), model[1].weight.detach()
    # A factor of 1 reaches the decision boundary.
    boundaries = (-logits * weight.sign() / weight.abs().sum()).view_as(images)
    factors = torch.tensor([[1.2, 0.1, 0.1], [1.4, 1.2, 0.6], [0.0, 0.5, 0.3]])

    def run_fixed_queries(context, config):
        state = context.flatten(boundaries), factors.T
        for step in range(3):
            context.query(state[0] * state[1][:, step, None])
            if step == 1:
                state = context.remove_finished(torch.tensor([True, False, False]), state)

    method = AttackSpec("fixed", run_fixed_queries, settings=("queries",), requires=())
    result = api.attack_images(model, images, method=method, type="extreme", eps=0.5, batch_size=3)
    assert result.success.tolist() == [True, True, False] and result.queries.tolist() == [2, 3, 3]
    expected = images + torch.tensor([1.2, 1.2, 0.6]).view(-1, 1, 1, 1) * boundaries
    assert torch.allclose(result.images, expected, rtol=0, atol=2e-3 * boundaries.abs().max())


def test_run_query_continues_on_unfinished_images():
    early_successes = []

    def run_with_fallback(context, config):
        context.record_final(context.sample_perturbation())
        early_successes.extend(context.has_succeeded.tolist())
        run_query(context, config)

    method = AttackSpec("fallback", run_with_fallback, settings=("queries",), requires=())
    options = {"type": "flip", "eps": 0.1, "queries": 50, "batch_size": 32}
    result = api.attack_images(
        create_conv_model(), create_noisy_images(32), method=method, **options
    )
    assert (result.queries == 0).tolist() == early_successes
    assert 0 < sum(early_successes) < result.success.sum()


def test_transient_errors_do_not_change_result():
    service, images = Service(create_conv_model()), create_noisy_images()
    results = []
    for is_failing in (lambda call: False, lambda call: call % 3 == 0):
        service.reset_calls()
        attack = api.Attack(service, "query", queries=30, batch_size=8)
        attack(images)
        service.reset_calls(is_failing)
        results.append(attack(images))
    assert torch.equal(results[0].images, results[1].images)
    assert torch.equal(results[0].queries, results[1].queries)


def test_prediction_function_with_transient_errors_is_loaded_and_attacked():
    service, images = Service(create_conv_model()), create_noisy_images()
    expected = api.attack_images(service.forward, images, method="query", queries=20)
    service.reset_calls(lambda call: call % 3 == 0)
    actual = api.attack_images(service.forward, images, method="query", queries=20)
    assert expected.success.any() and torch.equal(expected.images, actual.images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "bim", "queries": 5}, "`queries` has no effect on bim"),
        ({"method": "query", "queries": 0}, "`queries` must be at least 1"),
        ({"method": "query", "steps": 5}, "`steps` has no effect on query"),
        ({"method": "query", "diversity": True}, "`diversity` has no effect on query"),
        ({"method": "query", "norm": "l1"}, "query has no l1 form"),
        ({"method": "nes", "surrogates": [nn.Identity()]}, "`surrogates` has no effect on nes"),
    ],
)
def test_attack_rejects_unusable_option(options, message):
    with pytest.raises(api.MlatError, match=message):
        api.Attack(nn.Identity(), **options)


def test_gradient_run_settings_omit_queries():
    bim, query = plan_attacks(["bim", "query"], AttackOptions(queries=7))
    assert "queries" not in bim.config.to_json() and query.config.to_json()["queries"] == 7


def test_outage_keeps_successes_and_rerun_resumes(cli, photos_csv, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))
    service = Service(create_conv_model(3))
    state = {"remaining": np.inf, "used": 0}

    def fail_when_exhausted(module, inputs):  # Copies of the module share this closure.
        if ((255 * inputs[0]).round() - 255 * inputs[0]).abs().max() > 0.01:
            if state["remaining"] <= 0:
                raise TimeoutError("no response")
            state["remaining"] -= len(inputs[0])
            state["used"] += len(inputs[0])

    service.register_forward_pre_hook(fail_when_exhausted)
    model = api.load_model(service, labels=["cat", "dog", "car"], size=16)
    targets = api.draw_targets(model=model, data=photos_csv, type="flip", eligible="all", limit=8)
    options = {"model": model, "method": "query", "queries": 60, "eps": 0.02, "batch_size": 8}
    expected = read_hdf5(api.attack(targets, output="expected/run.h5", **options)[0])
    cutoff = np.sort(expected["queries"])[2]
    is_finished = expected["success"] & (expected["queries"] <= cutoff)
    state["remaining"] = np.minimum(expected["queries"], cutoff).sum()
    with pytest.raises(api.MlatError, match="failed 3 times in a row: TimeoutError: no response"):
        api.attack(targets, output="run.h5", **options)
    (partial,) = Path().glob("*.partial")
    assert 0 < is_finished.sum() < 8 and np.array_equal(read_hdf5(partial)["filled"], is_finished)
    state.update(remaining=np.inf, used=0)
    actual = read_hdf5(api.attack(targets, output="run.h5", **options)[0])
    # Resuming evaluates each stored image once, to check that the model is unchanged.
    assert state["used"] == expected["queries"][~is_finished].sum() + is_finished.sum()
    for name in ("delta", "success", "queries"):
        assert np.array_equal(actual[name], expected[name])


def test_report_ranks_query_attacks_apart_and_shows_curves(cli, photos_csv):
    model = api.load_model(create_conv_model(3), labels=["cat", "dog", "car"], size=16)
    options = {"data": photos_csv, "type": "flip", "eligible": "all", "limit": 8, "eps": 0.02}
    paths = api.attack(model=model, method=["fgs", "bim", "square", "query"], queries=30, **options)
    summary = json.loads(cli("report", "--json").out)
    rankings = {item["query_attacks"]: set(item["scores"]) for item in summary["ranking"]}
    assert rankings == {False: {"fgs", "bim"}, True: {"square", "query"}}
    for curve, run in zip(summary["query_curves"], map(read_hdf5, paths[2:]), strict=True):
        expected = [(run["success"] & (run["queries"] <= n)).sum() for n in curve["queries"]]
        assert curve["within"] == expected and expected[-1] == run["success"].sum()
    for name in ("table", "markdown", "html", "latex"):
        assert "Success by queries" in cli("report", "--format", name).out
    assert "query_curve" in cli("report", "--format", "csv").out
