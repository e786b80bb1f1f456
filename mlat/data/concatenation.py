"""Concatenate datasets: the splits of one dataset, or several data sources."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from mlat.data.dataset import EmbeddedImage, MultiLabelDataset, NoLabelsError
from mlat.data.formats.common import check_size, format_count_note
from mlat.data.formats.image_resolver import normalize_image_name
from mlat.data.label_matrix import ABSENT, IGNORED, LabelMatrix
from mlat.data.splits import SPLITS, sort_splits
from mlat.errors import format_list
from mlat.labels import align_labels, match_labels, sort_labels
from mlat.typing import Rows


def _merge_labels(datasets: Sequence[MultiLabelDataset]) -> tuple[list[str], list[list[int]]]:
    """Return the union of the labels, and the indices in it of every dataset's labels."""
    labels: list[str] = []
    columns = []
    for data in datasets:
        indices = []
        for name, index in zip(data.labels, match_labels(data.labels, labels), strict=True):
            indices.append(len(labels) if index is None else index)
            if index is None:
                labels.append(name)
        columns.append(indices)
    if all(list(data.labels) == sort_labels(data.labels) for data in datasets):
        rank = {name: index for index, name in enumerate(sort_labels(labels))}
        return list(rank), [[rank[labels[index]] for index in indices] for indices in columns]
    return labels, columns


def _find_first_occurrences(datasets: Sequence[MultiLabelDataset]) -> Rows:
    """Map every row of the concatenated `datasets` to the first row with the same image file."""
    stems = [
        [normalize_image_name(image_id.rpartition("/")[2]) for image_id in data.ids]
        for data in datasets
    ]
    dataset_counts = Counter(stem for names in stems for stem in set(names))
    resolve_directory = cache(os.path.realpath)
    first_row_by_file: dict[object, int] = {}
    first_rows: list[int] = []
    for data, names in zip(datasets, stems, strict=True):
        for row, stem in enumerate(names):
            index = len(first_rows)
            if dataset_counts[stem] > 1:  # Resolve a path only if the file name is repeated.
                image_source = data.get_image_source(row)
                if isinstance(image_source, Path):
                    index = first_row_by_file.setdefault(
                        (resolve_directory(image_source.parent), image_source.name), index
                    )
                elif isinstance(image_source, EmbeddedImage):
                    index = first_row_by_file.setdefault(image_source, index)
                else:
                    index = first_row_by_file.setdefault((data.name, data.ids[row]), index)
            first_rows.append(index)
    return np.array(first_rows, dtype=np.intp)


def _disambiguate_ids(ids: list[str], dataset_indices: Rows, names: list[str]) -> list[str]:
    """Prefix the dataset's name to every id that occurs in several datasets."""
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    while True:
        keys = [unicodedata.normalize("NFC", image_id) for image_id in ids]
        counts = Counter(key for key, _ in set(zip(keys, dataset_indices.tolist(), strict=True)))
        if max(counts.values(), default=1) == 1:
            return ids
        ids = [
            f"{names[dataset_index]}/{image_id}" if counts[key] > 1 else image_id
            for image_id, key, dataset_index in zip(
                ids, keys, dataset_indices.tolist(), strict=True
            )
        ]


