"""The units of work of an audit, and their results. Both can be pickled, for other processes."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mlat.attacks.context import Batch
from mlat.auditing.allocation import Breakpoints
from mlat.typing import BoolArray, FloatArray, GroundTruth, Rows


@dataclass(frozen=True)
class Findings:
    """What attacks found, with one row per image. B counts budgets, and L outputs.

    Attributes:
        worst_logits: Each pair's logit farthest toward the wrong side, (N, B, L).
        joint_logits: The logits under the joint attack, or NaN before it has run, (N, B, L).
        min_budgets: The smallest norm found that removes a present label, or inf, (N, L).
        step_counts: The length of the longest attack on each pair, (N, B, L).
        log_gain_ratios: The mean log of a full attack's gain over its first step's, or NaN, (N, B).
        linearities: A first step's gain over the gradient's prediction, or NaN, (N, B).
        masked: The pairs that have a useless gradient, (N, L).
        gradients: The backward passes used, (N,).
    """

    worst_logits: NDArray[np.float32]
    joint_logits: NDArray[np.float32]
    min_budgets: NDArray[np.float32]
    step_counts: NDArray[np.int16]
    log_gain_ratios: NDArray[np.float32]
    linearities: NDArray[np.float32]
    masked: BoolArray
    gradients: NDArray[np.int32]

    @classmethod
    def from_clean_logits(cls, clean_logits: FloatArray, budget_count: int) -> Self:
        """Return the findings before any attack."""
        worst_logits = np.repeat(clean_logits[:, None], budget_count, 1).astype(np.float32)
        return cls(
            worst_logits=worst_logits,
            joint_logits=np.full_like(worst_logits, np.nan),
            min_budgets=np.full(clean_logits.shape, np.inf, np.float32),
            step_counts=np.zeros(worst_logits.shape, np.int16),
            log_gain_ratios=np.full(worst_logits.shape[:2], np.nan, np.float32),
            linearities=np.full(worst_logits.shape[:2], np.nan, np.float32),
            masked=np.zeros(clean_logits.shape, bool),
            gradients=np.zeros(len(clean_logits), np.int32),
        )

    def select_rows(self, rows: Rows) -> Self:
        """Return a copy of some rows."""
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def replace_rows(self, rows: Rows, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)


@dataclass(frozen=True)
class LinearityJob:
    """At each budget, take one unsmoothed step on the pairs of `mask`, at most one per image."""


@dataclass(frozen=True)
class PositivesJob:
    """At some budgets, attack each pair of `mask` in `step_count` steps, and each image jointly.

    With `is_first_effort`, also search for the smallest perturbation that removes each pair.
    """

    budget_indices: list[int]
    step_count: int
    joint_step_count: int
    is_first_effort: bool


@dataclass(frozen=True)
class NegativesJob:
    """Take one step on each pair of `mask`, then spend `gradient_budgets`, (N,), on the best.

    Each pair that gets more than one step has its count multiplied by `step_factor`.
    """

    budget_index: int
    breakpoints: Breakpoints
    log_gain_ratio: float
    gradient_budgets: Rows
    step_factor: int


@dataclass(frozen=True)
class LongAttackJob:
    """Attack each pair of `mask` in `step_count` steps, or with `early_stop` until it flips."""

    budget_index: int
    step_count: int
    early_stop: bool = False


@dataclass(frozen=True)
class QueryAttackJob:
    """Attack each pair of `mask` with no gradient."""

    budget_index: int
    query_count: int


@dataclass(frozen=True)
class QueryFallbackJob:
    """Move the logit of each pair of `mask` as far as the query attack can."""

    budget_index: int


@dataclass(frozen=True)
class GradientCheckJob:
    """Compare the gradient of each pair of `mask` with finite differences."""


Job = (
    LinearityJob
    | PositivesJob
    | NegativesJob
    | LongAttackJob
    | QueryAttackJob
    | QueryFallbackJob
    | GradientCheckJob
)


@dataclass(frozen=True)
class AuditTask:
    """One job on a few images. A worker updates `findings`, and returns it.

    `images` is (N, C, H, W) in 0-255 units. `mask`, (N, L), selects the pairs to work on.
    `first_image` is the audit's first, on which each process verifies its backend.
    `relu_smoothings` has one value per budget.
    """

    job: Job
    rows: Rows
    images: Tensor
    first_image: Batch
    clean_logits: NDArray[np.float32]
    ground_truth: GroundTruth
    mask: BoolArray
    seeds: list[int]
    relu_smoothings: list[float]
    findings: Findings
