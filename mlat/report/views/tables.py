"""Convert a summary to tables of text. They fit 80 columns, unless `wide` adds detail."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from mlat.errors import format_list
from mlat.report.analysis.curves import MIN_LABEL_IMAGE_COUNT, evaluate_curve
from mlat.report.analysis.grouping import POPULATION_FIELDS, group_by_fields
from mlat.report.analysis.rates import create_rate
from mlat.report.schema import (
    SAMPLE_FIELDS,
    Comparison,
    Curve,
    MethodResult,
    Ranking,
    Rate,
    Summary,
    Sweep,
    WorstCase,
    list_results,
)
from mlat.report.views.audit_comparison import create_audit_comparison_tables
from mlat.report.views.audit_tables import create_audit_tables
from mlat.report.views.findings import ALL_LABEL_TYPES
from mlat.report.views.formatting import (
    CHANGE_VERBS,
    DISTORTION_HEADINGS,
    NORM_LABELS,
    RateCell,
    format_budget,
    format_comparison_title,
    format_distortion_cells,
    format_interval,
    format_norm_value,
    format_percent,
    format_population,
    format_subject,
    format_task,
    get_display_scale,
)
from mlat.report.views.queries import create_query_tables
from mlat.report.views.table import Table
from mlat.report.views.transfer_tables import (
    create_transfer_detail_tables,
    create_transfer_matrices,
)
from mlat.report.views.verification_tables import create_verification_tables

MAX_BUDGETS_PER_TABLE = 7
MAX_LABELS_PER_TABLE = 5
MAX_LISTED_METHODS = 99

RATE_HEADINGS = ("success", "95% CI")
DISTORTION_NOTE = (
    "flipped: the fraction of attacked labels that changed. Distortions are means over the "
    "successes, for pixels in 0-1; RMSD is in 0-255."
)
# The note for a nonzero count in each of these fields of a run.
COUNT_NOTES: dict[Literal["unreachable", "masked", "stalled"], str] = {
    "unreachable": "Proved out of reach of any image, and counted in the rate",
    "masked": "Warning: likely masked gradients or constant scores, not robustness",
    "stalled": "A zero or non-finite gradient, which is no sign of robustness",
}


def _format_rate_cells(rate: Rate) -> list[str]:
    return [RateCell(rate), format_interval(rate)]


def _format_method_list(items: Iterable[str]) -> str:
    return format_list(items, MAX_LISTED_METHODS)


def _create_comparison_row(
    result: MethodResult, cost: Literal["gradients", "queries"], *, wide: bool
) -> list[str]:
    flipped = create_rate(result["labels_changed"], result["labels_attacked"])
    row = [
        result["name"],
        *_format_rate_cells(result),
        RateCell(flipped) if wide else format_percent(flipped["rate"]),
        *format_distortion_cells(result),
    ]
    return [*row, f"{result[cost]:.1f}"] if wide else row


def _create_comparison_notes(comparison: Comparison) -> Iterator[str]:
    results = comparison["methods"]
    shared_count = comparison["shared_images"]
    if larger_runs := [row for row in results if row["own"]["images"] > shared_count]:
        rates = _format_method_list(f"{row['name']} {RateCell(row['own'])}" for row in larger_runs)
        yield f"Compared on the {shared_count} images that all share. On all their own: {rates}."
    for name, note in COUNT_NOTES.items():
        if counts := [f"{row['name']} on {row[name]}" for row in results if row[name]]:
            yield f"{note}: {_format_method_list(counts)} image(s)."
    for note in dict.fromkeys(note for row in results for note in row["adaptations"]):
        names = _format_method_list(row["name"] for row in results if note in row["adaptations"])
        yield f"{note}: {names}."
    if held := [row for row in results if row["hold_rate"] is not None]:
        hold_rates = _format_method_list(
            f"{row['name']} {format_percent(row['hold_rate'])}" for row in held
        )
        yield f"The model is stochastic. Successes held on fresh draws: {hold_rates}."
    if any(row["unreachable"] for row in results):
        failures = _format_method_list(f"{row['name']} on {row['failures']}" for row in results)
        yield f"Failures apart from the unreachable: {failures}."
    if not comparison["ranked"]:
        yield "The largest runs on all their images; the ranking uses the table above."


def create_comparison_table(comparison: Comparison, *, wide: bool) -> Table:
    """Return the success rate and distortions of each method in `comparison`."""
    headings = ["method", *RATE_HEADINGS, "flipped", *DISTORTION_HEADINGS]
    cost: Literal["gradients", "queries"] = (
        "queries" if comparison["query_attacks"] else "gradients"
    )
    return Table(
        f"{format_comparison_title(comparison)}: {format_subject(comparison)}",
        [*headings, cost] if wide else headings,
        [_create_comparison_row(result, cost, wide=wide) for result in comparison["methods"]],
        list(_create_comparison_notes(comparison)),
    )


def create_ranking_table(ranking: Ranking) -> Table:
    """Return the mean ranks of each method in `ranking`."""
    rows = [
        [name, *(f"{score:.2f}" for score in scores.values())]
        for name, scores in ranking["scores"].items()
    ]
    image_count = f"{ranking['fewest_images']}{'+' if ranking['comparisons'] > 1 else ''}"
    task = format_comparison_title(ranking)
    note = f"Not run everywhere, so left out: {_format_method_list(ranking['left_out'])}."
    return Table(
        f"Ranking scores, {task}, {image_count} images; lower is better",
        ["method", "success", *(["queries"] if ranking["query_attacks"] else DISTORTION_HEADINGS)],
        rows,
        [note] if ranking["left_out"] else [],
    )


def _choose_table_budgets(curve: Curve) -> list[float]:
    """Return powers of two, in display units, that span the norms and don't exceed `eps`."""
    scale = get_display_scale(curve["norm"])
    eps = curve["eps"]
    norms = [budget * scale for budget in curve["budgets"] if budget > 0]
    if not norms:
        return [eps or 0.0]
    min_power, max_power = (math.ceil(math.log2(norm)) for norm in (norms[0], norms[-1]))
    step = math.ceil((max_power - min_power + 1) / MAX_BUDGETS_PER_TABLE)
    budgets = [2.0**power / scale for power in reversed(range(max_power, min_power - 1, -step))]
    return list(dict.fromkeys(budget if eps is None else min(budget, eps) for budget in budgets))


