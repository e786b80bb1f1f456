"""Hash an external method: its source files, and its code as it is loaded in this process.

The files alone would attribute the loaded code's results to an edit made after the import.
"""

import dis
import inspect
import sys
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

import numpy as np
import torch

from mlat.hashing import compute_digest, compute_file_digest
from mlat.models.loaders.source_files import SourceRecorder

LITERAL_TYPES = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
# Besides instances of the user's own classes, the objects whose attributes are hashed.
RECORD_TYPES = (SimpleNamespace, Namespace, torch.nn.Module)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _list_names(code: CodeType, *operations: str) -> set[str]:
    return {item.argval for item in _iterate_instructions(code) if item.opname in operations}


class _ValueSerializer:
    """Converts values to JSON with no path, address or hash order. Library code becomes None.

    Args:
        module_names: The modules whose code is the user's.
        includes_mutable: Whether to include containers, arrays and instances.
    """

    def __init__(self, module_names: Collection[str], *, includes_mutable: bool) -> None:
        self._module_names = module_names
        self._includes_mutable = includes_mutable
        self._visited: dict[int, object] = {}  # The references keep each id unique.

    def _is_user_code(self, value: object) -> bool:
        return getattr(value, "__module__", None) in self._module_names

    def _mark_visited(self, value: object) -> bool:
        """Return False if `value` was visited before."""
        is_new = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_new

    def _expand_modules(self, values: Iterable[object], names: list[str]) -> list[object]:
        """Append the attributes `names` of each of the user's modules among `values`."""
        expanded = list(values)
        module_names = set(self._module_names)
        for value in expanded:  # It grows, which covers submodules.
            if isinstance(value, ModuleType) and value.__name__ in module_names:
                module_names.remove(value.__name__)
                expanded.extend(vars(value)[name] for name in names if name in vars(value))
        return expanded

    def _serialize_function(self, function: FunctionType) -> object:
        code = function.__code__
        # A global that the function assigns is its state, not a setting.
        global_names = _list_names(code, "LOAD_GLOBAL") - _list_names(code, "STORE_GLOBAL")
        references = [function.__globals__.get(name) for name in sorted(global_names)]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                references.append(cell.cell_contents)
        attribute_names = sorted(_list_names(code, "LOAD_ATTR", "LOAD_METHOD"))
        defaults = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
        references = self._expand_modules(references, attribute_names)
        return self.serialize_value((code, defaults, *references))

    def _serialize_mutable(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return self.serialize_value(value.tolist())
            return [value.shape, sha256(value.tobytes()).hexdigest()]
        if isinstance(value, set):
            return self.serialize_value(frozenset(value))
        if isinstance(value, list | dict):
            return self.serialize_value(tuple(value.items() if isinstance(value, dict) else value))
        if isinstance(value, RECORD_TYPES) or self._is_user_code(type(value)):
            return self.serialize_value((type(value), getattr(value, "__dict__", None)))
        return None

    def serialize_value(self, value: object) -> object:
        if isinstance(value, LITERAL_TYPES):
            return repr(value)
        if isinstance(value, tuple):
            return list(map(self.serialize_value, value))
        if isinstance(value, frozenset):
            return sorted(map(repr, map(self.serialize_value, value)))
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, self.serialize_value(value.co_consts)]
        if isinstance(value, property):
            return self.serialize_value(value.fget)
        if isinstance(value, partial):
            return self.serialize_value((value.func, value.args, *value.keywords.items()))
        if callable(value):
            value = inspect.unwrap(value)
        if not self._mark_visited(value):
            return None
        if not isinstance(value, type | FunctionType):
            return self._serialize_mutable(value) if self._includes_mutable else None
        if not self._is_user_code(value):
            return None
        if isinstance(value, FunctionType):
            return self._serialize_function(value)
        # Python adds special attributes to a class at run time, such as pickle's __slotnames__.
        members = [item for name, item in vars(value).items() if callable(item) or name[:2] != "__"]
        return self.serialize_value((*value.__bases__, *members))


def compute_method_digest(function: FunctionType, *, includes_mutable: bool) -> str:
    """Hash the user's files that `function` imports, and the loaded code and values that it uses.

    `includes_mutable` adds the current contents of containers, arrays and instances.
    """
    files = SourceRecorder().hash_files([function.__module__])
    if (path := Path(function.__code__.co_filename)).is_file():  # A notebook has no file.
        files[path.absolute()] = compute_file_digest(path)
    module_names = {function.__module__} | {
        name
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and Path(file).absolute() in files
    }
    serializer = _ValueSerializer(module_names, includes_mutable=includes_mutable)
    return compute_digest(sorted(set(files.values())), serializer.serialize_value(function))
