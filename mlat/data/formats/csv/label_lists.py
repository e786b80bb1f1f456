"""Parse cells that contain a list of labels."""

import ast
import json
import re
import unicodedata
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from mlat.data.formats.binary_values import UNKNOWN_WORDS
from mlat.errors import MlatError

SEPARATOR_NAMES = {"space": " ", "tab": "\t", "\\t": "\t", "comma": ",", "none": "\n"}

ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d++(?:\.\d*+)?|True|False|nan"""

# A list, tuple or set literal from Python, JSON or NumPy, which omits the commas.
LIST_LITERAL = re.compile(rf"[\[({{]\s*(?:(?:{ITEM})[\s,]*+)*+[\])}}]|set\(\)")


# The type names that NumPy and torch print around an array or an item.
TYPE_NAMES = re.compile(
    rf"\A(?:array|tensor)\((\[.*\]).*\)\Z|\bnp\.\w+\(({ITEM})\)|\bnp\.(True|False)_", re.S
)
INTEGER = re.compile(r"-?\d+(\.0*)?")
VECTOR_ITEM = re.compile(r"-?[01](\.0*)?|true|false|nan", re.I)
SEPARATORS = ",;|\t\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{IDEOGRAPHIC COMMA}"
# These may also be part of a name.
RARE_SEPARATORS = "/+&"

Tags = Mapping[str, list[str]]


def _parse_list_item(text: str) -> str:
    if text[0] not in "'\"":
        return re.sub(r"\.0*$", "", text)
    try:
        return str((json.loads if text[0] == '"' else ast.literal_eval)(text)).strip()
    except (ValueError, SyntaxError):
        return text[1:-1]


def _is_space_separated(path: Path, cells: Collection[str], has_cell_per_label: bool) -> bool:
    """Infer whether `a b` is two labels: labels recombine, but a name's words rarely do."""
    words = [cell.split() for cell in cells]
    distinct = {word for cell_words in words for word in cell_words}
    if all(INTEGER.fullmatch(word) or VECTOR_ITEM.fullmatch(word) for word in distinct):
        return True
    if has_cell_per_label:
        return False
    if len(cells) > len(distinct) or any("_" in cell and " " in cell for cell in cells):
        return True
    if sum(len(set(cell_words)) for cell_words in words) == len(distinct):
        return False
    example = min(cell for cell in cells if " " in cell)
    raise MlatError(
        f"In {path}, {example!r} could be one label or several. "
        'Specify which with `label_separator="none"` or `label_separator="space"`.'
    )


def _check_no_rare_separator(path: Path, cells: Collection[str]) -> None:
    """Raise MlatError if a cell joins other cells, as `cat/dog` does beside `cat` and `dog`."""
    for separator in RARE_SEPARATORS:
        for cell in sorted(cell for cell in cells if separator in cell):
            if all(part.strip() in cells for part in cell.split(separator)):
                raise MlatError(
                    f"In {path}, {cell!r} could be one label or several. Specify which with "
                    f'`label_separator="none"` or `label_separator="{separator}"`.'
                )


def _check_separator_is_not_stray(path: Path, cells: Collection[str], separator: str) -> None:
    """Raise MlatError if most `cells` lack `separator` and look like lists with spaces."""
    other_cells = [cell for cell in cells if separator not in cell]
    words = {word for cell in other_cells for word in cell.split()}
    items = [item.strip() for cell in cells if separator in cell for item in cell.split(separator)]
    # In `left arm|right leg`, the spaces are part of the names.
    has_phrases = 2 * sum(" " in item and item in cells for item in items) > len(items)
    if len(other_cells) > max(len(words), len(cells) / 2) and not has_phrases:
        example = min(cell for cell in cells if separator in cell)
        raise MlatError(
            f"In {path}, spaces seem to separate the labels, but {example[:60]!r} has "
            f"{separator!r}. Fix that cell, or specify `label_separator`."
        )


def _detect_separator(
    path: Path, cells: Collection[str], has_cell_per_label: bool
) -> tuple[str, list[str]]:
    separators = [separator for separator in SEPARATORS if any(separator in cell for cell in cells)]
    if len(separators) > 1:
        raise MlatError(
            f"The labels in {path} could be separated by {' or '.join(map(repr, separators))}. "
            "Specify which with `label_separator`."
        )
    if separators or any("\n" in cell for cell in cells):
        separator = separators[0] if separators else "\n"
        _check_separator_is_not_stray(path, cells, separator)
        return separator, []
    _check_no_rare_separator(path, cells)
    if not any(" " in cell for cell in cells):
        return "\n", []
    if _is_space_separated(path, cells, has_cell_per_label):
        return " ", [
            f'Spaces separate the labels in {path.name}. If not: `label_separator="none"`.'
        ]
    return "\n", [f'Each cell of {path.name} is one label. If not: `label_separator="space"`.']


def split_tags(
    path: Path,
    cells: Collection[str],
    separator: str | None,
    has_cell_per_label: bool,
    default_separator: str | None = None,
) -> tuple[Tags, list[str]]:
    """Parse the distinct `cells` into label names, and return them with notes.

    `separator` is detected if it is None. `has_cell_per_label` means that images have several rows
    or label columns. `default_separator` replaces detection, for cells that are not list literals.
    """
    tags: dict[str, list[str]] = {
        cell: [] for cell in cells if not cell or cell.lower() in UNKNOWN_WORDS
    }
    texts = {
        cell: unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ")
        for cell in cells
        if cell not in tags
    }
    if separator is None:
        for cell, text in texts.items():
            if "(" in text or "np." in text:  # Much faster than the pattern.
                texts[cell] = TYPE_NAMES.sub(r"\1\2\3", text)
        find_items, parse_item = re.compile(ITEM).findall, cache(_parse_list_item)
        for cell in [cell for cell, text in texts.items() if LIST_LITERAL.fullmatch(text)]:
            tags[cell] = list(filter(None, map(parse_item, find_items(texts.pop(cell)))))
        # `[a, b]` is a list, but `[a]` alone may be a label's name.
        if all(re.fullmatch(r"\[[^\[\]]*\]", cell) for cell in texts) and "," in "".join(texts):
            texts = {cell: text[1:-1] for cell, text in texts.items()}
        elif malformed := [cell for cell in texts if cell.startswith(("['", '["', "[{", '{"'))]:
            raise MlatError(f"In {path}, {min(malformed)[:60]!r} is not a list of names. Fix it.")
        separator = default_separator
    if separator is None:
        separator, notes = _detect_separator(path, set(texts.values()), has_cell_per_label)
    else:
        separator, notes = SEPARATOR_NAMES.get(separator, separator) or "\n", []
    for cell, text in texts.items():
        items = text.replace(separator, "\n").splitlines()
        tags[cell] = [name for name in map(str.strip, items) if name]
    # pandas saves a column of class numbers as floats if it has a blank.
    if all(INTEGER.fullmatch(name) for names in tags.values() for name in names):
        tags = {cell: [name.partition(".")[0] for name in names] for cell, names in tags.items()}
    return tags, notes


def is_binary_vectors(label_lists: Collection[list[str]]) -> bool:
    """Return whether `label_lists` are vectors such as `[0, 1, 0]`, not lists of class numbers."""
    vectors = [items for items in label_lists if items]
    return (
        len({len(items) for items in vectors}) == 1
        and len(vectors[0]) > 1
        and all(VECTOR_ITEM.fullmatch(item) for items in vectors for item in set(items))
        # Beside empty lists, `0 1` may be two classes, but `0 0` is a vector.
        and (len(vectors) == len(label_lists) or any(len({*row}) < len(row) for row in vectors))
    )
