"""Normalize and validate the keywords that several public functions take."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from mlat.errors import MlatError
from mlat.seeding import MAX_SEED


def to_list(value: Any) -> list[Any]:
    """Return the items of a sequence, an iterator or an array. Any other value is the only item."""
    if hasattr(value, "tolist"):  # An array or a scalar of NumPy or torch.
        value = value.tolist()
    has_items = isinstance(value, Sequence | Iterator) and not isinstance(value, str)
    return list(value) if has_items else [value]


def to_positive_int(name: str, value: object) -> int:
    """Return the parameter `name` as a built-in int, which JSON can store."""
    if not isinstance(value, Integral):
        raise MlatError(f"`{name}` must be an integer, not {value!r}.")
    if int(value) < 1:
        raise MlatError(f"`{name}` must be at least 1, not {value}.")
    return int(value)


def check_sample_options(limit: int | None, seed: object) -> None:
    if limit is not None:
        to_positive_int("limit", limit)
    if not (isinstance(seed, Integral) and 0 <= int(seed) <= MAX_SEED):
        raise MlatError(f"`seed` must be from 0 to {MAX_SEED}, not {seed}.")
