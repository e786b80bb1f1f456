"""Bind a type and a goal to a model's outputs, and apply them to one clean prediction."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from mlat.artifacts.model_file import ModelCard
from mlat.data.label_matrix import IGNORED
from mlat.errors import MlatError, create_unknown_error, format_list
from mlat.goals.registry import ELIGIBLE, GOALS, TYPES, Candidates
from mlat.goals.spec import GoalSpec
from mlat.hierarchy.consistency import Hierarchy
from mlat.hierarchy.graph import Graph
from mlat.labels import match_labels
from mlat.metrics import convert_thresholds_to_logits
from mlat.typing import BoolArray, FloatArray, GroundTruth

if TYPE_CHECKING:  # `verify` imports this module, and must not import torch.
    from mlat.models.base import Model

logger = logging.getLogger(__name__)

NEEDS_GROUND_TRUTH = ("attacked", "correct")
ADD_GRAPH_ADVICE = (
    "Add them with `mlat graph build --model MODEL`, then "
    "`mlat train --from MODEL --graph wordnet.json -o NEW`."
)


def _find_label_index(card: ModelCard, label: str | None, default: str, type_name: str) -> int:
    (index,) = match_labels([label or default], card.outputs)
    if index is not None:
        return index
    if label:
        raise create_unknown_error("label", label, card.outputs)
    raise MlatError(
        f"{type_name} attacks {default!r} by default, which this model lacks. Give `label` one of: "
        f"{format_list(card.labels, 20)}."
    )


class GoalSelector:
    """Sets the goals of one type. `count` is its value of `nodes` or `k`, if it takes one."""

    def __init__(
        self,
        model: "Model",
        type_name: str,
        goal_name: str,
        eligible: str,
        label: str | None,
        count: int | None,
    ) -> None:
        card = model.card
        self.type_name = type_name
        self.goal_name = goal_name
        self.eligible = eligible
        self.count = count
        self._type = TYPES[type_name]
        self._goal = GOALS[goal_name]
        self._label_count = len(card.labels)
        self._threshold_logits = convert_thresholds_to_logits(card.thresholds)
        self._is_label = np.arange(len(card.outputs)) < len(card.labels)
        self._is_constant = np.isin(np.arange(len(card.outputs)), model.constant_outputs)
        max_count = len(card.outputs if self._type.includes_abstract else card.labels)
        if self._type.criterion == "top-k":
            max_count -= 1
        if (count or 0) > max_count:
            raise MlatError(
                f"`{self._type.count_parameter}` {count} is more than the {max_count} that "
                f"{type_name} allows on this model."
            )
        self.label = None
        self._label_index = 0
        if default_label := self._type.default_label:
            self._label_index = _find_label_index(card, label, default_label, type_name)
            self.label = card.outputs[self._label_index]
            if self._is_constant[self._label_index]:
                raise MlatError(
                    f"The output {self.label!r} is constant: no input changes it. "
                    "Give another `label`."
                )
        self._hierarchy = (
            Hierarchy(Graph.from_json(card.graph), card.outputs) if card.graph else None
        )
        if not (self._hierarchy and self._hierarchy.rule_count):
            advice = f"needs a model with a graph's outputs. {ADD_GRAPH_ADVICE}"
            if self._goal.is_graph_consistent:
                raise MlatError(f"`goal` {goal_name} {advice}")
            if eligible == "consistent":
                raise MlatError(f"Finding consistent images for {type_name} {advice}")

    def _select_attacked_outputs(
        self,
        predictions: BoolArray,
        in_scope: BoolArray,
        seed: int,
        ground_truth: GroundTruth | None,
    ) -> BoolArray | None:
        hierarchy = self._hierarchy if self.eligible == "consistent" else None
        if hierarchy and not hierarchy.is_consistent(predictions[None])[0]:
            return None
        is_mispredicted = np.zeros_like(predictions)
        if ground_truth is not None and self.eligible in NEEDS_GROUND_TRUTH:
            is_wrong = predictions[: self._label_count] != (ground_truth > 0)
            is_mispredicted[: self._label_count] = is_wrong & (ground_truth != IGNORED)
            is_mispredicted &= ~self._is_constant
        if self.eligible == "correct" and is_mispredicted.any():
            return None
        if (predictions & in_scope).sum() < self._type.min_present_count:
            return None
        is_candidate = in_scope & ~is_mispredicted
        candidates = Candidates(
            present=predictions & is_candidate,
            absent=~predictions & is_candidate,
            label_index=self._label_index,
            count=self.count or 1,
            generator=np.random.default_rng(seed),
        )
        attacked = self._type.select(candidates)
        return attacked if attacked.any() else None

    def _can_leave_top_k(self, logits: FloatArray, attacked: BoolArray) -> bool:
        other_logits = logits[self._is_label & ~attacked]
        return (
            (other_logits > logits[attacked].max()).sum() < (self.count or 1) <= len(other_logits)
        )

    def select_goal(
        self, logits: FloatArray, seed: int, ground_truth: GroundTruth | None = None
    ) -> dict[str, BoolArray] | None:
        """Return an image's `target`, `constrained` and `attacked`, or None if it is ineligible.

        Args:
            logits: Its clean logits, (outputs,).
            seed: Seeds its random choices.
            ground_truth: A value for each label, or None if the image is unlabelled.
        """
        predictions = logits >= self._threshold_logits
        in_scope = ~self._is_constant
        if not (self._type.includes_abstract or self.label):
            in_scope = in_scope & self._is_label
        attacked = self._select_attacked_outputs(predictions, in_scope, seed, ground_truth)
        if attacked is None:
            return None
        required = predictions & in_scope if self._type.hides_false_positives else attacked
        flips: BoolArray | None = required
        if self._hierarchy and self._goal.is_graph_consistent:
            margins = logits - self._threshold_logits
            flips = self._hierarchy.expand_flips(predictions, required, margins, self._is_constant)
        if flips is None:
            return None
        constrained = (
            self._goal.get_constrained_outputs(flips, self._label_count) & ~self._is_constant
        )
        if self._type.criterion == "any":
            constrained = attacked
        elif self._type.criterion == "top-k":
            if not self._can_leave_top_k(logits, attacked):
                return None
            constrained = self._is_label
        target = predictions ^ flips
        return {"target": target, "constrained": constrained, "attacked": attacked}

    def describe_requirements(self) -> str:
        """Return what an eligible image needs and what to try, for when none is found."""
        requirements = [self._type.requirement, ELIGIBLE[self.eligible]]
        if self._goal.is_graph_consistent:
            requirements.append("a target that satisfies the graph's rules")
        description = " and ".join(filter(None, requirements)) or "a label that is not constant"
        alternative = "" if self.eligible == "all" else '`eligible="all"`, '
        return f"It needs {description}. Try {alternative}another `type` or another `split`."


def create_selectors(spec: GoalSpec, model: "Model", *, is_labelled: bool) -> list[GoalSelector]:
    """Return a selector for each of `spec.list_combinations()`."""
    if spec.eligible == "correct" and not is_labelled:
        raise MlatError('`eligible="correct"` needs labelled images. Use `eligible="all"`.')
    if constant_names := [model.card.outputs[index] for index in model.constant_outputs]:
        logger.warning(
            f"No input changes the output for {format_list(constant_names)}; goals exclude it."
        )
    selectors = []
    for name, goal, count in spec.list_combinations():
        eligible = spec.eligible or TYPES[name].eligible
        eligible = "all" if eligible == "attacked" and not is_labelled else eligible
        selectors.append(GoalSelector(model, name, goal, eligible, spec.label, count))
    return selectors
