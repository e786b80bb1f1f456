"""Each image's smallest perturbation: margin ascent inside a ball of adaptive radius."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.methods.lagrangian_ascent import LagrangianAscent
from mlat.attacks.norms import LINF

INITIAL_RADIUS_FRACTION = {"linf": 0.54, "l2": 0.75, "l1": 2.2}  # Of the linear estimate.
MAX_RADIUS_FACTOR = 1.3
# The relative growth of the radius per step is limited to this, times a factor that decays. A
# radius that overshoots in the middle of a run never fully shrinks again.
INITIAL_RADIUS_GROWTH = {"linf": 0.55, "l2": 0.33, "l1": 0.94}
RADIUS_GROWTH_DECAY_EXPONENT = 2.1
FINAL_RADIUS_GROWTH_FRACTION = 0.1
MIN_MARGIN_GAIN_FRACTION = 0.2  # Of the clean violation.
MIN_SLOPE_RATIO = 0.1  # Of the gradient's slope to the secant's.
# The target margin, as fractions of the clean violation.
TARGET_MARGIN_FRACTION = 4e-4
FINAL_UNSOLVED_MARGIN_FRACTION = 0.08
# The fraction of a step's prediction error that shorter steps are expected to recover.
RECOVERED_ERROR_FRACTION = 0.25
# A smaller margin could be lost to float16 storage, or to another machine's rounding.
MIN_SUCCESS_MARGIN_FRACTION = 2e-4
MIN_RELATIVE_IMPROVEMENT = 0.2  # Initially needed for another evaluator pass; decays to 0.
LINE_SEARCH_STEP_COUNT = 3
LINE_SEARCH_TOLERANCE = 3e-4  # Of the norm.
MAX_SLOPE_FACTOR = 3
# A short run can end before the goal. The last factor records a failure unscaled.
FINAL_SCALE_FACTORS = (1, 1.03, 1.1, 1.3, 2, 1)


@dataclass
class _State:
    ascent: LagrangianAscent
    best_norm: Tensor
    radius: Tensor


def _compute_margin_gain(ascent: LagrangianAscent) -> Tensor:
    """Return the weighted margin's gain over the clean images, (N, 1).

    It is the slope of a secant along `delta`, which is far less noisy than the gradient's.
    """
    gain = ascent.compute_weighted_sum(ascent.margins - ascent.clean_margins)
    return gain.maximum(MIN_MARGIN_GAIN_FRACTION * ascent.clean_violation)


def _adapt_radius(state: _State, norm_name: str, annealing_factor: float) -> Tensor:
    """Return a radius nearer to the one at which the margin equals its target."""
    ascent = state.ascent
    # The weighted margin is less noisy, but success depends on the worst one.
    worst_weight = 0.25 + 0.75 * (1 - annealing_factor) ** 2
    worst_margin = ascent.margins.amin(1, keepdim=True)
    margin = ascent.compute_weighted_sum(ascent.margins).lerp(worst_margin, worst_weight)
    margin += RECOVERED_ERROR_FRACTION * annealing_factor * ascent.prediction_error
    urgency = max(0, 1 - 2 * annealing_factor) ** 2 * state.best_norm.isinf()
    target_fraction = TARGET_MARGIN_FRACTION + FINAL_UNSOLVED_MARGIN_FRACTION * urgency
    shortfall = ascent.clean_violation * target_fraction - margin
    # A steep gradient shows that steps can still gain much at the same radius, which then grows
    # less. A flat one shows that the margin has saturated, so the radius shrinks more.
    secant_slope = _compute_margin_gain(ascent)
    slope_ratio = state.radius * ascent.dual_gradient_norm / secant_slope
    shrinking_ratio = slope_ratio.clamp(MIN_SLOPE_RATIO, 1).sqrt()
    slope = secant_slope * shrinking_ratio.where(shortfall < 0, slope_ratio.clamp_min(1))
    growth = shortfall / slope
    decay = FINAL_RADIUS_GROWTH_FRACTION + annealing_factor**RADIUS_GROWTH_DECAY_EXPONENT
    growth = growth.minimum(INITIAL_RADIUS_GROWTH[norm_name] * (decay + urgency))
    # Short steps cannot fill a larger ball, and the projection then stops removing their noise.
    growth = growth.minimum(growth.abs() * ascent.step_scale.maximum(urgency))
    radius: Tensor = state.radius * (1 + growth).clamp_min(1 / MAX_RADIUS_FACTOR)
    return radius.minimum(state.best_norm)


def _record_smaller_successes(
    context: AttackContext, state: _State, delta: Tensor, margins: Tensor, min_improvement: float
) -> None:
    """Record the successes whose norm is below the best by the fraction `min_improvement`."""
    delta_norm = context.norm.compute(delta)
    is_smaller = delta_norm < state.best_norm * (1 - min_improvement)
    min_margin = MIN_SUCCESS_MARGIN_FRACTION * state.ascent.clean_violation
    mask = is_smaller[:, 0] & (margins >= min_margin).all(1)
    is_success, _ = context.record_successes(delta, margins, mask)
    state.best_norm = delta_norm.where(is_success[:, None], state.best_norm)


def _search_boundary(context: AttackContext, state: _State) -> _State:
    """Scale the last iterate to the decision boundary by the secant method, with no gradient."""
    margin = state.ascent.margins.amin(1, keepdim=True)
    slope = _compute_margin_gain(state.ascent)
    scale = torch.ones_like(slope)
    for _ in range(LINE_SEARCH_STEP_COUNT):
        change = (TARGET_MARGIN_FRACTION * state.ascent.clean_violation - margin) / slope
        next_scale = (scale + change).clamp(scale / MAX_RADIUS_FACTOR, scale * MAX_RADIUS_FACTOR)
        next_norm = next_scale * context.norm.compute(state.ascent.delta)
        is_finished = next_norm > (1 - LINE_SEARCH_TOLERANCE) * state.best_norm
        state, margin, slope, scale, next_scale = context.remove_finished(
            is_finished[:, 0], (state, margin, slope, scale, next_scale)
        )
        if not len(context):
            break
        delta = context.project(next_scale * state.ascent.delta)
        margins = context.compute_margins(delta)
        _record_smaller_successes(context, state, delta, margins, 0)
        next_margin = margins.nan_to_num(0, torch.inf).amin(1, keepdim=True)
        secant_slope = ((next_margin - margin) / (next_scale - scale)).nan_to_num(0)
        slope = secant_slope.clamp(slope / MAX_SLOPE_FACTOR, slope * MAX_SLOPE_FACTOR)
        margin, scale = next_margin, next_scale
    return state


def run_minimal(context: AttackContext, config: AttackConfig) -> None:
    """mlat's own minimum-norm attack. It adapts the radius as in Pintor et al., "Fast Minimum-norm
    Adversarial Attacks through Adaptive Norm Constraints" (2021)."""
    ascent = LagrangianAscent.from_context(context, config.steps)
    zeros = torch.zeros_like(ascent.clean_violation)
    state = _State(ascent, torch.full_like(zeros, torch.inf), zeros)
    max_radius = float(context.norm.compute(torch.ones_like(ascent.delta[:1])))
    if config.eps is not None:
        max_radius = min(max_radius, config.eps)
    # In L∞, no 8-bit perturbation is smaller than one level.
    sufficient_norm = 1.5 / 255 if config.quantize and context.norm is LINF else 0
    for step in range(config.steps + 1):
        ascent = state.ascent
        annealing_factor = 1 - step / config.steps
        margins, vjp = ascent.compute_margins(context, annealing_factor)
        min_improvement = MIN_RELATIVE_IMPROVEMENT * annealing_factor**2
        _record_smaller_successes(context, state, ascent.delta, margins, min_improvement)
        is_finished = state.best_norm[:, 0] <= sufficient_norm
        if is_finished.all():
            return
        if step < config.steps:
            ascent.compute_gradient(context, vjp, annealing_factor, state.radius, is_finished)
            if step:
                radius = _adapt_radius(state, config.norm, annealing_factor)
            else:
                violation = ascent.compute_weighted_sum(ascent.margins).abs()
                radius = (
                    INITIAL_RADIUS_FRACTION[config.norm] * violation / ascent.dual_gradient_norm
                )
            state.radius = radius.clamp_max(max_radius)
            ascent.take_step(context, annealing_factor, state.radius)
        state = context.remove_finished(is_finished, state)
    state = _search_boundary(context, state)
    for factor in FINAL_SCALE_FACTORS:
        if context.has_succeeded.all():
            break
        context.record_final(context.project(factor * state.ascent.delta))
