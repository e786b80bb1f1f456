"""Goals for a batch of unlabelled images, from their clean logits."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlat.errors import MlatError, get_choice
from mlat.goals.criteria import Criterion, TargetVector, create_criterion
from mlat.goals.registry import GOALS
from mlat.goals.selection import GoalSelector, create_selectors
from mlat.goals.spec import GoalSpec
from mlat.models.base import Model


class BatchGoals(NamedTuple):
    """`target` and `attacked` are bool (N, outputs). An ineligible image attacks no output."""

    criterion: Criterion
    target: Tensor
    attacked: Tensor


class BatchGoalSelector:
    """Takes and returns CPU tensors. It keeps the selector of each type for later batches."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._threshold_logits = model.threshold_logits.cpu()
        self._selectors: dict[tuple[object, ...], GoalSelector] = {}

    def select_goals(
        self,
        logits: Tensor,
        seeds: Sequence[int],
        type: str | None,
        goal: str,
        label: str | int | None,
        nodes: int | None,
        k: int | None,
    ) -> BatchGoals:
        """Select the labels to flip by `type`, with one seed per row of `logits`."""
        if not isinstance(label, str | None):  # An index, which may be a NumPy integer or a tensor.
            label = dict(enumerate(self._model.card.labels)).get(operator.index(label), str(label))
        if (key := (type, goal, label, nodes, k)) not in self._selectors:
            node_counts, k_values = ([] if value is None else [value] for value in (nodes, k))
            spec = GoalSpec(
                [type or GoalSpec.types[0]], [goal], label, node_counts, "all", k_values
            )
            (self._selectors[key],) = create_selectors(spec, self._model, is_labelled=False)
        selector = self._selectors[key]
        target = (logits >= self._threshold_logits).numpy()
        masks = {
            "target": target,
            "constrained": np.zeros_like(target),
            "attacked": np.zeros_like(target),
        }
        for row, (row_logits, seed) in enumerate(zip(logits.numpy(), seeds, strict=True)):
            for name, mask in (selector.select_goal(row_logits, seed) or {}).items():
                masks[name][row] = mask
        criterion = create_criterion(
            selector.type_name, selector.count, threshold_logits=self._threshold_logits, **masks
        )
        return BatchGoals(criterion, torch.from_numpy(target), torch.from_numpy(masks["attacked"]))

    def convert_target(self, logits: Tensor, target: Tensor, goal: str) -> BatchGoals:
        """Attack the outputs at which `target`, (N, outputs), differs from the prediction."""
        if target.shape != logits.shape or not ((target == 0) | (target == 1)).all():
            raise MlatError(f"`target` must be a 0/1 tensor of shape {tuple(logits.shape)}.")
        predictions = logits >= self._threshold_logits
        is_constant = torch.zeros_like(predictions[0])
        is_constant[list(self._model.constant_outputs)] = True
        target = torch.where(is_constant, predictions, target.cpu().bool())
        attacked = target != predictions
        preserves_outputs = get_choice("goal", goal, GOALS).preserved_outputs != "nothing"
        constrained = ~is_constant.expand_as(attacked) if preserves_outputs else attacked
        criterion = TargetVector(target, constrained, attacked, self._threshold_logits)
        return BatchGoals(criterion, target, attacked)
