"""The step of `auto`: raise the worst margin with one gradient.

Each margin has a multiplier that grows while that margin lags, so conflicting margins converge to
a weighting that raises all of them. The step is invariant to the scale of the logits.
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
from mlat.attacks.methods.pgd import MIN_MARGIN_WEIGHT
from mlat.attacks.norms import L1, L2

ADAM_BETA2 = 0.9
MULTIPLIER_LEARNING_RATE = 0.2
FINAL_TEMPERATURE = 0.003
# Added to the softmax temperature, as a fraction of the last step's predicted change. At lower
# temperatures, two conflicting margins make the iterate oscillate.
TEMPERATURE_PER_CHANGE = 0.2
INITIAL_RELU_SMOOTHING = 0.1
# The L1 projection cancels most of a step, so steps are scaled up. The scale grows while the
# linear prediction's relative error is below the tolerance.
MIN_L1_STEP_SCALE = 2.0
MAX_L1_STEP_SCALE = 12.0
L1_STEP_SCALE_FACTOR = 1.3
PREDICTION_TOLERANCE = 0.1


@dataclass(frozen=True)
class AscentSettings:
    """How quickly the weights and the direction follow the margins.

    The softmax temperature, as a fraction of the clean violation, is `FINAL_TEMPERATURE` plus
    `initial_temperature * annealing_factor ** temperature_exponent`.
    """

    momentum: float = 0.35
    initial_temperature: float = 0.5
    temperature_exponent: float = 1.0
    multiplier_decay: float = 0.98


@dataclass
class MarginAscent:
    """The optimizer's state. An iteration calls `compute_margins`, `compute_gradient` and
    `take_step`, in that order. `annealing_factor` falls from 1 to 0 over a run."""

    # (N, values)
    delta: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    # (N, K)
    margins: Tensor
    margin_weights: Tensor
    multipliers: Tensor
    # (N, 1)
    clean_violation: Tensor
    weighted_margin: Tensor
    dual_gradient_norm: Tensor
    predicted_change: Tensor
    l1_step_scale: Tensor

    step_count: int = 0
    settings: AscentSettings = AscentSettings()

    @classmethod
    def from_context(cls, context: AttackContext) -> Self:
        """Return the state at the clean images."""
        margins = context.compute_clean_margins()
        violation = compute_violation(margins)
        return cls(
            delta=torch.zeros_like(context.images),
            gradient=torch.zeros_like(context.images),
            first_moment=torch.zeros_like(context.images),
            second_moment=torch.zeros_like(context.images),
            margins=margins,
            margin_weights=torch.zeros_like(margins),
            multipliers=torch.zeros_like(margins),
            clean_violation=violation,
            weighted_margin=torch.zeros_like(violation),
            dual_gradient_norm=torch.zeros_like(violation),
            predicted_change=torch.zeros_like(violation),
            l1_step_scale=torch.full_like(violation, MIN_L1_STEP_SCALE),
        )

    @property
    def worst_margin(self) -> Tensor:
        return self.margins.amin(1, keepdim=True)

    def compute_margins(
        self, context: AttackContext, annealing_factor: float
    ) -> tuple[Tensor, VectorJacobianProduct]:
        """Linearize at `delta`. The stored margins have NaN replaced; the returned ones do not."""
        relu_smoothing = INITIAL_RELU_SMOOTHING * annealing_factor
        margins, vjp = context.linearize(self.delta, relu_smoothing=relu_smoothing)
        self.margins = margins.nan_to_num(0, torch.inf)
        return margins, vjp

    def compute_gradient(
        self,
        context: AttackContext,
        vjp: VectorJacobianProduct,
        annealing_factor: float,
        is_finished: Tensor,
    ) -> None:
        """Update the weights, and differentiate the weighted margin of the unfinished images."""
        finite_margins = self.margins.masked_fill(self.margins == torch.inf, 0)
        new_margin = (self.margin_weights * finite_margins).sum(1, keepdim=True)
        error = new_margin - self.weighted_margin - self.predicted_change
        change = self.predicted_change.abs()
        is_accurate = error.abs() < PREDICTION_TOLERANCE * change + 1e-5 * self.clean_violation
        scale_factor = torch.where(is_accurate, L1_STEP_SCALE_FACTOR, 1 / L1_STEP_SCALE_FACTOR)
        self.l1_step_scale.mul_(scale_factor).clamp_(MIN_L1_STEP_SCALE, MAX_L1_STEP_SCALE)

        settings = self.settings
        decay = annealing_factor**settings.temperature_exponent
        relative_temperature = FINAL_TEMPERATURE + settings.initial_temperature * decay
        temperature = self.clean_violation * relative_temperature + TEMPERATURE_PER_CHANGE * change
        weights = (self.multipliers - self.margins / temperature).softmax(1)
        self.margin_weights = weights.masked_fill(weights < MIN_MARGIN_WEIGHT, 0)
        self.weighted_margin = (self.margin_weights * finite_margins).sum(1, keepdim=True)
        lag = ((self.weighted_margin - self.margins) / temperature).clamp(-1, 1)
        self.multipliers = (
            settings.multiplier_decay * self.multipliers + MULTIPLIER_LEARNING_RATE * lag
        )

        self.gradient = vjp(self.margin_weights * ~is_finished[:, None])
        self.dual_gradient_norm = compute_dual_norm(context.norm, self.gradient, self.delta)

    def _compute_direction(self, context: AttackContext) -> Tensor:
        """Return Adam's direction in L∞, and plain momentum in the other norms."""
        self.step_count += 1
        gradient = L2.normalize(self.gradient)
        self.first_moment.lerp_(gradient, 1 - self.settings.momentum)
        mean = self.first_moment / (1 - self.settings.momentum**self.step_count)
        if context.norm is L2:
            return mean
        if context.norm is L1:
            return mean * (self.l1_step_scale * compute_l2_ratio(L1, self.delta))
        self.second_moment.lerp_(gradient.square_(), 1 - ADAM_BETA2)
        return mean * (self.second_moment / (1 - ADAM_BETA2**self.step_count)).add_(1e-24).rsqrt_()

    def take_step(self, context: AttackContext, step_size: Tensor | float) -> None:
        """Move `delta` by `step_size`, and project it onto the budget."""
        delta = context.project(self.delta + step_size * self._compute_direction(context))
        self.predicted_change = (self.gradient * (delta - self.delta)).sum(1, keepdim=True)
        self.delta = delta
