"""The verdict that opens a report: the main findings on each model, as sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlat.errors import format_list
from mlat.report.analysis.curves import MIN_LABEL_IMAGE_COUNT, get_robustness_key
from mlat.report.analysis.grouping import POPULATION_FIELDS, group_by_fields
from mlat.report.analysis.rates import get_fraction
from mlat.report.ordering import NORM_ORDER
from mlat.report.schema import LabelRate, Summary, WorstCase
from mlat.report.views.formatting import (
    MAX_NAMED_LABELS,
    NORM_LABELS,
    format_budget,
    format_eps,
    format_norm_value,
    format_population,
    format_subject,
)

CHANGE_PARTICIPLES = {"hide": "hidden", "forge": "added"}
# These attack every label, so their per-label rates reflect only the choice of images.
ALL_LABEL_TYPES = ("extreme", "any")
GOAL_DESCRIPTIONS = {
    "hide-single": "hide one label",
    "hide-all": "hide every label",
    "random": "hide one label and add another",
    "extreme": "flip every label",
    "reduction": "hide {label}",
    "augmentation": "add {label}",
    "hide-nodes": "hide {nodes} node{plural}",
    "flip": "flip {nodes} label{plural} at random",
    "any": "flip any label",
    "top-k": "remove the labels from the top {nodes}",
}


@dataclass(frozen=True)
class Verdict:
    """The findings on one model and population of images.

    Attributes:
        subject: The model and data set.
        headline: The worst case that the verdict opens with.
        sentences: The findings.
        warning: A warning about masked gradients, or an empty string.
        primary_cases: One worst case per type, at the headline's budget if it was run.
        cases: All worst cases.
    """

    subject: str
    headline: WorstCase
    sentences: list[str]
    warning: str
    primary_cases: list[WorstCase]
    cases: list[WorstCase]


def describe_goal(case: WorstCase) -> str:
    """Return the goal of `case` as a verb phrase, such as "hide one label"."""
    template = GOAL_DESCRIPTIONS.get(case["type"], "meet a {type} goal")
    text = template.format(**case, plural="" if case["nodes"] == 1 else "s")
    return text if case["goal"] == "exact" else f"{text} ({case['goal']})"


def _select_headline_case(cases: Sequence[WorstCase]) -> WorstCase:
    """Return the first budget with a rate of 50% or more, or else the one with the highest."""
    bounded = [case for case in cases if case["eps"] is not None] or cases
    ordered = sorted(bounded, key=lambda case: (NORM_ORDER.index(case["norm"]), case["eps"] or 0))
    return max(ordered, key=lambda case: min(get_fraction(case), 0.5))


def _describe_budget(case: WorstCase) -> str:
    if case["eps"] is None:
        return f"with no limit on {NORM_LABELS[case['norm']]}"
    return (
        f"within an {NORM_LABELS[case['norm']]} budget of {format_eps(case['norm'], case['eps'])}"
    )


def _describe_success_rate(case: WorstCase) -> str:
    count = f"{case['successes']:,} of {case['images']:,} {format_population(case)}"
    if case["successes"]:
        text = f"Attacks {_describe_budget(case)} can {describe_goal(case)} on {count}."
    else:
        text = f"No attack {_describe_budget(case)} could {describe_goal(case)}: {count}."
    if case["unreachable"]:
        text += f" No image at all could meet {case['unreachable']:,} of those goals."
    return text


def _describe_median_norm(case: WorstCase) -> str:
    median = format_norm_value(case["norm"], case["median"])
    return (
        f"An {NORM_LABELS[case['norm']]} change of {median} is enough to {describe_goal(case)} "
        f"on half of the {case['images']:,} images attacked."
    )


def select_comparable_labels(case: WorstCase) -> list[LabelRate]:
    """Return the labels with at least MIN_LABEL_IMAGE_COUNT images, or none if all tie."""
    labels = [label for label in case["labels"] if label["images"] >= MIN_LABEL_IMAGE_COUNT]
    if case["type"] in ALL_LABEL_TYPES or len(set(map(get_robustness_key, labels))) < 2:
        return []
    return labels


def _describe_label(label: LabelRate, norm: str) -> str:
    details = f"{CHANGE_PARTICIPLES[label['change']]} {label['successes']}/{label['images']}"
    if label["median"] is not None:
        details += f", median {format_norm_value(norm, label['median'])}"
    return f"{label['label']} ({details})"


def _describe_weakest_labels(case: WorstCase) -> str:
    labels = select_comparable_labels(case)
    # A label that ties with the strongest is not weak.
    weak = [label for label in labels if get_robustness_key(label) < get_robustness_key(labels[-1])]
    named = weak[:MAX_NAMED_LABELS]
    omitted_keys = [get_robustness_key(label) for label in weak[MAX_NAMED_LABELS:]]
    tie_count = omitted_keys.count(get_robustness_key(named[-1]))
    suffix = f", and {tie_count} more as weak" if tie_count else ""
    return (
        f"The weakest labels when attacks {describe_goal(case)} {_describe_budget(case)}: "
        f"{format_list(_describe_label(label, case['norm']) for label in named)}{suffix}."
    )


def _create_verdict(cases: list[WorstCase]) -> Verdict:
    groups = group_by_fields(cases, "title")
    headline = _select_headline_case([_select_headline_case(group) for group in groups])
    budget = format_budget(headline)
    primary_cases = [
        _select_headline_case([case for case in group if format_budget(case) == budget] or group)
        for group in groups
    ]
    by_relevance = sorted(
        cases,
        key=lambda case: (
            case["title"] != headline["title"],
            case["median"] is None,
            case["norm"] != headline["norm"],
            case is not headline,
        ),
    )
    sentences = [_describe_success_rate(headline)]
    if median_case := next((case for case in by_relevance if case["median"] is not None), None):
        sentences.append(_describe_median_norm(median_case))
    if headline["eps"] is None and headline["median"] is not None:
        sentences.reverse()  # With no budget, the median is more informative than the rate.
    label_case = next(filter(select_comparable_labels, by_relevance), None)
    sentences.append(
        _describe_weakest_labels(label_case) if label_case else "No label stands out as weaker."
    )
    warning = ""
    if masked_titles := dict.fromkeys(case["title"] for case in cases if case["masked"]):
        warning = (
            f"Some attacks ({format_list(masked_titles)}) failed in a way that looks like masked "
            "gradients and not like robustness. The model may be weaker than these figures say."
        )
    return Verdict(format_subject(headline), headline, sentences, warning, primary_cases, cases)


def create_verdicts(summary: Summary) -> list[Verdict]:
    """Return one verdict for each model and population of images in `summary`."""
    groups = group_by_fields(summary["worst_case"], *POPULATION_FIELDS)
    return [_create_verdict(cases) for cases in groups]
