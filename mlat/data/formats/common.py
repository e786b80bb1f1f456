"""Helpers that format readers share to build a `MultiLabelDataset`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from mlat.data.dataset import MultiLabelDataset
from mlat.data.formats.image_resolver import ImageResolver
from mlat.data.label_matrix import LabelMatrix
from mlat.errors import MlatError, format_list
from mlat.limits import MAX_LABELS, MAX_ROWS
from mlat.typing import GroundTruth


def check_size(origin: object, image_count: int, label_count: int) -> None:
    """Raise MlatError, naming `origin`, if `image_count` or `label_count` exceeds its limit."""
    for count, limit, unit in [
        (image_count, MAX_ROWS, "rows"),
        (label_count, MAX_LABELS, "labels"),
    ]:
        if count > limit:
            raise MlatError(f"{origin} has {count:,} {unit}; the limit is {limit:,}. Use a subset.")


def create_matrix_from_columns(
    origin: object, columns: Sequence[Collection[int]], label_count: int
) -> LabelMatrix:
    """Build a matrix in which image `i` has the labels at the indices `columns[i]`."""
    check_size(origin, len(columns), label_count)
    rows = np.repeat(np.arange(len(columns)), list(map(len, columns)))
    indices = np.fromiter(chain.from_iterable(columns), dtype=np.intp)
    return LabelMatrix.from_entries((len(columns), label_count), rows, indices)


def create_matrix_from_names(
    origin: object, image_labels: Sequence[Collection[str]], labels: Sequence[str]
) -> LabelMatrix:
    """Build a matrix with the columns `labels`, in which image `i` has `image_labels[i]`."""
    column: Mapping[str, int] = {name: index for index, name in enumerate(labels)}
    return create_matrix_from_columns(
        origin, [[column[name] for name in names] for names in image_labels], len(labels)
    )


def create_dataset(
    labels: Sequence[str],
    ground_truth: GroundTruth | LabelMatrix,
    resolver: ImageResolver,
    notes: Iterable[str] = (),
    ids: Sequence[str] | None = None,
) -> MultiLabelDataset:
    """Build a dataset whose images are all in `resolver.split`, or unassigned if that is None.

    `ground_truth` is [images, labels]. `ids` defaults to `resolver.names`. Discovery sets the
    dataset's name and layout afterwards.
    """
    return MultiLabelDataset(
        name="",
        layout="",
        labels=tuple(labels),
        ids=resolver.names if ids is None else ids,
        label_matrix=ground_truth
        if isinstance(ground_truth, LabelMatrix)
        else LabelMatrix.from_dense(ground_truth),
        splits={resolver.split: np.arange(len(ground_truth))} if resolver.split else {},
        get_image_source=resolver.get_image_source,
        notes=tuple(notes),
        has_image=resolver.has_image,
    )


def format_count_note(names: Sequence[str], description: str) -> list[str]:
    """Return a list with one note that counts and lists `names`, or [] if `names` is empty."""
    return [f"{len(names):,} {description}: {format_list(names, 5)}."] if names else []
