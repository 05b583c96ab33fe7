"""Torch's ReduceOp, applied leaf by leaf through mappings, dataclasses, lists and tuples.

A training loop reduces a few Python numbers at every step. So each level of the walk makes only
quick checks, and puts a path or a difference into words only for an error.
"""

import copy
import dataclasses
import functools
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed import ReduceOp

from asyncobj._api import arithmetic, extremes, keyed_sums
from asyncobj._api.leaves import TYPES_WITH_DTYPE, Leaves
from asyncobj._call.results import Objects
from asyncobj._codec.containers import parts_of, rebuild

Op = Callable[[Any, Any], Any] | ReduceOp | ReduceOp.RedOpType

# What each rank has at one place in its object. A reduction's ranks count from 0 without gaps, so
# a position here is a rank.
_Values = Sequence[Any]
# The way to a place: None for the whole object, or else the container's path, itself and the key.
_Path = tuple[Any, object, object] | None


class _Reduction(NamedTuple):
    of_numbers: Callable[[Leaves], object]  # For Python's own numbers, which need no dtype.
    of_leaves: Callable[[Leaves], object]


_BY_NAME = {
    "SUM": _Reduction(arithmetic.sum_of_numbers, arithmetic.sum_of_leaves),
    "AVG": _Reduction(arithmetic.mean_of_numbers, arithmetic.mean_of_leaves),
    "PRODUCT": _Reduction(arithmetic.product_of_numbers, arithmetic.product_of_leaves),
    "MIN": _Reduction(extremes.MIN.of_numbers, extremes.MIN.of_leaves),
    "MAX": _Reduction(extremes.MAX.of_numbers, extremes.MAX.of_leaves),
}
_NAMES = {getattr(ReduceOp, name): name for name in _BY_NAME}

_PYTHON_NUMBERS = frozenset({bool, int, float, complex})
_LEAF_TYPES = (*TYPES_WITH_DTYPE, numbers.Number)
_ELEMENTWISE_ADDS = (torch.Tensor.__add__, np.ndarray.__add__, np.ma.MaskedArray.__add__)


def combiner(op: Op) -> Callable[[Objects], object]:
    """Return the function that makes one object out of each rank's."""
    if op is operator.add:
        return _add_all
    name = name_of(op)
    if name:
        reduction = _BY_NAME[name]
        return lambda objects: _combine(reduction, list(objects.values()), None)
    if not callable(op):
        raise TypeError(f"op must be a function of two objects or a ReduceOp, not {op!r}")
    function: Any = op
    return lambda objects: functools.reduce(function, objects.values())


def is_built_in(op: Op) -> bool:
    """Return whether an op runs none of the user's code when it is given built-in data."""
    return op is operator.add or isinstance(op, (ReduceOp.RedOpType, ReduceOp))


def name_of(op: Op) -> str:
    """Return a ReduceOp's name, or "" for a function. A ReduceOp is callable too."""
    if isinstance(op, ReduceOp.RedOpType):
        op_type: Any = op
    elif isinstance(op, ReduceOp):
        op_type = op.op  # type: ignore[attr-defined]
    else:
        return ""
    name = _NAMES.get(op_type)  # Torch takes many times as long to give `op_type.name`.
    if name is None:
        raise ValueError(f"op must be one of ReduceOp.{', '.join(_BY_NAME)}, not {op_type.name}")
    return name


def _add_all(objects: Objects) -> object:
    """Apply the default op. It is `+`, except that numbers with a dtype add up as in SUM."""
    values = list(objects.values())
    if _PYTHON_NUMBERS.issuperset(map(type, values)):
        return functools.reduce(operator.add, values)
    if all(map(_adds_as_numbers_do, values)):
        return arithmetic.sum_of_leaves(values)
    if keyed_sums.are_keyed(values):
        return keyed_sums.sum_by_key(values)
    return functools.reduce(_add, values)


def _adds_as_numbers_do(value: object) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value).__add__ in _ELEMENTWISE_ADDS  # A subclass may have a `+` of its own.
    return isinstance(value, (numbers.Number, np.bool_))


def _add(first: Any, second: Any) -> object:
    if (
        isinstance(first, dict)
        and not hasattr(first, "__add__")
        and not hasattr(second, "__radd__")
    ):
        raise TypeError(
            "unsupported operand type(s) for +: the default op cannot add dicts. To add them key "
            "by key, pass op=torch.distributed.ReduceOp.SUM."
        )
    return first + second


