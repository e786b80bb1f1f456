"""Decide which absent labels get gradients, by how much each is expected to change the figures.

Raising a negative matters only where it passes one of its label's positives, which lowers AP, or
the threshold, which adds a false positive. Those logits are its *breakpoints*. A pair's *gain* is
the distance that an attack moves its logit, and is modelled as log-normal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from mlat.typing import BoolArray, FloatArray, Rows

# The deviation of a pair's log gain, before any step on it.
PRIOR_LOG_DEVIATION = 0.45
# After one step, as a fraction of the expected further log gain.
REFINEMENT_DEVIATION_FRACTION = 0.35
# The candidate step counts, and the expected fraction of the further log gain for each.
REFINEMENT_PROGRESS = {1: 0.0, 2: 0.52, 3: 0.76, 4: 0.87, 6: 1.0, 8: 1.04, 12: 1.08}
# The value of a false positive, relative to its effect on the label's false-positive rate.
FALSE_POSITIVE_WEIGHT = 0.15
# A step must be expected to change a label's figures by this much, times the image count.
MIN_STEP_VALUE = 1e-3
MAX_BREAKPOINTS = 64


@dataclass(frozen=True)
class Breakpoints:
    """For each label, logits and the value of passing each. Both are (labels, breakpoints)."""

    logits: FloatArray
    values: FloatArray

    def compute_expected_value(
        self,
        labels: Rows,
        clean_logits: FloatArray,
        current_logits: FloatArray,
        log_gain: FloatArray,
        log_deviation: float,
    ) -> FloatArray:
        """Return, for each pair, the expected value of the breakpoints that it has yet to pass."""
        logits = self.logits[labels]
        probability = _compute_pass_probability(
            logits, clean_logits[:, None], current_logits[:, None], log_gain[:, None], log_deviation
        )
        is_ahead = logits > current_logits[:, None]
        return np.asarray((self.values[labels] * probability * is_ahead).sum(1))


def _compute_pass_probability(
    breakpoint_logit: FloatArray,
    clean_logit: FloatArray,
    current_logit: FloatArray,
    log_gain: FloatArray,
    log_deviation: float,
) -> FloatArray:
    distance = np.maximum(breakpoint_logit - clean_logit, 1e-12)
    probability = ndtr((log_gain - np.log(distance)) / log_deviation)
    return np.where(current_logit >= breakpoint_logit, 1.0, probability)


def find_breakpoints(
    clean_logits: FloatArray,
    worst_logits: FloatArray,
    is_positive: BoolArray,
    is_negative: BoolArray,
    log_gains: FloatArray,
    threshold_logits: FloatArray,
) -> Breakpoints:
    """Return each label's breakpoints, once the positives have been attacked.

    The first four arrays are (images, labels), `log_gains` is (images,), and `threshold_logits`
    is (labels,). Values are changes of a label's AP, times the image count.
    """
    image_count, label_count = clean_logits.shape
    width = 1 + min(MAX_BREAKPOINTS, int(is_positive.sum(0).max()))
    logits = np.zeros((label_count, width))
    values = np.zeros_like(logits)
    logits[:, 0] = threshold_logits
    values[:, 0] = FALSE_POSITIVE_WEIGHT
    for label in np.flatnonzero(is_positive.any(0) & is_negative.any(0)):
        positives = -np.sort(-worst_logits[is_positive[:, label], label])
        # With many positives, each breakpoint stands for a run of neighbouring ranks.
        groups = np.array_split(np.arange(len(positives)), min(len(positives), MAX_BREAKPOINTS))
        ranks = np.array([group[len(group) // 2] + 1 for group in groups])
        rows = is_negative[:, label]
        negatives_above = _compute_pass_probability(
            positives[ranks - 1, None],
            clean_logits[rows, label],
            worst_logits[rows, label],
            log_gains[rows],
            PRIOR_LOG_DEVIATION,
        ).sum(1)
        # AP is the mean of rank / (rank + negatives above), and this is its derivative.
        slopes = ranks / (ranks + negatives_above) ** 2 / len(positives)
        columns = slice(1, 1 + len(ranks))
        logits[label, columns] = positives[ranks - 1]
        values[label, columns] = image_count * slopes * [len(group) for group in groups]
    return Breakpoints(logits, values)


def estimate_further_log_gains(step_counts: FloatArray, log_gain_ratio: float) -> FloatArray:
    """Return the log of a long attack's gain over that of an attack of `step_counts` steps."""
    counts, progress = zip(*REFINEMENT_PROGRESS.items(), strict=True)
    return np.asarray(log_gain_ratio * (progress[-1] - np.interp(step_counts, counts, progress)))


def allocate_steps(
    breakpoints: Breakpoints,
    labels: Rows,
    clean_logits: FloatArray,
    first_step_logits: FloatArray,
    current_logits: FloatArray,
    log_gain_ratio: float,
    gradient_budget: int,
) -> Rows:
    """Return a step count for each of one image's pairs, which have had one step each.

    `log_gain_ratio` is the usual log of a full attack's gain over its first step's. The steps
    after the first add up to at most `gradient_budget`.
    """
    step_counts = np.array(list(REFINEMENT_PROGRESS))
    first_log_gain = np.log(np.maximum(first_step_logits - clean_logits, 1e-12))
    values = np.zeros((len(labels), len(step_counts)))
    for column, progress in enumerate(REFINEMENT_PROGRESS.values()):
        if progress:
            log_ratio = progress * log_gain_ratio
            deviation = REFINEMENT_DEVIATION_FRACTION * log_ratio
            values[:, column] = breakpoints.compute_expected_value(
                labels, clean_logits, current_logits, first_log_gain + log_ratio, deviation
            )
    # A greedy knapsack: always take the upgrade with the most value per gradient that still fits.
    choices = np.zeros(len(labels), np.intp)
    while len(labels):
        costs = step_counts - step_counts[choices, None]
        increases = values - values[np.arange(len(labels)), choices, None]
        fits = (costs > 0) & (costs <= gradient_budget)
        rates = np.where(fits, increases / np.maximum(costs, 1), 0)
        pair, column = map(int, np.unravel_index(rates.argmax(), rates.shape))
        if not rates[pair, column] >= MIN_STEP_VALUE:
            break
        choices[pair] = column
        gradient_budget -= int(costs[pair, column])
    return step_counts[choices]
