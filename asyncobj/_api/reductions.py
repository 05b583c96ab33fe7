"""Torch's ReduceOp, applied leaf by leaf through mappings, dataclasses, lists and tuples."""

import copy
import dataclasses
import functools
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from asyncobj._api.arithmetic import BY_NAME, Leaves
from asyncobj._call.results import Objects
from asyncobj._codec.containers import parts_of, rebuild

Op = Callable[[Any, Any], Any] | ReduceOp | ReduceOp.RedOpType

_LEAF_TYPES = (numbers.Number, torch.Tensor, np.ndarray, np.generic)


def combiner(op: Op) -> Callable[[Objects], object]:
    """Return the function that makes one object out of each rank's."""
    if name := name_of(op):
        return lambda objects: _combine(BY_NAME[name], objects, "")
    if not callable(op):
        raise TypeError(f"op must be a function of two objects or a ReduceOp, not {op!r}")
    function: Any = _add if op is operator.add else op
    return lambda objects: functools.reduce(function, objects.values())


def name_of(op: Op) -> str:
    """Return a ReduceOp's name, or "" for a function. A ReduceOp is callable too."""
    if not isinstance(op, (ReduceOp, ReduceOp.RedOpType)):
        return ""
    name: str = (op if isinstance(op, ReduceOp.RedOpType) else op.op).name  # type: ignore[attr-defined]
    if name not in BY_NAME:
        raise ValueError(f"op must be one of ReduceOp.{', '.join(BY_NAME)}, not {name}")
    return name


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


def _combine(leaves: Leaves, objects: Objects, path: str) -> object:
    parts = {rank: _parts(obj) for rank, obj in objects.items()}
    if all(isinstance(obj, Counter) for obj in objects.values()):
        zeros = {key: _zero_like(count) for part in parts.values() for key, count in part.items()}
        parts = {rank: zeros | part for rank, part in parts.items()}
    (first_rank, first), *others = objects.items()
    for rank, other in others:
        if difference := _difference(first, other, parts[first_rank], parts[rank], path):
            raise ValueError(f"rank {rank}'s object differs from rank {first_rank}'s: {difference}")
    if first is None:
        return None
    if isinstance(first, _LEAF_TYPES):
        return leaves(list(objects.values()))
    is_record = _is_record(first)
    if not is_record and not isinstance(first, (Mapping, list, tuple)):
        raise TypeError(
            f"a ReduceOp needs numbers, tensors or arrays, but obj{path} is {_outline(first)}"
        )
    combined = {}
    for key in parts[first_rank]:
        step = f".{key}" if is_record else f"[{key!r}]"
        at_key = {rank: part[key] for rank, part in parts.items()}
        combined[key] = _combine(leaves, at_key, path + step)
    return _rebuilt(first, combined)


def _is_record(obj: object) -> bool:
    return dataclasses.is_dataclass(obj) and not isinstance(obj, (type, Mapping, list, tuple))


def _parts(obj: Any) -> dict[Any, Any]:
    if not _is_record(obj):
        return parts_of(obj)
    return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}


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


def _zero_like(count: object) -> object:
    if isinstance(count, torch.Tensor):
        return torch.zeros_like(count)
    return np.zeros_like(count) if isinstance(count, np.ndarray) else 0


def _difference(
    first: object, other: object, keys: dict[Any, Any], other_keys: dict[Any, Any], path: str
) -> str | None:
    if _outline(first) != _outline(other):
        return f"obj{path} is {_outline(other)}, not {_outline(first)}"
    if odd := [key for key in (*keys, *other_keys) if (key in keys) != (key in other_keys)]:
        return f"it {'lacks' if odd[0] in keys else 'also has'} the key obj{path}[{odd[0]!r}]"
    return None


def _outline(obj: object) -> str:
    if isinstance(obj, (list, tuple)):
        return f"a {'list' if isinstance(obj, list) else 'tuple'} of length {len(obj)}"
    if isinstance(obj, _LEAF_TYPES):
        shape = tuple(getattr(obj, "shape", ()))
        return f"of shape {shape}" if shape else "a number"
    return "a dict" if isinstance(obj, Mapping) else f"a {type(obj).__name__}"