def merge_datasets(
    datasets: Sequence[MultiLabelDataset], fill_value: int = ABSENT
) -> MultiLabelDataset:
    """Merge `datasets`. A label that a dataset does not list gets `fill_value` for its images.

    If the dataset lists its negatives, such a label is IGNORED instead.

    An image file in several datasets gets one row with the union of the labels. Its split is the
    last of train, val and test that contains it, so no test image leaks into training.
    """
    if len(datasets) == 1:
        return datasets[0]
    name = "+".join(dict.fromkeys(data.name for data in datasets))
    labels, columns = _merge_labels(datasets)
    sizes = [len(data.ids) for data in datasets]
    starts = np.cumsum([0, *sizes])
    check_size(name, sum(sizes), len(labels))
    selections = []
    split = np.full(sum(sizes), -1)
    for data, start, indices in zip(datasets, starts, columns, strict=False):
        local_columns = {column: index for index, column in enumerate(indices)}
        selections.append([local_columns.get(column) for column in range(len(labels))])
        for split_name, rows in data.splits.items():
            split[start + rows] = SPLITS.index(split_name)

    first_rows = _find_first_occurrences(datasets)
    is_first = first_rows == np.arange(len(first_rows))
    unique_rows, duplicate_rows = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    np.maximum.at(split, first_rows[duplicate_rows], split[duplicate_rows])
    dataset_indices = np.repeat(np.arange(len(datasets)), sizes)[unique_rows]
    local_rows = unique_rows - starts[dataset_indices]
    ids = [image_id for data in datasets for image_id in data.ids]
    notes = [note for data in datasets for note in data.notes] + format_count_note(
        [ids[row] for row in np.unique(first_rows[duplicate_rows])],
        "image(s) listed more than once are kept once, in test or val if either has them",
    )

    part_names = [data.name or next(iter(data.splits), "part") for data in datasets]
    fill_values = [
        IGNORED if data.label_matrix.lists_negatives else fill_value for data in datasets
    ]
    for data, part_name, value in zip(datasets, part_names, fill_values, strict=True):
        missing_labels = align_labels(labels, data.labels).missing
        if missing_labels and (value == IGNORED or data.has_column_per_label):
            effect = "its images ignore them" if value == IGNORED else "they are absent there"
            notes.append(f"{part_name} lacks {format_list(missing_labels)}, so {effect}.")

    def merge_matrices(difficult_as_absent: bool) -> LabelMatrix:
        matrices = [
            data.get_matrix(difficult_as_absent).select_columns(selection, value)
            for data, selection, value in zip(datasets, selections, fill_values, strict=True)
        ]
        return LabelMatrix.concatenate_rows(matrices).merge_rows(
            np.searchsorted(unique_rows, first_rows)
        )

    has_difficult = any(data.decision_matrix is not None for data in datasets)
    return MultiLabelDataset(
        name=name,
        layout="+".join(dict.fromkeys(data.layout for data in datasets)),
        labels=tuple(labels),
        ids=_disambiguate_ids(
            [ids[row] for row in unique_rows.tolist()], dataset_indices, part_names
        ),
        label_matrix=merge_matrices(difficult_as_absent=False),
        decision_matrix=merge_matrices(difficult_as_absent=True) if has_difficult else None,
        splits=sort_splits(
            {
                split_name: np.flatnonzero(split[unique_rows] == split_index)
                for split_index, split_name in enumerate(SPLITS)
            }
        ),
        get_image_source=lambda row: datasets[dataset_indices[row]].get_image_source(
            int(local_rows[row])
        ),
        notes=tuple(dict.fromkeys(notes)),
        has_image=lambda row: datasets[dataset_indices[row]].has_image(int(local_rows[row])),
        get_pixel_range=lambda row: datasets[dataset_indices[row]].get_pixel_range(
            int(local_rows[row])
        ),
    )


def concatenate_datasets(datasets: Sequence[MultiLabelDataset]) -> MultiLabelDataset:
    """Concatenate `datasets`, matching labels and splits by name. Missing labels are IGNORED."""
    return merge_datasets(datasets, fill_value=IGNORED)


def check_same_annotations(
    origin: object, data: MultiLabelDataset, first: MultiLabelDataset
) -> None:
    """Raise NoLabelsError if the table `data` shares no label or label column with `first`.

    An unlabeled test table often has other columns, which would otherwise be read as its labels.
    """
    if not data.label_columns or (data.has_column_per_label and first.has_column_per_label):
        return
    pairs = [(data.label_columns, first.label_columns), (data.labels, first.labels)]
    if not any(align_labels(*pair).mask.any() for pair in pairs):
        raise NoLabelsError(
            f"{origin} has none of the label columns {format_list(first.label_columns, 3)}."
        )
