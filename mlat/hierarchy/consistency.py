"""Check a model's predictions against a label graph, and make an attack respect it.

"Towards Effective Multi-Label Recognition Attacks via Knowledge Graph Consistency", sections 2.3
and 2.4. The rules: a positive node has no negative parent, and a positive abstract node has a
positive child.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlat.errors import MlatError, format_list
from mlat.hierarchy.expansion import find_min_cost_state
from mlat.hierarchy.graph import Graph
from mlat.hierarchy.rules import build_rules
from mlat.labels import match_labels
from mlat.typing import BoolArray

Scalar = TypeVar("Scalar", bound=np.generic)


class Hierarchy:
    """A graph bound to a model's outputs by name.

    `rule_count` counts the rules that these outputs allow; with none, every prediction passes.
    `is_checked` marks the outputs that are in a rule, and `missing_nodes` names the nodes without
    an output. Arguments are shaped (images, outputs), or (outputs,) if their name ends in `_row`.
    """

    def __init__(self, graph: Graph, outputs: Sequence[str]) -> None:
        self.outputs = tuple(outputs)
        names = [node.name for node in graph.nodes]
        matches = zip(names, match_labels(names, self.outputs), strict=True)
        indices = {name: index for name, index in matches if index is not None}
        self.missing_nodes = tuple(name for name in names if name not in indices)
        self._rules = build_rules(graph, indices)
        self.rule_count = sum(len(rule.children) + rule.needs_child for rule in self._rules)
        self.is_checked = np.zeros(len(self.outputs), dtype=bool)
        for parent, children, _ in self._rules:
            self.is_checked[[parent, *children]] = True

    def is_consistent(self, predictions: ArrayLike) -> BoolArray:
        """Run the global check. Returns whether all rules hold, per image."""
        state = self._transpose_input(predictions, np.bool_)
        return self._check_rules(state, np.ones_like(state))

    def is_locally_consistent(self, predictions: ArrayLike, attacked: ArrayLike) -> BoolArray:
        """Run the local check, on the rules of `attacked` nodes and their relatives, per image."""
        scope = self._mark_relatives(self._transpose_input(attacked, np.bool_))
        return self._check_rules(self._transpose_input(predictions, np.bool_), scope)

    def list_violations(self, prediction_row: ArrayLike) -> list[str]:
        """Return one message per violated rule. Verification files store this text."""
        predictions = self._convert_row(prediction_row, np.bool_)
        messages = []
        for parent, children, needs_child in self._rules:
            name = self.outputs[parent]
            if not predictions[parent]:
                positive_children = [
                    self.outputs[child] for child in children if predictions[child]
                ]
                messages += [f"{child} is on but {name} is off" for child in positive_children]
            elif needs_child and not predictions[children].any():
                names = format_list(self.outputs[child] for child in children)
                condition = f"none of {names} is" if len(children) > 1 else f"{names} is off"
                messages.append(f"{name} is on but {condition}")
        return messages

    def compute_scores(self, margins: ArrayLike) -> NDArray[np.float32]:
        """Return the inconsistency score per image, or -inf if there are no rules.

        `margins` are logits minus threshold logits. The rule "a implies one of B" scores
        min(margin[a], -max(margin[B])), and an image scores the maximum over all rules. A positive
        score is the logit change that satisfies that rule; a negative score is minus the change
        that violates one.
        """
        margin = self._transpose_input(margins, np.float32)
        max_violation = np.full(margin.shape[1], -np.inf, dtype=np.float32)
        for parent, children, needs_child in self._rules:
            max_child_margin = margin[children].max(axis=0)
            max_violation = np.maximum(max_violation, np.minimum(max_child_margin, -margin[parent]))
            if needs_child:
                max_violation = np.maximum(
                    max_violation, np.minimum(margin[parent], -max_child_margin)
                )
        return max_violation

    def expand_flips(
        self,
        prediction_row: ArrayLike,
        attacked_row: ArrayLike,
        margins_row: ArrayLike | None = None,
        constant_row: ArrayLike | None = None,
    ) -> BoolArray | None:
        """Return the attacked outputs and the fewest further flips that leave the graph consistent.

        The result is None if no consistent state has all of `attacked_row` flipped and none of
        `constant_row`. Ties go to the outputs whose `margins_row` is nearest to zero.

        As in the paper, a flip propagates to ancestors and descendants with the same sign:
        disabling the only `dog` disables its ancestors instead of enabling `cat`. Other flips
        are used only if consistency requires them.
        """
        predictions = self._convert_row(prediction_row, np.bool_)
        attacked = self._convert_row(attacked_row, np.bool_)
        is_constant = np.zeros_like(attacked)
        if constant_row is not None:
            is_constant = self._convert_row(constant_row, np.bool_)
        disabled_scope, enabled_scope = self._mark_relatives(
            np.stack([attacked & predictions, attacked & ~predictions], axis=1)
        ).T
        is_opposite_flip = ~np.where(predictions, disabled_scope, enabled_scope)

        # Lexicographic costs: every tier exceeds the sum of the previous tiers.
        tie_break_cost = (
            np.zeros(len(predictions))
            if margins_row is None
            else self._convert_row(margins_row, np.float32)
        )
        flip_cost = np.nan_to_num(np.abs(tie_break_cost.astype(np.float64))).clip(max=1e3)
        flip_cost = flip_cost / (flip_cost.sum() + 1) + 1
        flip_cost += is_opposite_flip * (flip_cost.sum() + 1)
        requirement_cost = flip_cost.sum() + 1
        flip_cost[attacked] = -requirement_cost
        flip_cost[is_constant] = requirement_cost

        flips: BoolArray = (
            find_min_cost_state(self._rules, np.where(predictions, -flip_cost, flip_cost))
            != predictions
        )
        return flips if flips[attacked].all() and not flips[is_constant].any() else None

    def _check_rules(self, predictions: BoolArray, scope: BoolArray) -> BoolArray:
        is_violated = np.zeros(predictions.shape[1], dtype=bool)
        for parent, children, needs_child in self._rules:
            positive_children = predictions[children]
            is_violated |= ~predictions[parent] & (
                positive_children & (scope[children] | scope[parent])
            ).any(axis=0)
            if needs_child:
                is_violated |= scope[parent] & predictions[parent] & ~positive_children.any(axis=0)
        return ~is_violated

    def _mark_relatives(self, marked: BoolArray) -> BoolArray:
        """Return `marked`, (outputs, images), with its descendants and ancestors added."""
        descendants, ancestors = marked.copy(), marked.copy()
        for parent, children, _ in self._rules:
            descendants[children] |= descendants[parent]
        for parent, children, _ in reversed(self._rules):
            ancestors[parent] |= ancestors[children].any(axis=0)
        return descendants | ancestors

    def _transpose_input(self, values: ArrayLike, dtype: type[Scalar]) -> NDArray[Scalar]:
        """Transpose to (outputs, images), so that a rule reads contiguous rows."""
        array = np.asarray(values, dtype=dtype)
        if array.shape[1:] != (len(self.outputs),):
            raise MlatError(
                f"Got an array of shape {array.shape}. "
                f"Expected one row per image and columns for the {len(self.outputs)} outputs."
            )
        return np.ascontiguousarray(array.T)

    def _convert_row(self, values: ArrayLike, dtype: type[Scalar]) -> NDArray[Scalar]:
        return self._transpose_input(np.asarray(values)[None], dtype)[:, 0]
