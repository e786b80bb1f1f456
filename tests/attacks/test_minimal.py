"""`minimal`, `auto` and their baselines, against exact optima and brute force."""

import numpy as np
import pytest
import torch
from leaders import LEADERS, GoalClassifier, compute_optimality, run_leader
from scipy.optimize import linprog, minimize
from toys import (
    NORM_ORDERS,
    create_conv_model,
    create_gray_images,
    create_linear_model,
    create_noisy_images,
)

from mlat.api import attack_images
from mlat.attacks.methods.apgd import compute_checkpoints
from mlat.attacks.methods.lagrangian_ascent import project_onto_simplex
from mlat.attacks.methods.neighbourhoods import COSINE_EPSILON, compute_local_cosine
from mlat.attacks.norms import L1, NORMS
from mlat.goals.criteria import TargetVector
from mlat.gradients.smooth_relu import ReluSmoothing, SmoothRelu


def compute_min_norm(model, image, target, norm):
    """Return the norm of the smallest perturbation that makes a linear model predict `target`."""
    signs = 2.0 * target.numpy() - 1
    pixels = image.flatten().double().numpy()
    rows = signs[:, None] * model[1].weight.detach().double().numpy()
    required = -signs * model(image[None])[0].detach().double().numpy()
    values = len(pixels)
    if norm == "l1":
        limits = np.c_[np.zeros(2 * values), np.r_[1 - pixels, pixels]]
        return linprog(np.ones(2 * values), -np.c_[rows, -rows], -required, bounds=limits).fun
    if norm == "linf":  # Maximize the fraction of the required change within the unit ball.
        bounds = [(-1, 1)] * values + [(0, None)]
        cost = np.r_[np.zeros(values), -1]
        return -1 / linprog(cost, np.c_[-rows, required], 0 * required, bounds=bounds).fun
    gram = rows @ rows.T
    dual = minimize(
        lambda y: (y @ gram @ y / 2 - required @ y, gram @ y - required),
        0 * required,
        jac=True,
        bounds=[(0, None)] * len(required),
        tol=1e-14,
    )
    return np.linalg.norm(dual.x @ rows)


def compute_norm_ratios(method, norm, labels, nodes, **options):
    model = create_linear_model(labels, side=8, seed=7)
    images = create_gray_images(10, side=8, seed=7)
    options |= {"type": "flip", "nodes": nodes, "method": method, "norm": norm}
    result = attack_images(model, images, **options)
    assert result.success.all()
    norms = (result.images.double() - images).flatten(1).norm(NORM_ORDERS[norm], dim=1).numpy()
    return norms / [
        compute_min_norm(model, *pair, norm) for pair in zip(images, result.target, strict=True)
    ]


@pytest.mark.parametrize("norm", NORM_ORDERS)
@pytest.mark.parametrize(("labels", "nodes"), [(4, 1), (4, 4), (12, 3)])
def test_minimal_is_near_optimum(norm, labels, nodes):
    actual = compute_norm_ratios("minimal", norm, labels, nodes)
    assert 0.999 < actual.min() <= actual.max() < (1.012 if norm == "l1" else 1.005)
    assert np.median(actual) < 1.003


@pytest.mark.parametrize("norm", NORM_ORDERS)
@pytest.mark.parametrize(("labels", "steps"), [(1, 7), (4, 25)])
def test_minimal_short_run_is_near_optimum(norm, labels, steps):
    actual = compute_norm_ratios("minimal", norm, labels, min(labels, 2), steps=steps)
    assert actual.min() > 0.999 and np.median(actual) < (1.04 if norm == "l1" else 1.01)


@pytest.mark.parametrize("norm", NORM_ORDERS)
def test_minimal_leaves_images_unchanged_with_zero_budget(norm):
    images = create_noisy_images(4)
    options = {"type": "flip", "method": "minimal", "norm": norm, "eps": 0, "steps": 4}
    result = attack_images(create_conv_model(), images, **options)
    assert not result.success.any() and torch.allclose(result.images, images)


