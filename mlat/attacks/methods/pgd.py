"""FGS, FG, BIM, PGD, MIM and SLIDE: configurations of one descent loop.

The multi-label forms are equations 3 to 10 of the attack comparison (see docs/methods.md).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.norms import L1

# Smaller weights have no effect, and their products would be denormal and slow.
MIN_MARGIN_WEIGHT = 1e-12


class _Step(NamedTuple):
    """`temperature` divides the margins in the cross-entropy."""

    size: float
    temperature: float = 1.0


@dataclass
class _State:
    delta: Tensor
    velocity: Tensor


def compute_bce_weights(margins: Tensor) -> Tensor:
    """Return the negative gradient of binary cross-entropy with respect to `margins`, (N, K).

    That is sigmoid(-margins), scaled so that each row sums to one. No step depends on the scale,
    and normalizing in log space keeps a confident model's gradient from underflowing to zero.
    """
    weights = F.logsigmoid(-margins).softmax(1)
    return weights.masked_fill(weights < MIN_MARGIN_WEIGHT, 0)


def _run_descent(
    context: AttackContext,
    start: Tensor,
    schedule: Sequence[_Step],
    *,
    early_stop: bool,
    use_momentum: bool = False,
) -> Tensor:
    """Descend cross-entropy from `start`, and record the last iterate or the first success.

    Returns the last iterate of the images that remain in `context`.
    """
    state = _State(start, torch.zeros_like(start))
    is_finished = torch.zeros_like(context.has_succeeded)
    for step in schedule:
        margins, vjp = context.linearize(state.delta)
        if early_stop:
            is_finished, margins = context.record_successes(state.delta, margins)
            if is_finished.all():
                return state.delta
        gradient = vjp(compute_bce_weights(margins / step.temperature) * ~is_finished[:, None])
        state.velocity = state.velocity + L1.normalize(gradient) if use_momentum else gradient
        direction = context.norm.compute_steepest_direction(state.velocity)
        state.delta = context.project(state.delta.add(direction, alpha=step.size))
        if early_stop:
            state = context.remove_finished(is_finished, state)
    context.record_final(state.delta)
    return state.delta


def _run_constant_steps(
    context: AttackContext, config: AttackConfig, start: Tensor, *, use_momentum: bool = False
) -> Tensor:
    schedule = [_Step(config.step_size)] * config.steps
    return _run_descent(
        context, start, schedule, early_stop=config.early_stop, use_momentum=use_momentum
    )


def run_bim(context: AttackContext, config: AttackConfig) -> None:
    """The basic iterative method: Kurakin et al., "Adversarial Examples in the Physical World"
    (2017).

    With one step it is FGS or FG: Goodfellow et al., "Explaining and Harnessing Adversarial
    Examples" (2015). In L1 it is SLIDE: Tramèr and Boneh, "Adversarial Training and Robustness
    for Multiple Perturbations" (2019).
    """
    _run_constant_steps(context, config, torch.zeros_like(context.images))


def run_mim(context: AttackContext, config: AttackConfig) -> None:
    """Dong et al., "Boosting Adversarial Attacks with Momentum" (2018), with a decay of 1."""
    _run_constant_steps(context, config, torch.zeros_like(context.images), use_momentum=True)


def run_pgd(context: AttackContext, config: AttackConfig) -> None:
    """Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks" (2018).

    Unlike in the paper, failures continue for `config.annealed_steps`, up to their first success.
    The step size then falls linearly from `eps`, and the temperature from 1: at a temperature of 1,
    satisfied outputs can outweigh a violated one at the minimum of the cross-entropy.
    """
    delta = _run_constant_steps(context, config, context.sample_perturbation())
    if config.eps and config.annealed_steps and not context.has_succeeded.all():
        factors = [1 - index / config.annealed_steps for index in range(config.annealed_steps)]
        schedule = [_Step(factor * config.eps, temperature=factor) for factor in factors]
        delta = context.remove_finished(context.has_succeeded, delta)
        _run_descent(context, delta, schedule, early_stop=True)