def _combine(reduction: _Reduction, values: _Values, path: _Path) -> object:
    types = set(map(type, values))
    if types <= _PYTHON_NUMBERS:
        return reduction.of_numbers(values)
    if types == {dict}:
        return _combine_parts(reduction, values, values[0], path)

    first = values[0]
    if isinstance(first, (list, tuple)):
        if len(types) > 1 or len(set(map(len, values))) > 1:
            _check_outlines(values, path)
        items = {
            index: _combine(reduction, at_index, (path, first, index))
            for index, at_index in enumerate(zip(*values, strict=True))
        }
        return rebuild(first, items)

    _check_outlines(values, path)
    if first is None:
        return None
    if isinstance(first, _LEAF_TYPES):
        try:
            return reduction.of_leaves(values)
        except OverflowError as error:
            raise OverflowError(f"cannot reduce {_spell(path)}: {error}") from None
    if not isinstance(first, Mapping) and not _is_record(first):
        raise TypeError(
            f"a ReduceOp needs numbers, tensors or arrays, but {_spell(path)} is {_outline(first)}"
        )
    return _rebuilt(first, _combine_parts(reduction, _parts_by_rank(values), first, path))


def _combine_parts(
    reduction: _Reduction, parts: Sequence[dict[Any, Any]], container: object, path: _Path
) -> dict[Any, Any]:
    """Combine one plain dict from each rank, key by key."""
    if len(set(map(len, parts))) > 1:
        raise _keys_error(parts, path)
    combined = {}
    for key in parts[0]:
        try:
            at_key = [part[key] for part in parts]
        except KeyError:
            raise _keys_error(parts, path) from None
        combined[key] = _combine(reduction, at_key, (path, container, key))
    return combined


def _is_record(obj: object) -> bool:
    return dataclasses.is_dataclass(obj) and not isinstance(obj, (type, Mapping, list, tuple))


def _parts_by_rank(containers: _Values) -> list[dict[Any, Any]]:
    parts = [_parts(container) for container in containers]
    if not all(isinstance(container, Counter) for container in containers):
        return parts
    zeros = {key: _zero_like(count) for part in parts for key, count in part.items()}
    return [zeros | part for part in parts]


def _parts(obj: Any) -> dict[Any, Any]:
    if not _is_record(obj):
        return parts_of(obj)
    return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}


def _zero_like(count: object) -> object:
    if isinstance(count, torch.Tensor):
        return torch.zeros_like(count)
    return np.zeros_like(count) if isinstance(count, np.ndarray) else 0


def _rebuilt(model: Any, parts: dict[Any, Any]) -> object:
    """One container may stand in two places, so `model` must stay as it is."""
    if not _is_record(model):
        # A shallow copy of another class may share the dict that holds its items.
        return rebuild(model, parts, copy.copy if isinstance(model, dict) else copy.deepcopy)
    rebuilt = copy.deepcopy(model)
    for name, value in parts.items():
        try:
            setattr(rebuilt, name, value)
        except dataclasses.FrozenInstanceError:
            object.__setattr__(rebuilt, name, value)
    return rebuilt


def _check_outlines(values: _Values, path: _Path) -> None:
    expected = _outline(values[0])
    for rank, outline in enumerate(map(_outline, values)):
        if outline != expected:
            raise _difference_error(rank, f"{_spell(path)} is {outline}, not {expected}")


def _keys_error(parts: Sequence[dict[Any, Any]], path: _Path) -> ValueError:
    expected = parts[0]
    for rank, part in enumerate(parts):
        for key in (*expected, *part):
            if (key in expected) != (key in part):
                verb = "lacks" if key in expected else "also has"
                return _difference_error(rank, f"it {verb} the key {_spell(path)}[{key!r}]")
    raise AssertionError("the ranks' keys were found to differ")


def _difference_error(rank: int, difference: str) -> ValueError:
    return ValueError(f"rank {rank}'s object differs from rank 0's: {difference}")


def _spell(path: _Path) -> str:
    if path is None:
        return "obj"
    outer, container, key = path
    return _spell(outer) + (f".{key}" if _is_record(container) else f"[{key!r}]")


def _outline(obj: object) -> str:
    if isinstance(obj, (list, tuple)):
        return f"a {'list' if isinstance(obj, list) else 'tuple'} of length {len(obj)}"
    if isinstance(obj, _LEAF_TYPES):
        shape = tuple(getattr(obj, "shape", ()))
        return f"of shape {shape}" if shape else "a number"
    return "a dict" if isinstance(obj, Mapping) else f"a {type(obj).__name__}"
