"""Torch's ReduceOp, applied leaf by leaf through dicts, lists and tuples."""

import copy
import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from asyncobj._api.arithmetic import BY_NAME, Leaves
from asyncobj._call.results import Objects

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
    (first_rank, first), *others = objects.items()
    for rank, other in others:
        if difference := _difference(first, other, path):
            raise ValueError(f"rank {rank}'s object differs from rank {first_rank}'s: {difference}")

    def at(key: object) -> object:
        parts = {rank: obj[key] for rank, obj in objects.items()}
        return _combine(leaves, parts, f"{path}[{key!r}]")

    if isinstance(first, dict):
        # One dict may stand in two places, so the original must stay as it is.
        combined = copy.copy(first)
        for key in first:
            combined[key] = at(key)
        return combined
    if isinstance(first, (list, tuple)):
        items = [at(position) for position in range(len(first))]
        kind: Any = type(first)
        return kind(*items) if hasattr(first, "_fields") else kind(items)
    if not isinstance(first, _LEAF_TYPES):
        raise TypeError(
            f"a ReduceOp needs numbers, tensors or arrays, but obj{path} is {_outline(first)}"
        )
    return leaves(list(objects.values()))


def _difference(first: Any, other: Any, path: str) -> str | None:
    if isinstance(first, dict) and isinstance(other, dict):
        if odd := [key for key in (*first, *other) if (key in first) != (key in other)]:
            return f"it {'lacks' if odd[0] in first else 'also has'} the key obj{path}[{odd[0]!r}]"
    elif _outline(first) != _outline(other):
        return f"obj{path} is {_outline(other)}, not {_outline(first)}"
    return None


def _outline(obj: object) -> str:
    if isinstance(obj, (list, tuple)):
        return f"a {'list' if isinstance(obj, list) else 'tuple'} of length {len(obj)}"
    if isinstance(obj, _LEAF_TYPES):
        shape = tuple(getattr(obj, "shape", ()))
        return f"of shape {shape}" if shape else "a number"
    return "a dict" if isinstance(obj, dict) else f"a {type(obj).__name__}"
