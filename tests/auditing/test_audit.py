"""The audit against closed forms and brute force, through the Python API."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import (
    create_conv_model,
    create_gray_images,
    create_linear_model,
    create_noisy_images,
    read_hdf5,
)

from mlat import api
from mlat.attacks.context import AttackContext
from mlat.auditing import ascent, attempts, schedule
from mlat.auditing.checks import QUERY_CHECK_PAIR_COUNT
from mlat.auditing.state import SAMPLED_LABEL_COUNT
from mlat.metrics import compute_average_precision

DUAL_ORDERS = {"linf": 1, "l2": 2}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_audit(model, images, ground_truth=None, **options):
    """Return the audit file's content, with its rows in the order of `images`."""
    batch = images if ground_truth is None else (images, ground_truth)
    (path,) = api.audit(model, [batch], **{"precision": "fp32", **options})
    content = read_hdf5(path)
    order = np.argsort(content["id"].astype(int))
    for name in ("ground_truth", "clean_logits", "worst_logits", "joint_logits", "min_budgets"):
        content[name] = content[name][order]
    return content


def compute_map(logits, ground_truth):
    precisions = map(compute_average_precision, logits.T, ground_truth.T)
    return np.mean([value for value in precisions if value is not None])


def create_ground_truth(model, images, error_rate=0.1):
    noise = torch.rand(model(images).shape, generator=torch.Generator().manual_seed(1))
    return ((model(images) >= 0) ^ (noise < error_rate)).int()


@pytest.mark.parametrize(
    ("norm", "budgets", "label_count"),
    [("linf", [0.002, 0.01], 5), ("l2", [0.02, 0.1], 5), ("linf", [0.004], 80)],
)
def test_worst_logits_match_linear_closed_form(norm, budgets, label_count):
    model, images = create_linear_model(label_count), create_gray_images(6)
    ground_truth = create_ground_truth(model, images)
    audit = run_audit(model, images, ground_truth, norm=norm, eps=budgets)
    slopes = torch.linalg.vector_norm(model[1].weight.detach(), DUAL_ORDERS[norm], dim=1).numpy()
    signs = np.where(ground_truth, -1, 1)
    for index, eps in enumerate(budgets):
        gains = signs * (audit["worst_logits"][:, index] - audit["clean_logits"])
        assert (gains >= 0.998 * eps * slopes - 1e-5).all()
        assert (gains <= eps * slopes + 1e-5).all()
    is_recalled = (ground_truth.numpy() > 0) & (audit["clean_logits"] > 0.05)
    ratios = (audit["min_budgets"] / (audit["clean_logits"] / slopes))[is_recalled]
    assert ratios.min() >= 0.999 and ratios.max() < 1.01
    assert not audit["masked"].any() and not any(audit["audit"]["checks"]["unconverged"])


def test_linear_model_costs_one_gradient_per_pair():
    model, images = create_linear_model(20), create_gray_images(4)
    audit = run_audit(model, images, create_ground_truth(model, images), eps=0.004)
    assert (audit["step_counts"] == 1).all()


def attack_every_pair(model, images, ground_truth, eps, steps=20):
    worst_logits = torch.zeros(ground_truth.shape)
    for label, signs in enumerate(torch.where(ground_truth > 0, -1.0, 1.0).T):
        adversarial = images
        for _ in range(steps):
            adversarial = adversarial.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(model(adversarial)[:, label] @ signs, adversarial)
            adversarial = adversarial + eps / 4 * gradient.sign()
            adversarial = adversarial.clamp(images - eps, images + eps).clamp(0, 1)
        worst_logits[:, label] = model(adversarial)[:, label].detach()
    return worst_logits.numpy()


