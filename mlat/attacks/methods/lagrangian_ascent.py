"""The step of `minimal`: Adam on the margins' augmented Lagrangian, inside a ball.

The step size follows the linearization's error, and is invariant to the scale of the logits. The
curvature differs greatly between an image's regions, so each region also adapts its own step size
and momentum: both grow while the gradient agrees with the last step there, and shrink otherwise.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mlat.attacks.context import AttackContext, VectorJacobianProduct
from mlat.attacks.methods.ascent_scales import (
    compute_dual_norm,
    compute_l2_ratio,
    compute_violation,
)
from mlat.attacks.methods.neighbourhoods import compute_local_cosine
from mlat.attacks.norms import L2


@dataclass(frozen=True)
class StepSettings:
    """The settings that depend on the norm. Those named initial decay to 0 over a run.

    Attributes:
        initial_step_fraction: Of the radius. It is added to `final_step_fraction`.
        final_step_fraction: Of the radius.
        final_error_tolerance: Of the clean violation. A larger error reduces the step size.
        max_step_scale: The limit on the adaptive factor of the step size.
        beta1: The decay of Adam's first moment.
        second_moment_floor: Adam's epsilon, as a fraction of the image's mean second moment.
        preconditioner_exponent: Of the inverse second moment. Adam's is 0.5.
        initial_momentum: The fraction of the last step that is added to the next.
        local_gain_rate: The change of a value's log gain per unit of its local cosine.
        initial_temperature: It is added to `FINAL_TEMPERATURE`.
    """

    initial_step_fraction: float
    final_step_fraction: float
    final_error_tolerance: float
    max_step_scale: float
    beta1: float
    second_moment_floor: float
    preconditioner_exponent: float
    initial_momentum: float
    local_gain_rate: float
    initial_temperature: float


STEP_SETTINGS = {
    "linf": StepSettings(2, 0.16, 0.005, 6, 0.31, 0.011, 0.63, 0.4, 0.32, 0.76),
    "l2": StepSettings(2.6, 0.14, 0.003, 2.4, 0.13, 0.056, 0.63, 0.61, 0.53, 0.85),
    "l1": StepSettings(5.8, 0.85, 0.009, 19, 0.44, 0.2, 0.72, 0.22, 0.39, 0.58),
}
STEP_DECAY_EXPONENT = 1.4
INITIAL_RELU_SMOOTHING = 0.05
RELU_SMOOTHING_DECAY_EXPONENT = 1.9
BETA2 = 0.965
# The second moment is mostly that of the gradient's deviation from the first, as in Zhuang et al.,
# "AdaBelief Optimizer" (2020), so that a large but steady gradient keeps its step size.
DEVIATION_WEIGHT = 0.85
LOG_GAIN_DECAY = 0.93
VALUE_GAIN_RATE = 0.11  # Like `local_gain_rate`, for the sign of the value's own agreement.
MAX_LOG_GAIN = 1.7
MOMENTUM_DECAY_EXPONENT = 0.6
INITIAL_ERROR_TOLERANCE = 0.35
# Each step multiplies the step scale by this power of tolerance / error, within the limits.
STEP_SCALE_EXPONENT = 0.21
STEP_SCALE_FACTOR_LIMITS = (0.5, 1.3)
MIN_STEP_SCALE = 0.1
# A shorter run starts with longer steps. A longer one ends with shorter steps, and its multipliers
# learn more slowly.
TUNED_STEP_COUNT = 25
# The inverse penalty, as a fraction of the margin change that the radius allows.
FINAL_TEMPERATURE = 0.2
# A small step scale shows a large curvature, which makes the margins noisy.
TEMPERATURE_STEP_SCALE_EXPONENT = -0.27
MULTIPLIER_LEARNING_RATE = 0.39
# Opposed gradients make the weights oscillate. The damping multiplies the temperature and lowers
# `max_step_scale`. It grows with the negative dot product of two consecutive weight changes.
DAMPING_PER_REVERSAL = 30
MAX_DAMPING_GROWTH = 0.5
DAMPING_DECAY = 0.95
MAX_DAMPING = 20
STEP_DAMPING_EXPONENT = 0.32


def project_onto_simplex(scores: Tensor) -> Tensor:
    """Return each row's nearest non-negative vector with sum one. A score of -inf gives 0."""
    scores = (scores - scores.amax(1, keepdim=True)).clamp_min(-1)
    counts = torch.arange(1, scores.shape[1] + 1, device=scores.device)
    thresholds = (scores.sort(1, descending=True).values.cumsum(1) - 1) / counts
    return (scores - thresholds.amax(1, keepdim=True)).clamp_min(0)