def create_curve_table(curve: Curve) -> Table:
    """Return the success rate of `curve` at a few budgets."""
    norm = curve["norm"]
    rows = [
        [format_norm_value(norm, budget), *_format_rate_cells(evaluate_curve(curve, budget))]
        for budget in _choose_table_budgets(curve)
    ]
    reason = ", since under half succeed" if curve["median"] is None else ""
    return Table(
        f"Success by budget, {curve['title']}, {curve['name']}: {format_subject(curve)}",
        [f"{NORM_LABELS[norm]} within", *RATE_HEADINGS],
        rows,
        [f"Median budget: {format_norm_value(norm, curve['median'])}{reason}."],
    )


def create_label_table(record: Curve | WorstCase, max_row_count: int | None = None) -> Table:
    """Return the success rates of the `max_row_count` weakest labels, or of all labels."""
    labels = record["labels"][:max_row_count]
    headings = ["label", "change", *RATE_HEADINGS]
    rows = [
        [label["label"], CHANGE_VERBS[label["change"]], *_format_rate_cells(label)]
        for label in labels
    ]
    if any(label["median"] is not None for label in labels):
        headings.append(f"median {NORM_LABELS[record['norm']]}")
        for row, label in zip(rows, labels, strict=True):
            row.append(format_norm_value(record["norm"], label["median"]))
    notes = []
    if len(labels) < len(record["labels"]):
        notes.append(f"{len(labels)} of {len(record['labels'])}; the other formats list them all.")
    if len({label["images"] < MIN_LABEL_IMAGE_COUNT for label in labels}) > 1:
        notes.append(f"Labels attacked in under {MIN_LABEL_IMAGE_COUNT} images come last.")
    attack = record.get("name", f"worst case at {format_budget(record)}")
    title = f"Weakest labels, {record['title']}, {attack}: {format_subject(record)}"
    return Table(title, headings, rows, notes, text_column_count=2)