def test_robust_map_matches_pgd_on_every_pair(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_FLIPPED_FRACTION", 1)  # Spend nothing beyond the limit.
    model, images = create_conv_model(), create_noisy_images(40)
    ground_truth = (model(images) > 0.2).int()
    audit = run_audit(model, images, ground_truth, eps=0.006)
    expected = compute_map(
        attack_every_pair(model, images, ground_truth, 0.006), ground_truth.numpy()
    )
    assert 0.3 < expected < 0.9
    assert compute_map(audit["worst_logits"][:, 0], audit["ground_truth"]) <= expected + 0.005
    assert compute_map(audit["joint_logits"][:, 0], audit["ground_truth"]) > expected + 0.05
    assert audit["gradients"].mean() <= schedule.GRADIENT_LIMIT


def test_false_positives_of_fragile_model_match_pgd_on_every_pair(monkeypatch):
    monkeypatch.setattr(schedule, "GRADIENT_LIMIT", 8)
    monkeypatch.setattr(schedule, "STEP_FACTORS_BY_EFFORT", {1: 1})
    model, images = create_conv_model(20), create_noisy_images(8)
    ground_truth = (model(images) > 0.3).int()
    is_negative = ground_truth.numpy() == 0
    expected = (attack_every_pair(model, images, ground_truth, 0.03) >= 0)[is_negative].mean()
    audit = run_audit(model, images, ground_truth, eps=0.03)
    assert (audit["worst_logits"][:, 0] >= 0)[is_negative].mean() >= expected - 0.01
    monkeypatch.setattr(schedule, "MIN_FLIPPED_FRACTION", 1)
    audit = run_audit(model, images, ground_truth, eps=0.03, force=True)
    assert (audit["worst_logits"][:, 0] >= 0)[is_negative].mean() < expected - 0.05


def test_early_stop_passes_no_empty_batch_to_backend(monkeypatch):
    linearize, batch_sizes = AttackContext.linearize, []

    def record_batch_size(context, delta, **options):
        batch_sizes.append(len(delta))
        return linearize(context, delta, **options)

    monkeypatch.setattr(AttackContext, "linearize", record_batch_size)
    monkeypatch.setattr(schedule, "GRADIENT_LIMIT", 4)
    audit = run_audit(create_conv_model(20), create_noisy_images(2), eps=0.1, batch_size=1)
    assert (audit["worst_logits"][:, 0] > 0)[audit["ground_truth"] == 0].all()
    assert min(batch_sizes) == 1


def test_worst_logits_never_improve_with_budget():
    audit = run_audit(create_conv_model(), create_noisy_images(6), eps=[0.03, 0.002, 0.01])
    assert audit["audit"]["eps"] == [0.002, 0.01, 0.03] and not audit["audit"]["is_labelled"]
    assert np.array_equal(audit["ground_truth"], audit["clean_logits"] >= 0)
    logits = np.concatenate([audit["clean_logits"][:, None], audit["worst_logits"]], 1)
    signs = np.where(audit["ground_truth"], -1, 1)[:, None]
    assert (signs * np.diff(logits, axis=1) >= 0).all()
    assert (signs * (audit["worst_logits"] - audit["joint_logits"]) >= 0).all()


def test_batch_size_does_not_change_allocation():
    model, images = create_conv_model(), create_noisy_images(6)
    small, large = (run_audit(model, images, eps=0.01, batch_size=n, force=True) for n in (2, 64))
    assert np.array_equal(small["step_counts"], large["step_counts"])
    assert np.allclose(small["worst_logits"], large["worst_logits"], atol=1e-3)


def test_unknown_labels_are_not_attacked():
    model, images = create_linear_model(), create_gray_images(4)
    ground_truth = create_ground_truth(model, images)
    ground_truth[:, 2] = -1
    audit = run_audit(model, images, ground_truth, eps=0.01)
    assert audit["audited_labels"].tolist() == [True, True, False, True, True]
    assert not audit["step_counts"][..., 2].any() and audit["step_counts"][..., 3].all()


def test_negatives_are_sampled_among_many_labels():
    model, images = create_linear_model(1000), create_gray_images(3)
    ground_truth = torch.zeros(3, 1000, dtype=torch.int8)
    ground_truth[0, :10] = 1
    audit = run_audit(model, images, ground_truth, eps=0.002)
    is_audited = audit["audited_labels"]
    assert is_audited.sum() == SAMPLED_LABEL_COUNT and is_audited[:10].all()
    assert np.array_equal(audit["step_counts"].all((0, 1)), is_audited)


class Shattered(nn.Module):
    """The identity, with a gradient that has no relation to it."""

    def forward(self, images):
        noise = torch.sin(12345 * images)
        return images.detach() + noise - noise.detach()


def test_shattered_gradient_is_reported():
    model = nn.Sequential(Shattered(), create_linear_model())
    audit = run_audit(model, create_gray_images(4), eps=0.004)
    assert audit["masked"].any() or audit["audit"]["notes"]


def test_query_check_detects_weak_gradient_attack(monkeypatch):
    from mlat.auditing.worker import AuditWorker, QueryAttackJob

    model, images = create_linear_model(), create_gray_images(6)
    checks = run_audit(model, images, eps=0.002)["audit"]["checks"]
    assert checks["query_checked_count"] == QUERY_CHECK_PAIR_COUNT
    assert checks["query_stronger_count"] == 0
    run_task = AuditWorker.run_task

    def discard_gains(worker, task):
        rows, findings = run_task(worker, task)
        if not isinstance(task.job, QueryAttackJob):
            findings.worst_logits[:] = task.clean_logits[:, None]
        return rows, findings

    monkeypatch.setattr(AuditWorker, "run_task", discard_gains)
    checks = run_audit(model, images, eps=0.002, force=True)["audit"]["checks"]
    assert checks["query_stronger_count"] == QUERY_CHECK_PAIR_COUNT


def test_unconverged_attack_is_repeated_and_reported(monkeypatch):
    model, images = create_conv_model(), create_noisy_images(4)
    converged = run_audit(model, images, eps=0.008)
    assert converged["audit"]["checks"]["effort"] == 1
    monkeypatch.setattr(schedule, "MAX_EXTRAPOLATED_DROP", -1)
    repeated = run_audit(model, images, eps=0.008, force=True)
    assert repeated["audit"]["checks"]["effort"] == max(schedule.STEP_FACTORS_BY_EFFORT)
    assert repeated["audit"]["checks"]["unconverged"] == [True]
    assert repeated["step_counts"].max() > converged["step_counts"].max()


def shorten_steps(monkeypatch, step_factor):
    """With tiny steps, a short attack stops far from the optimum and a long one gets farther."""

    def compute_tiny_step(context, gradient, eps):
        return step_factor * eps * gradient.sign()

    monkeypatch.setattr(ascent, "compute_first_step", compute_tiny_step)
    monkeypatch.setattr(attempts, "compute_first_step", compute_tiny_step)
    monkeypatch.setattr(attempts, "LINEARITY_TOLERANCE", -1)
    monkeypatch.setattr(schedule, "STEP_FACTORS_BY_EFFORT", {1: 1})
    monkeypatch.setattr(ascent, "STEP_FACTORS", {"linf": ()})
    monkeypatch.setattr(ascent, "LONG_RUN_STEP_FACTOR", step_factor)


def test_convergence_check_measures_weak_attack(monkeypatch):
    shorten_steps(monkeypatch, 0.02)
    checks = run_audit(create_conv_model(), create_noisy_images(12), eps=0.01)["audit"]["checks"]
    assert checks["unconverged"] == [True] and checks["extrapolated_drops"][0] > 0.1


class NanBelowMinimum(nn.Module):
    """Returns NaN if a value is in (0.39, 0.399), just below the range of the clean images."""

    def __init__(self):
        super().__init__()
        self.linear = create_linear_model()

    def forward(self, images):
        minimum = images.detach().amin((1, 2, 3))[:, None]
        return self.linear(images) + torch.where((minimum > 0.39) & (minimum < 0.399), torch.nan, 0)


def test_nan_logits_under_attack_make_audit_doubtful():
    images = torch.full((2, 3, 6, 6), 102 / 255)
    paths = api.audit(NanBelowMinimum(), [images], eps=0.008, query_fallback=False)
    assert api.summarise(paths)["audits"][0]["doubts"]
    assert read_hdf5(paths[0])["masked"].all()


def test_prediction_function_takes_size_and_label_count_from_loader():
    model, images = create_linear_model(2), create_gray_images(1)
    audit = run_audit(lambda batch: model(torch.as_tensor(batch)).detach(), images, eps=0.004)
    assert np.allclose(audit["clean_logits"], model(images).detach(), atol=1e-4)


def test_loader_sample_covers_all_batches():
    images = create_gray_images(60)
    (path,) = api.audit(create_linear_model(), images.split(10), limit=12, eps=0.004)
    indices = read_hdf5(path)["id"].astype(int)
    assert len(set(indices)) == 12 and indices.max() >= 40


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ((create_gray_images(4), torch.arange(4)), {}, "must be"),
        ((create_gray_images(4), torch.ones(4, 3)), {}, "5 labels"),
        (create_gray_images(1)[0], {}, "Wrap a Dataset in a DataLoader"),
        (create_gray_images(4) * 255, {}, "pixels must be"),
        (create_gray_images(4), {"eps": 0}, "above zero"),
        (create_gray_images(4), {"eps": 8}, "8/255"),
        (create_gray_images(4), {"norm": "l1"}, "Unknown norm"),
        (create_gray_images(4), {"limit": 0}, "at least 1"),
    ],
)
def test_audit_rejects_invalid_input(batch, options, message):
    with pytest.raises(api.MlatError, match=message):
        api.audit(create_linear_model(), [batch], **options)


