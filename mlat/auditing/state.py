"""What an audit knows so far, from which its passes are planned."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mlat.auditing.settings import AuditSettings
from mlat.auditing.tasks import Findings, Job
from mlat.typing import BoolArray, FloatArray, GroundTruth, Rows

# Above this many labels, only the negatives of a random subset of the labels are attacked.
MAX_UNSAMPLED_LABEL_COUNT = 100
SAMPLED_LABEL_COUNT = 80
# The length of the attack on a near tie, after which a pair gains little more.
TIE_STEP_COUNT = 12


@dataclass(frozen=True)
class Pass:
    """A job on the pairs of `mask`, (N, L). `rows` are the images that it needs."""

    job: Job
    mask: BoolArray
    rows: Rows


def create_pass(job: Job, mask: BoolArray) -> Pass:
    return Pass(job, mask, np.flatnonzero(mask.any(1)))


def select_top_pairs(priorities: FloatArray, candidates: BoolArray, count: int) -> BoolArray:
    """Return a mask of the `count` candidates of highest priority."""
    indices = np.flatnonzero(candidates)
    selected = indices[np.argsort(-priorities.ravel()[indices], kind="stable")[:count]]
    mask = np.zeros_like(candidates)
    mask.flat[selected] = True
    return mask


@dataclass(frozen=True)
class AuditState:
    """Arrays are (N, L) or (L,). `findings` must be up to date whenever the next pass is taken.

    `draw_count` is the backward passes per gradient, or 0 for a model that has no gradient.
    """

    settings: AuditSettings
    clean_logits: NDArray[np.float32]
    ground_truth: GroundTruth
    threshold_logits: FloatArray
    is_movable: BoolArray
    findings: Findings
    draw_count: int = 1

    @cached_property
    def is_audited(self) -> BoolArray:
        """The labels whose negatives are attacked, (L,). Those with a positive come first."""
        is_known = np.asarray((self.ground_truth >= 0).any(0))
        if is_known.sum() <= MAX_UNSAMPLED_LABEL_COUNT:
            return is_known
        keys = np.random.default_rng(self.settings.seed).random(len(is_known))
        order = np.lexsort((keys, ~(self.ground_truth > 0).any(0), ~is_known))
        return np.isin(np.arange(len(is_known)), order[:SAMPLED_LABEL_COUNT])

    @cached_property
    def is_positive(self) -> BoolArray:
        return (self.ground_truth > 0) & self.is_movable

    @cached_property
    def is_negative(self) -> BoolArray:
        return np.asarray((self.ground_truth == 0) & self.is_movable & self.is_audited)

    def compute_gains(self, budget_index: int) -> FloatArray:
        return np.asarray(abs(self.findings.worst_logits[:, budget_index] - self.clean_logits))

    def find_unflipped_pairs(self, budget_index: int) -> BoolArray:
        is_predicted = self.findings.worst_logits[:, budget_index] >= self.threshold_logits
        return np.where(is_predicted, self.is_positive, self.is_negative)

    def count_gradients(self) -> float:
        """Return the gradients used so far, each of which is `draw_count` backward passes."""
        return float(self.findings.gradients.sum() / self.draw_count)
