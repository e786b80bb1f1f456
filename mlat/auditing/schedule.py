"""The passes of an audit, each planned from the findings of those before it.

Positives come first, since their worst logits decide which negatives matter. A plan depends only
on the findings, so neither the batch size nor resuming changes it.
"""

import math
from collections.abc import Generator

import numpy as np

from mlat.auditing.allocation import (
    MIN_STEP_VALUE,
    PRIOR_LOG_DEVIATION,
    estimate_further_log_gains,
    find_breakpoints,
)
from mlat.auditing.ascent import choose_relu_smoothing
from mlat.auditing.checks import (
    CHECK_STEP_COUNT,
    MAX_EXTRAPOLATED_DROP,
    CheckResults,
    check_convergence,
    check_with_queries,
    count_checked_pairs,
    plan_gradient_check,
)
from mlat.auditing.near_ties import compute_tie_values
from mlat.auditing.query_attacks import select_fallback_pairs
from mlat.auditing.state import TIE_STEP_COUNT, AuditState, Pass, create_pass, select_top_pairs
from mlat.auditing.tasks import (
    LinearityJob,
    LongAttackJob,
    NegativesJob,
    PositivesJob,
    QueryFallbackJob,
)
from mlat.typing import FloatArray

LINEARITY_IMAGE_COUNT = 8
POSITIVE_STEP_COUNT = 6
JOINT_STEP_COUNT = 5
# The mean gradients per image and budget, at up to 20 labels. It grows with the label count.
GRADIENT_LIMIT = 40
REFERENCE_LABEL_COUNT = 20
LABEL_COUNT_EXPONENT = 0.42
# The minimum fraction of the gradient limit for negatives, which use the remainder.
MIN_NEGATIVE_FRACTION = 0.35
FIRST_STEP_FRACTION = 0.6  # Of the negatives' gradients.
# Near ties get this fraction of the limit, and what the negatives have left. The second round
# responds to the ranks that the first has changed.
TIE_FRACTION = 0.125
TIE_ROUND_COUNT = 2
DEFAULT_LOG_GAIN_RATIO = 0.4
# Below this log gain ratio a first step is exact, so every pair gets one and no more.
MAX_LINEAR_LOG_GAIN_RATIO = 5e-3
# If this fraction of the negatives has flipped, the unflipped ones nearest to their thresholds
# are attacked until they flip, beyond the gradient limit.
MIN_FLIPPED_FRACTION = 0.25
UNFLIPPED_PAIRS_PER_IMAGE = 14
UNFLIPPED_STEP_COUNT = 8

# A budget is repeated until it converges, with these multiples of the gradients. Each maps to
# the multiple of a negative's steps; the remainder adds negatives.
STEP_FACTORS_BY_EFFORT = {1: 1, 3: 2, 9: 5}


def _estimate_log_gains(state: AuditState, budget_index: int) -> FloatArray:
    """Each image's usual log gain: that of its positives, shrunk toward the overall mean."""
    gains = state.compute_gains(budget_index)
    is_used = (state.is_positive if state.is_positive.any() else state.is_negative) & (gains > 0)
    log_gains = np.log(gains, where=is_used, out=np.zeros_like(gains))
    mean = log_gains.sum() / max(1, is_used.sum())
    return np.asarray((log_gains.sum(1) + mean) / (is_used.sum(1) + 1))


def _estimate_log_gain_ratio(state: AuditState, budget_index: int) -> float:
    ratios = state.findings.log_gain_ratios[:, budget_index]
    ratios = ratios[np.isfinite(ratios)]
    return float(np.median(ratios)) if len(ratios) else DEFAULT_LOG_GAIN_RATIO


def _is_linear(state: AuditState, budget_index: int) -> bool:
    return _estimate_log_gain_ratio(state, budget_index) <= MAX_LINEAR_LOG_GAIN_RATIO


def choose_relu_smoothings(state: AuditState) -> list[float]:
    """Return one smoothing per budget, which is 0 until its linearity has been measured."""
    samples = (column[np.isfinite(column)] for column in state.findings.linearities.T)
    return [choose_relu_smoothing(float(np.median(x))) if len(x) else 0.0 for x in samples]


