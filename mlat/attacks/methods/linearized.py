"""ML-DP and MLA-LP: take the smallest step that meets the linearized goal, and repeat.

They are equations 11 and 14 of the attack comparison (see docs/methods.md), here on logits, with
inequalities and a trust region.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext, VectorJacobianProduct
from mlat.attacks.methods.min_norm_solvers import Solution, Vector, solve_min_l2, solve_min_linf

OVERSHOOT = 0.02
# Target margins, as fractions of the worst clean violation. They grow with each misprediction.
INITIAL_TARGET_FRACTION = 5e-4
BASE_TARGET_FRACTION = 0.01
TARGET_FRACTION_GROWTH = 1.4
MAX_TARGET_FRACTION = 0.1
NEAR_ACTIVE_FRACTION = 0.1  # Of the worst current violation.
MAX_JACOBIAN_ROWS = 128
# At this ratio of actual to predicted reduction, the trust region keeps its radius.
NEUTRAL_REDUCTION_RATIO = 0.3
RADIUS_FACTOR_RANGE = (0.5, 2.0)

Solver = Callable[[Tensor, Vector], Solution]


@dataclass
class _State:
    delta: Tensor
    clean_violations: Tensor
    is_active: Tensor  # The constraints of the last solve.
    is_binding: Tensor  # Those with a positive multiplier.
    misprediction_count: Tensor
    step_norm: Tensor
    total_violation: Tensor
    predicted_reduction: Tensor


def compute_jacobian_rows(
    vjp: VectorJacobianProduct, is_requested: Tensor, margins: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of each image's requested margins, the smallest margin first.

    Args:
        vjp: The vector-Jacobian product of `margins`.
        is_requested: The margins to differentiate, bool (N, K).
        margins: (N, K).

    Returns:
        The gradients, (N, rows, values), padded with zero rows, and their indices, (N, rows).
    """
    row_count = min(MAX_JACOBIAN_ROWS, int(is_requested.sum(1).max()))
    indices = margins.masked_fill(~is_requested, torch.inf).argsort(1)[:, :row_count]
    jacobian = margins.new_empty(0)
    for row, row_indices in enumerate(indices.T):
        one_hot = torch.zeros_like(margins).scatter_(1, row_indices[:, None], 1) * is_requested
        gradient = vjp(one_hot, retain_graph=row + 1 < row_count)
        if row == 0:
            jacobian = gradient.new_empty(len(gradient), row_count, gradient.shape[1])
        jacobian[:, row] = gradient
    return jacobian, indices


def _solve_steps(
    solve: Solver,
    vjp: VectorJacobianProduct,
    is_active: Tensor,
    margins: Tensor,
    target_margins: Tensor,
    offset: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each step from `delta - offset`, its binding constraints, and which have no step."""
    jacobian, indices = compute_jacobian_rows(vjp, is_active, margins)
    steps = torch.zeros_like(offset)
    is_binding = torch.zeros_like(is_active)
    has_no_step = torch.ones_like(is_active[:, 0])
    for image, row_count in enumerate(is_active.sum(1).tolist()):
        if not row_count:
            continue
        rows = jacobian[image, :row_count]
        columns = indices[image, :row_count]
        required = (target_margins - margins)[image, columns] + rows @ offset[image]
        if solution := solve(rows, required.double().cpu().numpy()):
            steps[image], multipliers = solution
            has_no_step[image] = False
            is_binding[image, columns] = torch.from_numpy(multipliers > 0).to(rows.device)
    return steps, is_binding, has_no_step


def _compute_target_margins(state: _State) -> Tensor:
    fraction = BASE_TARGET_FRACTION * TARGET_FRACTION_GROWTH**state.misprediction_count
    fraction = torch.where(
        state.misprediction_count > 0,
        fraction.clamp_max(MAX_TARGET_FRACTION),
        INITIAL_TARGET_FRACTION,
    )
    worst_violation = state.clean_violations.amax(1, keepdim=True).clamp_min(1e-3)
    return OVERSHOOT * state.clean_violations + fraction * worst_violation


def _update_trust_region(state: _State, margins: Tensor, full_step_norm: Tensor) -> Tensor:
    """Resize the trust region, and return the fraction of the new step that lies inside it."""
    total_violation = (-margins).clamp_min(0).sum(1, keepdim=True)
    reduction_ratio = (state.total_violation - total_violation) / state.predicted_reduction
    factor = (reduction_ratio / NEUTRAL_REDUCTION_RATIO).nan_to_num(1).clamp(*RADIUS_FACTOR_RANGE)
    radius = torch.where(state.misprediction_count > 0, state.step_norm * factor, torch.inf)
    state.step_norm = full_step_norm.minimum(radius)
    state.total_violation = total_violation
    fraction = (state.step_norm / full_step_norm).nan_to_num(1)
    state.predicted_reduction = fraction * total_violation
    return fraction


def _run_linearized_attack(context: AttackContext, config: AttackConfig, solve: Solver) -> None:
    violations = (-context.compute_clean_margins()).clamp_min(0)
    state = _State(
        delta=torch.zeros_like(context.images),
        clean_violations=violations,
        is_active=torch.zeros_like(violations, dtype=torch.bool),
        is_binding=torch.zeros_like(violations, dtype=torch.bool),
        misprediction_count=torch.zeros_like(violations[:, :1]),
        step_norm=torch.zeros_like(violations[:, :1]),
        total_violation=torch.zeros_like(violations[:, :1]),
        predicted_reduction=torch.zeros_like(violations[:, :1]),
    )
    for iteration in range(config.steps):
        margins, vjp = context.linearize(state.delta)
        margins = margins if iteration else context.compute_clean_margins()
        is_success, margins = context.record_successes(state.delta, margins)
        if is_success.all():
            return
        state.misprediction_count += (state.is_active & (margins <= 0)).any(1, keepdim=True)
        target_margins = _compute_target_margins(state)
        worst_margin = margins.amin(1, keepdim=True).clamp_max(0)
        is_near = margins < target_margins - NEAR_ACTIVE_FRACTION * worst_margin
        state.is_active = (state.is_binding | is_near) & ~is_success[:, None]
        # Until the first misprediction, solving from zero for the whole perturbation is exact.
        origin = state.delta * (state.misprediction_count > 0)
        step, state.is_binding, has_no_step = _solve_steps(
            solve, vjp, state.is_active, margins, target_margins, state.delta - origin
        )
        fraction = _update_trust_region(state, margins, context.norm.compute(step))
        next_delta = context.project(origin + fraction * step)
        state.delta = torch.where(has_no_step[:, None], state.delta, next_delta)
        context.record_final(state.delta, has_no_step)
        state = context.remove_finished(is_success | has_no_step, state)
        if not len(context):
            return
    context.record_final(state.delta)


def run_ml_dp(context: AttackContext, config: AttackConfig) -> None:
    """Multi-label DeepFool: Song et al., "Multi-Label Adversarial Perturbations" (2018)."""
    _run_linearized_attack(context, config, solve_min_l2)


def run_mla_lp(context: AttackContext, config: AttackConfig) -> None:
    """Zhou et al., "Generating Multi-label Adversarial Examples by Linear Programming" (2020)."""
    _run_linearized_attack(context, config, solve_min_linf)