def test_project_onto_simplex_shifts_and_clips_scores():
    scores = torch.tensor([[5.0, 4.5, 3, -torch.inf], [0, 0, 0, 0], [0, 2, -torch.inf, 0]])
    expected = [[0.75, 0.25, 0, 0], [0.25] * 4, [0, 1, 0, 0]]
    assert project_onto_simplex(scores).tolist() == expected


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 5, 8), (3, 9, 7)])
def test_local_cosine_matches_cosine_of_corner_window(shape):
    channel_count, height, width = shape
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 2, height, width, channel_count, generator=generator)
    second[1] = 0
    actual = compute_local_cosine(first.flatten(1), second.flatten(1), shape).view_as(first)
    assert not actual[1].any()
    window = first[0, :4, :4].flatten(), second[0, :4, :4].flatten()
    expected = torch.cosine_similarity(*window, dim=0) / (1 + COSINE_EPSILON)
    assert actual[0, :2, :2].numpy() == pytest.approx(expected.item(), rel=0.03)


def test_local_cosine_separates_agreeing_and_opposed_regions():
    first = torch.ones(1, 4, 16, 3)
    second = first.clone()
    second[:, :, 8:] = -1
    actual = compute_local_cosine(first.flatten(1), second.flatten(1), (3, 4, 16)).view_as(first)
    expected = torch.tensor([1, 1, 1, 1 / 3, -1 / 3, -1, -1, -1]).repeat_interleave(2)
    assert torch.allclose(actual, expected[:, None] / (1 + COSINE_EPSILON))


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("seed", range(3))
def test_preconditioned_projection_is_nearest_point_in_its_metric(norm, seed):
    random = np.random.default_rng(seed)
    point, preconditioner = random.random(12), random.uniform(0.2, 3, 12)
    exponent = NORM_ORDERS[norm]
    solution = minimize(
        lambda delta: ((delta - point) ** 2 / preconditioner).sum(),
        point / 100,
        bounds=[(0, 1)] * 12,
        constraints={"type": "ineq", "fun": lambda delta: 1 - (delta**exponent).sum()},
        tol=1e-12,
    )
    point, preconditioner = (torch.from_numpy(array)[None] for array in (point, preconditioner))
    upper = torch.ones_like(point)
    actual = NORMS[norm].project_onto_ball(point, 1.0, -upper, upper, preconditioner)[0]
    assert actual.numpy() == pytest.approx(solution.x, abs=1e-4)


@pytest.mark.parametrize(("norm", "steps"), [("linf", 2), ("l2", 2), ("l1", 5)])
def test_minimal_scales_last_iterate_to_success(norm, steps):
    assert compute_norm_ratios("minimal", norm, 1, 1, steps=steps).max() < 2


@pytest.mark.parametrize(
    ("norm", "name"), [(norm, name) for norm, names in LEADERS.items() for name in names]
)
def test_benchmark_leader_approaches_optimum_within_gradient_budget(norm, name):
    model = create_linear_model(1, side=8, seed=7)
    images = create_gray_images(2, side=8, seed=7)
    target = model(images) < 0
    mask = torch.ones_like(target)
    criterion = TargetVector(target, mask, mask, torch.zeros(1))
    classifier = GoalClassifier(model, images, criterion, norm)
    run_leader(name, classifier, 200)
    assert classifier.gradient_count == classifier.forward_count == 200
    expected = [compute_min_norm(model, *pair, norm) for pair in zip(images, target, strict=True)]
    actual = classifier.best_norms.numpy() / expected
    assert 0.999 < actual.min() <= actual.max() < 1.2


def test_optimality_is_area_ratio_of_robust_accuracy_curves():
    best_norms = np.array([1.0, 2, 5])
    assert compute_optimality(best_norms, best_norms) == 1
    assert compute_optimality(np.array([2, np.inf, 6]), best_norms) == pytest.approx(3 / 7)


def test_ml_cw_is_near_optimum():
    actual = compute_norm_ratios("ml-cw", "l2", 4, 2)
    assert actual.min() > 0.999 and np.median(actual) < 1.1


