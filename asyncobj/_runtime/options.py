"""A channel's options, checked once."""

import datetime
import hashlib
import numbers
import operator
import pickle
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch

from asyncobj import _devices

Timeout = float | datetime.timedelta | None
Device = torch.device | str | int | None


@dataclass(frozen=True)
class Options:
    name: str
    timeout: float | None
    map_location: torch.device | None
    weights_only: bool
    pickle_module: ModuleType
    copy: bool
    max_bytes: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a str, not {type(self.name).__name__}")
        if not hasattr(self.pickle_module, "Pickler"):
            raise TypeError(f"pickle_module needs a Pickler, unlike {self.pickle_module!r}")
        if self.weights_only and self.pickle_module is not pickle:
            raise ValueError("weights_only=True has its own loader and takes no pickle_module")
        if not isinstance(self.max_bytes, numbers.Real) or not self.max_bytes > 0:
            raise ValueError(f"max_bytes must be a positive number, not {self.max_bytes!r}")

    @cached_property
    def channel(self) -> int:
        """The name as it goes on the wire."""
        digest = hashlib.blake2b(self.name.encode(errors="surrogatepass"), digest_size=8).digest()
        return int.from_bytes(digest, "little")


def seconds(timeout: Timeout) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more, not {timeout}")
    return float(timeout)


def device(value: Device, name: str) -> torch.device | None:
    if value is None:
        return None
    if type(value) is int:  # as torch.cuda.current_device() returns
        value = f"{_devices.accelerator() or 'cuda'}:{value}"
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
