"""The Square Attack, on the summed hinge of the margins."""

import math
from bisect import bisect_left
from functools import cache

import numpy as np

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.methods.query_search import (
    Search,
    SearchProblem,
    Window,
    compute_l2_norm,
    run_searches,
)
from mlat.typing import FloatArray

INITIAL_AREA_FRACTIONS = {"linf": 0.05, "l2": 0.1}  # The paper's values for ImageNet.
# The area halves after each of these iterations, which are rescaled to the query limit.
HALVING_ITERATIONS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
SCHEDULE_LENGTH = 10_000
INITIAL_GRID_SIZE = 5
MAX_RESAMPLE_COUNT = 10


def _compute_side(problem: SearchProblem, iteration: int) -> int:
    _, height, width = problem.image.shape
    halving_count = bisect_left(
        HALVING_ITERATIONS, iteration * SCHEDULE_LENGTH // problem.query_limit
    )
    side = round(
        math.sqrt(INITIAL_AREA_FRACTIONS[problem.norm] / 2**halving_count * height * width)
    )
    side = max(side, 3) | 1 if problem.norm == "l2" else max(side, 1)
    return min(side, height, width)


def _sample_window(problem: SearchProblem, side: int) -> Window:
    top, left = (problem.random.integers(size - side + 1) for size in problem.image.shape[1:])
    return np.s_[:, top : top + side, left : left + side]


def _create_peak(height: int, width: int) -> FloatArray:
    """Return nested rectangles of height 1 / k², of norm one: the paper's equation 2."""
    distances = np.maximum.outer(*(abs(np.arange(size) - size // 2) for size in (height, width)))
    heights = 1 / np.arange(1, max(height, width) // 2 + 2) ** 2
    peak: FloatArray = heights[::-1].cumsum()[::-1][distances]
    return peak / compute_l2_norm(peak)


@cache
def _create_peak_pair(side: int) -> FloatArray:
    pair = np.concatenate([_create_peak(side // 2, side), -_create_peak(side - side // 2, side)])
    return (pair / compute_l2_norm(pair)).astype(np.float32)


def _sample_peak_pair(problem: SearchProblem, side: int) -> FloatArray:
    pair = _create_peak_pair(side)
    signs = problem.sample_signs(len(problem.image), 1, 1)
    return signs * (pair.T if problem.random.random() < 0.5 else pair)


def _clip_to_range(problem: SearchProblem, delta: FloatArray) -> FloatArray:
    return np.clip(problem.image + delta, 0, 1) - problem.image


def _initialize_linf(problem: SearchProblem) -> FloatArray:
    channel_count, height, width = problem.image.shape
    return (problem.eps * problem.sample_signs(channel_count, 1, width)).repeat(height, 1)


def _propose_linf(problem: SearchProblem, delta: FloatArray, side: int) -> FloatArray:
    window = _sample_window(problem, side)
    candidate = delta.copy()
    for _ in range(MAX_RESAMPLE_COUNT):  # An unchanged candidate would waste a query.
        candidate[window] = problem.eps * problem.sample_signs(len(delta), 1, 1)
        if (candidate[window] != delta[window]).any():
            break
    return candidate


def _initialize_l2(problem: SearchProblem) -> FloatArray:
    delta = np.zeros_like(problem.image)
    _, height, width = delta.shape
    side = max(1, min(height, width) // INITIAL_GRID_SIZE)
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            delta[:, top : top + side, left : left + side] = _sample_peak_pair(problem, side)
    return _clip_to_range(problem, delta * (problem.eps / compute_l2_norm(delta)))


def _propose_l2(problem: SearchProblem, delta: FloatArray, side: int) -> FloatArray:
    """Move the mass of a second window, and the unused budget, to the first: algorithm 3."""

    def compute_channel_norms(values: FloatArray) -> FloatArray:
        norms: FloatArray = np.linalg.norm(values, axis=(1, 2), keepdims=True)
        return norms.clip(min=1e-12)

    first, second = _sample_window(problem, side), _sample_window(problem, side)
    unused_mass = max(0, problem.eps**2 - compute_l2_norm(delta) ** 2) / len(delta)
    update = _sample_peak_pair(problem, side) + delta[first] / compute_channel_norms(delta[first])
    candidate = delta.copy()
    mass = unused_mass + compute_channel_norms(candidate[second]) ** 2
    candidate[second] = 0
    mass += compute_channel_norms(candidate[first]) ** 2
    candidate[first] = update / compute_channel_norms(update) * np.sqrt(mass)
    return _clip_to_range(problem, candidate * (problem.eps / compute_l2_norm(candidate)))


def _compute_hinge_loss(margins: FloatArray) -> float:
    return -float(np.minimum(margins, 0).sum())


def search_squares(problem: SearchProblem) -> Search:
    """Change one random square per query, and keep the change if the loss falls."""
    is_linf = problem.norm == "linf"
    propose = _propose_linf if is_linf else _propose_l2
    delta = _initialize_linf(problem) if is_linf else _initialize_l2(problem)
    loss = _compute_hinge_loss((yield delta))
    for iteration in range(problem.query_limit):
        candidate = propose(problem, delta, _compute_side(problem, iteration))
        if (candidate_loss := _compute_hinge_loss((yield candidate))) < loss:
            delta, loss = candidate, candidate_loss


def run_square(context: AttackContext, config: AttackConfig) -> None:
    """Andriushchenko et al., "Square Attack: a query-efficient black-box adversarial attack via
    random search" (2020)."""
    run_searches(context, config, search_squares)