def _plan_linearity(state: AuditState) -> Pass:
    """Sample one pair of each of a few images."""
    candidates = state.is_positive | state.is_negative
    noise = np.random.default_rng(state.settings.seed).random(candidates.shape)
    rows = np.flatnonzero(candidates.any(1))[:LINEARITY_IMAGE_COUNT]
    mask = np.zeros_like(candidates)
    mask[rows, (noise + candidates)[rows].argmax(1)] = True
    return create_pass(LinearityJob(), mask)


def _plan_negatives(
    state: AuditState, budget_index: int, gradient_count: int, step_factor: int
) -> Pass:
    worst_logits = state.findings.worst_logits[:, budget_index]
    log_gains = _estimate_log_gains(state, budget_index)
    breakpoints = find_breakpoints(
        state.clean_logits,
        worst_logits,
        state.ground_truth > 0,
        state.is_negative,
        log_gains,
        state.threshold_logits,
    )
    images, labels = state.is_negative.nonzero()
    pair_logits = state.clean_logits[images, labels], worst_logits[images, labels]
    values = breakpoints.compute_expected_value(
        labels, *pair_logits, log_gains[images], PRIOR_LOG_DEVIATION
    )
    ratio = _estimate_log_gain_ratio(state, budget_index)
    selected = np.argsort(-values, kind="stable")
    if not _is_linear(state, budget_index):
        selected = selected[: int(FIRST_STEP_FRACTION * gradient_count)]
        if np.isfinite(state.findings.log_gain_ratios[:, budget_index]).any():
            selected = selected[values[selected] > 0]
    mask = np.zeros_like(state.is_negative)
    mask[images[selected], labels[selected]] = True
    # The root evens out the noise of values that were estimated before any step.
    weights = np.bincount(images[selected], np.sqrt(values[selected]), len(mask))
    cumulative = weights.cumsum() / max(weights.sum(), 1e-30)
    remaining_count = max(0, gradient_count - len(selected))
    gradient_budgets = np.diff(np.floor(remaining_count * cumulative), prepend=0).astype(np.intp)
    ratio = max(ratio, MAX_LINEAR_LOG_GAIN_RATIO)
    job = NegativesJob(budget_index, breakpoints, ratio, gradient_budgets, step_factor)
    return create_pass(job, mask)


def _iterate_attacks(
    state: AuditState, budget_indices: list[int], effort: int, *, is_first_effort: bool
) -> Generator[Pass, None, None]:
    image_count = len(state.ground_truth)
    budget_count = len(budget_indices)
    label_factor = max(1, state.is_audited.sum() / REFERENCE_LABEL_COUNT) ** LABEL_COUNT_EXPONENT
    limit = effort * GRADIENT_LIMIT * label_factor * image_count
    initial_count = state.count_gradients()
    if is_first_effort:
        yield _plan_linearity(state)
    job = PositivesJob(
        budget_indices, effort * POSITIVE_STEP_COUNT, effort * JOINT_STEP_COUNT, is_first_effort
    )
    yield Pass(job, state.is_positive, np.arange(image_count))
    check_count = effort * CHECK_STEP_COUNT * count_checked_pairs(state)
    for finished_count, index in enumerate(budget_indices):
        start_count = state.count_gradients()
        remaining_count = budget_count * (limit - check_count) - (start_count - initial_count)
        available = remaining_count / (budget_count - finished_count) - TIE_FRACTION * limit
        gradient_count = np.clip(available, MIN_NEGATIVE_FRACTION * limit, limit)
        yield _plan_negatives(state, index, int(gradient_count), STEP_FACTORS_BY_EFFORT[effort])
        unused_count = max(0, available - (state.count_gradients() - start_count))
        yield from _attack_near_ties(state, index, TIE_FRACTION * limit + unused_count, effort)
        pair_count = int(UNFLIPPED_PAIRS_PER_IMAGE * label_factor * image_count)
        yield from _attack_unflipped_negatives(state, index, pair_count, effort)


