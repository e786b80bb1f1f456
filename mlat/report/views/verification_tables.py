"""Convert verifications to tables of text."""

from collections.abc import Iterator, Sequence

from mlat.errors import format_list
from mlat.report.analysis.grouping import group_by_fields
from mlat.report.analysis.variants import rename_runs_without_budget
from mlat.report.schema import Verification
from mlat.report.views.formatting import (
    RateCell,
    format_count,
    format_distortion,
    format_percent,
)
from mlat.report.views.table import Table

DETECTION_HEADINGS = {
    "dr_l": "DR_L",
    "false_alarms_l": "FA_L",
    "dr_g": "DR_G",
    "false_alarms_g": "FA_G",
    "sr_n": "SR_N",
    "sr_l": "SR_L",
    "sr_g": "SR_G",
    "auroc": "AUROC",
    "dr_at_5": "DR@5",
}


DETECTION_NOTE = (
    "DR: detected among the flipped. SR: flipped (N) and past the local (L) or global "
    "(G) check. AUROC and DR@5, at 5% false alarms, are of the graded score."
)


def _format_detection_cell(record: Verification, metric: str, *, wide: bool) -> str:
    if wide and metric in record["counts"]:
        return RateCell(record["counts"][metric])
    if wide and metric == "false_alarms_l":  # This is a mean over pairs, so it has no count.
        return f"{format_percent(record['false_alarms_l'])} of {record['clean_images']}"
    value = record.get(metric)
    return "n/a" if value is None else f"{value:.2f}"


def create_verification_tables(
    verifications: Sequence[Verification], *, wide: bool = False
) -> Iterator[Table]:
    """Yield detection rates, with one table per model, data set, type and method."""
    renamed = rename_runs_without_budget(verifications, "split", "seed", "graph")
    groups = group_by_fields(renamed, "model", "data", "type", "label", "name")
    headings = ["goal", "K", "eps", *([] if wide else ["flipped"]), *DETECTION_HEADINGS.values()]
    for group in groups:
        rows = [
            [record["goal"], str(record["nodes"] or "-"), format_distortion(record["eps"])]
            + ([] if wide else [f"{record['flipped']}/{record['images']}"])
            + [_format_detection_cell(record, metric, wide=wide) for metric in DETECTION_HEADINGS]
            for record in group
        ]
        first = group[0]
        clean_counts = format_list(sorted({record["clean_images"] for record in group}))
        notes = [
            f"FA: false alarms on {clean_counts} clean images, unfiltered. "
            f"{format_count(first['rules'], 'rule')} checked."
        ]
        if wide or group is groups[-1]:
            notes.append(DETECTION_NOTE)
        task = " ".join(filter(None, [first["type"], first["label"]]))
        title = f"Verification, {task}, {first['name']}: {first['model']} on {first['data']}"
        yield Table(title, headings, rows, notes)
