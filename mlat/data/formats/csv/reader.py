"""Label tables: one binary column per label, or one column of label lists."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from pathlib import Path

from mlat.data.dataset import MultiLabelDataset
from mlat.data.formats.binary_values import (
    BinaryValueParser,
    InvalidBinaryValueError,
    decode_binary_values,
)
from mlat.data.formats.common import check_size, format_count_note
from mlat.data.formats.csv.columns import Column, assign_roles
from mlat.data.formats.csv.dialect import read_csv_table
from mlat.data.formats.csv.label_lists import is_binary_vectors, split_tags
from mlat.data.formats.csv.label_studio import adapt_export
from mlat.data.formats.csv.presence import apply_presence, record_presence, reject_ambiguous_flags
from mlat.data.formats.csv.row_selection import iterate_image_rows, skip_unlabeled_rows
from mlat.data.formats.csv.table import Table
from mlat.data.formats.filesystem import IMAGE_SUFFIXES, find_files, read_file_head
from mlat.data.formats.label_names import check_distinct_labels, create_tag_matrix
from mlat.data.formats.rows import ImageRows
from mlat.data.label_matrix import LabelMatrix
from mlat.data.source import DataSource
from mlat.errors import MlatError
from mlat.typing import GroundTruth

NAME_THEN_DELIMITER = re.compile(f'({"|".join(IMAGE_SUFFIXES)})"? *[,;\t|]'.encode(), re.I)


def find_annotations(path: Path) -> list[Path]:
    """Return the delimited text files at `path`."""
    texts = [
        file
        for file in find_files(path, ".txt")
        if NAME_THEN_DELIMITER.search(read_file_head(file))
    ]
    tables = find_files(path, ".csv", ".tsv", ".tab") + texts
    archives = find_files(path, ".csv.gz", ".tsv.gz")
    tables += [file for file in archives if file.with_suffix("") not in tables]
    # Kaggle's sample_submission.csv contains placeholder labels.
    return [file for file in tables if file == path or "submission" not in file.name.lower()]


def _read_binary_columns(
    table: Table,
    columns: list[Column],
    cells: Iterator[list[str]],
    rows: ImageRows,
    source: DataSource,
) -> tuple[list[str], GroundTruth, list[str]]:
    check_size(table.path, table.max_row_count, len(columns))
    indices = [column.index for column in columns]
    select_cells = (
        itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(indices[0], indices[0] + 1))
    )
    parser = BinaryValueParser()
    encoded_rows = []
    for row in cells:
        try:
            encoded_rows.append(parser.parse_row(select_cells(row)))
        except InvalidBinaryValueError as error:
            heading = next(column.heading for column in columns if row[column.index] == error.cell)
            raise MlatError(
                f"{table.path}, line {rows.lines[-1]}: {heading!r} is {error.cell.strip()[:40]!r}, "
                "not 0 or 1. Fix it, or pass `skip_columns` if the column is not a label."
            ) from None
    ground_truth, notes = decode_binary_values(
        table.path, encoded_rows, source.unknown_value, source.blank_cells
    )
    if not table.has_header:
        labels, naming_notes = rows.get_positional_labels(source, len(columns))
        return labels, ground_truth, notes + naming_notes
    labels = [column.heading for column in columns]
    check_distinct_labels(table.path, labels)
    if "" in labels:
        raise MlatError(f"{table.path}: column {indices[labels.index('')] + 1} needs a heading.")
    return labels, ground_truth, notes


def _read_tag_columns(
    table: Table,
    columns: list[Column],
    cells: Iterator[list[str]],
    rows: ImageRows,
    source: DataSource,
) -> tuple[list[str], LabelMatrix, list[str]]:
    distinct: dict[tuple[str, ...], int] = {}
    groups = (tuple([row[column.index].strip() for column in columns]) for row in cells)
    cell_indices = [distinct.setdefault(group, len(distinct)) for group in groups]
    texts = dict.fromkeys(chain.from_iterable(distinct))
    has_cell_per_label = len(columns) > 1 or len(set(rows.names)) < 0.9 * len(rows.names)
    tags, notes = split_tags(
        rows.path, texts, source.label_separator, has_cell_per_label, table.default_separator
    )
    label_lists = [[name for text in group for name in tags[text]] for group in distinct]
    class_names = table.class_names.get(columns[0].heading)
    if class_names is None and is_binary_vectors(label_lists):
        label_count = max(map(len, label_lists))
        labels, naming_notes = rows.get_positional_labels(source, label_count)
        parser = BinaryValueParser()
        vectors = [parser.parse_row(items or [""] * label_count) for items in label_lists]
        ground_truth, notes = decode_binary_values(
            rows.path,
            [vectors[index] for index in cell_indices],
            source.unknown_value,
            source.blank_cells,
        )
        return labels, LabelMatrix.from_dense(ground_truth), notes + naming_notes
    labels, matrix, spelling_notes = create_tag_matrix(rows.path, label_lists, source, class_names)
    check_size(rows.path, len(cell_indices), len(labels))
    return labels, matrix.select_rows(cell_indices), notes + spelling_notes


def read_dataset(path: Path, source: DataSource) -> MultiLabelDataset:
    """Read the delimited text file `path`."""
    return convert_table(read_csv_table(path), source)


def convert_table(table: Table, source: DataSource) -> MultiLabelDataset:
    """Build a dataset from `table`, whichever file format it was read from."""
    path = table.path
    table = adapt_export(table)
    roles = assign_roles(table, source)
    unlabeled: list[str] = []
    if roles.tags and roles.tags[0].heading in table.class_names:
        table = skip_unlabeled_rows(table, roles.tags[0], unlabeled)
    rows = ImageRows(path)
    comments = list(table.titles)
    cells = iterate_image_rows(table, roles, rows, comments)
    unused = [repr(column.heading) for column in roles.unused]
    ground_truth: GroundTruth | LabelMatrix
    if roles.tags and roles.presence:
        codes = bytearray()
        cells = record_presence(roles.presence, cells, rows, codes)
        labels, matrix, notes = _read_tag_columns(table, roles.tags, cells, rows, source)
        ground_truth, presence_notes = apply_presence(matrix, bytes(codes), rows, source)
        notes += presence_notes
    elif roles.tags:
        cells = reject_ambiguous_flags(roles.tags[0], roles.ambiguous_flags, cells, rows)
        labels, ground_truth, notes = _read_tag_columns(table, roles.tags, cells, rows, source)
    else:
        labels, ground_truth, notes = _read_binary_columns(table, roles.flags, cells, rows, source)
    notes += table.notes
    notes += format_count_note(unlabeled, f"row(s) of {path.name} have no class and are left out")
    notes += format_count_note(comments, f"line(s) of {path.name} are not part of its table")
    notes += format_count_note(unused, f"column(s) of {path.name} are not labels")
    headings = tuple(column.heading for column in roles.tags or roles.flags)
    return replace(rows.to_dataset(source, labels, ground_truth, notes), label_columns=headings)
