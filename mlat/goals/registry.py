"""The choices of `--type`, which selects the labels to attack, `--goal` and `--eligible`.

The command line builds its help from these tables, so NumPy is imported only for type checking.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from numpy.random import Generator

    from mlat.typing import BoolArray

DEFAULT_K = 3


@dataclass(frozen=True)
class Candidates:
    """The outputs of one image that a type may attack.

    Attributes:
        present: Those predicted present, (outputs,).
        absent: Those predicted absent, (outputs,).
        label_index: The output that `label` names.
        count: The value of `nodes`.
        generator: The image's source of random choices.
    """

    present: BoolArray
    absent: BoolArray
    label_index: int
    count: int
    generator: Generator

    def sample_outputs(self, mask: BoolArray, count: int) -> BoolArray:
        """Return `count` random outputs of `mask`, or none if it has too few."""
        selected = mask & False
        if mask.sum() >= count:
            selected[self.generator.choice(mask.nonzero()[0], count, replace=False)] = True
        return selected

    def select_label(self, mask: BoolArray) -> BoolArray:
        """Return the output that `label` names, if `mask` has it."""
        selected = mask & False
        selected[self.label_index] = mask[self.label_index]
        return selected


def _select_present_and_absent_labels(candidates: Candidates) -> BoolArray:
    selected = candidates.sample_outputs(candidates.present, 1)
    selected |= candidates.sample_outputs(candidates.absent, 1)
    return selected if selected.sum() == 2 else selected & False


@dataclass(frozen=True)
class AttackType:
    """One choice of `--type`.

    Attributes:
        requirement: What an eligible image has, for messages.
        select: Returns the outputs to attack, or none if the image is ineligible.
        criterion: The rule of success. See `create_criterion`.
        default_label: The default of `label`, for a type that takes it.
        count_parameter: The parameter that gives the type's count, if it has one.
        includes_abstract: Whether abstract outputs may be attacked.
        eligible: The default of `eligible`.
        min_present_count: The fewest predicted labels of an eligible image.
        hides_false_positives: Whether wrongly predicted labels must be removed too.
    """

    requirement: str
    select: Callable[[Candidates], BoolArray]
    criterion: Literal["target-vector", "any", "top-k"] = "target-vector"
    default_label: str | None = None
    count_parameter: Literal["nodes", "k"] | None = None
    includes_abstract: bool = False
    eligible: str = "attacked"
    min_present_count: int = 0
    hides_false_positives: bool = False


TYPES = {
    "hide-single": AttackType(
        "two or more labels", lambda c: c.sample_outputs(c.present, 1), min_present_count=2
    ),
    "hide-all": AttackType("a label", lambda c: c.present, hides_false_positives=True),
    "random": AttackType("a present and an absent label", _select_present_and_absent_labels),
    "extreme": AttackType("", lambda c: c.present | c.absent),
    "reduction": AttackType(
        "that label", lambda c: c.select_label(c.present), default_label="person"
    ),
    "augmentation": AttackType(
        "that label absent", lambda c: c.select_label(c.absent), default_label="sheep"
    ),
    "flip": AttackType(
        "that many labels",
        lambda c: c.sample_outputs(c.present | c.absent, c.count),
        count_parameter="nodes",
    ),
    "hide-nodes": AttackType(
        "that many outputs on",
        lambda c: c.sample_outputs(c.present, c.count),
        count_parameter="nodes",
        includes_abstract=True,
        eligible="consistent",
    ),
    "any": AttackType("", lambda c: c.present | c.absent, criterion="any"),
    "top-k": AttackType(
        "a present label in the top k, and k other labels",
        lambda c: c.present,
        criterion="top-k",
        count_parameter="k",
    ),
}

# What each choice of `eligible` requires of an image, for messages.
ELIGIBLE = {
    "attacked": "a correct prediction of the attacked labels",
    "correct": "a prediction equal to the ground truth",
    "consistent": "a prediction that satisfies the graph's rules",
    "all": "",
}


@dataclass(frozen=True)
class Goal:
    """`is_graph_consistent` extends the flips, so that the target satisfies the graph's rules."""

    preserved_outputs: Literal["labels", "nothing", "outputs"]
    is_graph_consistent: bool = False

    def get_constrained_outputs(self, flips: BoolArray, label_count: int) -> BoolArray:
        """Return the outputs that count. The first `label_count` outputs are not abstract."""
        counts = {"labels": label_count, "nothing": 0, "outputs": len(flips)}
        constrained = flips.copy()
        constrained[: counts[self.preserved_outputs]] = True
        return constrained


GOALS = {
    "exact": Goal("labels"),
    "mla-alpha": Goal("nothing"),
    "mla-beta": Goal("outputs"),
    "gmla-alpha": Goal("nothing", is_graph_consistent=True),
    "gmla-beta": Goal("outputs", is_graph_consistent=True),
}