def test_relu_smoothing_follows_measured_linearity(monkeypatch):
    linearize, smoothings = AttackContext.linearize, []

    def record_smoothing(context, delta, *, relu_smoothing=0.0):
        smoothings.append(relu_smoothing)
        return linearize(context, delta, relu_smoothing=relu_smoothing)

    monkeypatch.setattr(AttackContext, "linearize", record_smoothing)
    model, images = create_conv_model(), create_noisy_images(4)
    ground_truth, largest = torch.zeros(4, 6), []  # No present label, so `minimal` does not run.
    for eps in (1e-4, 0.2):
        smoothings.clear()
        run_audit(model, images, ground_truth, eps=eps)
        largest.append(max(smoothings))
    assert largest[0] < 1e-3 and largest[1] > 0.02


def test_near_ties_get_long_attacks_and_lower_map(monkeypatch):
    shorten_steps(monkeypatch, 0.1)
    monkeypatch.setattr(schedule, "MIN_FLIPPED_FRACTION", 1)
    model, images = create_conv_model(), create_noisy_images(40)
    ground_truth = (model(images) > 0.2).int()
    precisions = []
    for round_count in (schedule.TIE_ROUND_COUNT, 0):
        monkeypatch.setattr(schedule, "TIE_ROUND_COUNT", round_count)
        audit = run_audit(model, images, ground_truth, eps=0.008, force=True)
        precisions.append(compute_map(audit["worst_logits"][:, 0], audit["ground_truth"]))
    assert precisions[0] < precisions[1] - 0.01
