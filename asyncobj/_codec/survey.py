"""Finds the storages of a pickle that belong only to the tensors at given places.

Such a tensor may be a mere view of the bytes that have come, since no code but the library's will
see it. The survey reads the pickle with a stand-in for every class and function, so it imports
nothing, runs none of the user's code and touches no tensor's bytes.

The sender cannot say this cheaply. Pickle does not tell it when an object refers to a tensor that
has been written before, so it would have to walk every object that it sends, `into` or not.
"""

import copyreg
import itertools
import pickle
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncobj._codec.containers import Place, by_first_key, parts_of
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
        return self._stand_in()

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
    """Return a class that takes whatever a pickle may do to an object, and notes the arguments.

    Calling it gives another such class, because the result of any call may be used as a class, as
    with those that cloudpickle rebuilds. Each result is a new one, since it may be a dict's key.
    """

    def take(*args: object) -> None:
        passed.append(args)

    class Meta(type):
        def __call__(cls, *args: object) -> type:
            take(args)
            return Meta("StandIn", (StandIn,), {"__slots__": ()})

        __setitem__ = take

    class StandIn(metaclass=Meta):
        __slots__ = ()

        def __new__(cls, *args: object, **kwargs: object) -> "StandIn":
            take(args, kwargs)
            return super().__new__(cls)

        def __call__(self, *args: object) -> object:
            return StandIn(*args)

        __setstate__ = __setitem__ = append = extend = add = staticmethod(take)

    return StandIn


def storages_only_at(places: Iterable[Place], file: Any) -> set[int]:
    """Return the numbers of such storages, counted as `Loader.storage` counts them."""
    # All unpicklers share a cache of the classes that have extension codes. So the survey would
    # get real classes from it, and leave its stand-ins there.
    if vars(copyreg)["_inverted_registry"]:
        return set()
    survey = _Survey(file)
    found = _tensors_at(dict.fromkeys(places), survey.load(), survey.passed)
    survey.memo.clear()  # It refers back to the survey, which would then keep the file's memory.
    numbers = {memory.number for memory in found} - _storages_in(survey.passed)
    return {number for number in numbers if number is not None}


def _tensors_at(places: Mapping[Place, None], obj: object, others: list[object]) -> list[_Memory]:
    """Return the tensors at these places of `obj`, and add all else that it holds to `others`."""
    if () in places and isinstance(obj, _Memory) and obj.is_tensor:
        return [obj]
    inner_places = by_first_key(places)
    if not inner_places or not isinstance(obj, (dict, list, tuple)):
        others.append(obj)
        return []
    parts, found = parts_of(obj), []
    others.extend([list(parts), getattr(obj, "__dict__", None)])
    for key, part in parts.items():
        found += _tensors_at(inner_places.get(key, {}), part, others)
    return found


def _storages_in(objects: list[Any]) -> set[int | None]:
    """Return the numbers of all storages that the objects hold. This appends to `objects`."""
    numbers, seen = set(), set()
    for obj in objects:
        if isinstance(obj, _Memory):
            numbers.add(obj.number)
        elif isinstance(obj, (dict, list, tuple, set, frozenset)) and id(obj) not in seen:
            seen.add(id(obj))
            objects.extend(obj)
            if isinstance(obj, dict):
                objects.extend([*obj.values(), getattr(obj, "__dict__", None)])
    return numbers
