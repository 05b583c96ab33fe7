"""Finds the storages of a pickle that belong only to tensors in plain dicts, lists and tuples.

It reads the pickle with a stand-in for every class and function, so it imports nothing, runs none
of the user's code and touches no tensor's bytes.
"""

import itertools
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from asyncobj._compat.torch_private import (
    rebuild_dense,
    rebuild_dense_with_dtype,
    rebuild_parameter,
)

_TENSOR_REBUILDERS = {
    (function.__module__, function.__name__)
    for function in (rebuild_dense, rebuild_dense_with_dtype, rebuild_parameter)
}


@dataclass(eq=False)
class _Memory:
    number: int | None  # Among the storages whose bytes are outside the pickle.
    is_tensor: bool


class _Survey(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, buffers=itertools.repeat(b""))
        self.passed: list[object] = []  # Whatever other code would get to see.
        self._numbers = itertools.count()
        self._persistent: dict[int, _Memory] = {}
        self._stand_in = _stand_in(self.passed)

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "asyncobj._codec.load" and name in ("tensor", "storage"):
            return lambda data, *_: self._memory(data, is_tensor=name == "tensor")
        if (module, name) in _TENSOR_REBUILDERS:
            return self._rebuild
        return self._stand_in

    def persistent_load(self, persistent_id: Any) -> object:
        _, key, data, _, _ = persistent_id
        if key >= 0 and key not in self._persistent:
            self._persistent[key] = self._memory(data, is_tensor=False)
        return self._persistent.get(key)

    def _memory(self, data: object, is_tensor: bool) -> _Memory:
        return _Memory(None if type(data) is bytes else next(self._numbers), is_tensor)

    def _rebuild(self, inner: object, *_: object) -> object:
        return _Memory(inner.number, is_tensor=True) if isinstance(inner, _Memory) else inner


def _stand_in(passed: list[object]) -> type:
    class StandIn:
        def __new__(cls, *args: object, **kwargs: object) -> "StandIn":
            passed.append((args, kwargs))
            return super().__new__(cls)

        def _take(self, *args: object) -> "StandIn":
            passed.append(args)
            return self

        __call__ = __setstate__ = __setitem__ = append = extend = add = _take

    return StandIn


def plain_storages(file: Any) -> set[int]:
    """Return the numbers of such storages, counted as `Loader.storage` counts them."""
    survey = _Survey(file)
    found = _memories([survey.load()], survey.passed)
    survey.memo.clear()  # It refers back to the survey, which would then keep the file's memory.
    kept = [memory for memory in found if not memory.is_tensor]
    kept += _memories(survey.passed, survey.passed)
    numbers = {memory.number for memory in found} - {memory.number for memory in kept}
    return {number for number in numbers if number is not None}


def _memories(objects: list[Any], others: list[object]) -> list[_Memory]:
    """Walk plain containers by appending to `objects`. Keys, sets and attributes go to `others`."""
    found, seen = [], set()
    for obj in objects:
        if isinstance(obj, _Memory):
            found.append(obj)
        elif isinstance(obj, (dict, list, tuple, set, frozenset)) and id(obj) not in seen:
            seen.add(id(obj))
            parts: Iterable[object] = obj.values() if isinstance(obj, dict) else obj
            (others if isinstance(obj, (set, frozenset)) else objects).extend(parts)
            if isinstance(obj, dict):
                others.extend([*obj, *getattr(obj, "__dict__", {}).values()])
    return found
