"""The self-checks of an audit: convergence, useless gradients, and an attack with no gradient."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from mlat.auditing.state import TIE_STEP_COUNT, AuditState, Pass, create_pass, select_top_pairs
from mlat.auditing.tasks import GradientCheckJob, LongAttackJob, QueryAttackJob
from mlat.metrics import compute_average_precision, compute_optional_mean
from mlat.typing import FloatArray

# The convergence check repeats one well-attacked pair per this many images, with a longer attack.
IMAGES_PER_CHECKED_PAIR = 10
CHECKED_PAIR_RANGE = (3, 32)
CHECK_STEP_COUNT = 16
MIN_CHECKED_STEP_COUNT = 4
# The largest acceptable drop in robust mAP or recall, if every gain grew as the checked ones did.
MAX_EXTRAPOLATED_DROP = 0.03
QUERY_CHECK_PAIR_COUNT = 4
QUERY_CHECK_QUERY_COUNT = 50
MAX_QUERY_GAIN_RATIO = 1.05


@dataclass(frozen=True)
class CheckResults:
    """The self-checks, as an audit file stores them. Lists have an entry per budget.

    Attributes:
        effort: The largest key of `STEP_FACTORS_BY_EFFORT` that a budget needed.
        extrapolated_drops: See `MAX_EXTRAPOLATED_DROP`.
        unconverged: Whether that drop is too large.
        query_checked_count: The unflipped pairs that were attacked with no gradient.
        query_stronger_count: Those on which that attack moved the logit farther.
        query_fallback_count: The pairs that went on to the query attack, at every budget.
    """

    effort: int
    extrapolated_drops: list[float]
    unconverged: list[bool]
    query_checked_count: int
    query_stronger_count: int
    query_fallback_count: int


def count_checked_pairs(state: AuditState) -> int:
    return int(np.clip(len(state.ground_truth) // IMAGES_PER_CHECKED_PAIR, *CHECKED_PAIR_RANGE))


def _compute_figures(state: AuditState, worst_logits: FloatArray) -> FloatArray:
    """Return robust mAP and recall."""
    columns = zip(
        worst_logits.T[state.is_audited], state.ground_truth.T[state.is_audited], strict=True
    )
    mean_precision = compute_optional_mean([compute_average_precision(*pair) for pair in columns])
    is_recalled = (worst_logits >= state.threshold_logits)[state.ground_truth > 0]
    return np.array([mean_precision or 0, is_recalled.mean() if len(is_recalled) else 0])


def check_convergence(
    state: AuditState, budget_index: int, effort: int
) -> Generator[Pass, None, float]:
    """Return how much the figures would drop if every pair had had a long attack."""
    gains = state.compute_gains(budget_index)
    step_counts = state.findings.step_counts[:, budget_index]
    candidates = step_counts >= MIN_CHECKED_STEP_COUNT
    noise = np.random.default_rng([state.settings.seed, budget_index, effort]).random(gains.shape)
    # A pair that has had a long attack would understate the others' further gain.
    is_short = step_counts < effort * TIE_STEP_COUNT
    priorities = noise + state.find_unflipped_pairs(budget_index) + 2 * is_short
    mask = select_top_pairs(priorities, candidates & (gains > 0), count_checked_pairs(state))
    if not mask.any():
        return 0.0
    yield create_pass(LongAttackJob(budget_index, effort * CHECK_STEP_COUNT), mask)
    growth = np.median(state.compute_gains(budget_index)[mask] / gains[mask])
    worst_logits = state.findings.worst_logits[:, budget_index]
    extrapolated = state.clean_logits + growth * (worst_logits - state.clean_logits)
    extrapolated = np.where(mask, worst_logits, extrapolated)
    drops = _compute_figures(state, worst_logits) - _compute_figures(state, extrapolated)
    return max(0.0, float(drops.max()))


def check_with_queries(state: AuditState) -> Generator[Pass, None, tuple[int, int]]:
    """Attack the unflipped pairs nearest to flipping, at the largest budget that has any."""
    for index in reversed(range(len(state.settings.budgets))):
        was_attacked = state.findings.step_counts[:, index] > 0
        if (candidates := state.find_unflipped_pairs(index) & was_attacked).any():
            distances = np.abs(state.findings.worst_logits[:, index] - state.threshold_logits)
            mask = select_top_pairs(-distances, candidates, QUERY_CHECK_PAIR_COUNT)
            gains = state.compute_gains(index)[mask]
            yield create_pass(QueryAttackJob(index, QUERY_CHECK_QUERY_COUNT), mask)
            is_stronger = state.compute_gains(index)[mask] > MAX_QUERY_GAIN_RATIO * gains + 1e-4
            return int(mask.sum()), int(is_stronger.sum())
    return 0, 0


def plan_gradient_check(state: AuditState) -> Pass:
    """Test one pair of each audited label: an unflipped positive, where there is one."""
    noise = np.random.default_rng(state.settings.seed).random(state.ground_truth.shape)
    priorities = noise + state.find_unflipped_pairs(0) * (1 + state.is_positive)
    labels = np.flatnonzero(state.is_audited & state.is_movable)
    mask = np.zeros_like(state.is_positive)
    mask[priorities[:, labels].argmax(0), labels] = True
    return create_pass(GradientCheckJob(), mask)
