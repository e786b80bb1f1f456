"""Estimate the audit's label-wise worst logits from attacks on a few pairs of image and label.

Each other pair gets the gain of an attacked pair that has the same ground truth and a similar
clean logit. So the cost does not depend on the number of labels, and the estimated mAP covers the
same images as the clean one.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext, Batch
from mlat.attacks.evaluator import Evaluator
from mlat.attacks.norms import NORMS
from mlat.auditing.ascent import compute_pair_objective, run_ascent
from mlat.goals.criteria import TargetVector
from mlat.gradients.autograd import AutogradBackend
from mlat.models.classifier import Classifier
from mlat.runtime.precision import disable_reduced_precision
from mlat.training.adversarial.recipes import AdversarialSettings
from mlat.typing import FloatArray, GroundTruth, Rows

ASCENT_STEP_COUNT = 5
# With the collapse checks, this costs about a tenth of a one-step epoch.
TRAINING_IMAGES_PER_PAIR = 32
MIN_PAIR_COUNT = 32
MAX_PAIR_COUNT = 2048
RELU_SMOOTHING = 0.025  # What an audit selects for a typical hardened model.
NEIGHBOR_COUNT = 8


def choose_pair_count(training_image_count: int) -> int:
    pair_count = training_image_count // TRAINING_IMAGES_PER_PAIR
    return min(max(pair_count, MIN_PAIR_COUNT), MAX_PAIR_COUNT)


def sample_pairs(
    logits: FloatArray, ground_truth: GroundTruth, pair_count: int, seed: int
) -> tuple[Rows, Rows]:
    """Return the image and label indices of up to `pair_count` pairs, half of them positive.

    The labels take turns. Negatives are weighted by their rank in `logits`, (N, K), since those
    near the top decide AP. The random keys depend only on `seed`, so epochs share most pairs.
    """
    pairs = []
    for value in (1, 0):
        candidate_labels = np.flatnonzero((ground_truth == value).any(0))
        labels = np.random.default_rng([seed, value]).permutation(candidate_labels)
        for label, count in Counter(np.resize(labels, pair_count // 2).tolist()).items():
            images = np.flatnonzero(ground_truth[:, label] == value)
            keys = np.random.default_rng([seed, value, label]).exponential(size=len(images))
            if value == 0:
                ranks = np.argsort(np.argsort(-logits[images, label], kind="stable"))
                keys *= 1 + ranks + (ground_truth[:, label] > 0).sum()
            pairs += [(image, label) for image in images[np.argsort(keys)[:count]]]
    image_indices, label_indices = np.array(pairs, np.intp).reshape(-1, 2).T
    return image_indices, label_indices


def attack_pairs(
    network: Classifier,
    settings: AdversarialSettings,
    precision: str,
    pixels: Tensor,
    clean_logits: Tensor,
    ground_truth: Tensor,
    labels: Tensor,
) -> Tensor:
    """Return how far the audit's ascent moves one logit per image toward an error, (N,).

    Args:
        network: A classifier in eval mode.
        settings: The norm and the budget.
        precision: fp32 or bf16, for gradients.
        pixels: (N, C, H, W) in 0-255 units.
        clean_logits: (N, K).
        ground_truth: (N, K).
        labels: The index of each image's attacked label, (N,).
    """
    thresholds = torch.zeros_like(clean_logits[0])
    mask = torch.arange(len(thresholds), device=labels.device) == labels[:, None]
    criterion = TargetVector(ground_truth <= 0, mask, mask, thresholds)
    context = AttackContext(
        Batch(pixels.float(), clean_logits, criterion, [0] * len(pixels)),
        AttackConfig(settings.norm, settings.eps, ASCENT_STEP_COUNT),
        Evaluator(network, NORMS[settings.norm], settings.eps),
        AutogradBackend(network, precision, smooth_relu=True),
    )
    with torch.no_grad(), disable_reduced_precision(pixels.device):
        margins, vjp = context.linearize(
            torch.zeros_like(context.images), relu_smoothing=RELU_SMOOTHING
        )
        first_gradient = vjp(compute_pair_objective(margins)[1])
        step_counts = torch.full((len(pixels),), ASCENT_STEP_COUNT)
        logits = run_ascent(
            context,
            compute_pair_objective,
            first_gradient,
            step_counts,
            settings.eps,
            relu_smoothing=RELU_SMOOTHING,
        )
    return (criterion.target_signs * (logits - clean_logits))[mask].clamp_min(0)


def estimate_worst_logits(
    logits: FloatArray, ground_truth: GroundTruth, pairs: tuple[Rows, Rows], gains: FloatArray
) -> FloatArray:
    """Return `logits`, (N, K), moved toward errors by the `gains` of `pairs` or of similar ones."""
    scales = logits.std(0).clip(1e-6)
    scores = (logits - logits.mean(0)) / scales
    estimated_gains = np.zeros_like(logits)
    generator = np.random.default_rng(0)
    for value in (1, 0):
        is_donor = ground_truth[pairs] == value
        if not is_donor.any():
            continue
        order = np.argsort(scores[pairs][is_donor], kind="stable")
        donor_scores = scores[pairs][is_donor][order]
        donor_gains = (gains / scales[pairs[1]])[is_donor][order]
        window_size = min(NEIGHBOR_COUNT, len(order))
        for label, scale in enumerate(scales):
            images = np.flatnonzero(ground_truth[:, label] == value)
            starts = np.searchsorted(donor_scores, scores[images, label]) - window_size // 2
            starts = starts.clip(0, len(order) - window_size)
            donors = starts + generator.integers(window_size, size=len(images))
            estimated_gains[images, label] = scale * donor_gains[donors]
    estimated_gains[pairs] = gains
    return np.where(ground_truth > 0, logits - estimated_gains, logits + estimated_gains)