def _attack_near_ties(
    state: AuditState, budget_index: int, gradient_count: float, effort: int
) -> Generator[Pass, None, None]:
    """Spend at most `gradient_count` on long attacks that are likely to change a rank."""
    if _is_linear(state, budget_index):
        return
    step_count = effort * TIE_STEP_COUNT
    pair_count = int(gradient_count / step_count)
    for remaining_round_count in range(TIE_ROUND_COUNT, 0, -1):
        step_counts = state.findings.step_counts[:, budget_index]
        log_gains = estimate_further_log_gains(
            step_counts / effort, _estimate_log_gain_ratio(state, budget_index)
        )
        values = compute_tie_values(
            state.findings.worst_logits[:, budget_index],
            state.ground_truth > 0,
            state.is_negative,
            state.compute_gains(budget_index) * np.expm1(log_gains) * (step_counts > 0),
            state.threshold_logits,
        )
        candidates = values >= MIN_STEP_VALUE * step_count
        mask = select_top_pairs(values, candidates, pair_count // remaining_round_count)
        pair_count -= mask.sum()
        yield create_pass(LongAttackJob(budget_index, step_count), mask)


def _attack_unflipped_negatives(
    state: AuditState, budget_index: int, pair_count: int, effort: int
) -> Generator[Pass, None, None]:
    """Where many negatives have flipped, more are within reach than the limit covers."""
    is_unflipped = state.find_unflipped_pairs(budget_index) & state.is_negative
    worst_logits = state.findings.worst_logits[:, budget_index]
    correct_count = (state.is_negative & (state.clean_logits < state.threshold_logits)).sum()
    has_few_flips = is_unflipped.sum() >= (1 - MIN_FLIPPED_FRACTION) * correct_count
    if has_few_flips or _is_linear(state, budget_index):
        return
    step_count = UNFLIPPED_STEP_COUNT * STEP_FACTORS_BY_EFFORT[effort]
    is_unflipped &= state.findings.step_counts[:, budget_index] < step_count
    mask = select_top_pairs(worst_logits - state.threshold_logits, is_unflipped, pair_count)
    yield create_pass(LongAttackJob(budget_index, step_count, early_stop=True), mask)


def _iterate_query_fallback(state: AuditState) -> Generator[Pass, None, int]:
    """Attack with queries the labels that have a useless gradient, and count the attacks."""
    query_fallback = state.settings.adaptive.query_fallback
    is_selected = state.findings.masked.any(0) | bool(query_fallback)
    if query_fallback is False or not is_selected.any():
        return 0
    margins = state.clean_logits - state.threshold_logits
    mask = select_fallback_pairs(state.is_positive, state.is_negative, margins) & is_selected
    for index in range(len(state.settings.budgets)):
        yield create_pass(QueryFallbackJob(index), mask)
    return int(mask.sum())


def iterate_passes(
    state: AuditState, *, is_gradient_approximate: bool
) -> Generator[Pass, None, CheckResults]:
    """Yield each pass. The caller completes it before taking the next."""
    if not state.draw_count:
        state.findings.masked[:] = state.is_positive | state.is_negative
        state.findings.joint_logits[:] = state.clean_logits[:, None]
        budget_count = len(state.settings.budgets)
        fallback_count = yield from _iterate_query_fallback(state)
        return CheckResults(1, [0.0] * budget_count, [False] * budget_count, 0, 0, fallback_count)
    drops = [math.inf] * len(state.settings.budgets)
    # A straight-through or sampled gradient gains less per step, so effort starts higher.
    efforts = list(STEP_FACTORS_BY_EFFORT)[int(is_gradient_approximate) :]
    for effort in efforts:
        indices = [index for index, drop in enumerate(drops) if drop > MAX_EXTRAPOLATED_DROP]
        yield from _iterate_attacks(state, indices, effort, is_first_effort=effort == efforts[0])
        for index in indices:
            drops[index] = yield from check_convergence(state, index, effort)
        if max(drops) <= MAX_EXTRAPOLATED_DROP:
            break
    yield plan_gradient_check(state)
    checked_count, stronger_count = yield from check_with_queries(state)
    fallback_count = yield from _iterate_query_fallback(state)
    unconverged = [drop > MAX_EXTRAPOLATED_DROP for drop in drops]
    return CheckResults(effort, drops, unconverged, checked_count, stronger_count, fallback_count)
