"""Apply a user's preprocessing options to a model's default preprocessing."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
from PIL import ImageColor

from mlat.data.preprocessing import Preprocessing, compute_resize_size
from mlat.errors import MlatError, create_unknown_error

OPTION_NAMES = (*(field.name for field in fields(Preprocessing)), "crop_fraction")

# A complete `Preprocessing`, or values by OPTION_NAMES. A value of None keeps the default.
PreprocessingLike = Preprocessing | Mapping[str, Any]


def _to_numbers(name: str, value: object, count: int) -> tuple[float, ...]:
    """Return `count` numbers from one number or `count` of them."""
    try:
        return tuple(np.broadcast_to(np.asarray(value, dtype=float), count).tolist())
    except (TypeError, ValueError):
        expected = "a number" if count == 1 else f"one number or {count}"
        raise MlatError(f"`{name}` must be {expected}, not {value!r}.") from None


def _normalize_option(name: str, value: Any) -> Any:
    if name not in OPTION_NAMES:
        raise create_unknown_error("preprocessing option", name, OPTION_NAMES)
    if name == "pad_color" and isinstance(value, str):
        try:
            return ImageColor.getcolor(value, "RGB")
        except ValueError:
            raise MlatError(
                f"`pad_color` must be a colour name or red, green and blue, not {value!r}."
            ) from None
    if name == "crop_fraction":
        return _to_numbers(name, value, 1)[0]
    if count := {"resize_size": 2, "pad_color": 3, "value_range": 2}.get(name):
        return _to_numbers(name, value, count)
    return str(value).lower().replace("gray", "grey")


def normalize_preprocessing_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not None, with lowercase names and tuples of numbers."""
    return {
        name: _normalize_option(name, value) for name, value in options.items() if value is not None
    }


def override_preprocessing(
    default: Preprocessing, size: tuple[int, int], options: PreprocessingLike | None
) -> Preprocessing:
    """Return `default` with `options` applied, for a model whose input size is `size`.

    Where `default` is a plain stretch, `crop_fraction` and `resize_size` imply `resize="crop"`.
    Where it has no padding, `pad_color` implies `resize="pad"`. A change of `resize` discards the
    default's `resize_size`.
    """
    if isinstance(options, Preprocessing):
        return options
    if not isinstance(options, Mapping | None):
        raise MlatError(f"`preprocessing` must be a dict of options, not {options!r}.")
    values = normalize_preprocessing_options(options or {})
    if "crop_fraction" in values:
        if "resize_size" in values:
            raise MlatError("`crop_fraction` and `resize_size` both set the crop. Give one.")
        values["resize_size"] = compute_resize_size(size, values.pop("crop_fraction"))
    if "pad_color" in values and default.resize not in ("pad", "letterbox"):
        values.setdefault("resize", "pad")
    if "resize_size" in values and (default.resize, default.resize_size) == ("stretch", None):
        values.setdefault("resize", "crop")
    if values.get("resize", default.resize) != default.resize:
        values.setdefault("resize_size", None)
    if values.get("resize_size") == size:
        values["resize_size"] = None
    return replace(default, **values)


def check_preprocessing_options(options: PreprocessingLike | None) -> None:
    """Raise MlatError for invalid `options`, before the model and its size are known."""
    override_preprocessing(Preprocessing(), (224, 224), options)
