"""Normalize the arguments that describe a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from mlat.errors import MlatError, create_unknown_error
from mlat.models.loaders.label_names import parse_label_names

Size: TypeAlias = int | Sequence[int]

MODEL_OUTPUTS = ("logits", "probabilities")


def check_model_output(model_output: str | None) -> None:
    """Raise MlatError unless `model_output` is None or one of `MODEL_OUTPUTS`."""
    if model_output not in (None, *MODEL_OUTPUTS):
        raise create_unknown_error("`model_output`", str(model_output), MODEL_OUTPUTS)


def to_size(size: Size) -> tuple[int, int]:
    """Return (height, width) from one side or a pair."""
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or (sides < 1).any():
        raise MlatError(f"`size` must be a positive integer or (height, width), not {size!r}.")
    return int(sides[0]), int(sides[-1])


def to_image_size(shape: Size) -> tuple[int, int]:
    """Return (height, width) from a size, or from a shape with the channels first or last."""
    sides = np.ravel(shape).tolist()
    is_channels_last = len(sides) > 2 and sides[-1] in (1, 3) and sides[-3] not in (1, 3)
    return to_size(sides[-3:-1] if is_channels_last else sides[-2:])


def to_label_list(labels: Iterable[object] | None) -> list[str]:
    """Return names in output order, from a sequence or a mapping between indices and names."""
    if isinstance(labels, Mapping):
        if names := parse_label_names(labels):
            return names
    elif not isinstance(labels, str | set | frozenset):
        return [] if labels is None else list(map(str, labels))
    raise MlatError(
        "`labels` must be a list of names in output order, or a dict between indices and names, "
        f"not {repr(labels)[:60]}."
    )


def to_float_list(parameter: str, values: float | Sequence[float]) -> list[float]:
    """Return a number, sequence, array or tensor as a flat list. Errors name `parameter`."""
    try:
        return torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise MlatError(f"`{parameter}` must be one or more numbers, not {values!r}.") from error
