"""Read the thresholds, input size and normalization that a checkpoint stores beside its weights."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mlat.errors import MlatError, format_list
from mlat.labels import match_labels, normalize_label
from mlat.models.loaders.arguments import to_float_list, to_image_size
from mlat.models.loaders.importers import ImportOptions
from mlat.models.loaders.label_names import decode_text

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# These patterns match keys after `normalize_label`.
CONFIG_KEY = re.compile(r"args|cfg|config|hparams|hyperparameters|meta(data)?|preprocess(ing)?")
THRESHOLDS_KEY = re.compile(r"(best|optimal|tuned|(per)?(class|label))?thresholds?")
# By priority, with the largest plausible side. A larger `input_size` is a count of features.
MAX_SIDES_BY_SIZE_KEY = {
    re.compile(r"cropsize"): math.inf,
    re.compile(r"(img|image)(size|sz)"): math.inf,
    re.compile(r"input(size|sz)"): 1000,
}
MEAN_KEY = re.compile(r"(img|image|norm|pixel)?mean")
STD_KEY = re.compile(r"(img|image|norm|pixel)?std")


def _list_entries(section: object) -> list[tuple[str, Any]]:
    items = section.items() if isinstance(section, Mapping) else ()
    return [
        (str(key), decode_text(value) if isinstance(value, str) else value) for key, value in items
    ]


def _find_setting(
    entries: list[tuple[str, Any]],
    pattern: re.Pattern[str],
    parse_value: Callable[[Any], Value | None],
    parameter: str,
) -> Value | None:
    """Return the value of the keys that match `pattern`, or raise if they disagree."""
    keys_by_value = {
        parsed: key
        for key, value in entries
        if pattern.fullmatch(normalize_label(key))
        and value is not None
        and (parsed := parse_value(value)) is not None
    }
    if len(keys_by_value) > 1:
        raise MlatError(
            f"The checkpoint stores different values under {format_list(keys_by_value.values())}. "
            f"Give the one that you deploy with `{parameter}`."
        )
    return next(iter(keys_by_value), None)


def _parse_size(value: Any, max_side: float) -> tuple[int, int] | None:
    with suppress(MlatError, ValueError):
        sides = np.ravel(value).tolist()
        # Three or more numbers without a channel count are a schedule of sizes.
        is_one_size = len(sides) <= 2 or 1 in sides or 3 in sides
        if is_one_size and max(size := to_image_size(value)) <= max_side:
            return size
    return None


def _collapse_equal_values(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(values[:1] if len(set(values)) == 1 else values)


def _parse_channel_values(value: Any) -> tuple[float, ...] | None:
    """Return one number per channel. A scalar `mean` is more often the mean of a score."""
    with suppress(MlatError, ValueError):
        if np.ndim(value) and len(values := to_float_list("mean", value)) in (1, 3):
            return _collapse_equal_values(values)
    return None


def _parse_thresholds(value: Any, labels: Sequence[str]) -> tuple[float, ...] | None:
    if isinstance(value, Mapping | Sequence) and not value:
        return None
    if isinstance(value, Mapping):
        keys = list(map(str, value))
        indices = match_labels(labels, keys)
        if None in indices and len(keys) == len(labels):
            indices = match_labels(list(map(str, range(len(labels)))), keys)
        stored = list(value.values())
        value = [None if index is None else stored[index] for index in indices]
    with suppress(MlatError):
        thresholds = to_float_list("thresholds", value)
        if len(thresholds) in (1, len(labels)) and all(0 < item < 1 for item in thresholds):
            return _collapse_equal_values(thresholds)
    raise MlatError(
        f"The checkpoint stores thresholds, but not one probability for all or each of its "
        f"{len(labels)} labels. Give those that you deploy with `thresholds`."
    )


def _find_normalization(entries: list[tuple[str, Any]], options: ImportOptions) -> dict[str, Any]:
    """Return the stored `mean` and `std` that `options` lacks, in units of its `value_range`."""
    if options.mean and options.std:
        return {}
    mean = _find_setting(entries, MEAN_KEY, _parse_channel_values, "mean")
    std = _find_setting(entries, STD_KEY, _parse_channel_values, "std")
    if not (mean and std and min(std) > 0):
        return {}
    white = 255 if max(*mean, *std) > 1 else 1
    value_range = tuple(options.preprocessing.get("value_range", (0, 1)))
    if value_range not in ((0, 1), (0, white)):
        return {}
    return {
        name: [value / (white / value_range[1]) for value in values]
        for name, values in (("mean", mean), ("std", std))
        if not getattr(options, name)
    }


def apply_stored_settings(
    options: ImportOptions, metadata: object, labels: Sequence[str]
) -> ImportOptions:
    """Return `options`, with its unset fields read from a checkpoint's `metadata`.

    `labels` name the outputs. Thresholds are read at the top level only, since a training
    configuration has thresholds for other purposes.
    """
    top_entries = _list_entries(metadata)
    entries = list(top_entries)
    for key, section in top_entries:
        if CONFIG_KEY.fullmatch(normalize_label(key)):
            entries += _list_entries(section)

    settings: dict[str, Any] = {}
    if labels and not options.thresholds:
        settings["thresholds"] = _find_setting(
            top_entries,
            THRESHOLDS_KEY,
            lambda value: _parse_thresholds(value, labels),
            "thresholds",
        )
    if not options.size:
        sizes = (
            _find_setting(entries, pattern, partial(_parse_size, max_side=max_side), "size")
            for pattern, max_side in MAX_SIDES_BY_SIZE_KEY.items()
        )
        settings["size"] = next(filter(None, sizes), None)
    settings |= _find_normalization(entries, options)
    settings = {name: value for name, value in settings.items() if value}
    if settings:
        names = format_list(f"`{name}`" for name in settings)
        logger.info(f"Read from the checkpoint: {names}.")
    return replace(options, **settings, is_mean_stored="mean" in settings)
