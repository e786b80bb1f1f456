"""Splits that are defined in separate files: a list of images per split, or a partition table."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from mlat.data.dataset import MultiLabelDataset
from mlat.data.formats.common import format_count_note
from mlat.data.formats.csv.columns import SPLIT_HEADINGS
from mlat.data.formats.csv.dialect import read_csv_table
from mlat.data.formats.csv.table import Table, has_image_heading
from mlat.data.formats.filesystem import find_files, is_image, list_directory, read_lines
from mlat.data.formats.image_resolver import list_path_suffixes, normalize_path
from mlat.data.splits import (
    FILLER_WORDS,
    OVERLAP_NOTE,
    SPLIT_ALIASES,
    get_mentioned_splits,
    parse_split_name,
    resolve_overlaps,
)
from mlat.errors import MlatError, format_list
from mlat.labels import normalize_label

SPLIT_DIRECTORY = re.compile(r"(data_?)?(splits?|lists?|partitions?)|eval|imagesets", re.I)

ANNOTATION_DIRECTORY = re.compile(r"anno(tations?)?|labels?|meta(data)?", re.I)

PARTITION_FILE = re.compile(r"partition|split", re.I)

CELEBA_PARTITIONS = {0.0: "train", 1.0: "val", 2.0: "test"}

INDEX_COLUMN = re.compile(r"^\d+[,;\t](?=[^,;\t])")  # The row index that pandas writes.

NAME_THEN_VALUES = re.compile(r"(.+?)(?: +-?[\d.]+)+$")
SPLIT_TABLE = re.compile(
    rf"(?:(?:{'|'.join([*SPLIT_ALIASES, *FILLER_WORDS])}|list|ids|files|labels)[\W_]*)+", re.I
)
PADDING = "\"',; \t"


RowLookup = Callable[[str], list[int]]


def _find_candidates(directory: Path) -> list[Path]:
    roots = [directory]
    if ANNOTATION_DIRECTORY.fullmatch(directory.name):
        roots.append(directory.parent)
    directories = roots + [
        root / name
        for root in roots
        for name in list_directory(root)[0]
        if SPLIT_DIRECTORY.fullmatch(name)
    ]
    return [
        file
        for search_directory in directories
        for file in find_files(search_directory, ".txt", ".lst", ".list", ".csv", ".tsv")
        if get_mentioned_splits(file.stem) or PARTITION_FILE.search(file.stem)
    ]


def _build_row_lookup(ids: Sequence[str]) -> RowLookup:
    """Match a listed name to the ids that equal it, or else that share its trailing components."""
    by_name, by_suffix = defaultdict(list), defaultdict(list)

    for row, image_id in enumerate(ids):
        suffixes = list_path_suffixes(image_id)
        by_name[suffixes[0]].append(row)
        for suffix in suffixes[1:]:
            by_suffix[suffix].append(row)

    def find_rows(name: str) -> list[int]:
        name = normalize_path(name.strip(PADDING))
        suffixes = list_path_suffixes(name)
        rows = next((by_name[suffix] for suffix in suffixes if suffix in by_name), None)
        rows = rows or by_suffix.get(suffixes[0], [])
        return [row for row in rows if normalize("NFC", ids[row]) == normalize("NFC", name)] or rows

    return find_rows


def _parse_split(path: Path, cell: str) -> str | None:
    """Parse a split cell. Numbers are accepted only in partition files, as defined by CelebA."""
    if "partition" in path.stem.lower():
        with suppress(ValueError):
            return CELEBA_PARTITIONS.get(float(cell.replace(",", ".")))
    return parse_split_name(cell)


def _is_delimited(lines: list[str]) -> bool:
    return any(re.search(r"[,;\t|]", line) for line in lines)


def _find_name_column(table: Table, find_rows: RowLookup) -> int:
    """Return the index of the column that names the most annotated images."""
    scores = [
        (sum(bool(find_rows(cell)) for cell in cells), has_image_heading([heading]), index)
        for index, (heading, cells) in enumerate(
            zip(table.header, table.sample_columns(), strict=True)
        )
    ]
    return max(scores)[-1]


def _read_listed_names(path: Path, lines: list[str], find_rows: RowLookup) -> list[str]:
    """Return the image names in `lines`, which may have other columns, such as labels."""
    if not _is_delimited(lines):
        return [match[1] if (match := NAME_THEN_VALUES.match(line)) else line for line in lines]
    table = read_csv_table(path)
    index = _find_name_column(table, find_rows)
    return [cells[index] for _, cells in table.iterate_records() if index < len(cells)]


def _read_partition_pairs(path: Path, lines: list[str], find_rows: RowLookup) -> list[list[str]]:
    """Return the image name and split cell of every row."""
    if not _is_delimited(lines):
        return [cells for line in lines if len(cells := line.rsplit(maxsplit=1)) == 2]
    table = read_csv_table(path)
    name_index = _find_name_column(table, find_rows)
    other_indices = [index for index in range(len(table.header)) if index != name_index]
    split_indices = [
        index for index in other_indices if normalize_label(table.header[index]) in SPLIT_HEADINGS
    ]
    return [
        [cells[name_index], "".join(cells[index : index + 1]).strip()]
        for index in (split_indices or other_indices)[-1:]
        for _, cells in table.iterate_records()
        if name_index < len(cells)
    ]


def _read_partition_table(
    path: Path, lines: list[str], find_rows: RowLookup
) -> dict[str, set[int]]:
    members = defaultdict(set)
    for name, cell in _read_partition_pairs(path, lines, find_rows):
        if rows := find_rows(name):
            if not (split := _parse_split(path, cell)):
                raise MlatError(
                    f"{path} assigns {name} to {cell!r}, which is not train, val or test. "
                    'Use those names, or pass `split_by="seed"`.'
                )
            members[split].update(rows)
    return members


def _read_split_file(path: Path, lines: list[str], find_rows: RowLookup) -> dict[str, set[int]]:
    """Return the rows of every split that `path` defines, with `trainval` as a separate split."""
    mentioned = get_mentioned_splits(path.stem)
    if mentioned == {"train", "val"} or "trainval" in path.stem.lower():
        mentioned = {"trainval"}
    if len(mentioned) == 1:
        names = [INDEX_COLUMN.sub("", line) if is_image(line) else line for line in lines]
        # A table such as `test_scores.csv` names images too, but defines no split.
        if not any(map(find_rows, names)) and SPLIT_TABLE.fullmatch(path.stem):
            names = _read_listed_names(path, lines, find_rows)
        if rows := {row for name in names for row in find_rows(name)}:
            return {mentioned.pop(): rows}
    return _read_partition_table(path, lines, find_rows) if PARTITION_FILE.search(path.stem) else {}


def apply_split_files(data: MultiLabelDataset, annotations: Path) -> MultiLabelDataset:
    """Assign the splits that files in or near the directory of `annotations` define, if any."""
    candidates = _find_candidates(annotations if annotations.is_dir() else annotations.parent)
    if not (candidates := [path for path in candidates if path != annotations]):
        return data
    find_rows = _build_row_lookup(data.ids)
    members: dict[str, set[int]] = {}
    sources: dict[str, Path] = {}
    unmatched = []
    for path in candidates:
        lines = read_lines(path)
        defined = _read_split_file(path, lines, find_rows)
        if not defined and (PARTITION_FILE.search(path.stem) or any(map(is_image, lines))):
            unmatched.append(path.name)
        for split, rows in defined.items():
            if members.setdefault(split, rows) != rows:
                raise MlatError(
                    f"{sources[split]} and {path} define different {split} splits. "
                    'Remove one, or pass `split_by="seed"`.'
                )
            sources.setdefault(split, path)

    notes = format_count_note(unmatched, "split file(s) assign no annotated image and are not used")
    if not members:
        return replace(data, notes=(*data.notes, *notes))
    names = format_list(dict.fromkeys(path.name for path in sources.values()))
    notes.append(f"The splits are read from {names}.")
    disjoint, overlap = resolve_overlaps(members)
    notes += format_count_note([data.ids[row] for row in sorted(overlap)], OVERLAP_NOTE)
    splits = {split: np.array(sorted(rows), dtype=np.intp) for split, rows in disjoint.items()}
    return replace(data, splits=splits, notes=(*data.notes, *notes))
