"""The value of a longer attack on a pair, against recomputing AP."""

import numpy as np
import pytest

from mlat.auditing.allocation import FALSE_POSITIVE_WEIGHT
from mlat.auditing.near_ties import GAIN_FACTORS, compute_tie_values
from mlat.metrics import compute_average_precision

IMAGE_COUNT = 200


def compute_values(logits, ground_truth, further_gains, threshold_logit):
    columns = [item[:, None] for item in (logits, ground_truth > 0, ground_truth == 0)]
    values = compute_tie_values(*columns, further_gains[:, None], np.array([threshold_logit]))
    return values[:, 0] / len(logits)


@pytest.mark.parametrize("seed", range(3))
def test_tie_values_approximate_expected_drop_in_ap(seed):
    generator = np.random.default_rng(seed)
    logits = generator.normal(size=IMAGE_COUNT)
    ground_truth = generator.choice([1, 0, -1], IMAGE_COUNT, p=[0.2, 0.7, 0.1]).astype(np.int8)
    values = compute_values(logits, ground_truth, np.full(IMAGE_COUNT, 0.03), 100)
    initial_precision = compute_average_precision(logits, ground_truth)
    # The estimate is coarse for the first few ranks, where one swap changes the precision most.
    for row in np.argsort(-logits)[20:]:
        step = 0.03 * (np.arange(IMAGE_COUNT) == row) * (-1 if ground_truth[row] > 0 else 1)
        moved = [compute_average_precision(logits + x * step, ground_truth) for x in GAIN_FACTORS]
        assert values[row] == pytest.approx(initial_precision - np.mean(moved), rel=0.25, abs=1e-12)
    assert 20 < np.count_nonzero(values) < 150


def test_tie_values_count_threshold_crossings():
    logits, ground_truth = np.array([9.0, 0.01, -0.01, -9.0]), np.array([1, 1, 0, 0])
    gains = np.array([0.1, 0.1, 0.1, 0.1])
    without_crossing, with_crossing = (
        compute_values(logits, ground_truth, gains, threshold) for threshold in (100, 0)
    )
    expected = [0, 1 / 2, FALSE_POSITIVE_WEIGHT / 4, 0]
    assert with_crossing - without_crossing == pytest.approx(expected)
