"""The options of `targets`, which `attack` takes too."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from typer import Option

from mlat.data.source import DataSource
from mlat.errors import MlatError
from mlat.goals.registry import DEFAULT_K, ELIGIBLE, GOALS, TYPES
from mlat.seeding import MAX_SEED

from . import common
from .groups import Command, create_option_group
from .parsing import parse_data_sources, parse_model_source, split_list
from .preprocessing import add_preprocessing_options


def _parse_counts(flag: str, text: str | None) -> list[int]:
    counts = split_list(text or "")
    if not all(count.removeprefix("-").isdecimal() for count in counts):
        raise MlatError(f"{flag} takes integers, not {text!r}.")
    return [int(count) for count in counts]


@dataclass(frozen=True)
class TargetOptions:
    model: common.ModelName = None
    data: common.Data = None
    split: common.Split = None
    type: Annotated[
        str | None,
        Option(metavar="A,B", help=f"What to flip: {', '.join(TYPES)}. [default: hide-single]"),
    ] = None
    label: Annotated[
        str | None,
        Option(
            metavar="NAME", help="For reduction (default person) and augmentation (default sheep)."
        ),
    ] = None
    nodes: Annotated[
        str | None,
        Option(
            metavar="K,...",
            help="How many outputs to flip, for the types that take a count. [default: 1]",
        ),
    ] = None
    k: Annotated[
        str | None,
        Option(
            "--k",
            metavar="K,...",
            help=f"For top-k: the highest scores to remove the labels from. [default: {DEFAULT_K}]",
        ),
    ] = None
    goal: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help=f"The constraint on the other outputs: {', '.join(GOALS)}. [default: exact]",
        ),
    ] = None
    eligible: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"Which images may be drawn: {', '.join(ELIGIBLE)}. "
            "[default: attacked; consistent for hide-nodes]",
        ),
    ] = None
    limit: Annotated[int | None, Option(metavar="N", help="Images to draw. [default: 1000]")] = None
    seed: Annotated[
        int | None,
        Option(
            metavar="N", min=0, max=MAX_SEED, help="Seeds the draw and the attacks. [default: 0]"
        ),
    ] = None
    labels: common.Labels = None
    size: common.Size = None
    model_output: common.ModelOutput = None
    preprocessing: dict[str, Any] = field(default_factory=dict)

    def parse_keywords(self, data_options: DataSource) -> dict[str, Any]:
        """Return the keywords of `draw_targets`. Goals are validated before torch is imported."""
        from mlat.goals.spec import GoalSpec

        goal_spec = GoalSpec(
            types=GoalSpec.types if self.type is None else split_list(self.type.lower()),
            goals=GoalSpec.goals if self.goal is None else split_list(self.goal.lower()),
            label=self.label,
            nodes=_parse_counts("--nodes", self.nodes),
            k=_parse_counts("--k", self.k),
            eligible=self.eligible,
        )
        return {
            "model": parse_model_source(
                self.model, self.labels, self.size, self.model_output, self.preprocessing
            ),
            "data": parse_data_sources(self.data, data_options),
            "split": self.split,
            "type": goal_spec.types,
            "label": self.label,
            "nodes": goal_spec.nodes,
            "k": goal_spec.k,
            "goal": goal_spec.goals,
            "eligible": self.eligible,
            "limit": self.limit,
            "seed": self.seed or 0,
        }


def add_target_options(command: Command) -> Command:
    """Replace the `target_options` parameter of `command` with the options that it contains."""
    add_fields = create_option_group("target_options", TargetOptions.__annotations__, TargetOptions)
    return add_preprocessing_options(add_fields(command))
