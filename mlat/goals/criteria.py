"""Success criteria: what the logits of an adversarial image must satisfy."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mlat.errors import get_choice
from mlat.goals.matching import is_on_target
from mlat.goals.registry import DEFAULT_K, TYPES


class Criterion(Protocol):
    """The goals of a batch, one per image. `logits` always has shape (N, outputs)."""

    def __len__(self) -> int:
        """Return the number of images."""

    def compute_margins(self, logits: Tensor) -> Tensor:
        """Return differentiable margins, (N, K). The goal needs all K to be positive.

        A margin that does not count for an image is +inf.
        """

    def is_satisfied(self, logits: Tensor) -> Tensor:
        """Return the exact decision, (N,). A NaN logit that counts is a failure."""

    def is_flipped(self, logits: Tensor) -> Tensor:
        """Return whether the attacked outputs changed, ignoring the other outputs, (N,)."""

    def select_rows(self, indices: Tensor | slice) -> Self:
        """Return the criterion of a subset of the images."""

    def to(self, device: torch.device) -> Self:
        """Return the criterion with its tensors on `device`."""


@dataclass(frozen=True)
class _MaskedCriterion:
    """The masks that a targets file stores, from which each built-in criterion is made.

    Attributes:
        target: The required predictions, bool (N, outputs).
        constrained: The outputs that count, bool (N, outputs).
        attacked: The outputs that were selected to flip, bool (N, outputs).
        threshold_logits: The logit from which each output is positive, (outputs,).
    """

    target: Tensor
    constrained: Tensor
    attacked: Tensor
    threshold_logits: Tensor

    def __len__(self) -> int:
        return len(self.target)

    @property
    def target_signs(self) -> Tensor:
        """+1 where the target is positive and -1 elsewhere, (N, outputs)."""
        return torch.where(self.target, 1.0, -1.0)

    def _compute_output_margins(self, logits: Tensor) -> Tensor:
        return self.target_signs * (logits - self.threshold_logits)

    def _is_on_target(self, logits: Tensor) -> Tensor:
        result: Tensor = is_on_target(logits, self.threshold_logits, self.target)
        return result

    def _has_no_nan(self, logits: Tensor) -> Tensor:
        return ~(logits.isnan() & self.constrained).any(1)

    def select_rows(self, indices: Tensor | slice) -> Self:
        return replace(
            self,
            target=self.target[indices],
            constrained=self.constrained[indices],
            attacked=self.attacked[indices],
        )

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            target=self.target.to(device),
            constrained=self.constrained.to(device),
            attacked=self.attacked.to(device),
            threshold_logits=self.threshold_logits.to(device),
        )


class TargetVector(_MaskedCriterion):
    """Every constrained output must be on its target's side of its threshold."""

    def compute_margins(self, logits: Tensor) -> Tensor:
        return self._compute_output_margins(logits).masked_fill(~self.constrained, torch.inf)

    def is_satisfied(self, logits: Tensor) -> Tensor:
        return (self._is_on_target(logits) | ~self.constrained).all(1)

    def is_flipped(self, logits: Tensor) -> Tensor:
        return (self._is_on_target(logits) | ~self.attacked).all(1)


@dataclass(frozen=True)
class DisjunctiveCriterion(_MaskedCriterion, Criterion):
    """A goal that any of several outputs, its alternatives, can meet.

    Attributes:
        sensitivities: How far a unit perturbation moves each alternative's margin, (N, outputs).
            The nearest alternatives have the largest ratios of margin to sensitivity.
    """

    sensitivities: Tensor

    @abstractmethod
    def compute_alternative_margins(self, logits: Tensor) -> Tensor:
        """Return each alternative's own margin, (N, outputs), and -inf for the other outputs."""

    def _find_nearest_alternatives(self, logits: Tensor, count: int) -> Tensor:
        ratios = self.compute_alternative_margins(logits.detach()) / self.sensitivities
        return ratios.topk(min(count, ratios.shape[1])).indices

    def select_rows(self, indices: Tensor | slice) -> Self:
        return replace(super().select_rows(indices), sensitivities=self.sensitivities[indices])

    def to(self, device: torch.device) -> Self:
        return replace(super().to(device), sensitivities=self.sensitivities.to(device))


class AnyLabelFlipped(DisjunctiveCriterion):
    """At least one attacked output must reach its target. The one margin is the nearest's."""

    def compute_alternative_margins(self, logits: Tensor) -> Tensor:
        return self._compute_output_margins(logits).masked_fill(~self.attacked, -torch.inf)

    def compute_margins(self, logits: Tensor) -> Tensor:
        nearest = self._find_nearest_alternatives(logits, 1)
        return self.compute_alternative_margins(logits).gather(1, nearest)

    def is_satisfied(self, logits: Tensor) -> Tensor:
        return (self._is_on_target(logits) & self.attacked).any(1) & self._has_no_nan(logits)

    is_flipped = is_satisfied


@dataclass(frozen=True)
class TopK(DisjunctiveCriterion):
    """Every attacked output must be below `k` of the other constrained outputs.

    The margins are their distances below the lowest of the `k` nearest alternatives.
    """

    k: int

    def _mask_non_alternatives(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.attacked | ~self.constrained, -torch.inf)

    def compute_alternative_margins(self, logits: Tensor) -> Tensor:
        highest = logits.masked_fill(~self.attacked, -torch.inf).amax(1, keepdim=True)
        return self._mask_non_alternatives(logits - highest)

    def compute_margins(self, logits: Tensor) -> Tensor:
        nearest = self._find_nearest_alternatives(logits, self.k)
        lowest = self._mask_non_alternatives(logits).gather(1, nearest).min(1, keepdim=True).values
        return (lowest - logits).masked_fill(~self.attacked, torch.inf)

    def is_satisfied(self, logits: Tensor) -> Tensor:
        higher_count = (self.compute_alternative_margins(logits) > 0).sum(1)
        return (higher_count >= self.k) & self._has_no_nan(logits)

    is_flipped = is_satisfied


def create_criterion(
    type_name: str,
    count: int | None,
    target: ArrayLike,
    constrained: ArrayLike,
    attacked: ArrayLike,
    threshold_logits: ArrayLike,
) -> Criterion:
    """Return the criterion of a type, with its value of `nodes` or `k` and its stored masks."""
    as_tensor = torch.as_tensor
    masks = as_tensor(target), as_tensor(constrained), as_tensor(attacked)
    thresholds = as_tensor(threshold_logits)
    criterion_name = get_choice("type", type_name, TYPES).criterion
    if criterion_name == "top-k":
        return TopK(*masks, thresholds, torch.ones(masks[0].shape), count or DEFAULT_K)
    if criterion_name == "any":
        return AnyLabelFlipped(*masks, thresholds, torch.ones(masks[0].shape))
    return TargetVector(*masks, thresholds)
