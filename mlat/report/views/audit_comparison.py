"""Convert a comparison of audits to sentences and tables."""

from collections.abc import Iterator

from mlat.errors import format_list
from mlat.report.analysis.audit_comparison import COMPARED_METRICS
from mlat.report.analysis.grouping import group_by
from mlat.report.schema import AuditComparison, ComparedModel, Difference
from mlat.report.views.audit_tables import METRIC_HEADINGS
from mlat.report.views.formatting import (
    NORM_LABELS,
    ScoreCell,
    format_audit_budget,
    format_count,
    get_score,
)
from mlat.report.views.table import Table


def _format_condition(eps: float | None, norm: str) -> str:
    return "clean" if eps is None else format_audit_budget(norm, eps)


def _classify_difference(difference: Difference) -> str:
    lower, upper = difference["interval"]
    return "higher" if lower > 0 else "lower" if upper < 0 else "not measurably different"


def format_comparison_subject(comparison: AuditComparison) -> str:
    """Return the images that `comparison` uses."""
    images = format_count(comparison["shared_images"], "image")
    return f"the same {images} of {comparison['data']} {comparison['split']}"


def _format_model(model: ComparedModel) -> str:
    return f"{model['model']} (doubtful audit)" if model["is_doubtful"] else model["model"]


def _describe_model(model: ComparedModel, comparison: AuditComparison) -> str:
    if not model["differences"]:
        return f"Too little data to compare {model['model']}."
    metric = model["differences"][0]["metric"]
    heading = METRIC_HEADINGS[metric]
    clean, *robust = (item for item in model["differences"] if item["metric"] == metric)
    clauses = [
        f"{_classify_difference(group[0])} at "
        + format_list(_format_condition(item["eps"], comparison["norm"]) for item in group)
        for group in group_by(robust, _classify_difference)
    ]
    return (
        f"Compared with {_format_model(comparison['models'][0])}, the robust {heading} of "
        f"{_format_model(model)} is {', and '.join(clauses)}. Its clean {heading} is "
        f"{_classify_difference(clean)}."
    )


def describe_comparison(comparison: AuditComparison) -> list[str]:
    """Return one sentence per model other than the reference, or that there is too little data."""
    if not comparison["has_enough_data"]:
        return ["Too little data to tell which model is more robust."]
    return [_describe_model(model, comparison) for model in comparison["models"][1:]]


def _create_rows(comparison: AuditComparison, metric: str) -> Iterator[list[str]]:
    models = comparison["models"]
    for index, eps in enumerate([None, *(scores["eps"] for scores in models[0]["robust"])]):
        for model in models:
            scores = [model["clean"], *model["robust"]][index]
            differences: list[str] = [
                ScoreCell(item["value"], item["interval"], is_signed=True)
                for item in model["differences"]
                if (item["metric"], item["eps"]) == (metric, eps)
            ]
            yield [
                _format_condition(eps, comparison["norm"]) if model is models[0] else "",
                model["model"],
                ScoreCell(*get_score(scores, metric)),
                *(differences or ["-"]),
            ]


def create_audit_comparison_tables(comparison: AuditComparison) -> Iterator[Table]:
    """Yield a table per compared metric, with each model's difference from the first."""
    models = comparison["models"]
    warnings = []
    if doubtful := [model["model"] for model in models if model["is_doubtful"]]:
        warnings.append(f"The audit of {format_list(doubtful)} is doubtful, and so is this table.")
    if not comparison["has_enough_data"]:
        warnings += describe_comparison(comparison)
    note = (
        f"On the {format_count(comparison['shared_labels'], 'label')} that the models share. "
        f"Differences are from {models[0]['model']}, with paired 95% intervals."
    )
    for metric in COMPARED_METRICS:
        heading = METRIC_HEADINGS[metric]
        yield Table(
            f"Comparison of {heading} on {format_comparison_subject(comparison)}",
            [NORM_LABELS[comparison["norm"]], "model", heading, "difference"],
            list(_create_rows(comparison, metric)),
            [note],
            text_column_count=2,
            warnings=warnings,
        )
