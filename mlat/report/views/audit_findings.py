"""An audit's verdict and limitations, as sentences."""

from collections.abc import Iterator

from mlat.errors import format_list
from mlat.report.analysis.audit_scores import (
    MIN_IMAGE_COUNT,
    MIN_POSITIVE_COUNT,
    get_label_robustness,
)
from mlat.report.schema import AuditLabel, AuditSummary, MedianBudget, RobustScores
from mlat.report.views.formatting import (
    MAX_NAMED_LABELS,
    NORM_LABELS,
    format_audit_budget,
    format_count,
    format_norm_value,
    format_number,
    format_percent,
    format_score,
    get_display_scale,
)

DOUBT_HEADING = "Doubtful audit: the model may be weaker than these figures."


def get_headline_scores(audit: AuditSummary) -> RobustScores:
    """Return the scores at the largest budget, which hide no weakness and compare across models."""
    return audit["robust"][-1]


def format_median_budget(
    record: MedianBudget, audit: AuditSummary, *, with_interval: bool = False
) -> str:
    """Return the median budget of `record`, or `>8/255` if it exceeds the audit's budgets."""
    if not record["detected"]:
        return "undetected"
    norm, max_eps = audit["norm"], audit["robust"][-1]["eps"]
    median = record["median_budget"]
    if median is None:
        return f">{format_audit_budget(norm, max_eps)}"
    text = format_norm_value(norm, median)
    if not with_interval:
        return text
    scale = get_display_scale(norm)
    lower, upper = (
        f">{format_number(max(median, max_eps) * scale)}"
        if bound is None
        else format_number(bound * scale)
        for bound in record["median_budget_interval"]
    )
    return f"{text} [{lower}, {upper}]"


def describe_setup(audit: AuditSummary) -> dict[str, str]:
    """Return the conditions of `audit`, keyed by a heading."""
    lowest, highest = (f"{threshold:.3g}" for threshold in audit["threshold_range"])
    unreadable_count = audit["sample"]["unreadable"]
    labels = audit["labels"]
    scored_count = sum(label["clean"]["ap"] is not None for label in labels)
    setup = {
        "Preprocessing": audit["preprocessing"],
        "Thresholds": lowest if lowest == highest else f"per label, from {lowest} to {highest}",
        "Images": f"{audit['sample']['examined']:,} examined, "
        + ("unknown" if unreadable_count is None else f"{unreadable_count:,}")
        + " unreadable",
        "Labels": f"{len(labels):,}"
        + (f", of which mAP averages {scored_count:,}" if scored_count < len(labels) else ""),
        "Attack": "; ".join(
            [f"{audit['gradients']:,.0f} gradients per image"]
            + [note.rstrip(".") for note in audit["notes"]]
        ),
    }
    return {heading: text.rstrip(".") for heading, text in setup.items()}


def describe_limitations(audit: AuditSummary) -> Iterator[str]:
    """Yield the caveats of the scores, apart from `audit["doubts"]`."""
    if not audit["has_enough_data"]:
        yield (
            f"Too little data: {format_count(audit['images'], 'image')}. With fewer than "
            f"{MIN_IMAGE_COUNT}, the figures are only indicative."
        )
    if not audit["is_labelled"]:
        yield (
            "The images are unlabelled, so the model's clean predictions serve as the ground "
            "truth. The figures measure stability, not accuracy."
        )
    yield from (warning for warning in audit["warnings"] if warning not in audit["doubts"])


def select_weakest_labels(audit: AuditSummary) -> list[AuditLabel]:
    """Return the weakest labels with `has_enough_data`, except ties with the most robust."""
    labels = [label for label in audit["labels"] if label["has_enough_data"]]
    return [
        label
        for label in labels[:MAX_NAMED_LABELS]
        if get_label_robustness(label) < get_label_robustness(labels[-1])
    ]


def _describe_label(label: AuditLabel, audit: AuditSummary) -> str:
    if not label["detected"]:
        return f"{label['label']} (not detected even in clean images)"
    recall = label["robust"][-1]["recall"]
    details = f"recall {format_percent(label['clean']['recall'])} to {format_percent(recall)}"
    return f"{label['label']} ({details}, median budget {format_median_budget(label, audit)})"


def describe_findings(audit: AuditSummary) -> Iterator[str]:
    """Yield the sentences of the verdict, the most important first."""
    clean, robust = audit["clean"], get_headline_scores(audit)
    norm = audit["norm"]
    changes = [
        f"lowers {name} from {format_value(before)} to {format_value(after)}"
        if after < before
        else f"leaves {name} at {format_value(before)}"
        for name, before, after, format_value in (
            ("mAP", clean["map"], robust["map"], format_score),
            ("recall", clean["recall"], robust["recall"], format_percent),
        )
        if before is not None and after is not None
    ]
    if not changes:
        yield "Too little data: no image has a positive label, so mAP and recall are undefined."
        return
    yield (
        f"An attack within an {NORM_LABELS[norm]} budget of "
        f"{format_audit_budget(norm, robust['eps'])} {' and '.join(changes)}."
    )
    detections = format_count(audit["detected"], "correct detection")
    if audit["median_budget"] is not None:
        median = format_median_budget(audit, audit)
        yield f"A budget of {median} is enough to remove half of the model's {detections}."
    elif audit["detected"]:
        max_eps = format_audit_budget(norm, robust["eps"])
        yield f"More than half of the model's {detections} remain at a budget of {max_eps}."
    if weakest := select_weakest_labels(audit):
        yield f"Weakest: {format_list(_describe_label(label, audit) for label in weakest)}."
    elif sum(label["has_enough_data"] for label in audit["labels"]) > 1:
        yield "No label is weaker than the others."
    elif len(audit["labels"]) > 1:
        yield f"Too little data to rank labels: each needs {MIN_POSITIVE_COUNT} positive images."
