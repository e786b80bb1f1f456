"""Infer the role of every table column from its heading and a sample of its cells."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from mlat.data.dataset import NoLabelsError
from mlat.data.formats.binary_values import BLANK, ONE, UNKNOWN, ZERO, parse_binary_value
from mlat.data.formats.csv.table import IMAGE_HEADINGS, Table
from mlat.data.formats.filesystem import is_image
from mlat.data.formats.image_resolver import normalize_path
from mlat.data.source import SEEDED, DataSource
from mlat.data.splits import SPLIT_ALIASES, parse_split_name
from mlat.errors import MlatError, create_unknown_error, format_list
from mlat.labels import match_labels, normalize_label

# These patterns match headings after `normalize_label`.
TAGS_HEADING = re.compile(
    r"(finding|image)?(label|tag|class|classe|categor(y|ie)|genre|target|attribute|keyword|choice)"
    r"s?(names?|ids?|list)?"
)

NUMBERED_HEADING = re.compile(rf"{TAGS_HEADING.pattern}[.#]?\d+")
INDEX_HEADING = re.compile(r"|unnamed:\d+(\.\d+)?|index|idx|id|row|#|no\.?|level0")

OTHER_HEADING = re.compile(r"k?fold|width|height|[xy](min|max|[12])|iscrowd|difficult|truncated")

PRESENCE_HEADING = re.compile(r"confidence|presence|(is)?(present|positive)|exists|value")

COORDINATE_HEADING = re.compile(r"[xy](min|max|[12])?|bbox.*")

SPLIT_HEADINGS = {"split", "subset", "partition"}

# The splits that 0 and 1 denote in a binary split column.
SPLIT_FLAGS = {
    f"is{alias}": {ZERO: "test" if split == "train" else "train", ONE: split}
    for alias, split in SPLIT_ALIASES.items()
}


@dataclass(frozen=True)
class Column:
    index: int
    heading: str
    cells: list[str]  # A sample of the non-blank cells.
    has_class_names: bool = False

    @property
    def key(self) -> str:
        return normalize_label(self.heading)

    @cached_property
    def is_binary(self) -> bool:
        """Whether at least half the cells are binary, so that a typo raises an error later."""
        if self.has_class_names:
            return False
        codes: Counter[int | None] = Counter()
        for cell, count in Counter(self.cells).items():
            codes[parse_binary_value(cell)] += count
        if TAGS_HEADING.fullmatch(self.key):
            return not codes[None]
        return 2 * codes[None] <= codes.total() - codes[UNKNOWN]

    @property
    def is_index(self) -> bool:
        return bool(INDEX_HEADING.fullmatch(self.key)) and all(map(str.isdecimal, self.cells))

    @property
    def is_numeric(self) -> bool:
        return all(re.fullmatch(r"[-\d.,]+", cell) for cell in self.cells)

    @property
    def is_unknown(self) -> bool:
        """Whether the sample has cells, and all of them are words such as `NA`."""
        return set(map(parse_binary_value, set(self.cells))) == {UNKNOWN}

    def parse_split(self, cell: str) -> str | None:
        """Return the split that `cell` denotes in this column, or None."""
        if self.key in SPLIT_FLAGS and (code := parse_binary_value(cell)) not in (None, BLANK):
            return SPLIT_FLAGS[self.key].get(code or ZERO)
        return parse_split_name(cell)


@dataclass(frozen=True)
class ColumnRoles:
    """The columns by role. Labels are in the binary `flags` columns, or else in the `tags` columns.

    `presence` marks the tags of a row as present or absent. `ambiguous_flags` are binary columns
    that may have the same purpose.
    """

    image: Column
    split: Column | None
    flags: list[Column]
    tags: list[Column]
    unused: list[Column]
    presence: Column | None
    ambiguous_flags: list[Column]


def _select_columns(columns: list[Column], names: tuple[str, ...]) -> list[Column]:
    headings = [column.heading for column in columns]
    matches = []
    for name, index in zip(names, match_labels(names, headings), strict=True):
        if index is None:
            raise create_unknown_error("column", name, headings)
        matches.append(columns[index])
    return matches


def _format_headings(columns: list[Column]) -> str:
    return format_list(repr(column.heading) for column in columns)


def _find_image_column(table: Table, columns: list[Column]) -> Column:
    file_columns = [
        column for column in columns if 2 * sum(map(is_image, column.cells)) > len(column.cells)
    ]
    if len({normalize_path(column.cells[0]).rpartition("/")[2] for column in file_columns}) > 1:
        raise MlatError(
            f"In {table.path}, the images could be named by {_format_headings(file_columns)}. "
            "Select one with `image_column`."
        )
    named_columns = [column for key in IMAGE_HEADINGS for column in columns if column.key == key]
    matches = (
        sorted(file_columns, key=lambda column: -len(column.cells[0]))
        # `path` and `photo` may also be labels.
        + sorted(named_columns, key=lambda column: column.is_binary and not column.is_index)
        + [column for column in columns if not (column.is_index or column.is_binary)][:1]
    )
    if not matches or TAGS_HEADING.fullmatch(matches[0].key):
        raise NoLabelsError(
            f"No column of {table.path} names images. Name one with `image_column`."
        )
    return matches[0]


def _is_split(column: Column) -> bool:
    if column.key in SPLIT_HEADINGS or column.key in SPLIT_FLAGS:
        return True
    is_split_words = bool(column.cells) and all(map(parse_split_name, set(column.cells)))
    return is_split_words and not TAGS_HEADING.fullmatch(column.key)


def _remove_empty_columns(flags: list[Column]) -> list[Column]:
    """Drop the empty `flags`, unless they have a heading in a table where blank means absent."""
    has_explicit_zeros = any(
        parse_binary_value(cell) == ZERO for column in flags for cell in set(column.cells)
    )
    return [
        column for column in flags if column.cells or (column.heading and not has_explicit_zeros)
    ]


def _is_numbered_tags(columns: list[Column]) -> bool:
    """Return whether `columns` are a series such as `label 1`, `label 2`, with names in them."""
    stems = {column.key.rstrip(".#0123456789") for column in columns}
    known_columns = [column for column in columns if not column.is_unknown]
    return (
        len(columns) > 1
        and bool(known_columns)
        and len(stems) == 1
        and bool(TAGS_HEADING.fullmatch(stems.pop()))
        and not any(column.is_binary or column.is_numeric for column in known_columns)
    )


def _find_label_columns(table: Table, columns: list[Column]) -> list[Column]:
    columns = [
        column for column in columns if not (column.is_index or OTHER_HEADING.fullmatch(column.key))
    ]
    flags = [column for column in columns if column.is_binary]
    text_columns = [column for column in columns if not column.is_binary]
    tags = [
        column
        for column in text_columns
        if column.has_class_names or TAGS_HEADING.fullmatch(column.key)
    ]
    series = [
        column
        for column in columns
        if column in tags
        or (NUMBERED_HEADING.fullmatch(column.key) and (column.is_unknown or not column.is_binary))
    ]
    if _is_numbered_tags(series):
        tags, flags = series, [column for column in flags if column not in series]
    if nonblank_columns := [column for column in flags if column.cells]:
        # A table may contain the same labels as both binary columns and lists.
        listed = normalize_label(" ".join(cell for column in tags for cell in column.cells))
        if (
            not tags
            or sum(column.key in listed for column in nonblank_columns) > len(nonblank_columns) / 2
        ):
            return _remove_empty_columns(flags)
        candidates = tags + nonblank_columns
    else:
        candidates = tags or text_columns
    if not candidates:
        raise NoLabelsError(
            f"{table.path} has no labels: it needs 0/1 columns or a column of lists."
        )
    if _is_numbered_tags(candidates):
        return candidates
    # A single column of decimal numbers contains measurements, not labels.
    if len(candidates) > 1 or (
        not tags and any(re.search(r"\d[.,]\d+$", cell) for cell in text_columns[0].cells)
    ):
        raise MlatError(
            f"In {table.path}, the labels could be in {_format_headings(candidates)}. "
            "Name the 0/1 columns, or the one column of lists, with `label_columns`."
        )
    return candidates


def _find_presence_column(labels: list[Column], unassigned: list[Column]) -> list[Column]:
    """Find the column, if any, that marks the label name in every row as present or absent."""
    text_columns = [column for column in labels if not column.is_binary]
    if len(labels) == 2 and len(text_columns) == 1 and _is_named_labels(text_columns[0]):
        return [column for column in labels if column.is_binary]
    has_tags = len(labels) == 1 if labels else any(map(_is_tag_column, unassigned))
    if not has_tags or (labels and not text_columns):
        return []
    return [
        column
        for column in unassigned
        if PRESENCE_HEADING.fullmatch(column.key)
        and column.cells
        and (column.is_binary or (column.key == "confidence" and not _is_named_labels(column)))
    ][:1]


def _is_named_labels(column: Column) -> bool:
    return _is_tag_column(column) or not column.is_numeric


def _is_tag_column(column: Column) -> bool:
    return bool(TAGS_HEADING.fullmatch(column.key)) and not column.is_binary


def assign_roles(table: Table, source: DataSource) -> ColumnRoles:
    """Assign the columns of `table` to roles. The options in `source` override the inference."""
    columns = [
        Column(index, heading, cells, heading in table.class_names)
        for index, (heading, cells) in enumerate(
            zip(table.header, table.sample_columns(), strict=True)
        )
    ]
    if not any(column.cells for column in columns):
        raise NoLabelsError(f"{table.path} has a header and no rows.")
    labels = _select_columns(columns, source.label_columns or ())
    image = _select_columns(columns, (source.image_column,) if source.image_column else ())
    split_by = source.split_by if source.split_by != SEEDED else None
    split = _select_columns(columns, (split_by,) if split_by else ())
    skipped = _select_columns(columns, source.skip_columns or ())

    presence: list[Column] = []

    def get_unassigned_columns() -> list[Column]:
        assigned_indices = {column.index for column in labels + image + split + skipped + presence}
        return [column for column in columns if column.index not in assigned_indices]

    image = image or [_find_image_column(table, get_unassigned_columns())]
    split = split or list(filter(_is_split, get_unassigned_columns()))[:1]
    presence = _find_presence_column(labels, get_unassigned_columns())
    labels = [column for column in labels if column not in presence]
    labels = labels or _find_label_columns(table, get_unassigned_columns())
    is_tags = _is_numbered_tags(labels) or (
        len(labels) == 1 and (not labels[0].is_binary or bool(source.label_separator))
    )
    if presence and not is_tags:
        labels, presence = labels + presence, []
    # In a table of boxes, flags such as `occluded` describe an object that is present.
    has_boxes = any(COORDINATE_HEADING.fullmatch(column.key) for column in columns)
    ambiguous_flags = [
        column
        for column in (
            get_unassigned_columns() if is_tags and not presence and not has_boxes else []
        )
        if column.cells
        and column.is_binary
        and not column.is_index
        and not OTHER_HEADING.fullmatch(column.key)
    ]
    return ColumnRoles(
        image=image[0],
        split=split[0] if split and source.split_by != SEEDED else None,
        flags=[] if is_tags else labels,
        tags=labels if is_tags else [],
        unused=[]
        if source.label_columns
        else [column for column in get_unassigned_columns() if not column.is_index],
        presence=presence[0] if presence else None,
        ambiguous_flags=ambiguous_flags,
    )
