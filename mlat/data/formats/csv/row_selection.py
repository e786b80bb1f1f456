"""Select the rows of a table that describe an image, and check their width, name and split."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice

from mlat.data.dataset import NoLabelsError
from mlat.data.formats.csv.columns import Column, ColumnRoles
from mlat.data.formats.csv.table import Record, Table
from mlat.data.formats.filesystem import is_image
from mlat.data.formats.image_resolver import normalize_path
from mlat.data.formats.rows import ImageRows
from mlat.data.splits import infer_split_from_path
from mlat.errors import MlatError


def _create_comment_predicate(images: Column) -> Callable[[list[str]], bool]:
    """Create a predicate that distinguishes comments, footers and totals from unlabeled images."""
    has_suffixes = 2 * sum(map(is_image, images.cells)) > len(images.cells)
    has_spaces = 2 * sum(" " in cell for cell in images.cells) > len(images.cells)

    def is_comment(cells: list[str]) -> bool:
        first = cells[0].strip()
        if first.startswith("# ") or first.lower().rstrip(":") in ("total", "totals", "sum"):
            return not is_image(first)
        if is_image(first) or any(map(str.strip, islice(cells, 1, None))):
            return False
        is_text = first.startswith(("#", "```")) or (" " in first and not has_spaces)
        return is_text or has_suffixes or images.index > 0

    return is_comment


def iterate_image_rows(
    table: Table, roles: ColumnRoles, rows: ImageRows, comments: list[str]
) -> Iterator[list[str]]:
    """Yield the cells of every image row, and add it to `rows`. Other lines go to `comments`."""
    width = len(table.header)
    image_index = roles.image.index
    # Some writers omit trailing empty cells, but a missing 0 indicates a truncated row.
    has_explicit_zeros = any("0" in column.cells for column in roles.flags)
    min_width = roles.flags[-1].index + 1 if has_explicit_zeros else 0
    is_comment = _create_comment_predicate(roles.image)
    split = table.split or infer_split_from_path(table.path)
    parse_split = cache(roles.split.parse_split) if roles.split else None

    def create_row_error(line: int, text: str) -> MlatError:
        return MlatError(f"{table.path}, line {line}: {text}")

    for line, cells in table.iterate_records():
        if table.may_have_comments and not is_image(cells[0]) and is_comment(cells):
            comments.append(repr(cells[0].strip()[:40]))
            continue
        if len(cells) != width:
            if len(cells) < min_width or "".join(cells[width:]).strip():
                fix = "Quote a cell that holds the delimiter." if len(cells) > width else "Fix it."
                raise create_row_error(
                    line, f"{len(cells)} cells, where the header has {width}. {fix}"
                )
            cells += [""] * (width - len(cells))
        if not (name := normalize_path(cells[image_index])):
            raise create_row_error(
                line, f"{roles.image.heading!r} is blank. Name an image or remove the row."
            )
        if roles.split and parse_split and not (split := parse_split(cells[roles.split.index])):
            raise create_row_error(
                line,
                f"{roles.split.heading!r} is {cells[roles.split.index]!r}, not train, val or "
                'test. Fix it, or pass `split_by="seed"`.',
            )
        rows.add_row(line, name, split)
        yield cells
    if not rows.names:
        raise NoLabelsError(f"No row of {table.path} names an image.")


def skip_unlabeled_rows(table: Table, column: Column, skipped: list[str]) -> Table:
    """Remove the rows whose cell in `column` is blank, and add their numbers to `skipped`."""

    def read_records(start: int) -> Iterator[Record]:
        for line, cells in table.read_records(start):
            if cells[column.index]:
                yield line, cells
            else:
                skipped.append(str(line))

    return replace(table, read_records=read_records)
