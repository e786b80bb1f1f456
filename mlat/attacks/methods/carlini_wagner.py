"""ML-CW: minimize the squared L2 norm plus c times a hinge loss, with a search for c."""

import math

import torch

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.norms import L2

ROUND_COUNT = 4
INITIAL_C_FACTOR = 30.0  # Times the linear estimate of c.
LEARNING_RATE_FACTOR = 0.5  # Times the linear estimate of each value's change.
C_GROWTH = 5.0
TARGET_MARGIN_FRACTION = 0.01  # Of the clean violation.
ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.999


def run_ml_cw(context: AttackContext, config: AttackConfig) -> None:
    """Song et al., "Multi-Label Adversarial Perturbations" (2018).

    Departs from the paper in clipping to the pixel range instead of the tanh substitution, and in
    starting each round from the last round's iterate.
    """
    delta, first_moment, second_moment = (torch.zeros_like(context.images) for _ in range(3))
    violation = -context.compute_clean_margins().amin(1, keepdim=True)
    best_norm, c_upper = (torch.full_like(violation, torch.inf) for _ in range(2))
    c, c_lower, learning_rate = (torch.zeros_like(violation) for _ in range(3))
    has_round_success = torch.zeros_like(violation, dtype=torch.bool)
    round_length = math.ceil(config.steps / ROUND_COUNT)
    for step in range(config.steps + 1):
        margins, vjp = context.linearize(delta)
        delta_norm = L2.compute(delta)
        is_success, margins = context.record_successes(
            delta, margins, (delta_norm < best_norm)[:, 0]
        )
        best_norm = delta_norm.where(is_success[:, None], best_norm)
        has_round_success |= (margins >= 0).all(1, keepdim=True)
        if step == config.steps:
            break
        gradient = vjp((margins <= TARGET_MARGIN_FRACTION * violation).float())
        if step == 0:
            gradient_norm = L2.compute(gradient).clamp_min(1e-12)
            distance = violation.clamp_min(1e-6) / gradient_norm
            c = INITIAL_C_FACTOR * 2 * distance / gradient_norm
            learning_rate = LEARNING_RATE_FACTOR * distance / math.sqrt(delta.shape[1])
            learning_rate = learning_rate.clamp_max(0.1)
        elif step % round_length == 0:
            c_upper = c.where(has_round_success, c_upper)
            c_lower = c_lower.where(has_round_success, c)
            c = ((c_lower + c_upper) / 2).where(c_upper.isfinite(), C_GROWTH * c)
            has_round_success = torch.zeros_like(has_round_success)
        descent = gradient - 2 * delta / c
        first_moment = first_moment.lerp(descent, 1 - ADAM_BETA1)
        second_moment = second_moment.lerp(descent**2, 1 - ADAM_BETA2)
        bias_correction = math.sqrt(1 - ADAM_BETA2 ** (step + 1)) / (1 - ADAM_BETA1 ** (step + 1))
        cosine_decay = (1 + math.cos(math.pi * (step % round_length) / round_length)) / 2
        update = learning_rate * bias_correction * cosine_decay * first_moment
        delta = context.project(delta + update / second_moment.sqrt().clamp_min(1e-30))
    context.record_final(delta)
