"""Convert audits to tables of text. They fit 80 columns, unless `wide` adds detail."""

from collections.abc import Iterator, Sequence

from mlat.report.analysis.audit_scores import MIN_POSITIVE_COUNT
from mlat.report.schema import AuditLabel, AuditSummary, Scores
from mlat.report.views.audit_findings import (
    DOUBT_HEADING,
    describe_limitations,
    describe_setup,
    format_median_budget,
)
from mlat.report.views.formatting import (
    NORM_LABELS,
    ScoreCell,
    format_audit_budget,
    format_count,
    format_subject,
    get_score,
)
from mlat.report.views.table import Table

MAX_TERMINAL_LABELS = 5
MAX_WIDE_LABELS = 200
MAX_TERMINAL_BUDGETS = 4

METRIC_HEADINGS = {
    "map": "mAP",
    "joint_map": "joint mAP",
    "recall": "recall",
    "false_positive_rate": "FPR",
    "f1": "F1",
    "exact_match": "exact match",
}
LABEL_METRIC_HEADINGS = {"recall": "Recall", "ap": "AP", "false_positive_rate": "FPR", "f1": "F1"}
SCORE_NOTE = (
    "Each label of each image is attacked separately; joint mAP allows only one perturbation per "
    "image. FPR: false-positive rate, a lower bound under attack."
)


def _create_cell(scores: Scores, metric: str, *, with_interval: bool) -> ScoreCell:
    return ScoreCell(*get_score(scores, metric), with_interval=with_interval)


def _list_budgets(audit: AuditSummary) -> list[str]:
    return [format_audit_budget(audit["norm"], scores["eps"]) for scores in audit["robust"]]


def create_score_table(audit: AuditSummary, *, wide: bool) -> Table:
    """Return the overall scores, with a row for the clean images and one per budget."""
    rows = [
        [name]
        + [
            _create_cell(scores, metric, with_interval=wide or metric == "map")
            for metric in METRIC_HEADINGS
        ]
        for name, scores in zip(
            ["clean", *_list_budgets(audit)], [audit["clean"], *audit["robust"]], strict=True
        )
    ]
    return Table(
        f"Audit: {format_subject(audit)}, {format_count(audit['images'], 'image')}",
        [NORM_LABELS[audit["norm"]], *METRIC_HEADINGS.values()],
        rows,
        [f"{SCORE_NOTE} In brackets: the 95% interval."],
    )


def _create_label_table(
    audit: AuditSummary, labels: Sequence[AuditLabel], metric: str, *, wide: bool
) -> Table:
    """Return `metric` for each of `labels`, clean and at each budget."""
    budgets = _list_budgets(audit)
    shown = slice(0 if wide else -MAX_TERMINAL_BUDGETS, None)
    has_median = metric == "recall"
    rows = [
        [label["label"] + ("" if label["has_enough_data"] else " *"), f"{label['positives']:,}"]
        + [
            _create_cell(scores, metric, with_interval=wide)
            for scores in [label["clean"], *label["robust"][shown]]
        ]
        + [format_median_budget(label, audit, with_interval=wide)] * has_median
        for label in labels
    ]
    notes = ["Median budget: the smallest that removes half of a label's detections."] * has_median
    if not all(label["has_enough_data"] for label in labels):
        notes.append(f"* Too little data to rank: under {MIN_POSITIVE_COUNT} positive images.")
    if len(labels) < len(audit["labels"]):
        notes.append(f"{len(labels)} of {len(audit['labels']):,} labels; JSON and CSV have all.")
    return Table(
        f"{LABEL_METRIC_HEADINGS[metric]} by label, weakest first",
        ["label", "positives", "clean", *budgets[shown], *["median budget"] * has_median],
        rows,
        notes,
    )


def create_label_tables(audit: AuditSummary, *, wide: bool) -> Iterator[Table]:
    """Yield the recall of the weakest labels and, if `wide`, their other scores."""
    for metric in LABEL_METRIC_HEADINGS if wide else ["recall"]:
        labels = [item for item in audit["labels"] if item["clean"]["intervals"][metric]]
        if labels := labels[: MAX_WIDE_LABELS if wide else MAX_TERMINAL_LABELS]:
            yield _create_label_table(audit, labels, metric, wide=wide)


def create_audit_tables(audit: AuditSummary, *, wide: bool = False) -> Iterator[Table]:
    """Yield the overall scores with their warnings, and the weakest labels.

    These are the tables that `mlat audit` shows. `wide` adds intervals, labels and metrics.
    """
    table = create_score_table(audit, wide=wide)
    table.notes.append(" ".join(f"{name}: {text}." for name, text in describe_setup(audit).items()))
    if audit["doubts"]:
        table.warnings.append(" ".join([DOUBT_HEADING, *audit["doubts"]]))
    table.warnings.extend(describe_limitations(audit))
    yield table
    yield from create_label_tables(audit, wide=wide)
