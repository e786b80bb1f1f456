"""Unpickle checkpoints and NumPy arrays as data, without running the code that they name."""

import pickle
import pickletools
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlat.artifacts.model_file import open_tensors, read_tensors
from mlat.errors import MlatError, get_first_line
from mlat.models.loaders.state_dicts import Weights

MAX_NESTING = 4
# A magic number, a version, system information and the content precede the tensors' bytes.
LEGACY_PICKLE_COUNT = 4
PLAIN_TYPE_CODE = re.compile(r"[iuf][1248]|U[1-9]\d*")


class _Stub:
    """Replaces every class and function that a pickle names, so that none of its code runs."""

    arguments: tuple[object, ...] = ()
    state: object = None

    def __init__(self, *arguments: object, **options: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Stub


def _decode_buffer(dtype: object, data: bytes) -> np.ndarray[Any, Any] | None:
    """Return `data` as a flat array, if the stub `dtype` describes numbers or strings."""
    match dtype:
        case _Stub(arguments=(str(code), *_), state=(_, str(byte_order), *_)):
            if PLAIN_TYPE_CODE.fullmatch(code):
                return np.frombuffer(data, byte_order + code)
    return None


def _decode_array(value: object) -> np.ndarray[Any, Any] | None:
    """Return the NumPy array of numbers or strings for which `value` is the stub, if it is one."""
    match value:
        case _Stub(state=(1, tuple(shape), dtype, bool(is_fortran), bytes(data))):
            if (values := _decode_buffer(dtype, data)) is not None:
                return values.reshape(shape, order="F" if is_fortran else "C")
    return None


def _decode_scalar(value: object) -> object:
    """Return a Python number or string if `value` is a NumPy scalar's stub, or else `value`."""
    match value:
        case _Stub(arguments=(dtype, bytes(data))):
            if (values := _decode_buffer(dtype, data)) is not None and values.size == 1:
                return values.item()
    return value


def _convert_stubs(value: object, depth: int = 0) -> object:
    """Return `value`, with the stubs of objects as dicts, and those of 1-D arrays as lists."""
    if depth > MAX_NESTING:
        return value
    match value:
        case Mapping() as mapping:
            return {
                _decode_scalar(key): _convert_stubs(item, depth + 1)
                for key, item in mapping.items()
            }
        case _Stub(state=Mapping() as attributes):
            return _convert_stubs(attributes, depth)
        case _Stub(arguments=(_, {"data": data})):  # A pandas Index, such as a table's columns.
            return _convert_stubs(data, depth + 1)
        case _Stub(state=(1, (int(),), _, _, list(items))) | list(items) | tuple(items):
            return list(map(_decode_scalar, items))
        case _Stub(state=(1, (int(),), *_)) if (array := _decode_array(value)) is not None:
            return array.tolist()
    return _decode_scalar(value)


def _list_legacy_globals(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [
            str(argument).replace(" ", ".").replace("__builtin__", "builtins")
            for _ in range(LEGACY_PICKLE_COUNT)
            for opcode, argument, _ in pickletools.genops(file)
            if opcode.name == "GLOBAL"
        ]


def _unpickle_checkpoint(path: Path) -> object:
    try:
        class_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:  # It does not list the format from before PyTorch 1.6.
        class_names = _list_legacy_globals(path)  # torch's own allowlist takes precedence.
    stubs: list[Any] = [
        (OrderedDict if name.lower().endswith("dict") else _Stub, name) for name in class_names
    ]
    with torch.serialization.safe_globals(stubs):
        return torch.load(path, map_location="cpu", weights_only=True)


def _find_state_dicts(
    value: object, prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, Weights]]:
    if isinstance(value, Mapping) and depth < MAX_NESTING:
        entries = {key: item for key, item in value.items() if isinstance(key, str)}
        if tensors := {key: item for key, item in entries.items() if isinstance(item, Tensor)}:
            yield prefix, tensors
        for key, item in entries.items():
            yield from _find_state_dicts(item, f"{prefix}{key}.", depth + 1)


def read_checkpoint(path: Path) -> tuple[dict[str, Weights], object]:
    """Return the state dicts in `path` by key prefix (such as `state_dict.`), and the metadata."""
    if path.suffix.lower() == ".safetensors":
        with open_tensors(path, "pt") as file:
            return {"": read_tensors(path)}, file.metadata()
    try:
        content = _unpickle_checkpoint(path)
        state_dicts, metadata = dict(_find_state_dicts(content)), _convert_stubs(content)
    except Exception as error:  # Unpickling a damaged file may raise any exception type.
        cause = re.search(r"WeightsUnpickler error:\s*(.+)", str(error))
        raise MlatError(
            f"{path} is truncated, or is not a PyTorch checkpoint of plain weights "
            f"({(cause[1] if cause else get_first_line(error))[:80]}). Save it with "
            "torch.save(model.state_dict(), ...)."
        ) from error
    if not state_dicts:
        raise MlatError(
            f"{path} holds no state dict. If it holds a whole pickled model, which mlat never "
            "runs, save model.state_dict() instead."
        )
    return state_dicts, metadata


def read_pickled_array(path: Path) -> np.ndarray[Any, Any]:
    """Return the NumPy array in the pickle `path`, or raise ValueError if it has other content."""
    with path.open("rb") as file:
        array = _decode_array(_StubUnpickler(file).load())
    if array is None:
        raise ValueError("it is not one float array in pickle protocol 3 or 4")
    return array
