"""Print tables with rich. Every command imports this module, so it imports no heavy library."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import rich.table
from rich import box
from rich.console import Console, RenderableType
from rich.text import Text

from mlat.report.views.table import Table

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.
MIN_TEXT_COLUMN_WIDTH = 8
MAX_UNWRAPPED_HEADING_WIDTH = 16


class _PlainTextConsole(Console):
    """Replaces control characters, so that a name can't move the cursor or erase the screen."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(CONTROL_CHARACTER.sub(" ", text), **options)


def create_console(*, stderr: bool = True, color: bool = True) -> Console:
    """Return a console that prints text verbatim, including `[brackets]` and `:colons:`."""
    return _PlainTextConsole(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        force_terminal=None if color else False,
    )


def create_rich_table(headings: Sequence[str], text_column_count: int = 1) -> rich.table.Table:
    """Return an empty table. Columns after the first `text_column_count` are numeric."""
    columns = [
        rich.table.Column(
            heading, justify="left" if index < text_column_count else "right", overflow="fold"
        )
        for index, heading in enumerate(headings)
    ]
    return rich.table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0))


def print_rich_table(table: rich.table.Table, console: Console) -> None:
    """Wrap the text columns and long headings of `table`, or else exceed the console's width.

    By itself, rich would truncate numbers and omit columns.
    """
    options = console.options.update_width(sys.maxsize)

    def measure_width(cell: RenderableType) -> int:
        return console.measure(cell, options=options).maximum

    min_width = len(table.columns) - 1
    for column in table.columns:
        cell_width = max(map(measure_width, column.cells), default=0)
        heading_width = measure_width(column.header)
        if column.justify == "right":
            column.width = max(cell_width, min(heading_width, MAX_UNWRAPPED_HEADING_WIDTH))
        min_width += column.width or min(max(cell_width, heading_width), MIN_TEXT_COLUMN_WIDTH)
    if min_width > console.width:
        table.width = min_width
    console.print(table, crop=False)


def print_tables(tables: Iterable[Table], console: Console) -> None:
    """Print `tables` with their titles, warnings and notes, on a console from `create_console`."""
    for index, table in enumerate(tables):
        if index:
            console.print()
        console.print(table.title, style="bold")
        for warning in table.warnings:
            console.print(warning, style="yellow")
        rich_table = create_rich_table(table.headings, table.text_column_count)
        for row in table.rows:
            rich_table.add_row(*row)
        print_rich_table(rich_table, console)
        for note in table.notes:
            console.print(note, style="dim")
