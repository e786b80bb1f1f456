"""Validate the requested types and goals, before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlat.errors import MlatError, format_list, get_choice
from mlat.goals.registry import DEFAULT_K, ELIGIBLE, GOALS, TYPES


@dataclass(frozen=True)
class GoalSpec:
    """The values of `type` and `goal`, and of the parameters that qualify them."""

    types: Sequence[str] = ("hide-single",)
    goals: Sequence[str] = ("exact",)
    label: str | None = None
    nodes: Sequence[int] = ()
    eligible: str | None = None
    k: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in self.types or [""]:
            get_choice("type", name, TYPES)
        for name in self.goals or [""]:
            get_choice("goal", name, GOALS)
        if self.eligible is not None:
            get_choice("`eligible`", self.eligible, ELIGIBLE)
        if self.label is not None:
            self._check_parameter_used(
                "label", [name for name in TYPES if TYPES[name].default_label]
            )
        for parameter, counts in (("nodes", self.nodes), ("k", self.k)):
            if counts:
                type_names = [name for name in TYPES if TYPES[name].count_parameter == parameter]
                self._check_parameter_used(parameter, type_names)
            if any(count < 1 for count in counts):
                raise MlatError(f"`{parameter}` must be at least 1, not {min(counts)}.")
        for name in self.types:
            if TYPES[name].criterion != "target-vector" and set(self.goals) != {"exact"}:
                raise MlatError(f"`goal` has no effect on {name}, which constrains no other label.")

    def _check_parameter_used(self, parameter: str, type_names: Sequence[str]) -> None:
        if not set(type_names) & set(self.types):
            raise MlatError(
                f"`{parameter}` has no effect on {format_list(self.types)}. "
                f"It is for `type` {format_list(type_names)}."
            )

    def list_combinations(self) -> list[tuple[str, str, int | None]]:
        """Return each type with each goal and, if it takes one, each value of `nodes` or `k`."""
        counts: dict[str | None, Sequence[int | None]] = {
            "nodes": self.nodes or [1],
            "k": self.k or [DEFAULT_K],
            None: [None],
        }
        combinations = (
            (name, goal, count)
            for name in self.types
            for goal in self.goals
            for count in counts[TYPES[name].count_parameter]
        )
        return list(dict.fromkeys(combinations))
