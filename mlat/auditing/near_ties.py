"""Find the pairs for which a longer attack is expected to change the figures most.

A few percent more gain matters only where it swaps a present and an absent label in the ranking,
or crosses the threshold.
"""

import numpy as np
from scipy.special import ndtri

from mlat.auditing.allocation import FALSE_POSITIVE_WEIGHT
from mlat.typing import BoolArray, FloatArray

# A pair's further gain is log-normal around its estimate. These factors are equally likely.
GAIN_FACTORS = np.exp(0.5 * ndtri((np.arange(9) + 0.5) / 9))


def _compute_label_values(
    logits: FloatArray, is_positive: BoolArray, further_gains: FloatArray, threshold_logit: float
) -> FloatArray:
    """Return the expected change of one label's figures for each of its pairs, (images,)."""
    order = np.argsort(-logits, kind="stable")
    positions = np.arange(1, len(logits) + 1)
    positive_count = max(1, is_positive.sum())
    # The drop in AP if the pair at a position is swapped with a neighbour of the other class.
    swap_values = is_positive[order].cumsum() / (positions * (positions + 1)) / positive_count
    moved_logits = logits + np.where(is_positive, -1, 1) * further_gains * GAIN_FACTORS[:, None]
    starts, ends = (np.searchsorted(-logits[order], -item) for item in (logits, moved_logits))
    values = np.zeros_like(moved_logits)
    for is_moved in (is_positive, ~is_positive):
        cumulative = np.append(0, (swap_values * ~is_moved[order]).cumsum())
        values += is_moved * abs(cumulative[ends] - cumulative[starts])
    is_crossed = (logits >= threshold_logit) != (moved_logits >= threshold_logit)
    crossing_values = np.where(is_positive, 1 / positive_count, FALSE_POSITIVE_WEIGHT / len(logits))
    return np.asarray((values + is_crossed * crossing_values).mean(0))


def compute_tie_values(
    worst_logits: FloatArray,
    is_positive: BoolArray,
    is_negative: BoolArray,
    further_gains: FloatArray,
    threshold_logits: FloatArray,
) -> FloatArray:
    """Return each pair's expected change of its label's AP and recall, times the image count.

    `further_gains` estimates how much farther a longer attack would move each logit.
    `threshold_logits` is (labels,), and all other arrays are (images, labels).
    """
    values = np.zeros(worst_logits.shape)
    for label in np.flatnonzero(further_gains.any(0)):
        pairs = np.flatnonzero(is_positive[:, label] | is_negative[:, label]), label
        values[pairs] = _compute_label_values(
            worst_logits[pairs], is_positive[pairs], further_gains[pairs], threshold_logits[label]
        )
    return len(worst_logits) * values
