"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mlat.data.concatenation import check_same_annotations, merge_datasets
from mlat.data.dataset import MultiLabelDataset, NoLabelsError
from mlat.data.formats.common import format_count_note
from mlat.data.formats.csv.cells import format_cell
from mlat.data.formats.csv.reader import convert_table
from mlat.data.formats.csv.table import Record, create_table, has_image_heading
from mlat.data.formats.filesystem import find_files, is_image
from mlat.data.source import DataSource
from mlat.data.splits import find_split_in_name
from mlat.errors import MlatError, format_list, get_choice, get_first_line

Sheet = list[Record]


def find_annotations(path: Path) -> list[Path]:
    """Return the workbooks at `path`."""
    return find_files(path, ".xlsx", ".xlsm", ".xls", ".ods")


def _read_sheets(path: Path, sheet_name: str | None) -> dict[str, Sheet]:
    """Return the non-empty rows of the sheet `sheet_name`, or else of every visible sheet."""
    import python_calamine as calamine

    def iterate_records(name: str) -> Iterator[Record]:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        first_line = sheet.start[0] + 1 if sheet.start else 1
        # By default an error such as #N/A is read as a blank, which would mean absent.
        rows: Sequence[Sequence[object]] = sheet.to_python(preserve_errors=True)
        for line, values in enumerate(rows, first_line):
            cells = [
                value.value if isinstance(value, calamine.CellError) else format_cell(value)
                for value in values
            ]
            if any(map(str.strip, cells)):
                yield line, cells

    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            is_visible = {
                sheet.name: sheet.visible == calamine.SheetVisibleEnum.Visible
                for sheet in workbook.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
            if sheet_name is not None:
                get_choice("sheet", sheet_name, is_visible)
            names = (
                [sheet_name] if sheet_name else [name for name in is_visible if is_visible[name]]
            )
            return {name: list(iterate_records(name)) for name in names}
    except calamine.CalamineError as error:
        raise MlatError(
            f"{path} is not a readable workbook: {get_first_line(error)}. Save it again as .xlsx, "
            "without a password."
        ) from None


def _select_label_sheets(sheets: dict[str, Sheet]) -> list[str]:
    """Return the sheets with an image name or an image heading, or else all non-empty sheets."""
    names = [name for name, records in sheets.items() if records]
    return [
        name
        for name in names
        if any(
            sum(map(bool, cells)) > 1
            and (any(is_image(cell.strip()) for cell in cells) or has_image_heading(cells))
            for _, cells in sheets[name][:100]
        )
    ] or names


def _iterate_records(records: Sheet, start: int) -> Iterator[Record]:
    return ((line, list(cells)) for line, cells in records if line > start)


def read_dataset(path: Path, source: DataSource) -> MultiLabelDataset:
    """Read the sheet `source.sheet`, the only sheet with labels, or one sheet per split."""
    sheets = _read_sheets(path, source.sheet)
    names = _select_label_sheets(sheets)
    if not names:
        raise NoLabelsError(f"{path} is empty.")
    splits = [find_split_in_name(name) for name in names]
    if len(names) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise MlatError(
            f"In {path}, the labels could be in the sheets {format_list(map(repr, names))}. "
            "Select one with `sheet`."
        )
    parts = []
    for name, split in zip(names, splits, strict=True):
        table = create_table(path, partial(_iterate_records, sheets[name]), len(sheets[name]))
        parts.append(convert_table(replace(table, split=split), source))
        check_same_annotations(f"The sheet {name!r} of {path}", parts[-1], parts[0])
    data = merge_datasets(parts)
    notes = format_count_note(
        [repr(name) for name, records in sheets.items() if records and name not in names],
        f"other sheet(s) of {path.name} are not read",
    )
    return replace(data, notes=(*data.notes, *notes))
