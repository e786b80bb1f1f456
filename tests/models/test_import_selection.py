"""The checks of an imported model against its dataset."""

from types import SimpleNamespace

import numpy as np
import pytest

from mlat.errors import MlatError
from mlat.pipeline.import_selection import ScoredModel, _check_label_order, find_misplaced_labels


def create_predictions(image_count, separation, seed=0):
    """Return logits and ground truth for 30 labels, in pairs that often occur together."""
    generator = np.random.default_rng(seed)
    ground_truth = np.repeat(generator.random((image_count, 15)) < 0.1, 2, axis=1)
    ground_truth ^= generator.random(ground_truth.shape) < 0.02
    logits = separation * ground_truth + generator.normal(size=ground_truth.shape)
    return logits, ground_truth.astype(np.int8)


def test_find_misplaced_labels_recovers_partial_permutation():
    logits, ground_truth = create_predictions(500, separation=3)
    logits[:, [4, 9, 20]] = logits[:, [9, 20, 4]]
    assert find_misplaced_labels(logits, ground_truth) == {9: 4, 20: 9, 4: 20}


@pytest.mark.parametrize("separation", [0, 1, 3])
@pytest.mark.parametrize("image_count", [1, 10, 40, 500])
def test_find_misplaced_labels_accepts_correct_order(image_count, separation):
    for seed in range(10):
        assert find_misplaced_labels(*create_predictions(image_count, separation, seed)) == {}


@pytest.mark.parametrize("seed", range(5))
def test_find_misplaced_labels_accepts_weak_labels_that_imply_strong_ones(seed):
    generator = np.random.default_rng(seed)
    parents = generator.random((2000, 10)) < 0.15
    children = parents & (generator.random(parents.shape) < 0.1)
    logits = np.hstack([2 * parents + children, 0.7 * parents]) + generator.normal(size=(2000, 20))
    ground_truth = np.hstack([parents, children]).astype(np.int8)
    assert find_misplaced_labels(logits, ground_truth) == {}
    logits[:, [0, 1]] = logits[:, [1, 0]]
    assert find_misplaced_labels(logits, ground_truth) == {0: 1, 1: 0}


def test_check_label_order_names_the_actual_order():
    logits, ground_truth = (array[:, :6:2] for array in create_predictions(500, separation=3))
    model = SimpleNamespace(card=SimpleNamespace(labels=("cat", "dog", "car")))
    _check_label_order(ScoredModel("", model, 0.1, logits, ground_truth))
    with pytest.raises(MlatError, match=r"seems to be dog,car,cat$"):
        _check_label_order(ScoredModel("", model, 0.1, logits[:, [1, 2, 0]], ground_truth))
