"""A table of text cells in any file format, and the detection of its header."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from mlat.data.dataset import NoLabelsError
from mlat.data.formats.binary_values import parse_binary_value
from mlat.data.formats.common import check_size
from mlat.data.formats.filesystem import is_image
from mlat.labels import normalize_label

SAMPLE_ROWS = 500
MAX_TITLE_ROWS = 30

# Normalized headings of the image column, in order of priority.
IMAGE_HEADINGS = (
    *("filename", "filenames", "filepath", "imagepath", "imgpath", "path", "file", "fname"),
    *("image", "images", "imagename", "imagefile", "img", "imgname", "imageid", "imgid"),
    *("imageindex", "photo", "photoid", "picture", "id", "name"),
)

Record = tuple[int, list[str]]  # The 1-based line number and the cells of a non-empty row.
RecordReader = Callable[[int], Iterator[Record]]  # The argument is the number of lines to skip.


@dataclass(frozen=True)
class Table:
    """A table that starts after `start` lines. `titles` are the lines above the header.

    If the file has no header, `header` is generated: `column 1`, `column 2` and so on.

    The format may supply more: `split` overrides the split in the file name, `class_names` lists
    the labels of a column by heading, and `default_separator` replaces separator detection.
    """

    path: Path
    header: list[str]
    has_header: bool
    titles: list[str]
    read_records: RecordReader
    start: int
    max_row_count: int
    may_have_comments: bool = True
    split: str | None = None
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    default_separator: str | None = None
    notes: tuple[str, ...] = ()

    def iterate_records(self) -> Iterator[Record]:
        """Yield the data rows, skipping the repeated headers of concatenated files."""
        first_heading = self.header[0]
        for line, cells in self.read_records(self.start):
            if cells[0].strip("\ufeff ") != first_heading or _parse_headings(cells) != self.header:
                yield line, cells

    def sample_columns(self) -> list[list[str]]:
        """Return the non-blank cells of every column in the first SAMPLE_ROWS rows.

        For a column that is blank there, the sample is its first non-blank cell, if it has one.
        """
        samples: list[list[str]] = [[] for _ in self.header]
        indices = list(range(len(samples)))
        for count, (_, cells) in enumerate(self.iterate_records(), 1):
            for index in indices:
                if index < len(cells) and (cell := cells[index].strip()):
                    samples[index].append(cell)
            if count >= SAMPLE_ROWS:
                indices = [index for index in indices if not samples[index]]
            if not indices:
                break
        return samples


def _get_width(cells: list[str]) -> int:
    """Count `cells` without the trailing blank ones."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _parse_headings(cells: list[str]) -> list[str]:
    return [" ".join(cell.strip("\ufeff").split()) for cell in cells[: _get_width(cells)]]


def has_image_heading(cells: list[str]) -> bool:
    """Return whether one of `cells` is a usual heading of the image column."""
    return any(normalize_label(cell) in IMAGE_HEADINGS for cell in cells)


def _is_data_row(cells: list[str], next_cells: list[str]) -> bool:
    if any(is_image(cell.strip()) for cell in cells):
        return True
    if has_image_heading(cells):
        return False
    pattern, next_pattern = (re.sub(r"\d+", "0", row[0].strip()) for row in (cells, next_cells))
    values = [cell.strip() for cell in cells[1:] if cell.strip()]
    return ("0" in pattern and pattern == next_pattern) or (
        bool(values and pattern) and all(parse_binary_value(cell) is not None for cell in values)
    )


def _find_table_start(records: list[Record]) -> tuple[int, bool]:
    """Return the index of the table's first record, and whether that record is a header."""
    rows = [cells for _, cells in records]
    modal_width = max(2, Counter(map(_get_width, rows)).most_common(1)[0][0])
    leading: list[int] = []
    for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        if _get_width(cells) == 1:
            continue
        if _is_data_row(cells, rows[index + 1] if index + 1 < len(rows) else [""]):
            if not leading:
                return index, False
            break
        leading.append(index)
    wide = [index for index in leading if _get_width(rows[index]) >= modal_width]
    with_heading = [index for index in leading if has_image_heading(rows[index])]
    candidates = [index for index in with_heading if index in wide] + with_heading + wide + leading
    return (candidates[0] if candidates else 0), True


def create_table(path: Path, read_records: RecordReader, max_row_count: int) -> Table:
    """Detect the titles and the header among the records of the file `path`.

    `read_records` is called once per pass. `max_row_count` is an upper bound on the data rows.
    """
    records = list(islice(read_records(0), 100))
    if not records:
        raise NoLabelsError(f"{path} is empty.")
    index, has_header = _find_table_start(records)
    line, cells = records[index]
    width = max(_get_width(row) for _, row in records[index:])
    check_size(path, 0, width - 1)
    generated_header = [f"column {number}" for number in range(1, width + 1)]
    header = _parse_headings(cells) if has_header else generated_header
    titles = [repr(",".join(row).strip(", ")[:40]) for _, row in records[:index]]
    return Table(path, header, has_header, titles, read_records, line - 1, max_row_count)


def create_typed_table(
    path: Path, header: list[str], read_records: RecordReader, row_count: int
) -> Table:
    """Create the table of a format that declares its columns, and so has no titles or comments."""
    if not header or not row_count:
        raise NoLabelsError(f"{path} is empty.")
    return Table(path, header, True, [], read_records, 0, row_count, may_have_comments=False)