@dataclass
class LagrangianAscent:
    """The optimizer's state. An iteration calls `compute_margins`, `compute_gradient` and
    `take_step`, in that order. `annealing_factor` falls from 1 to 0 over a run."""

    # (N, values)
    delta: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    last_step: Tensor
    log_gain: Tensor  # Of each value's step size.
    # (N, K)
    clean_margins: Tensor
    margins: Tensor
    margin_weights: Tensor
    weight_change: Tensor
    multipliers: Tensor
    # (N, 1)
    damping: Tensor
    clean_violation: Tensor
    dual_gradient_norm: Tensor
    predicted_margin: Tensor
    prediction_error: Tensor  # How far the last step fell short of `predicted_margin`.
    step_scale: Tensor

    long_run_factor: float
    step_count: int = 0

    @classmethod
    def from_context(cls, context: AttackContext, steps: int) -> Self:
        """Return the state at the clean images, for a run of `steps` gradients."""
        margins = context.compute_clean_margins()
        violation = compute_violation(margins)
        weights = project_onto_simplex(-margins / violation)
        return cls(
            delta=torch.zeros_like(context.images),
            gradient=torch.zeros_like(context.images),
            first_moment=torch.zeros_like(context.images),
            second_moment=torch.zeros_like(context.images),
            last_step=torch.zeros_like(context.images),
            log_gain=torch.zeros_like(context.images),
            clean_margins=margins,
            margins=margins,
            margin_weights=weights,
            weight_change=torch.zeros_like(weights),
            multipliers=weights,
            damping=torch.ones_like(violation),
            clean_violation=violation,
            dual_gradient_norm=torch.zeros_like(violation),
            predicted_margin=torch.full_like(violation, -torch.inf),
            prediction_error=torch.zeros_like(violation),
            step_scale=torch.full_like(violation, max(1, TUNED_STEP_COUNT / steps)),
            long_run_factor=min(1, TUNED_STEP_COUNT / steps),
        )

    def compute_weighted_sum(self, margins: Tensor) -> Tensor:
        """Return the sum of `margins`, (N, K), with the current weights, (N, 1)."""
        return (self.margin_weights * margins.nan_to_num(0, 0, 0)).sum(1, keepdim=True)

    def compute_margins(
        self, context: AttackContext, annealing_factor: float
    ) -> tuple[Tensor, VectorJacobianProduct]:
        """Linearize at `delta`. The stored margins have NaN replaced; the returned ones do not."""
        relu_smoothing = INITIAL_RELU_SMOOTHING * annealing_factor**RELU_SMOOTHING_DECAY_EXPONENT
        margins, vjp = context.linearize(self.delta, relu_smoothing=relu_smoothing)
        self.margins = margins.nan_to_num(0, torch.inf)
        error = self.predicted_margin - self.compute_weighted_sum(self.margins)
        self.prediction_error = error.clamp_min(0)
        return margins, vjp

    def _update_weights(
        self, settings: StepSettings, annealing_factor: float, radius: Tensor
    ) -> None:
        margin_range = (radius * self.dual_gradient_norm).maximum(1e-3 * self.clean_violation)
        temperature = FINAL_TEMPERATURE + settings.initial_temperature * annealing_factor
        margin_range *= self.damping * self.step_scale**TEMPERATURE_STEP_SCALE_EXPONENT
        scores = self.multipliers - self.margins / (temperature * margin_range)
        weights = project_onto_simplex(scores)
        change = weights - self.margin_weights
        reversal = -(change * self.weight_change).sum(1, keepdim=True)
        growth = (DAMPING_PER_REVERSAL * reversal).clamp(0, MAX_DAMPING_GROWTH)
        self.damping = (self.damping * (DAMPING_DECAY + growth)).clamp(1, MAX_DAMPING)
        self.margin_weights, self.weight_change = weights, change
        learning_rate = MULTIPLIER_LEARNING_RATE * self.long_run_factor**0.5
        self.multipliers = self.multipliers.lerp(weights, learning_rate)

    def compute_gradient(
        self,
        context: AttackContext,
        vjp: VectorJacobianProduct,
        annealing_factor: float,
        radius: Tensor,
        is_finished: Tensor,
    ) -> None:
        """Update the weights, and differentiate the weighted margin of the unfinished images."""
        if self.step_count:
            self._update_weights(STEP_SETTINGS[context.norm.name], annealing_factor, radius)
        self.gradient = vjp(self.margin_weights * ~is_finished[:, None])
        self.dual_gradient_norm = compute_dual_norm(context.norm, self.gradient, self.delta)

    def _adapt_step_scale(self, settings: StepSettings, annealing_factor: float) -> None:
        tolerance = settings.final_error_tolerance + INITIAL_ERROR_TOLERANCE * annealing_factor**2
        factor = (tolerance * self.clean_violation / self.prediction_error) ** STEP_SCALE_EXPONENT
        self.step_scale = self.step_scale * factor.clamp(*STEP_SCALE_FACTOR_LIMITS)
        max_step_scale = settings.max_step_scale / self.damping**STEP_DAMPING_EXPONENT
        self.step_scale = self.step_scale.minimum(max_step_scale).clamp_min(MIN_STEP_SCALE)

    def _update_moments(self, settings: StepSettings, gradient: Tensor) -> Tensor:
        """Add a normalized `gradient` to the moments, and return the preconditioner's logarithm."""
        squares = gradient.square().lerp_(
            (gradient - self.first_moment).square_(), DEVIATION_WEIGHT
        )
        self.second_moment.lerp_(squares, 1 - BETA2)
        bias_correction = 1 - settings.beta1**self.step_count
        self.first_moment.lerp_(gradient, (1 - settings.beta1) / bias_correction)
        relative_moment = self.second_moment / (self.second_moment.mean(1, keepdim=True) + 1e-30)
        relative_moment += settings.second_moment_floor
        return relative_moment.log_().mul_(-settings.preconditioner_exponent)

    def _adapt_gains(self, context: AttackContext, step: Tensor, preconditioner: Tensor) -> Tensor:
        """Update `log_gain` by the agreement of `step` with the last, and return the local cosine.

        `step` is first projected at the current norm, which removes what only changes the radius.
        """
        delta = self.delta.addcmul(step, preconditioner)
        radius = context.norm.compute(self.delta)
        step = context.project(delta, radius, preconditioner=preconditioner).sub_(self.delta)
        cosine = compute_local_cosine(step, self.last_step, context.image_shape)
        self.log_gain.mul_(LOG_GAIN_DECAY)
        self.log_gain.add_(cosine, alpha=STEP_SETTINGS[context.norm.name].local_gain_rate)
        self.log_gain.add_(step.mul_(self.last_step).sign_(), alpha=VALUE_GAIN_RATE)
        self.log_gain.clamp_max_(MAX_LOG_GAIN)
        return cosine

    def take_step(self, context: AttackContext, annealing_factor: float, radius: Tensor) -> None:
        """Move `delta` by a preconditioned step with momentum, inside the ball of `radius`."""
        settings = STEP_SETTINGS[context.norm.name]
        if self.step_count:
            self._adapt_step_scale(settings, annealing_factor)
        self.step_count += 1
        gradient = L2.normalize(self.gradient)
        log_preconditioner = self._update_moments(settings, gradient)
        fraction = settings.initial_step_fraction * annealing_factor**STEP_DECAY_EXPONENT
        fraction += settings.final_step_fraction * self.long_run_factor
        step_size = radius * fraction * self.step_scale * compute_l2_ratio(context.norm, self.delta)

        momentum_step = self.last_step * settings.initial_momentum
        momentum_step *= annealing_factor**MOMENTUM_DECAY_EXPONENT
        if self.step_count > 2:  # The first step is along `delta`, so the projection removes it.
            preconditioner = (log_preconditioner + self.log_gain).exp_()
            cosine = self._adapt_gains(context, step_size * gradient, preconditioner)
            momentum_step *= cosine.add_(1)
        preconditioner = log_preconditioner.add_(self.log_gain).exp_()
        delta = self.delta.addcmul(step_size, self.first_moment * preconditioner) + momentum_step
        delta = context.project(delta, radius, preconditioner=preconditioner)
        self.last_step = delta - self.delta
        predicted_change = (self.gradient * self.last_step).sum(1, keepdim=True)
        self.predicted_margin = self.compute_weighted_sum(self.margins) + predicted_change
        self.delta = delta
