"""A channel's options, as a call uses them."""

import datetime
import numbers
import pickle
from dataclasses import dataclass
from types import ModuleType
from typing import overload

import torch

from asyncobj._protocol.requests import Context

Timeout = float | datetime.timedelta | None


@dataclass(frozen=True)
class Options:
    """These refer to no group, so a pending call that holds them keeps none alive."""

    context: Context
    timeout: float | None = None
    map_location: torch.device | None = None
    weights_only: bool = False
    pickle_module: ModuleType = pickle
    copy: bool = True
    device: torch.device | None = None  # Where the user wants the backend's buffers.

    def __post_init__(self) -> None:
        if not hasattr(self.pickle_module, "Pickler"):
            raise TypeError(f"pickle_module needs a Pickler, unlike {self.pickle_module!r}")
        if self.weights_only and self.pickle_module is not pickle:
            raise ValueError("weights_only=True has its own loader and takes no pickle_module")


@overload
def seconds(timeout: None) -> None: ...
@overload
def seconds(timeout: float | datetime.timedelta) -> float: ...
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
