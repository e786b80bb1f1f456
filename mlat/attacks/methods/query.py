"""mlat's own query attack: a greedy search over textured windows, with an optional prior."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Generator
from itertools import accumulate

import numpy as np

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.methods.query_search import Search, SearchProblem, compute_l2_norm, run_searches
from mlat.attacks.methods.query_textures import Texture, sample_texture, sample_window
from mlat.typing import FloatArray

# The soft maximum's temperature, as a fraction of the largest violation and at most in logits.
TEMPERATURE_FRACTION = 0.3
MAX_TEMPERATURE = 1.0
# A window's side, as a fraction of the image's, is INITIAL / sqrt(1 + queries / DECAY).
FULL_IMAGE_QUERY_COUNT = 20
INITIAL_SIDE_FRACTION = 0.375
SIDE_DECAY_QUERY_COUNT = 30
SIDE_SPREAD_OCTAVES = 0.7
# Amplitudes, steps and `values` are in units of `SearchProblem.max_rms`.
TEXTURE_AMPLITUDES = {"linf": 2.0, "l2": 1.0}
REUSE_PROBABILITY = 0.5
REUSE_HISTORY_LENGTH = 30
PLATEAU_GROWTH = 1.1

PRIOR_STEP_SIZES = {"linf": 0.4, "l2": 0.15}
PRIOR_MOMENTUM = 0.8
PRIOR_MAX_STALLED_STEPS = 15
PRIOR_MAX_QUERY_FRACTION = 0.25
PRIOR_REFRESH_INTERVAL = 8
PRIOR_PROBABILITY = 0.5


class _Loss:
    """The soft maximum of the violations at a point, with the temperature that they determine."""

    def __init__(self, margins: FloatArray) -> None:
        self.margins = margins
        self.worst_margin = float(margins.min())
        self.temperature = min(
            MAX_TEMPERATURE, max(-TEMPERATURE_FRACTION * self.worst_margin, 1e-9)
        )
        self._value = self._compute_value(margins)

    def _compute_value(self, margins: FloatArray) -> float:
        return float(np.logaddexp.reduce(margins / -self.temperature))

    def compute_gain(self, margins: FloatArray) -> float:
        """Return the decrease from this point to one with `margins`, in units of `temperature`."""
        return self._value - self._compute_value(margins)


def _project_in_place(problem: SearchProblem, values: FloatArray) -> FloatArray:
    if problem.norm == "linf":
        return values.clip(-1, 1, out=values)
    values *= min(1, math.sqrt(values.size) / compute_l2_norm(values))
    return values


def _normalize_rms(values: FloatArray) -> FloatArray:
    return values * (math.sqrt(values.size) / compute_l2_norm(values))


def _compute_prior_direction(problem: SearchProblem, values: FloatArray, loss: _Loss) -> FloatArray:
    """The attacked model's own margins weight the labels, so the surrogate's need not be right."""
    assert problem.compute_prior_gradient
    weights = np.exp((loss.worst_margin - loss.margins) / loss.temperature)
    return _normalize_rms(problem.compute_prior_gradient(problem.max_rms * values, weights))


def _follow_prior(
    problem: SearchProblem, values: FloatArray, loss: _Loss
) -> Generator[FloatArray, FloatArray, tuple[FloatArray, _Loss]]:
    """Take momentum steps on the prior's gradient while they help, and return the best point."""
    best_values, best_loss = values, loss
    momentum = np.zeros_like(values)
    stalled_count = 0
    for _ in range(math.ceil(PRIOR_MAX_QUERY_FRACTION * problem.query_limit)):
        momentum = PRIOR_MOMENTUM * momentum + _compute_prior_direction(problem, values, loss)
        if stalled_count == PRIOR_MAX_STALLED_STEPS or not momentum.any():
            break
        step = np.sign(momentum) if problem.norm == "linf" else _normalize_rms(momentum)
        values = _project_in_place(problem, values + PRIOR_STEP_SIZES[problem.norm] * step)
        loss = _Loss((yield problem.max_rms * values))
        stalled_count += 1
        if best_loss.compute_gain(loss.margins) > 0:
            best_values, best_loss, stalled_count = values, loss, 0
    return best_values, best_loss


def _choose_texture(problem: SearchProblem, history: deque[tuple[float, Texture]]) -> Texture:
    """Return a new texture, or one that has helped, with a probability proportional to its gain."""
    if not history or problem.random.random() >= REUSE_PROBABILITY:
        return sample_texture(problem)
    cumulative_gains = list(accumulate(gain for gain, _ in history))
    return history[bisect_left(cumulative_gains, problem.random.random() * cumulative_gains[-1])][1]


def search_textures(problem: SearchProblem) -> Search:
    """Add a texture or the prior's gradient in one window per query, and keep improvements."""
    random = problem.random
    values, loss = np.zeros_like(problem.image), _Loss(problem.clean_margins)
    if problem.compute_prior_gradient:
        values, loss = yield from _follow_prior(problem, values, loss)
    history: deque[tuple[float, Texture]] = deque(maxlen=REUSE_HISTORY_LENGTH)
    direction = None
    plateau_factor = 1.0
    for iteration in range(problem.query_limit):
        side_fraction = INITIAL_SIDE_FRACTION / math.sqrt(1 + iteration / SIDE_DECAY_QUERY_COUNT)
        side_fraction *= plateau_factor * 2 ** random.uniform(
            -SIDE_SPREAD_OCTAVES, SIDE_SPREAD_OCTAVES
        )
        if iteration < FULL_IMAGE_QUERY_COUNT and not problem.compute_prior_gradient:
            side_fraction = 1
        window = sample_window(problem, side_fraction)
        if problem.compute_prior_gradient and iteration % PRIOR_REFRESH_INTERVAL == 0:
            direction = _compute_prior_direction(problem, values, loss)
        texture = None
        if direction is not None and random.random() < PRIOR_PROBABILITY:
            update = _normalize_rms(direction[window])
        else:
            texture = _choose_texture(problem, history)
            update = texture(*values[window].shape[1:])
        changed = values[window] if problem.norm == "linf" else values  # L2 rescales every value.
        previous = changed.copy()
        values[window] += TEXTURE_AMPLITUDES[problem.norm] * update
        _project_in_place(problem, changed)
        margins = yield problem.max_rms * values
        gain = loss.compute_gain(margins)
        # Rounded scores hide small changes, so windows grow until the worst margin responds.
        is_plateau = margins.min() == loss.worst_margin
        plateau_factor *= PLATEAU_GROWTH if is_plateau else 1 / PLATEAU_GROWTH
        plateau_factor = min(max(plateau_factor, 1), 2 + math.sqrt(iteration))
        if gain >= 0:
            loss = _Loss(margins)
        else:
            changed[:] = previous
        if gain > 0 and texture:
            history.append((min(gain, 1), texture))


def run_query(context: AttackContext, config: AttackConfig) -> None:
    """Attack the images of `context` that have no success yet, so it can follow another method."""
    run_searches(context, config, search_textures)
