"""Read the names of a network's outputs from a checkpoint's metadata or a Hub config."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mlat.errors import MlatError, format_list, get_first_line
from mlat.labels import normalize_label
from mlat.limits import MAX_LABELS

_NOUN = r"(class(es)?|labels?|categor(y|ies)|pathologies)(names?|list|map|mapping)?"

_INDEX = r"(idx|ids?|index|indices)"

# Matches a normalized key: classes, class_names, idx_to_class, label2id and so on.
LABEL_KEY = re.compile(
    rf"({_INDEX}(to|2))?{_NOUN}((to|2)?{_INDEX})?"
    rf"|{_INDEX}(to|2)(name|tag)s?|(name|tag)s?(to|2){_INDEX}"
    r"|(target|output|tag)names|(label|target)(cols|columns)"
)

# These may name other objects, such as parameters, when they are below the top level.
TOP_LEVEL_KEYS = {"names", "vocab"}

PLACEHOLDER_LABEL = re.compile(r"LABEL_\d+")

MAX_DEPTH = 4


def _is_index(value: object) -> bool:
    return type(value) in (int, str) and str(value).isdecimal() and int(str(value)) < MAX_LABELS


def parse_label_names(value: object, output_count: int = 0) -> list[str] | None:
    """Return names in output order, from a list or from a mapping between indices and names.

    An output that a mapping omits is named `output_INDEX`.
    """
    if isinstance(value, Mapping) and value:
        for pairs in (list(value.items()), [(index, name) for name, index in value.items()]):
            if all(_is_index(index) and isinstance(name, str) for index, name in pairs):
                names = {int(index): name for index, name in pairs}
                indices = range(max(output_count, max(names) + 1))
                return [names.get(index, f"output_{index}") for index in indices]
    if isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value):
        return list(value)
    return None


def decode_text(text: str) -> object:
    """Decode a safetensors or ONNX metadata string: JSON, a Python literal, or names."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith(("[", "{", "(")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(text)
        return None
    names = re.split(r"\s*\n\s*" if "\n" in text.strip() else r"\s*,\s*", text.strip())
    return names if len(names) > 1 else None


def read_id2label(config: Mapping[str, Any]) -> list[str]:
    """Return the output names in a transformers `config`. A repeated name gains its index."""
    try:
        # transformers omits `id2label` if it has its default value.
        id2label = config.get("id2label") or {
            index: f"LABEL_{index}" for index in range(config.get("num_labels", 2))
        }
        names = [str(id2label[key]) for key in sorted(id2label, key=int)]
    except (LookupError, TypeError, ValueError) as error:
        raise MlatError(f"The model has an invalid id2label: {get_first_line(error)}.") from error
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def drop_placeholders(names: list[str]) -> list[str] | None:
    """Return `names`, or None if they are the `LABEL_0` and so on of an unnamed model."""
    return None if all(map(PLACEHOLDER_LABEL.fullmatch, names)) else names


def _find_candidates(metadata: object, depth: int = 0) -> Iterator[tuple[str, list[str]]]:
    if isinstance(metadata, Mapping) and depth < MAX_DEPTH:
        for key, stored in metadata.items():
            value = decode_text(stored) if isinstance(stored, str) else stored
            normalized_key = normalize_label(str(key))
            is_label_key = LABEL_KEY.fullmatch(normalized_key) or (
                depth == 0 and normalized_key in TOP_LEVEL_KEYS
            )
            names = parse_label_names(value) if is_label_key else None
            if names is None:
                yield from _find_candidates(value, depth + 1)
            elif drop_placeholders(names):
                yield key, names


def find_label_names(metadata: object) -> list[str] | None:
    """Return the output names stored anywhere in `metadata`, and raise if they conflict."""
    keys_by_names = {tuple(names): key for key, names in _find_candidates(metadata)}
    if len(keys_by_names) > 1:
        raise MlatError(
            f"The checkpoint stores different label names under "
            f"{format_list(keys_by_names.values())}. "
            "Give the outputs' names in order with `labels`."
        )
    return next(map(list, keys_by_names), None)