def create_worst_case_table(cases: Sequence[WorstCase]) -> Table:
    """Return one row per worst case. `cases` have the same model and population of images."""
    rows = [
        [
            case["title"],
            format_budget(case),
            _format_method_list(case["methods"]),
            *_format_rate_cells(case),
            format_norm_value(case["norm"], case["median"]),
            str(case["unreachable"] or "-"),
        ]
        for case in cases
    ]
    headings = ["type", "budget", "methods", *RATE_HEADINGS, "median", "unreachable"]
    note = (
        f"Of {format_population(cases[0])}. An image counts once any attack in that norm meets its "
        "goal within the budget. Unreachable goals stay in the count."
    )
    title = f"Worst case: {format_subject(cases[0])}"
    return Table(title, headings, rows, [note], text_column_count=3)


def _create_sweep_table(sweep: Sweep) -> Table:
    parameter = sweep["against"]
    rows = [
        [
            format_budget({"norm": sweep["norm"], "eps": point["eps"]})
            if parameter == "eps"
            else str(point["nodes"]),
            *_format_rate_cells(point["rates"]["success"]),
        ]
        for point in sweep["points"]
    ]
    attack = sweep["name"] if parameter == "eps" else f"{sweep['name']} at {format_budget(sweep)}"
    title = f"Success by {parameter}, {format_task(sweep)}, {attack}: {format_subject(sweep)}"
    return Table(title, [parameter, *RATE_HEADINGS], rows)


def create_sweep_tables(sweeps: Sequence[Sweep]) -> list[Table]:
    """Return one table per sweep of runs. The verification tables show the other sweeps."""
    return [_create_sweep_table(sweep) for sweep in sweeps if sweep["kind"] == "run"]


def create_sample_tables(summary: Summary) -> Iterator[Table]:
    """Yield the examined, eligible and unreadable image counts of each model and data set."""
    for group in group_by_fields(list_results(summary), *POPULATION_FIELDS):
        rows = dict.fromkeys(
            (record["title"], *(record["sample"][name] for name in SAMPLE_FIELDS))
            for record in group
        )
        yield Table(
            f"Sample: {format_subject(group[0])}",
            ["type", *SAMPLE_FIELDS],
            [["unknown" if cell is None else str(cell) for cell in row] for row in rows],
            [f"Eligible: {format_population(group[0])}, where the type's goal can be set."],
        )


def create_tables(summary: Summary, *, wide: bool = False) -> Iterator[Table]:
    """Yield the tables of the table, Markdown and LaTeX formats, in order."""
    for audit in summary["audits"]:
        yield from create_audit_tables(audit, wide=wide)
    for audit_comparison in summary["audit_comparisons"]:
        yield from create_audit_comparison_tables(audit_comparison)
    yield from create_sample_tables(summary)
    if wide:
        groups = group_by_fields(summary["worst_case"], *POPULATION_FIELDS)
        yield from map(create_worst_case_table, groups)
    for comparison in summary["comparisons"]:
        table = create_comparison_table(comparison, wide=wide)
        if comparison is summary["comparisons"][-1]:
            table.notes.append(DISTORTION_NOTE)
        yield table
    yield from map(create_ranking_table, summary["ranking"])
    for curve in summary["curves"]:
        yield create_curve_table(curve)
        if curve["type"] not in ALL_LABEL_TYPES:
            yield create_label_table(curve, None if wide else MAX_LABELS_PER_TABLE)
    yield from create_query_tables(summary)
    yield from create_sweep_tables(summary["sweeps"])
    yield from create_transfer_matrices(summary["transfer"], wide=wide)
    if wide:
        yield from create_transfer_detail_tables(summary["transfer"])
    yield from create_verification_tables(summary["verification"], wide=wide)
