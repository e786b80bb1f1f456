"""Match labels between datasets, models and graphs by name, never by index."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def normalize_label(name: str) -> str:
    """Remove case and word separators from `name`: `Potted Plant` becomes `pottedplant`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())


def is_class_number(name: str) -> bool:
    """Return whether the label `name` is an index, such as `12`."""
    return name.isdecimal() and len(name) < 10


def sort_labels(names: Iterable[str]) -> list[str]:
    """Sort `names` numerically if all are class numbers, or else by code point."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(map(is_class_number, ordered)) else ordered


def match_labels(requested: Sequence[str], available: Sequence[str]) -> list[int | None]:
    """Return the index in `available` of every name in `requested`, or None if it is missing.

    An exact match has priority. Otherwise names match by `normalize_label`, provided that the
    normalized name is unique in both lists.
    """
    exact_indices = {name: index for index, name in enumerate(available)}
    requested_counts = Counter(map(normalize_label, requested))
    available_counts = Counter(map(normalize_label, available))
    normalized_indices = {
        key: index
        for index, key in enumerate(map(normalize_label, available))
        if requested_counts[key] == available_counts[key] == 1
    }
    return [
        exact_indices.get(name, normalized_indices.get(normalize_label(name))) for name in requested
    ]


@dataclass(frozen=True)
class LabelAlignment:
    """The mapping from requested labels to the columns of an array of available labels.

    Attributes:
        columns: The column of every requested label, or None if it is missing.
        mask: bool[requested], True where the label is available.
        missing: The requested labels that are not available.
        unused: The available labels that are not requested.
    """

    columns: list[int | None]
    mask: NDArray[np.bool_]
    missing: list[str]
    unused: list[str]


def align_labels(requested: Sequence[str], available: Sequence[str]) -> LabelAlignment:
    """Match `requested` to `available` as `match_labels` does, and mask the missing labels."""
    columns = match_labels(requested, available)
    used_columns = set(columns)
    return LabelAlignment(
        columns=columns,
        mask=np.array([column is not None for column in columns], dtype=bool),
        missing=[name for name, column in zip(requested, columns, strict=True) if column is None],
        unused=[name for index, name in enumerate(available) if index not in used_columns],
    )
