"""A short gradient ascent that reaches most of its gain in the first few steps, at any length."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlat.attacks.context import AttackContext
from mlat.attacks.norms import L2, LINF

# Step sizes as multiples of eps. The optimum lies on the boundary of the ball, and steps longer
# than its radius let a value cross to the opposite side at once.
STEP_FACTORS = {
    "linf": (2, 3, 2, 1.5, 1, 0.7, 0.5, 0.4),
    "l2": (1, 1.5, 1, 0.8, 0.6, 0.5, 0.4, 0.3),
}
LONG_RUN_STEP_FACTOR = 0.25
# Multiplies an image's step size after a step that lowers its objective.
BACKTRACKING_FACTOR = 0.5
RECOVERY_FACTOR = 1.2
ADAM_BETA1 = 0.35
# Smoothing helps where a step switches many ReLUs, and costs several percent of the gain elsewhere.
RELU_SMOOTHING_FACTOR = 0.25
MAX_RELU_SMOOTHING = 0.15
RELU_SMOOTHING_DECAY = 0.8
ADAM_BETA2 = 0.8
# Above the usual difference between a reduced-precision logit and the evaluator's.
EARLY_STOP_MARGIN = 0.1

# From margins, (N, K), to the objective, (N,), and its gradient up to a positive scale, (N, K).
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]


def compute_pair_objective(margins: Tensor) -> tuple[Tensor, Tensor]:
    """The objective of a label-wise attack: the one finite margin."""
    return margins.amin(1), (margins != torch.inf).float()


def compute_joint_objective(margins: Tensor) -> tuple[Tensor, Tensor]:
    """The objective of a joint attack: binary cross-entropy against the ground truth."""
    margins = margins.masked_fill(margins == torch.inf, -torch.inf)
    weights = torch.nn.functional.logsigmoid(margins).softmax(1)
    return torch.nn.functional.softplus(margins).sum(1), weights.masked_fill(weights < 1e-12, 0)


@dataclass
class _State:
    indices: Tensor
    step_counts: Tensor
    delta: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_scale: Tensor
    objective: Tensor
    best_objective: Tensor
    best_delta: Tensor


def choose_relu_smoothing(linearity: float) -> float:
    """Return the initial smoothing. `linearity` is a first step's gain over its prediction."""
    return min(MAX_RELU_SMOOTHING, RELU_SMOOTHING_FACTOR * (1 - linearity) ** 2)


def compute_first_step(context: AttackContext, gradient: Tensor, eps: float) -> Tensor:
    """Return the perturbation that maximizes the objective linearized at the clean images."""
    return context.project(eps * context.norm.compute_steepest_direction(gradient))


def _update_moments(context: AttackContext, state: _State, gradient: Tensor, step: int) -> Tensor:
    """Return Adam's direction in L∞, and the normalized momentum in L2."""
    gradient = L2.normalize(gradient)
    state.first_moment.lerp_(gradient, 1 - ADAM_BETA1)
    if context.norm is not LINF:
        return L2.normalize(state.first_moment)
    state.second_moment.lerp_(gradient.square_(), 1 - ADAM_BETA2)
    correction = (1 - ADAM_BETA2 ** (step + 1)) ** 0.5 / (1 - ADAM_BETA1 ** (step + 1))
    return state.second_moment.add(1e-24).rsqrt_().mul_(state.first_moment).mul_(correction)


def run_ascent(
    context: AttackContext,
    compute_objective: Objective,
    first_gradient: Tensor,
    step_counts: Tensor,
    eps: float,
    *,
    relu_smoothing: float,
    early_stop: bool = False,
) -> Tensor:
    """Continue from the first step, and return the evaluator's logits of each best iterate.

    Args:
        context: The images and their criterion. Finished images are removed from it.
        compute_objective: What to maximize.
        first_gradient: The objective's gradient at the clean images, (N, values).
        step_counts: Each image's number of steps, with the first, (N,). Each is at least 2.
        eps: The budget of `context`.
        relu_smoothing: That of `first_gradient`. It decays with each step.
        early_stop: Whether an image is finished once its objective exceeds `EARLY_STOP_MARGIN`.
    """
    clean_objective, _ = compute_objective(context.compute_clean_margins())
    delta = compute_first_step(context, first_gradient, eps)
    state = _State(
        indices=torch.arange(len(delta), device=delta.device),
        step_counts=step_counts.to(delta.device),
        delta=delta,
        first_moment=torch.zeros_like(delta),
        second_moment=torch.zeros_like(delta),
        step_scale=torch.ones_like(clean_objective),
        objective=clean_objective,
        best_objective=torch.full_like(clean_objective, -torch.inf),
        best_delta=delta,
    )
    _update_moments(context, state, first_gradient, 0)
    result = context.record.logits.clone()
    factors = STEP_FACTORS[context.norm.name]
    for step in range(1, int(step_counts.max())):
        margins, vjp = context.linearize(
            state.delta, relu_smoothing=relu_smoothing * RELU_SMOOTHING_DECAY**step
        )
        objective, weights = compute_objective(margins)
        is_best = objective > state.best_objective
        state.best_objective = objective.where(is_best, state.best_objective)
        state.best_delta = state.delta.where(is_best[:, None], state.best_delta)
        has_improved = objective >= state.objective
        scale_factor = torch.where(has_improved, RECOVERY_FACTOR, BACKTRACKING_FACTOR)
        state.step_scale = (state.step_scale * scale_factor).clamp_max(1)
        state.objective = objective
        direction = _update_moments(context, state, vjp(weights), step)
        factor = factors[step] if step < len(factors) else LONG_RUN_STEP_FACTOR
        step_size = eps * factor * state.step_scale[:, None]
        state.delta = context.project(state.delta.addcmul(step_size, direction))
        is_finished = state.step_counts == step + 1
        if early_stop:
            has_flipped = objective > EARLY_STOP_MARGIN
            state.delta[has_flipped] = state.best_delta[has_flipped]
            is_finished |= has_flipped
        if is_finished.any():
            finished = is_finished.nonzero()[:, 0]
            logits = _evaluate_best_iterate(context, compute_objective, state, finished)
            result[state.indices[finished]] = logits
            if is_finished.all():
                break
            state = context.remove_finished(is_finished, state)
    return result


def _evaluate_best_iterate(
    context: AttackContext, compute_objective: Objective, state: _State, indices: Tensor
) -> Tensor:
    logits = context.compute_logits(state.delta, indices)
    objective, _ = compute_objective(context.criterion.select_rows(indices).compute_margins(logits))
    is_worse = ~(objective >= state.best_objective[indices])
    if is_worse.any():
        logits[is_worse] = context.compute_logits(state.best_delta, indices[is_worse])
    return logits
