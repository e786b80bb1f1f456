"""Convert transfers to tables of text."""

from collections.abc import Iterator, Sequence

from mlat.errors import format_list
from mlat.report.analysis.grouping import group_by_fields, split_into_chunks
from mlat.report.schema import Transfer
from mlat.report.views.formatting import (
    DISTORTION_HEADINGS,
    RateCell,
    format_distortion_cells,
)
from mlat.report.views.table import Table

MAX_VICTIMS_PER_TABLE = 2


def _format_transfer_cell(transfers: list[Transfer], *, wide: bool) -> str:
    if not transfers:
        return "-"
    if wide:
        cells = [RateCell(transfer) for transfer in transfers]
        return cells[0] if len(cells) == 1 else "; ".join(cells)
    return "\n".join(
        f"{RateCell(transfer)}\n{transfer['clean']['successes']} clean, "
        f"else {RateCell(transfer['without_clean'])}"
        for transfer in transfers
    )


def _create_transfer_matrix(
    transfers: Sequence[Transfer], victims: Sequence[str], *, wide: bool
) -> Table:
    transfers = [transfer for transfer in transfers if transfer["victim"] in victims]
    rows = [
        [group[0]["model"], group[0]["name"]]
        + [
            _format_transfer_cell([item for item in group if item["victim"] == victim], wide=wide)
            for victim in victims
        ]
        for group in group_by_fields(transfers, "model", "name")
    ]
    notes = ["Of the surrogate's successes, those that meet the goal on the victim."]
    if not wide:
        notes[0] += " Under it: how many clean images already did, and the rate without those."
    for transfer in transfers:
        if transfer["missing_labels"]:
            notes.append(f"{transfer['victim']} lacks {format_list(transfer['missing_labels'])}.")
        if transfer["left_out"]:
            notes.append(
                f"{transfer['left_out']} successes of {transfer['name']} attack those: left out."
            )
    return Table(
        f"Transfer, {transfers[0]['title']}, on {transfers[0]['data']}",
        ["surrogate", "method", *(f"to {victim}" for victim in victims)],
        rows,
        list(dict.fromkeys(notes)),
        text_column_count=2,
    )


def create_transfer_matrices(transfers: Sequence[Transfer], *, wide: bool) -> Iterator[Table]:
    """Yield transfer rates, with a row per surrogate and method and a column per victim."""
    for group in group_by_fields(transfers, "title", "data", "split"):
        victims = sorted({transfer["victim"] for transfer in group})
        for columns in split_into_chunks(victims, len(victims) if wide else MAX_VICTIMS_PER_TABLE):
            yield _create_transfer_matrix(group, columns, wide=wide)


def create_transfer_detail_tables(transfers: Sequence[Transfer]) -> Iterator[Table]:
    """Yield the clean rates and the distortions of `transfers`."""
    headings = ["surrogate", "method", "victim", "transfer", "clean", "without those"]
    note = (
        "clean: the unperturbed image already meets the goal on the victim. Distortions are means "
        "over the perturbations that transfer."
    )
    for group in group_by_fields(transfers, "title", "data", "split"):
        rows = [
            [
                transfer["model"],
                transfer["name"],
                transfer["victim"],
                RateCell(transfer),
                RateCell(transfer["clean"]),
                RateCell(transfer["without_clean"]),
                *format_distortion_cells(transfer),
            ]
            for transfer in group
        ]
        title = f"Transfer and its distortions, {group[0]['title']}, on {group[0]['data']}"
        yield Table(title, [*headings, *DISTORTION_HEADINGS], rows, [note], text_column_count=3)
