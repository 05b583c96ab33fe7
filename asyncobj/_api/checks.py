"""Checks of the user's arguments. Each returns the value in the form that the library uses."""

import numbers
import operator
from collections.abc import Mapping, MutableSequence, Sequence
from typing import Any

import torch
import torch.distributed as dist

from asyncobj._compat import devices

Device = torch.device | str | int | None


def device(value: Device, name: str) -> torch.device | None:
    if value is None:
        return None
    if type(value) is int:  # This is what torch.cuda.current_device() returns.
        value = f"{devices.accelerator() or 'cuda'}:{value}"
    if not isinstance(value, (torch.device, str)):
        raise TypeError(f"{name} must be a device or its name, not {type(value).__name__}")
    try:
        return torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"{name}={value!r} is not a device: {error}") from None


def index(value: Any, name: str, limit: int) -> int:
    """Return `value` as an int from 0 to `limit` - 1."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None
    if not 0 <= number < limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}, not {number}")
    return number


def at_least(value: Any, name: str, least: int) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")
    return int(value)


def byte_count(value: float, name: str) -> float:
    if not isinstance(value, numbers.Real) or not value > 0:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return value


def group(value: Any) -> dist.ProcessGroup | None:
    if value is None or isinstance(value, dist.ProcessGroup) or is_non_member(value):
        return value  # type: ignore[no-any-return]
    raise TypeError(f"group must be a torch.distributed.ProcessGroup, not {type(value).__name__}")


def is_non_member(group: object) -> bool:
    """Return whether this is what `new_group` gives a rank that is not a member."""
    return type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER


def one_per_rank(objs: Any, size: int) -> Sequence[object]:
    if objs is None:
        raise ValueError(f"this rank must give a list of {size} objects, one for each rank")
    if isinstance(objs, (str, bytes, Mapping, set)) or not hasattr(objs, "__len__"):
        raise TypeError(f"expected a list with one object for each rank, not {type(objs).__name__}")
    if len(objs) != size:
        raise ValueError(f"expected {size} objects, one for each rank, but got {len(objs)}")
    return objs  # type: ignore[no-any-return]


def input_list(objects: Any) -> Sequence[object]:
    if not hasattr(objects, "__len__"):
        raise TypeError(f"object_list must be a list, not {type(objects).__name__}")
    return objects  # type: ignore[no-any-return]


def output_list(out: Any, name: str, length: int) -> MutableSequence[object]:
    if not (hasattr(out, "__setitem__") and hasattr(out, "__len__")):
        raise TypeError(f"{name} must be a list, not {type(out).__name__}")
    if len(out) < length:
        raise ValueError(f"{name} has length {len(out)}, but the group has {length} ranks")
    return out  # type: ignore[no-any-return]