@pytest.mark.parametrize(
    ("method", "norm"),
    [("auto", "linf"), ("auto", "l2"), ("auto", "l1"), ("apgd", "linf"), ("apgd", "l2")],
)
def test_attack_succeeds_only_above_optimal_budget(method, norm):
    labels = 3 if method == "auto" else 1  # Minimal cross-entropy may violate one label.
    model = create_linear_model(labels, seed=3)
    images = create_gray_images(4, seed=3)
    for image in images:
        target = (model(image[None]) >= 0) ^ (torch.arange(labels) == 0)
        min_norm = compute_min_norm(model, image, target[0], norm)
        options = {"target": target, "method": method, "norm": norm, "precision": "fp32"}
        assert attack_images(model, image[None], eps=1.15 * min_norm, **options).success
        assert not attack_images(model, image[None], eps=0.99 * min_norm, **options).success


def test_auto_long_run_meets_conflicting_goals_near_optimal_budget():
    model = create_linear_model(12, seed=3)
    gradient_counts = []
    for image in create_gray_images(3, seed=3):
        target = (model(image[None]) >= 0) ^ (torch.arange(12) < 6)
        eps = 1.03 * compute_min_norm(model, image, target[0], "linf")
        options = {"target": target, "precision": "fp32", "query_fallback": False}
        result = attack_images(model, image[None], eps=eps, **options)
        assert result.success
        gradient_counts.append(result.gradients.item())
    assert max(gradient_counts) > 20  # The long run starts after 20 gradients.


def test_minimal_eps_bounds_only_larger_results():
    model = create_conv_model()
    images = create_noisy_images(16)
    unbounded = attack_images(model, images, type="random", method="minimal")
    norms = (unbounded.images - images).abs().flatten(1).amax(1)
    eps = norms[unbounded.success].median().item()
    bounded = attack_images(model, images, type="random", method="minimal", eps=eps)
    assert bounded.success[unbounded.success & (norms < 0.9 * eps)].all()
    assert not bounded.success[norms > 1.1 * eps].any()


@pytest.mark.parametrize("steps", [1, 5, 30, 70])
def test_auto_respects_gradient_budget_and_stops_early(steps):
    model = create_conv_model()
    images = create_noisy_images(16)
    infeasible = attack_images(model, images, type="extreme", eps=0.001, steps=steps)
    assert not infeasible.success.any() and (infeasible.gradients == steps).all()
    assert not infeasible.masked.any()
    large_budget_result = attack_images(model, images, type="flip", eps=0.1, steps=steps)
    assert large_budget_result.gradients.float().mean() < 4
    assert large_budget_result.success.all() or steps < 30


def test_apgd_checkpoints_match_paper():
    assert list(compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize("seed", range(5))
def test_l1_projection_is_nearest_point_in_pixel_range(seed):
    random = np.random.default_rng(seed)
    point = random.normal(0, 1, 12)
    pixels = random.random(12).round(1)
    low, high = -pixels, 1 - pixels
    eps = 1.5
    limits = np.where(point > 0, high, -low)
    solution = minimize(
        lambda size: ((size - abs(point)) ** 2).sum(),
        0 * point,
        bounds=np.c_[0 * limits, limits],
        constraints={"type": "ineq", "fun": lambda size: eps - size.sum()},
        tol=1e-12,
    )
    point, low, high = (torch.from_numpy(array)[None] for array in (point, low, high))
    actual = L1.project_onto_ball(point, eps, low, high)[0]
    assert actual.numpy() == pytest.approx(solution.x * point[0].sign().numpy(), abs=1e-4)


def test_smooth_relu_has_relu_output_and_sigmoid_gradient():
    x = torch.tensor([[-1.0, 1, -1, 1]], requires_grad=True)
    smoothing = ReluSmoothing()
    relu = SmoothRelu(smoothing)
    smoothing.value = 0.5
    output = relu(x)
    smoothing.value = 0.0
    assert torch.equal(output, x.relu())
    assert torch.allclose(torch.autograd.grad(output.sum(), x)[0], (2 * x).sigmoid())
    assert torch.autograd.grad(relu(x).sum(), x)[0].tolist() == [[0, 1, 0, 1]]
