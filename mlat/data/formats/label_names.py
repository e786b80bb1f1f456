"""Determine the names and the order of a dataset's labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path

from mlat.data.formats.common import check_size, create_matrix_from_columns, format_count_note
from mlat.data.formats.filesystem import find_child_path, read_lines
from mlat.data.label_matrix import LabelMatrix
from mlat.data.source import DataSource
from mlat.errors import MlatError, format_list
from mlat.labels import is_class_number, sort_labels

LABEL_NAME_FILES = (
    *("classes.txt", "classes.names", "obj.names", "_darknet.labels"),
    *("class_names.txt", "Concepts81.txt"),
)
# The hyphen in `angle_-30` is a sign.
WORD_SEPARATOR = re.compile(r"(?:[\s_]|-(?!\d)|(?<![\s_])-)+")


def check_distinct_labels(origin: object, labels: Iterable[str]) -> None:
    """Raise MlatError, naming `origin`, if `labels` contains duplicates."""
    if repeated := [repr(name) for name, count in Counter(labels).items() if count > 1]:
        raise MlatError(f"{origin} names the label {format_list(repeated)} twice. Rename one.")


def read_label_names(source: DataSource, *directories: Path) -> list[str] | None:
    """Read the names in `source.label_names`, or else in a class list in one of `directories`."""
    candidates = (find_child_path(directory, *LABEL_NAME_FILES) for directory in directories)
    path = source.label_names or next(filter(None, candidates), None)
    if path is None:
        return None
    names = read_lines(path)
    check_distinct_labels(path, names)
    return names


def generate_label_names(origin: Path, count: int) -> tuple[list[str], str]:
    """Return `count` numeric label names, and a note that `origin` does not name its labels."""
    check_size(origin, 0, count)
    note = f"{origin.name} doesn't name its labels, so they are numbered. See `label_names`."
    return [str(number) for number in range(count)], note


def _get_spelling_key(name: str) -> str:
    """Ignore case, width, a final period and the kind of word separator.

    A symbol with fewer than two letters, such as `A` or `:D`, is compared exactly.
    """
    if sum(map(str.isalpha, name)) < 2:
        return unicodedata.normalize("NFC", name)
    return WORD_SEPARATOR.sub(" ", unicodedata.normalize("NFKC", name).casefold().removesuffix("."))


def merge_spellings(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Map each of the typed `names` to the most frequent spelling of its label, and return notes.

    `Hot_Dog` and `hot dog` are one label. A tie selects the short, lowercase ASCII spelling.
    """
    counts = Counter(names)
    ranking = sorted(counts, key=lambda name: (counts[name], name.isascii(), -len(name), name))
    labels_by_key = {_get_spelling_key(name): name for name in ranking}
    labels_by_name = {name: labels_by_key[_get_spelling_key(name)] for name in ranking}
    merged = [f"{name!r} as {label!r}" for name, label in labels_by_name.items() if name != label]
    return labels_by_name, format_count_note(merged, "spelling(s) count as another")


def _find_listed_columns(origin: Path, names: set[str], labels: list[str]) -> dict[str, int]:
    """Map `names`, which are spellings of `labels` or else their indices, to indices."""
    if all(map(is_class_number, names)) and not names <= set(labels):
        columns = {name: int(name) for name in names if int(name) < len(labels)}
    else:
        by_label = {label: index for index, label in enumerate(labels)}
        by_key = {_get_spelling_key(label): index for label, index in by_label.items()}
        columns = {
            name: by_label.get(name, by_key[key])
            for name in names
            if (key := _get_spelling_key(name)) in by_key
        }
    if unknown_names := sorted(names - columns.keys()):
        raise MlatError(f"{origin} uses {format_list(unknown_names)}, which `label_names` lacks.")
    return columns


def create_tag_matrix(
    origin: Path,
    label_lists: Sequence[Collection[str]],
    source: DataSource,
    class_names: list[str] | None = None,
) -> tuple[list[str], LabelMatrix, list[str]]:
    """Return the labels, a matrix with a row for every list in `label_lists`, and notes.

    The labels are `source.label_names`, or else `class_names`, or else the sorted names in use.
    """
    notes: list[str] = []
    names = chain.from_iterable(label_lists)
    if labels := read_label_names(source) or class_names:
        columns = _find_listed_columns(origin, set(names), labels)
    else:
        labels_by_name, notes = merge_spellings(names)
        labels = sort_labels(set(labels_by_name.values()))
        indices = {label: index for index, label in enumerate(labels)}
        columns = {name: indices[label] for name, label in labels_by_name.items()}
    index_lists = [[columns[name] for name in label_list] for label_list in label_lists]
    return labels, create_matrix_from_columns(origin, index_lists, len(labels)), notes
